"""What Dynamo sees in the place of an operation."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import Unsupported

from workbench.runtime.errors import InvalidArgument, Unimplemented, WorkbenchError
from workbench.runtime.torch_ops.forms import Form, build, form_of, with_type_names
from workbench.runtime.torch_ops.sites import LIBRARY, Site, held_by_dynamo

Function = TypeVar("Function")
# Dynamo calls such a function for real, and takes its result for a constant.
_while_tracing: Callable[[Function], Function] = torch.compiler.assume_constant_result

# Only an op gets to see the tracer's fake tensors. This one does nothing else, and is dropped.
_shown: list[list[Tensor]] = []
LIBRARY.define("show(Tensor[] tensors) -> ()")
LIBRARY.impl("show", lambda tensors: None, "CompositeExplicitAutograd")


def _show(tensors: list[Tensor]) -> None:
    _shown[:] = [tensors]


torch.library.register_fake("workbench::show", _show, lib=LIBRARY)


def trace(call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # it was refused, and the graph broke here
        return torch.compiler.disable(call)(*arguments, **options)
    if not arguments:
        arguments, options = (
            (options.get("group"),),
            {k: v for k, v in options.items() if k != "group"},
        )
    tensors: list[Tensor] = []
    forms = form_of(arguments, tensors), form_of(tuple(options.values()), tensors)
    with torch.no_grad():
        if tensors:
            torch.ops.workbench.show(tensors)
        op, key, read, written, result, sources = _settle(
            call, *forms, tuple(options), len(tensors)
        )
        order = getattr(arguments[0], "group", arguments[0]).world.order
        made = getattr(getattr(torch.ops.workbench, op[0]), op[1])(
            order, [tensors[place] for place in read], [tensors[place] for place in written], key
        )
    tensors += [made] if isinstance(made, Tensor) else list(made or ())
    return build(result, [tensors[place] for place in sources])


def refuse(message: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        _refuse(message)


def touch(owner: object, name: str) -> None:
    """Get an attribute now and for real, so that what it makes on first use exists."""
    if torch.compiler.is_dynamo_compiling():
        _touch(id(owner), name)


for _function in (trace, refuse, touch):  # traced within their callers, or not at all
    skip_code(_function.__code__)


@_while_tracing
def _refuse(message: str) -> None:
    raise _refusal(Unimplemented)(message)


@_while_tracing
def _touch(identity: int, name: str) -> bool:
    return hasattr(held_by_dynamo(identity), name)


@_while_tracing
def _settle(
    call: Any, arguments: Form, options: Form, names: tuple[str, ...], count: int
) -> tuple[Any, ...]:
    try:
        site = Site(call, arguments, options, names, _shown.pop() if count else [])
    except (WorkbenchError, TypeError) as error:
        kind: type = type(error) if isinstance(error, WorkbenchError) else InvalidArgument
        raise _refusal(kind)(f"Cannot trace {call.__name__}: {error}") from None
    return site.op, site.key, site.read, site.written, with_type_names(site.result), site.sources


@cache
def _refusal(kind: type) -> Any:
    """Our error for `fullgraph=True`. Otherwise Dynamo breaks the graph, and the call is eager."""
    return type(kind.__name__, (Unsupported, kind), {"__module__": kind.__module__})
