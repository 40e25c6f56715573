"""Finds what a call gives by making it on tensors without memory, with nothing launched.

So an operation's own checks and allocations serve as its fake implementation.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from workbench.runtime.errors import Unimplemented, WorkbenchError
from workbench.runtime.torch_ops.forms import Form, form_of
from workbench.runtime.traceable import REHEARSING

Call = Callable[[Sequence[Tensor]], Any]  # with all of its arguments settled but the tensors


class Size(NamedTuple):
    """`times / over`, multiplied by the sizes of some of the arguments' axes."""

    times: int
    over: int
    axes: tuple[tuple[int, int], ...]  # a tensor's place, and a dimension

    def given(self, tensors: Sequence[Tensor]) -> int:
        sizes = (tensors[place].shape[axis] for place, axis in self.axes)
        return self.times * math.prod(sizes) // self.over


class Made(NamedTuple):
    """A result that is not one of the arguments."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    borrowed: bool  # whether its memory is someone else's


def rehearse(call: Call, tensors: Sequence[Tensor]) -> tuple[Form, list[int | Made]]:
    """The result's form and its tensors, each by its place among `tensors` if it is one of them.

    The sizes of `tensors` may be symbols. One stays so if each size of the result is independent
    of it or proportional to it, at several other values. Otherwise it is fixed at this value.
    """
    layouts = [_Layout.of(tensor) for tensor in tensors]
    form, results = _run(call, layouts)
    made = [each for each in results if isinstance(each, Made)]
    symbols: dict[int, list[tuple[int, int]]] = {}  # by value: ranks' sizes change together
    for place, tensor in enumerate(tensors if made else ()):
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt):
                symbols.setdefault(_value(size), []).append((place, axis))

    sizes = [size for each in made for size in each.shape]
    for value, axes in symbols.items():
        follows = _which_follow(call, layouts, axes, value, _sizes(results))
        first = tensors[axes[0][0]].shape[axes[0][1]]
        if follows is None or any(follows):
            for place, axis in axes:  # each comparison becomes a guard of the compiled code
                bool(tensors[place].shape[axis] == (value if follows is None else first))
        for index, (times, over, others) in enumerate(sizes):
            if follows and follows[index]:
                sizes[index] = Size(times, over * value, (*others, axes[0]))
    found = iter(sizes)
    return form, [
        each._replace(shape=tuple(next(found) for _ in each.shape))
        if isinstance(each, Made)
        else each
        for each in results
    ]


def _which_follow(
    call: Call, layouts: list["_Layout"], axes: list[tuple[int, int]], value: int, sizes: list[int]
) -> list[bool] | None:
    """For each of `sizes`, whether it grows with `axes`. None if that is not all there is to it."""
    tried = []
    for other in (value - 1, value + 1, 2 * value, value << 20):
        changed = [
            layout.resized(place, {axis: other for own, axis in axes if own == place})
            for place, layout in enumerate(layouts)
        ]
        with suppress(WorkbenchError, RuntimeError):  # not a size that the call or torch takes
            tried.append((other, _sizes(_run(call, changed)[1])))
    if not tried or any(len(got) != len(sizes) for _, got in tried):
        return None
    follows = [got != size for got, size in zip(tried[0][1], sizes, strict=True)]
    holds = all(
        got * value == size * (other if follow else value)
        for other, all_got in tried
        for got, size, follow in zip(all_got, sizes, follows, strict=True)
    )
    return follows if holds else None


def _sizes(results: list[int | Made]) -> list[int]:
    return [size.times for each in results if isinstance(each, Made) for size in each.shape]


def _value(size: int | torch.SymInt) -> int:
    """What a size is in the call that is being traced."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    if value is None:
        raise Unimplemented("A tensor's size depends on data; pad it to a size that does not.")
    return int(value)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device
    storage: int  # the same for tensors that share memory
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "_Layout":
        shape, strides = (tuple(map(_value, each)) for each in (tensor.shape, tensor.stride()))
        place = tensor.untyped_storage()._cdata, _value(tensor.storage_offset())
        return _Layout(shape, strides, tensor.dtype, tensor.device, *place)

    def resized(self, storage: int, sizes: dict[int, int]) -> "_Layout":
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))
        return self._replace(shape=shape, strides=None, storage=storage, offset=0)


class _Stage(TorchFunctionMode):
    """Makes `torch.empty` fake, and gives fake tensors addresses for the checks to compare."""

    def __init__(self) -> None:
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._bases: dict[Any, int] = {}

    def stand_in(self, layout: _Layout) -> Tensor:
        kind: dict[str, Any] = {"dtype": layout.dtype, "device": layout.device}
        with self._fakes:
            tensor = torch.empty(layout.shape, **kind)
            if layout.strides is not None:
                tensor = torch.empty_strided(layout.shape, layout.strides, **kind)
        start = self._base(layout.storage) + layout.offset * layout.dtype.itemsize
        self._bases[tensor.untyped_storage()] = start
        return tensor

    def _base(self, storage: Any) -> int:
        return self._bases.setdefault(storage, (len(self._bases) + 1) << 64)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.empty:
            with self._fakes:
                return function(*args, **(kwargs or {}))
        if function is Tensor.data_ptr and isinstance(own := args[0], FakeTensor):
            return self._base(own.untyped_storage()) + own.storage_offset() * own.element_size()
        if function in (Tensor.tolist, Tensor.item) and isinstance(args[0], FakeTensor):
            raise Unimplemented("It reads a tensor on the host. Pass those numbers as a list.")
        return function(*args, **(kwargs or {}))


def _run(call: Call, layouts: list[_Layout]) -> tuple[Form, list[int | Made]]:
    def run() -> tuple[Form, list[int | Made]]:
        REHEARSING.set(True)
        stage = _Stage()
        given = [stage.stand_in(layout) for layout in layouts]
        results: list[Tensor] = []
        with stage:
            form = form_of(call(given), results)
        places = {id(tensor): place for place, tensor in enumerate(given)}
        storages = {tensor.untyped_storage() for tensor in given}

        def made(tensor: Tensor) -> Made:
            borrowed = not isinstance(tensor, FakeTensor) or tensor.untyped_storage() in storages
            shape = tuple(Size(size, 1, ()) for size in tensor.shape)
            return Made(shape, tensor.dtype, tensor.device, borrowed)

        return form, [places[id(each)] if id(each) in places else made(each) for each in results]

    with ThreadPoolExecutor(1) as pool:  # a new thread is free of the compiler's modes
        return pool.submit(run).result()
