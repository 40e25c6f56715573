"""Products of a few rows with their experts' matrices (kernels/moe/moe_product.cu)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runtime.groups.group import Group
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.jit.source import Define
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import Config, Share, planned
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import ceil_div

Function = enum_in("layers/activation.cuh", "Function")
Gating, _Sizes = (enum_in("moe/moe_product.cu", name) for name in ("Gating", "Sizes"))
TILE_ROWS, SCALE_BLOCK = int(_Sizes.TILE_ROWS), int(_Sizes.SCALE_BLOCK)
MOST_EXPERTS = 2048  # of a rank; a block keeps two integers for each in shared memory


class Activation(NamedTuple):
    function: int = int(Function.IDENTITY)
    gating: int = int(Gating.UNGATED)
    limit: float = 0.0
    slope: float = 0.0


class _Problem(NamedTuple):
    x: torch.dtype
    matrices: torch.dtype
    out: torch.dtype
    inputs: int
    outputs: int
    experts: int
    rows: int
    tiles: int
    function: int
    gating: int


def can_stream(dtype: torch.dtype, matrices: Tensor) -> bool:
    """Whether the kernel takes these `[..., out, in]` matrices, for a layer of `dtype`."""
    is_whole = matrices.shape[-1] * matrices.element_size() % 16 == 0
    fits = matrices.numel() == 0 or matrices.shape[:-2].numel() <= MOST_EXPERTS
    return dtype.itemsize == 2 and matrices.element_size() <= 2 and is_whole and fits


def tiles_for(rows_each: float) -> int:
    """How many tiles of rows a pass should hold, where an expert has so many on average.

    Under skewed routing some have several times that, and each further pass costs nearly as much.
    """
    return 1 if rows_each <= TILE_ROWS / 4 else 2 if rows_each <= 2 * TILE_ROWS else 4


@operation
def product(
    group: Group,
    x: list[Tensor],
    matrices: list[Tensor],
    dtype: torch.dtype,
    *,
    offsets: list[Tensor] | None = None,
    x_scales: list[Tensor] | None = None,
    row_weights: list[Tensor] | None = None,
    scales: list[Tensor] | None = None,
    bias: list[Tensor] | None = None,
    activation: Sequence[float] = (),
    tiles: int = 1,
    out: list[Tensor] | None = None,
    kernel: Kernel | None = None,
) -> Work:
    """Rows `offsets[e]` to `offsets[e + 1]` times `matrices[e].T`; the other rows are not touched.

    Without `offsets` there is one matrix, for all rows. The layer has checked the tensors.
    """
    outputs = matrices[0].shape[-2] // (1 + (Activation(*activation).gating != Gating.UNGATED))  # type: ignore[arg-type]
    out = out or [own.new_empty((len(own), outputs), dtype=dtype) for own in x]
    reads = {"x": x, "x_scales": x_scales, "row_weights": row_weights, "offsets": offsets}
    reads |= {"matrices": matrices, "scales": scales, "bias": bias}
    options = {"activation": tuple(activation), "tiles": tiles, "kernel": kernel}
    return Work(_launch, reads, {"out": out}, out, in_place=None, **options)  # type: ignore[arg-type]


def _launch(
    group: Group, named: Named, activation: tuple[float, ...], tiles: int, kernel: Kernel | None
) -> None:
    function, gating, limit, slope = Activation(*activation)  # type: ignore[arg-type]
    aligned = {
        name: [own.clone() if own.data_ptr() % 16 else own for own in named[name]]
        for name in ("x", "matrices")
    }
    x, matrices, out = (named[name][0] for name in ("x", "matrices", "out"))
    rows = [len(own) for own in named["x"]]
    experts = [len(own) if named["offsets"] else 1 for own in named["matrices"]]
    # The grid follows a power of two, so that few plans are kept.
    sizes = x.shape[1], out.shape[1], max(experts), 1 << max(max(rows) - 1, 0).bit_length()
    problem = _Problem(x.dtype, matrices.dtype, out.dtype, *sizes, tiles, function, gating)
    planned(group, _choose, problem, kernel).launch(
        **{**named, **aligned}, rows=rows, experts=experts, limit=limit, slope=slope
    )


def _choose(share: Share, problem: _Problem) -> Config:
    budget, width = share.budget, 16 if problem.gating == Gating.UNGATED else 8
    split, teams, depth = _teams(problem, budget.threads // 32)
    threads = 32 * split * teams
    busy = min(problem.experts, problem.rows)
    passes = busy + (problem.rows - busy) // (problem.tiles * TILE_ROWS)
    items = passes * ceil_div(problem.outputs, width * teams)
    # No block waits for another, so a rank may fill a GPU that it shares.
    filling = budget.multiprocessors * min(share.ranks, 8) * max(budget.threads // threads, 1)
    # With long lines a second wave of blocks evens out the multiprocessors.
    filling *= 2 if problem.inputs * problem.matrices.itemsize > 4096 else 1
    halves = [each for each in (problem.x, problem.matrices) if each.itemsize == 2]
    defines: dict[str, Define] = {"X": problem.x, "W": problem.matrices, "O": problem.out}
    defines |= {"T": next(iter(halves), torch.float16), "TILES": problem.tiles, "IN_FLIGHT": depth}
    constants = {
        name: getattr(problem, name) for name in ("inputs", "outputs", "function", "gating")
    }
    return Config(
        "moe_product",
        f"{split} warps share a line",
        max(min(items, filling), 1),
        threads,
        defines=defines | {"WB_THREADS": 512, "WB_RESIDENT": 1},
        constants=constants | {"split": split, "teams": teams},
        shared_bytes=2 * 16 * problem.tiles * threads * (split > 1) + 8 * (problem.experts + 1),
    )


def _teams(problem: _Problem, most_warps: int) -> tuple[int, int, int]:
    """The warps of a team, the teams of a block, and the packs of a line that a lane has in flight.

    The rules come from a sweep on an H200, over three models' shapes at 1 and 8 ranks.
    """
    line_bytes = problem.inputs * problem.matrices.itemsize
    if problem.experts == 1 and problem.outputs <= 1024:  # a router has too few lines for a GPU
        rounds = ceil_div(line_bytes, 64 * 4)
        return ceil_div(rounds, ceil_div(rounds, most_warps)), 1, 4
    # A team's barrier costs more than it saves where each warp would have little to read, and
    # scales and further tiles take the registers that more packs would need.
    is_single = problem.tiles == 1
    if problem.matrices.itemsize == 1:
        split = 4 if line_bytes >= (2048 if is_single else 4096) else 1
        depth = 8 if is_single and line_bytes >= 4096 else 4
    elif line_bytes > 4096 or (is_single and line_bytes == 4096):
        split, depth = 4, 8 if problem.tiles <= 2 else 4
    else:
        split, depth = 2, 4
    warps = min(4, most_warps)
    return min(split, warps), max(warps // split, 1), depth
