"""Deals rows out to threads, and launches a kernel of kernels/layers/."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.runtime.backend.interface import Budget
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.groups.group import Group
from workbench.runtime.jit import builtin
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.launch.plan import Config, Share, planned
from workbench.runtime.tensors import ceil_div

CHUNK, MAX_ITEMS = 8, 4  # kernels/layers/arrays.cuh
Type = enum_in("layers/arrays.cuh", "Type")
_TYPES = {
    torch.float32: Type.FLOAT32,
    torch.bfloat16: Type.BFLOAT16,
    torch.float16: Type.FLOAT16,
    torch.int8: Type.INT8,
    torch.float8_e4m3fn: Type.FP8,
    torch.bool: Type.BOOL,
}
_MAX_ROWS = 2**31 - 1
_BLOCK_THREADS = 128  # of a block that has many teams
# The chunks that a thread takes when there is enough work to fill the GPU, as measured on an H200.
BUSY_ITEMS = {"norm": 2, "quantize": 2, "groups": 4, "softmax": 4, "activation": 2, "rope": 2}


class Grid(NamedTuple):
    blocks: int
    threads: int
    items: int
    strides: bool  # whether blocks come back for more
    team_size: int
    fits: bool


def items_for(budget: Budget, kernel: str, chunks: int) -> int:
    """A small call is spread over as many threads as it can use, and a large one is not."""
    busy = chunks > 4 * budget.multiprocessors * budget.threads
    return BUSY_ITEMS[kernel] if busy else 1


def team_grid(budget: Budget, rows: int, team: int, items: int, fits: bool = True) -> Grid:
    """A team of at least `team` threads for each row."""
    if rows > _MAX_ROWS:
        raise ResourceExhausted(f"A call takes at most {_MAX_ROWS} rows, not {rows}.")
    threads = team = 32 * ceil_div(team, 32) if team > 32 else 1 << (team - 1).bit_length()
    if team <= 32:
        threads = min(_BLOCK_THREADS, budget.threads, 32 * ceil_div(rows * team, 32))
    blocks = ceil_div(rows, threads // team)
    most = max(budget.multiprocessors * budget.threads**2 // threads, 1)  # hundreds of waves
    return Grid(min(blocks, most), threads, items, blocks > most, team, fits)


def row_grid(budget: Budget, kernel: str, rows: int, width: int) -> Grid:
    chunks, most = ceil_div(width, CHUNK), budget.threads
    items = min(max(items_for(budget, kernel, rows * chunks), ceil_div(chunks, most)), MAX_ITEMS)
    team = min(ceil_div(chunks, items), most)
    return team_grid(budget, rows, team, min(items, chunks), fits=team * items >= chunks)


def launch(
    group: Group,
    name: str,
    grid: Grid,
    tensors: Mapping[str, Sequence[Tensor] | None],
    constants: Mapping[str, int],
    numbers: Mapping[str, float],
    lengths: Sequence[int],
) -> None:
    """A pointer that is not among `tensors` is null.

    A GPU compiles a kernel for each set of `constants` and dtypes. Accesses are 16 bytes wide if
    the tensors are aligned, and all `lengths` and offsets in them are whole chunks.
    """
    parameters = builtin.source(name).parameters
    arrays = [tensors.get(each.name) for each in parameters if each.type == "void"]
    whole = not any(length % CHUNK for length in lengths) and not any(
        tensor.data_ptr() % 16 for array in arrays for tensor in array or ()
    )
    types = sum(_TYPES[x[0].dtype] << 4 * place for place, x in enumerate(arrays) if x)
    fixed = *constants.items(), ("types", types), ("whole", whole)
    nulls = {each.name: None for each in parameters if each.is_pointer}
    arguments: dict[str, Any] = {**nulls, **tensors, **numbers}
    planned(group, _choose, (name, grid, fixed)).launch(**arguments)


def _choose(share: Share, problem: tuple[str, Grid, tuple[tuple[str, int], ...]]) -> Config:
    name, grid, constants = problem
    declared = {each.name for each in builtin.source(name).parameters}
    of_grid = {field: value for field, value in grid._asdict().items() if field in declared}
    rule = f"a team of {grid.team_size} threads for a row, and {grid.items} chunks for a thread"
    return Config(name, rule, grid.blocks, grid.threads, constants=dict(constants) | of_grid)
