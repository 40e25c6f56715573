"""One declaration gives an operation its eager call, its cheap repeat and its custom op.

All that an operation checks and plans follows from its tensors' addresses, shapes, strides, dtypes
and devices, from its other arguments, and from the state of its group. When all of those are as
they were in an earlier call, the same launches are made again, from parameters already packed.
On one GPU, a single launch that has been repeated so leaves a shortcut for native code to take.
A call that allocates, or that reads a tensor on the host, is recognised and always runs in full.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter, getitem, itemgetter
from typing import Any, ParamSpec

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from workbench.runtime.backend import shortcut
from workbench.runtime.backend.call import Call
from workbench.runtime.backend.shortcut import Condition, Shortcut
from workbench.runtime.groups.group import Group, as_group, require_group
from workbench.runtime.launch.plan import LAUNCHED, recording
from workbench.runtime.launch.work import Handle, Work
from workbench.runtime.tensors import address_of, extent

_MAX_CALLS = 4096  # remembered by a group
_NEW, _SEEN, _NEVER = "new", "seen once", "cannot be repeated"
_world_state = attrgetter("delays", "recording", "backend.fault", "registrations", "timeout")

Steps = tuple[Callable[[Any], Any], ...]  # one after another, from a call's tensors to a value
Arguments = ParamSpec("Arguments")


def operation(declare: Callable[Arguments, Work]) -> Callable[Arguments, Any]:
    """`declare` checks a call's arguments, allocates its outputs and returns its `Work`.

    It takes a group first, or is a method of something that has a `group`. `torch.compile` traces
    it, so it looks only at shapes, dtypes and values; addresses and the group's state are for the
    launch. The work becomes the custom op `workbench::<its name>`.
    """
    signature = inspect.signature(declare)
    name = declare.__qualname__.replace(".", "_").lower()
    outputs = [each for each in signature.parameters if each == "out" or each.endswith("_out")]

    def in_full(*arguments: Any, **options: Any) -> Any:
        group = require_group(_group_in(arguments, options))
        work = declare(*arguments, **options)
        if outputs and all(options.get(each) is None for each in outputs):
            work.in_place = None  # new tensors overlap nothing
        return work.run(group)

    @functools.wraps(declare)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            from workbench.runtime.launch import custom_op

            return custom_op.trace(
                name,
                lambda: (as_group(_group_in(arguments, options)), declare(*arguments, **options)),
            )
        if (result := shortcut.take(in_full, arguments, options)) is not None:
            return result
        return _repeated(in_full, arguments, options)

    vars(call).update(in_full=in_full, __signature__=signature.replace(return_annotation=Any))
    return call


def _group_in(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    first = arguments[0] if arguments else options.get("group")
    return getattr(first, "group", first)


def _repeated(
    operation: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    group = arguments[0] if arguments else None
    if not isinstance(group, Group):
        return operation(*arguments, **options)
    world, given = group.world, shortcut.fingerprint(operation, arguments, options)
    if not given or world.delays or world.recording is not None or world.has_failed:
        return operation(*arguments, **options)

    fingerprint, tensors = given
    key = world.registrations, world.timeout, fingerprint
    known = group.repeats.get(key, _NEW)
    if type(known) is _Repeat:
        return known.run(group, fingerprint, tensors)
    if known is _NEW:  # most never come again, and are not worth noting down
        if len(group.repeats) >= _MAX_CALLS:
            group.forget_repeats()
        result = operation(*arguments, **options)
        group.repeats[key] = _SEEN
        return result
    if known is _NEVER or LAUNCHED.get() is not None:
        return operation(*arguments, **options)
    with recording(world) as launched:
        result = operation(*arguments, **options)
    group.repeats[key] = _NEVER
    with suppress(_Unrepeatable):
        passed = list(_tensors_in([arguments, *options.values()]))
        group.repeats[key] = _Repeat(group, tensors, passed, launched, result)
    return result


class _Unrepeatable(Exception):
    pass


class _Repeat:
    """`tensors` are those that were `passed` and those of operands. It keeps none alive."""

    def __init__(
        self,
        group: Group,
        tensors: list[Tensor],
        passed: list[Tensor],
        launched: list[Call],
        result: Any,
    ) -> None:
        self._result = _steps_to(result, {id(each): at for at, each in enumerate(tensors)})
        used = {_span(each) for call in launched for each in _tensors_in(call.arguments)}
        spans, lasting = list(map(_span, tensors)), {None, *group.windows()}
        if (
            not launched
            or not all(any(_lies_in(part, whole) for whole in spans) for part in used)  # it is new
            or not all(any(_lies_in(part, _span(each)) for part in used) for each in passed)
            or not all(call.registered in lasting for call in launched)  # another can end unseen
        ):
            raise _Unrepeatable
        self._launches: list[tuple[Any, list[int]]] = []
        for call in launched:
            # Several tensors may be the same memory, each with a version counter of its own.
            parts = list(map(_span, call.written))
            written = [
                at for at, whole in enumerate(spans) if any(_lies_in(p, whole) for p in parts)
            ]
            bare = replace(call, arguments=_addresses_in(call.arguments), written=())
            self._launches.append((bare, written))

    def run(self, group: Group, fingerprint: bytes, tensors: list[Tensor]) -> Any:
        """Launch, and leave a shortcut for the next time if the backend has one."""
        for bare, places in self._launches:
            bare.plan.workspace()  # a capture has to mark it
            bare.plan.submit(replace(bare, written=[tensors[at] for at in places], held=tensors))
        result, world = _apply(self._result, tensors), group.world
        # The native code says None for a call that it did not launch.
        if (
            len(self._launches) == 1
            and result is not None
            and (own := world.backend.shortcut(bare))
        ):
            state: tuple[Any, ...] = {}, None, None, world.registrations, world.timeout
            conditions = (
                Condition(_world_state, (world,), state),
                Condition(getitem, (world.failures.flag, 0), 0),
                Condition(LAUNCHED.get, (), None),
                *own.conditions,
            )
            written: Any = itemgetter(*places) if places else own.written
            group.shortcuts[fingerprint] = Shortcut(
                conditions, own.launch, self._result, own.keep_alive, written
            )
        return result


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor)


def _lies_in(part: tuple[int, int], whole: tuple[int, int]) -> bool:
    return whole[0] <= part[0] and part[1] <= whole[1]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for each in value if isinstance(value, list | tuple) else ():
        yield from _tensors_in(each)


def _addresses_in(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_addresses_in, value))
    return address_of(value) if isinstance(value, Tensor) else value


def _apply(steps: Steps, value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def _steps_to(value: Any, places: dict[int, int]) -> Steps:
    """What makes `value` again from a later call's tensors; if it can, without a Python frame."""
    if (where := _where(value, places)) is not None:
        return (itemgetter(where),)
    if isinstance(value, Tensor | Handle):
        raise _Unrepeatable
    if next(_tensors_in(value), None) is None:
        return (lambda tensors: value,)
    make: Any = partial(tuple.__new__, type(value)) if isinstance(value, tuple) else list
    wheres = [_where(each, places) for each in value]
    if len(wheres) > 1 and None not in wheres:
        return itemgetter(*wheres), make
    parts = [_steps_to(each, places) for each in value]
    return (lambda tensors: [_apply(steps, tensors) for steps in parts]), make


def _where(value: Any, places: dict[int, int]) -> int | slice | None:
    """The place of a tensor, or of a list of tensors that come one after another."""
    found: Sequence[Any] = [places.get(id(each)) for each in value] if type(value) is list else ()
    if found and found[0] is not None and found == list(range(found[0], found[0] + len(found))):
        return slice(found[0], found[0] + len(found))
    return places.get(id(value))
