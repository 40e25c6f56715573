"""Deals rows out to threads, and launches a kernel of kernels/layers/."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import ceil_div

CHUNK, MAX_ITEMS = 8, 4  # kernels/layers/arrays.cuh, as are the types' numbers
_TYPES = (
    *(None, torch.float32, torch.bfloat16, torch.float16),
    *(torch.int8, torch.float8_e4m3fn, torch.bool),
)
_MAX_ROWS = 2**31 - 1
_BLOCK_THREADS = 128  # of a block that has many teams
# The chunks that a thread takes when there is enough work to fill the GPU, as measured on an H200.
BUSY_ITEMS = {"norm": 2, "quantize": 2, "groups": 4, "softmax": 4, "activation": 2, "rope": 2}


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int
    items: int
    strides: bool  # whether blocks come back for more
    team_size: int
    fits: bool


def items_for(group: Group, kernel: str, chunks: int) -> int:
    """A small call is spread over as many threads as it can use, and a large one is not."""
    budget = group.budget()
    busy = chunks > 4 * budget.multiprocessors * budget.threads
    return BUSY_ITEMS[kernel] if busy else 1


def team_grid(group: Group, rows: int, team: int, items: int, fits: bool = True) -> Grid:
    """A team of at least `team` threads for each row."""
    if rows > _MAX_ROWS:
        raise ResourceExhausted(f"A call takes at most {_MAX_ROWS} rows, not {rows}.")
    budget = group.budget()
    threads = team = 32 * ceil_div(team, 32) if team > 32 else 1 << (team - 1).bit_length()
    if team <= 32:
        threads = min(_BLOCK_THREADS, budget.threads, 32 * ceil_div(rows * team, 32))
    blocks = ceil_div(rows, threads // team)
    most = max(budget.multiprocessors * budget.threads**2 // threads, 1)  # hundreds of waves
    return Grid(min(blocks, most), threads, items, blocks > most, team, fits)


def row_grid(group: Group, kernel: str, rows: int, width: int) -> Grid:
    chunks, most = ceil_div(width, CHUNK), group.budget().threads
    items = min(max(items_for(group, kernel, rows * chunks), ceil_div(chunks, most)), MAX_ITEMS)
    team = min(ceil_div(chunks, items), most)
    return team_grid(group, rows, team, min(items, chunks), fits=team * items >= chunks)


def launch(
    group: Group,
    name: str,
    grid: Grid,
    tensors: Mapping[str, Sequence[Tensor] | None],
    constants: Mapping[str, int],
    numbers: Mapping[str, float],
    lengths: Sequence[int],
) -> None:
    """Arguments go by name, and a pointer that is not given is null.

    A GPU compiles a kernel for each set of `constants` and dtypes. Accesses are 16 bytes wide if
    the tensors are aligned, and all `lengths` and offsets in them are whole chunks.
    """
    kernel = Kernel.builtin(name)
    parameters = kernel.parsed.parameters
    arrays = [tensors.get(each.name) for each in parameters if each.type == "void"]
    whole = not any(length % CHUNK for length in lengths) and not any(
        tensor.data_ptr() % 16 for array in arrays for tensor in array or ()
    )
    types = sum(_TYPES.index(x[0].dtype) << 4 * place for place, x in enumerate(arrays) if x)
    fixed = {**constants, "types": types, "whole": whole, "items": grid.items}
    fixed |= {"strides": grid.strides, "team_size": grid.team_size, "fits": grid.fits}

    def plan() -> Plan:
        variant = kernel.variant(group, grid.threads, constants=fixed)
        return kernel.plan(group, variant, grid.blocks)

    arguments = {**tensors, **fixed, **numbers}
    group.planned((name, grid, *fixed.values()), plan).launch(
        *(arguments.get(each.name) for each in parameters)
    )
