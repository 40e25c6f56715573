"""Makes a repeated call cheap for the host.

All that an operation checks and plans follows from its tensors' addresses, shapes, strides, dtypes
and devices, from its other arguments, and from the state of its group. When all of those are as
they were in an earlier call, the same launches are made again, from parameters already packed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, ParamSpec, TypeVar
from weakref import ref

import torch
from torch import Tensor

from workbench.runtime.backend import Window
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel
from workbench.runtime.launch import LAUNCHED, Call
from workbench.runtime.tensors import extent

_MAX_CALLS = 4096  # remembered by a group
_VALUES = {type(None), bool, int, float, str, torch.dtype, Kernel}
_NEW, _SEEN, _NEVER = "new", "seen once", "cannot be repeated"
_address = Tensor.data_ptr

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Build = Callable[[Sequence[Tensor]], Any]  # something from a call's tensors


def repeatable(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For an operation that only checks, plans and launches, and gives back tensors it was given.

    A call that allocates, or that reads a tensor on the host, is recognised and runs in full.
    """

    @functools.wraps(operation)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        group = arguments[0] if arguments else None
        if not isinstance(group, Group):
            return operation(*arguments, **options)
        world = group.world
        parts: list[Any] = [operation, world.registrations, world.timeout, *options]
        tensors: list[Tensor] = []
        try:
            _flatten((*arguments[1:], *options.values()), parts, tensors)
            key = (*parts, *map(_address, tensors), tensors[0].shape)
        except (TypeError, RuntimeError, IndexError):  # not plain tensors and values
            key = None
        if key is None or world.delays or world.recording is not None or world.has_failed:
            return operation(*arguments, **options)

        # Forgotten with the group's plans: when it closes, is reset, or its budget changes.
        calls: dict[Any, Any] = group.planned(repeatable, dict)
        known = calls.get(key, _NEW)
        if type(known) is _Repeat and known.fits(tensors):
            return known.run(tensors)
        if known is _NEW:  # most never come again, and are not worth noting down
            if len(calls) >= _MAX_CALLS:
                calls.clear()
            calls[key] = _SEEN
        if known is _NEW or known is _NEVER or LAUNCHED.get() is not None:
            return operation(*arguments, **options)
        launched: list[Call] = []
        token = LAUNCHED.set(launched)
        try:
            result = operation(*arguments, **options)
        finally:
            LAUNCHED.reset(token)
        calls[key] = _NEVER
        with suppress(_Unrepeatable):
            calls[key] = _Repeat(tensors, launched, result)
        return result

    return call


def _flatten(values: Iterable[Any], parts: list[Any], tensors: list[Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind is list:
            tensors += value
            parts.append(len(value))
        elif kind in _VALUES:
            parts += kind, value  # or True would pass for 1
        elif isinstance(value, Tensor):
            tensors.append(value)
            parts.append(Tensor)
        elif isinstance(value, tuple) and all(isinstance(each, list | Tensor) for each in value):
            parts += tuple, len(value)
            _flatten(value, parts, tensors)
        else:
            raise TypeError


class _Unrepeatable(Exception):
    pass


class _Repeat:
    """It keeps no tensor and no workspace alive."""

    def __init__(self, tensors: list[Tensor], launched: list[Call], result: Any) -> None:
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        # torch's guards take each tensor once, so an argument in place must stay the same object.
        self._twins = [(i, places[id(t)]) for i, t in enumerate(tensors) if places[id(t)] != i]
        self._distinct = list(places.values())
        try:  # compares shapes, strides, dtypes and devices four times as fast as Python can
            self._guards = torch._C._dynamo.guards.TensorGuards(
                *(tensors[place] for place in self._distinct),
                dynamic_dims_sizes=None,
                dynamic_dims_strides=None,
            )
        except (AttributeError, TypeError):  # it is private, and may move
            raise _Unrepeatable from None
        self._result = _builder(result, lambda tensor: places.get(id(tensor)))

        spans = {(_address(tensor), extent(tensor)): place for place, tensor in enumerate(tensors)}
        unused = set(spans)

        def place_of(tensor: Tensor) -> int | None:
            unused.discard(span := (_address(tensor), extent(tensor)))
            return spans.get(span)

        self._launches = [_Launch(call, _builder(call.arguments, place_of)) for call in launched]
        # A tensor that no kernel got was read by the host. A registration can end unseen.
        if unused or not launched or any(call.registered for call in launched):
            raise _Unrepeatable

    def fits(self, tensors: list[Tensor]) -> bool:
        if self._twins:
            if any(tensors[one] is not tensors[other] for one, other in self._twins):
                return False
            tensors = [tensors[place] for place in self._distinct]
        return bool(self._guards.check(*tensors))

    def run(self, tensors: list[Tensor]) -> Any:
        for launch in self._launches:
            launch.submit(tensors)
        return self._result(tensors)


def _builder(value: Any, place_of: Callable[[Tensor], int | None]) -> Build:
    """What makes `value` again from a later call's tensors."""
    if isinstance(value, Tensor):
        if (place := place_of(value)) is None:
            raise _Unrepeatable
        return itemgetter(place)
    if isinstance(value, list | tuple):
        if type(value) is list and value and all(isinstance(each, Tensor) for each in value):
            first, *others = map(place_of, value)
            if first is not None and others == list(range(first + 1, first + len(value))):
                return itemgetter(slice(first, first + len(value)))
        builders = [_builder(each, place_of) for each in value]
        make = getattr(type(value), "_make", type(value))
        return lambda tensors: make([build(tensors) for build in builders])
    if type(value) not in _VALUES:
        raise _Unrepeatable
    return lambda tensors: value


class _Launch:
    def __init__(self, call: Call, arguments: Build) -> None:
        self._plan, self._arguments = call.plan, arguments
        self._present, self._delays, self._packed = call.present, call.delays, call.packed
        self._workspace: Callable[[], Window | None] = _weakly(call.workspace)

    def submit(self, tensors: list[Tensor]) -> None:
        plan = self._plan
        group, workspace = plan.group, plan.workspace()
        if workspace is not self._workspace():  # it has grown
            self._workspace, self._packed = _weakly(workspace), {}
        arguments, windows = _Lazily(self._arguments, tensors), (group.header, workspace, None)
        plan.submit(
            Call(plan, arguments, *windows, self._present, self._delays, None, self._packed)
        )


def _weakly(window: Window | None) -> Callable[[], Window | None]:
    return (lambda: None) if window is None else ref(window)


class _Lazily:
    """A launch's arguments, which a GPU no longer asks for once they are packed."""

    __slots__ = ("_build", "_tensors")

    def __init__(self, build: Build, tensors: list[Tensor]) -> None:
        self._build, self._tensors = build, tensors

    def __iter__(self) -> Iterator[list[Any]]:
        yield from self._build(self._tensors)
