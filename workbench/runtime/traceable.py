"""Marks what `torch.compile` can trace. The work is in torch_ops/, which loads when it does."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

# Whether a call runs only to show its results' shapes. It then compiles and launches nothing.
REHEARSING: ContextVar[bool] = ContextVar("rehearsing", default=False)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Marked = TypeVar("Marked")


def traceable(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `operation` the custom op `workbench::<its name>` under `torch.compile`.

    It takes a group first, or is a method of something that has a `group`. It writes only to
    `out`, to arguments that end in `_out`, and to what `writes` names.
    """

    @functools.wraps(operation)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        if is_dynamo_compiling():
            return tracer().trace(call, arguments, options)
        return operation(*arguments, **options)

    return call


def tracer() -> Any:
    from workbench.runtime.torch_ops import tracing

    return tracing


def writes(*names: str) -> Callable[[Marked], Marked]:
    """Names an operation's arguments that it changes in place, or such attributes of a class."""
    return _marking("traced_writes", names)


def reads(*names: str) -> Callable[[Marked], Marked]:
    """Names a class's attributes that operations read, and that a traced function may change."""
    return _marking("traced_reads", names)


def _marking(attribute: str, names: Sequence[str]) -> Callable[[Marked], Marked]:
    def mark(marked: Marked) -> Marked:
        setattr(marked, attribute, names)
        return marked

    return mark
