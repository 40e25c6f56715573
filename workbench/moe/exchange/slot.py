"""The memory of one dispatch and its combine (kernels/moe/slot.cuh)."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.runtime.backend.shortcut import Operand
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.groups.group import Group
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.tensors import ceil_div

Area = enum_in("moe/slot.cuh", "Area")
MAX_BLOCKS = 512  # of a dispatch


class Sizes(NamedTuple):
    """What all ranks agree on when an exchange is made."""

    ranks: int
    experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    by_expert: bool
    fp8: bool
    in_place: bool = False  # the experts leave their outputs in the slot
    fenced: bool = False  # the combine's protocol, which a slot keeps for good

    @property
    def rank_experts(self) -> int:
        return ceil_div(self.experts, self.ranks)

    @property
    def rows(self) -> int:
        return self.ranks * self.max_tokens

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    @property
    def most_value_bytes(self) -> int:
        return self.hidden if self.fp8 else self.row_bytes

    @property
    def most_scale_bytes(self) -> int:
        return 4 * ceil_div(self.hidden, 128 if self.fp8 else 32)

    @property
    def chunks(self) -> int:
        return self.ranks * ceil_div(self.max_tokens, 32)


class Format(NamedTuple):
    """A token on the wire."""

    dtype: torch.dtype
    width: int
    scale_dtype: torch.dtype = torch.float32
    scale_width: int = 0

    @property
    def packs(self) -> int:
        return self.width * self.dtype.itemsize // 16

    @property
    def scale_bytes(self) -> int:
        return self.scale_width * self.scale_dtype.itemsize


class Rows(NamedTuple):
    """Tokens with their routing. Each is a list over the local ranks."""

    x: list[Tensor]
    scales: list[Tensor] | None
    ids: list[Tensor]
    weights: list[Tensor]
    source: list[Tensor]


def row_shapes(
    sizes: Sizes, wire: Format, packed: bool
) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """Of `Rows`: as they arrive, `[ranks, max_tokens, ...]`, or `packed` by local expert."""
    lead = (sizes.rows * sizes.top_k,) if packed else (sizes.ranks, sizes.max_tokens)
    choices = lead if packed else (*lead, sizes.top_k)
    scales = ((*lead, wire.scale_width), wire.scale_dtype) if wire.scale_width else None
    routing = (choices, torch.int32), (choices, torch.float32), (lead, torch.int32)
    return [((*lead, wire.width), wire.dtype), scales, *routing]


class Slot(Operand):
    """Peers write to `window`. The other tensors are each rank's own notes for the combine."""

    def __init__(self, group: Group, sizes: Sizes, name: str) -> None:
        self.name, self.sizes = name, sizes
        routing = [4 * sizes.top_k, 4 * sizes.top_k, 4]
        per_row = [sizes.most_value_bytes, sizes.most_scale_bytes, *routing]
        areas = [sizes.rows * nbytes for nbytes in per_row]
        areas += [8 * sizes.ranks * MAX_BLOCKS, 8 * sizes.chunks, 16 * sizes.chunks]
        areas += [sizes.rows * sizes.row_bytes]
        *starts, nbytes = accumulate((ceil_div(each, 256) * 256 for each in areas), initial=0)
        self.areas = tuple(starts)
        self.window = group.workspace(name, nbytes)
        self.windows = [self.window]  # the exchange enters those of all its slots

        def zeros(count: int, dtype: torch.dtype) -> list[Tensor]:
            try:
                return [torch.zeros(count, dtype=dtype, device=device) for device in group.devices]
            except RuntimeError as error:
                raise ResourceExhausted(f"No memory for an exchange: {error}") from error

        self.targets = zeros(sizes.chunks, torch.int32)
        self.chunks = zeros(sizes.chunks, torch.int64)
        self.counts = zeros(3 * sizes.ranks, torch.int32)
        # All of a row's choices may be here, and none may be dropped.
        choices = sizes.rows * sizes.top_k * sizes.by_expert
        self.places = zeros(choices, torch.int32)
        self.offsets = zeros(sizes.rank_experts + 1, torch.int32)
        self._packed = [zeros(choices * each, torch.uint8) for each in (*per_row[:2], 4, 4, 4)]
        self._views: dict[tuple[Format, bool], Rows] = {}
        self._own = self.targets, self.chunks, self.counts, self.places, self.offsets, *self._packed
        self.counts_here, _, self.counts_sent = map(
            list, zip(*(own.view(3, -1) for own in self.counts), strict=True)
        )

    @property
    def nbytes(self) -> int:
        return self.window.nbytes + sum(tensors[0].nbytes for tensors in self._own)

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.name, self.window.local, *self._own[: None if self.sizes.by_expert else 4]

    def rows(self, wire: Format, packed: bool) -> Rows:
        def view(area: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
            start, nbytes = 0 if packed else self.areas[area], math.prod(shape) * dtype.itemsize
            memory = self._packed[area] if packed else self.window.local
            return [own[start : start + nbytes].view(dtype).view(shape) for own in memory]

        if (wire, packed) not in self._views:
            shapes = enumerate(row_shapes(self.sizes, wire, packed))  # in the order of their areas
            self._views[wire, packed] = Rows._make(
                each and view(area, *each) for area, each in shapes
            )
        return self._views[wire, packed]
