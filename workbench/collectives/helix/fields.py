"""Checks the tensors of a Helix call, whose rows may be padded, and finds their strides."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.tensors import Tensors, extent, per_rank, require_integer, require_like

DTYPES = (torch.bfloat16, torch.float16)


class Field(NamedTuple):
    """One tensor for each local rank. Strides are in bytes: outer entry, inner entry, and rank."""

    name: str
    tensors: list[Tensor]
    strides: list[tuple[int, int, int]]
    row_bytes: int


class Layout(NamedTuple):
    """The axes of `partial_o`: [*outer, ranks, *inner, dim]."""

    outer: tuple[int, ...]
    ranks: int
    inner: tuple[int, ...]
    dim: int

    @property
    def entries(self) -> int:
        return math.prod(self.outer) * math.prod(self.inner)

    @property
    def nested(self) -> bool:
        """Whether the entries have two strides, as the rank axis lies among them."""
        return math.prod(self.outer) > 1 and math.prod(self.inner) > 1

    def field(self, name: str, tensors: list[Tensor], has_ranks: bool = True) -> Field:
        first, axis = tensors[0], len(self.outer)
        inner = slice(axis + has_ranks, axis + has_ranks + len(self.inner))
        width = first.shape[-1] if first.dim() > inner.stop else 1
        alignment = 4 if first.dtype == torch.float32 else 16
        strides = []
        for index, tensor in enumerate(tensors):
            label, sizes = f"{name}[{index}]", tensor.shape
            steps = [step * tensor.element_size() for step in tensor.stride()]
            if tensor.numel() == 0:
                strides.append((0, 0, 0))
                continue
            if width > 1 and tensor.stride(-1) != 1:
                raise InvalidArgument(
                    f"{label} has stride {tensor.stride(-1)} in its last dimension; it must be 1."
                )
            outer_step = _one_stride(label, sizes[:axis], steps[:axis])
            inner_step = _one_stride(label, sizes[inner], steps[inner])
            rank_step = steps[axis] if has_ranks and self.ranks > 1 else 0
            if tensor.data_ptr() % alignment:
                raise InvalidArgument(f"{label} is not aligned to {alignment} bytes.")
            if (outer_step | inner_step | rank_step) % alignment:
                raise InvalidArgument(
                    f"{label} has strides {list(tensor.stride())}; its rows must be a multiple "
                    f"of {alignment} bytes apart."
                )
            entry_steps = (outer_step, inner_step) if self.nested else (0, outer_step + inner_step)
            strides.append((*entry_steps, rank_step))
        return Field(name, tensors, strides, width * first.element_size())


def _one_stride(label: str, sizes: Sequence[int], steps: Sequence[int]) -> int:
    axes = [(size, step) for size, step in zip(sizes, steps, strict=True) if size > 1]
    for (_, step), (size, next_step) in pairwise(axes):
        if step != size * next_step:
            raise InvalidArgument(
                f"{label}: its leading dimensions {list(sizes)} do not flatten into entries with "
                "one stride; call .contiguous() on it."
            )
    return axes[-1][1] if axes else 0


def partial_outputs(
    group: Group, name: str, value: Tensors, rank_dim: int, ranks: int | None
) -> tuple[Layout, list[Tensor]]:
    """`ranks` is the size that the rank axis must have, if any."""
    tensors = per_rank(group, name, value, strided=True)
    shape, dtype = tuple(tensors[0].shape), tensors[0].dtype
    require_like(name, tensors, shape, dtype)
    if dtype not in DTYPES:
        raise InvalidArgument(f"{name} has dtype {dtype}; it must be bfloat16 or float16.")
    if len(shape) < 2:
        raise InvalidArgument(f"{name} has shape {list(shape)}; it must be [..., ranks, dim].")
    axis = require_integer("rank_dim", rank_dim, -len(shape), len(shape) - 1) % len(shape)
    if axis == len(shape) - 1:
        raise InvalidArgument(f"rank_dim is {rank_dim}, but the last dimension of {name} is dim.")
    if shape[axis] == 0 or ranks not in (None, shape[axis]):
        raise InvalidArgument(
            f"{name} has shape {list(shape)}; its dimension {rank_dim} must have "
            f"{f'the {ranks}' if ranks else 'one or more'} ranks."
        )
    if shape[-1] == 0 or shape[-1] % 8:
        raise InvalidArgument(
            f"{name} has rows of {shape[-1]} elements; they must be a positive multiple of 8."
        )
    return layout_of(tensors[0], axis), tensors


def layout_of(o: Tensor, axis: int) -> Layout:
    shape = tuple(o.shape)
    return Layout(shape[:axis], shape[axis], shape[axis + 1 : -1], shape[-1])


def statistics(
    group: Group, name: str, value: Tensors, layout: Layout, kind: str | None
) -> list[Tensor]:
    """Without a `kind`, pairs and log-sum-exps will both do."""
    tensors = per_rank(group, name, value, strided=True)
    shape, rows = tuple(tensors[0].shape), (*layout.outer, layout.ranks, *layout.inner)
    require_like(name, tensors, shape, torch.float32)
    pairs = shape[:-1] == rows and shape[-1] > 0 and shape[-1] % 2 == 0
    if not {None: pairs or shape == rows, "max_sum": pairs}.get(kind, shape == rows):
        as_pairs = f"{list(rows)} with a last dimension of 2 or another even size"
        wanted = {None: f"{as_pairs}, or without it", "max_sum": as_pairs}.get(kind, list(rows))
        because = f" for stats_kind={kind!r}" if kind else ""
        raise InvalidArgument(f"{name} has shape {list(shape)}; expected {wanted}{because}.")
    return tensors


def require_apart(outputs: Sequence[Field], inputs: Sequence[Field]) -> None:
    """Refuse outputs that may overlap anything. Fields may lie in each other's padding."""
    for field in outputs:
        for index, tensor in enumerate(field.tensors):
            if not _has_distinct_rows(tensor):
                raise InvalidArgument(
                    f"{field.name}[{index}] has strides {list(tensor.stride())}, so its rows "
                    "overlap."
                )
    spans = sorted(
        (tensor.data_ptr(), extent(tensor), written, f"{field.name}[{index}]", field.row_bytes, own)
        for written, fields in ((True, outputs), (False, inputs))
        for field in fields
        for index, (tensor, own) in enumerate(zip(field.tensors, field.strides, strict=True))
        if tensor.numel()
    )
    for position, (start, nbytes, written, label, width, steps) in enumerate(spans):
        for later, _, also_written, other, other_width, other_steps in spans[position + 1 :]:
            if later >= start + nbytes:
                break
            period = math.gcd(*steps, *other_steps)
            interleaved = period and width <= (later - start) % period <= period - other_width
            if (written or also_written) and not interleaved:
                raise InvalidArgument(f"{other} overlaps {label} in memory.")


def _has_distinct_rows(tensor: Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < reach and tensor.numel():
            return False
        reach += (size - 1) * step
    return True


def packed_strides(fields: Sequence[Field]) -> list[tuple[int, ...]]:
    """For each local rank, as kernels/collectives/helix/helix_fields.cuh reads them."""
    return [sum(own, ()) for own in zip(*(field.strides for field in fields), strict=True)]
