"""Grids and workspaces of the Helix kernels."""

from typing import Any, NamedTuple

import torch

from workbench.collectives.helix_fields import Layout
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import ceil_div, dtype_name

STATS_KINDS = ("max_sum", "lse", "lse2")  # as kernels/collectives/helix_softmax.cuh numbers them
MAX_WORKSPACE_BYTES = 24 << 20
MAX_PACKS = 2**30  # for a peer; the kernels count them in 32 bits
_FLAGS = 32768  # kernels/device/call.cuh
THREADS = 128
# Packs that a thread sends in a lap. Few enough for the buffer to stay in L2.
LAP_PACKS = 16
REDUCE_LAP_PACKS = 32
DEPTH = 4


class Planned(NamedTuple):
    plan: Plan
    arguments: tuple[Any, ...]  # those after the strides


def _exchange_room(group: Group) -> tuple[int, int]:
    """Threads in a block, and the blocks that a rank has room for at the kernel's 64 registers."""
    budget = group.budget()
    in_all = 2 * budget.multiprocessors * budget.threads
    threads = min(THREADS, budget.threads)
    while threads > 32 and in_all < threads * group.size:
        threads //= 2
    return threads, min(in_all // threads, _FLAGS // group.size)


def max_channels(group: Group) -> int:
    return max(_exchange_room(group)[1] // group.size, 1)


def workspace_bytes(group: Group) -> int:
    """Two buffers, each with a lap of data and of escapes for every thread."""
    threads = _exchange_room(group)[0] * max_channels(group) * group.size
    return min(2 * 2 * 16 * LAP_PACKS * threads, MAX_WORKSPACE_BYTES)


def _require_countable(packs: int) -> None:
    if packs > MAX_PACKS:
        raise ResourceExhausted(
            f"partial_o has {16 * packs} bytes for each rank, and the limit is {16 * MAX_PACKS}."
        )


def _kernel(name: str, edited: Kernel | None) -> Kernel:
    if edited is not None:
        require_edit_of(edited, (name,))
    return edited or Kernel.builtin(name)


def _inner(layout: Layout) -> int:
    return max(torch.Size(layout.inner).numel(), 1)


def plan_exchange(
    group: Group,
    layout: Layout,
    dtype: torch.dtype,
    stats_words: int,
    channels: int,
    edited: Kernel | None,
) -> Planned:
    kernel, o_packs = _kernel("helix_exchange", edited), layout.dim // 8
    packs = layout.entries * (o_packs + ceil_div(stats_words, 4))
    _require_countable(packs)
    threads, most = _exchange_room(group)[0], max_channels(group)
    if channels == 0:
        # A pack for each thread while half of the room is left for the next launch to start early.
        channels = max(min(ceil_div(packs, threads), most // 2), 1)
        if packs > channels * threads * DEPTH:
            channels = most
    share = max(ceil_div(packs, channels * 8) * 8, 8)
    nbytes = workspace_bytes(group)
    room = nbytes // (2 * 2 * 16 * channels * group.size)
    lap = min(share, LAP_PACKS * threads, room - room % threads)
    single = share <= threads
    constants = {
        "nested": layout.nested,
        "o_packs": o_packs,
        "stats_words": stats_words,
        "depth": 1 if single else DEPTH,
        "single": single,
    }
    plan = kernel.plan(
        group,
        kernel.variant(group, threads, constants=constants, list_words=12),
        channels * group.size,
        workspace_bytes=nbytes,
        workspace_name="sentinel",
        operation="helix_all_to_all",
        details=f"{layout.entries} entries of {layout.dim} {dtype_name(dtype)} and {stats_words} "
        "statistics",
    )
    sizes = o_packs, stats_words, packs, share, lap, constants["depth"], single
    return Planned(plan, (_inner(layout), layout.nested, *sizes))


def _tasks(layout: Layout, kind: str) -> tuple[int, dict[str, int]]:
    """How many threads' worth of work a merge is, and what both of its kernels are built for."""
    packs = layout.dim // 8
    team = min((32, 16, 8), key=lambda lanes: ceil_div(packs, lanes) * lanes)
    tasks = layout.entries * ceil_div(packs, team) * team
    _require_countable(tasks)
    built_for = {"nested": layout.nested, "packs": packs, "team": team}
    return tasks, built_for | {"kind": STATS_KINDS.index(kind)}


def _merge_arguments(layout: Layout, constants: dict[str, int]) -> tuple[int, ...]:
    sizes = (constants[name] for name in ("packs", "team", "kind"))
    return _inner(layout), layout.nested, layout.entries, *sizes


def _merge_threads(group: Group, tasks: int) -> int:
    """Narrow blocks spread a small call over more multiprocessors."""
    budget, threads = group.budget(), 32
    while threads < min(THREADS, budget.threads) and tasks > threads * budget.multiprocessors:
        threads *= 2
    return threads


def plan_merge(group: Group, layout: Layout, dtype: torch.dtype, kind: str) -> Planned:
    kernel, (tasks, constants) = Kernel.builtin("helix_merge"), _tasks(layout, kind)
    threads, constants["shards"] = _merge_threads(group, tasks), layout.ranks
    budget = group.budget()
    steps = max(ceil_div(tasks, 64 * budget.multiprocessors * budget.threads), 1)
    built_for = constants | ({"steps": 1} if steps == 1 else {})
    variant = kernel.variant(group, threads, 1, {"T": dtype}, built_for, list_words=9)
    plan = kernel.plan(group, variant, max(ceil_div(tasks, steps * threads), 1))
    return Planned(plan, (*_merge_arguments(layout, constants), layout.ranks, steps))


def plan_reduce(
    group: Group, layout: Layout, dtype: torch.dtype, kind: str, edited: Kernel | None
) -> Planned:
    kernel, (tasks, constants) = _kernel("helix_reduce", edited), _tasks(layout, kind)
    budget, threads, nbytes = group.budget(), _merge_threads(group, tasks), workspace_bytes(group)
    step_bytes = 16 * group.size * (threads + threads // 8)  # of a block
    most = budget.multiprocessors * budget.threads * (2 if group.size <= 2 else 1) // threads
    most = max(min(most, nbytes // 2 // step_bytes, _FLAGS // group.size), 1)
    steps = max(ceil_div(tasks, most * threads), 1)
    blocks = max(ceil_div(tasks, steps * threads), 1)
    lap = min(steps, max(REDUCE_LAP_PACKS // group.size, 1), nbytes // 2 // (blocks * step_bytes))
    constants["single"] = steps == 1
    plan = kernel.plan(
        group,
        kernel.variant(group, threads, 1, {"T": dtype}, constants, list_words=9),
        blocks,
        workspace_bytes=nbytes,
        workspace_name="sentinel",
        operation="helix_reduce",
        details=f"{layout.entries} entries of {layout.dim} {dtype_name(dtype)} with {kind}",
    )
    return Planned(plan, (*_merge_arguments(layout, constants), steps, lap, steps == 1))
