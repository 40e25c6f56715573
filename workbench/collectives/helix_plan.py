"""Grids and workspaces of the Helix kernels (kernels/collectives/helix_trade.cuh)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from workbench.collectives.helix_fields import Layout
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import ceil_div, dtype_name

STATS_KINDS = ("max_sum", "lse", "lse2")  # as kernels/collectives/helix_softmax.cuh numbers them
MAX_PACKS = 2**28  # for a peer; the kernels count their words in 32 bits
_MOST_BYTES = {"sentinel": 10 << 20, "staging": 19 << 20}
_FLAGS = 32768  # kernels/device/call.cuh
DEPTH = 4
SINGLE_DEPTH = 4
SINGLE_ROOM = 1
LEAST_THREADS = 128
STEP_THREADS = 512
STEP_DEPTH = 4


class Planned(NamedTuple):
    plan: Plan
    arguments: tuple[Any, ...]  # those after the strides


class Tiling(NamedTuple):
    channels: int
    lanes: int  # a block's threads for each rank
    depth: int
    stats_lanes: int
    steps: int
    single: bool


def _lanes(group: Group, threads: int) -> int:
    """Whole warps, or whole sectors of 32 bytes, where there are that many."""
    lanes = max(min(threads, group.budget().threads) // group.size, 1)
    return lanes - lanes % next(unit for unit in (32, 2, 1) if unit <= lanes)


def _workspace(group: Group, name: str) -> int:
    """Two halves of two areas, for two blocks on a multiprocessor with the fullest tiles."""
    budget = group.budget()
    threads = 2 * budget.multiprocessors * max(budget.threads, group.size)
    return min(ceil_div(2 * 2 * threads * (DEPTH + 1) * 16, 1024) * 1024, _MOST_BYTES[name])


def workspace_bytes(group: Group) -> int:
    return sum(_workspace(group, name) for name in _MOST_BYTES)


def max_channels(group: Group) -> int:
    """Two blocks on a multiprocessor, while the staging buffer holds their narrowest tiles."""
    held = _MOST_BYTES["staging"] // (2 * 2 * 2 * 512 * 16)
    return min(2 * group.budget().multiprocessors, held, _FLAGS // group.size)


def _tile(group: Group, packs: int, channels: int, stats_lanes: Callable[[int], int]) -> Tiling:
    """`stats_lanes(n)` is how many packs of statistics go with a tile of n packs of outputs."""
    if packs > MAX_PACKS:
        raise ResourceExhausted(
            f"partial_o has {16 * packs} bytes for each rank, and the limit is {16 * MAX_PACKS}."
        )
    multiprocessors, widest = group.budget().multiprocessors, _lanes(group, 512)

    def fits(tiling: Tiling) -> bool:
        a_source = tiling.lanes * tiling.depth + tiling.stats_lanes
        nbytes = 2 * 2 * tiling.channels * group.size * a_source * 16
        room = _workspace(group, "sentinel" if tiling.single else "staging")
        return tiling.stats_lanes <= tiling.lanes and nbytes <= room

    # One step, with as little as can be for each thread. Half of the room is left for the next
    # launch to start early. Few wide blocks start sooner than many narrow ones.
    narrowest = min(max(_lanes(group, LEAST_THREADS), 32), widest)
    shapes = [(lanes, 1) for lanes in (narrowest, 2 * narrowest) if lanes < widest]
    for lanes, depth in [
        *shapes,
        *((widest, depth) for depth in (1, 2, 4) if depth <= SINGLE_DEPTH),
    ]:
        tiles = max(ceil_div(packs, lanes * depth), 1)
        tiling = Tiling(channels or tiles, lanes, depth, stats_lanes(lanes * depth), 1, True)
        if tiles <= (channels or multiprocessors * SINGLE_ROOM) and fits(tiling):
            return tiling

    most = channels or max_channels(group) * (512 // STEP_THREADS)
    lanes = _lanes(group, STEP_THREADS)
    for depth in range(STEP_DEPTH, 0, -1):
        tiles = ceil_div(packs, lanes * depth)
        steps = max(ceil_div(tiles, most), 1)
        used = channels or max(ceil_div(tiles, steps), 1)
        tiling = Tiling(used, lanes, depth, stats_lanes(lanes * depth), steps, False)
        if fits(tiling):
            return tiling
    raise AssertionError("tiles of depth 1 always fit")


def _plan(
    name: str,
    edited: Kernel | None,
    group: Group,
    layout: Layout,
    tiling: Tiling,
    more: dict[str, int],
    details: str,
    **variant: Any,
) -> tuple[Plan, dict[str, int]]:
    if edited is not None:
        require_edit_of(edited, (name,))
    kernel = edited or Kernel.builtin(name)
    constants = {"nested": layout.nested, "row_packs": layout.dim // 8}
    constants |= {"lanes": tiling.lanes, "depth": tiling.depth, "single": tiling.single, **more}
    for each in _MOST_BYTES:  # both now, so that a call of any size can be captured after this
        group.workspace(each, _workspace(group, each))
    workspace = "sentinel" if tiling.single else "staging"
    plan = kernel.plan(
        group,
        kernel.variant(group, tiling.lanes * group.size, constants=constants, **variant),
        tiling.channels,
        workspace_bytes=_workspace(group, workspace),
        workspace_name=workspace,
        operation="helix_all_to_all" if name == "helix_exchange" else name,
        details=f"{layout.entries} entries of {layout.dim} {details}",
    )
    return plan, constants


def _inner(layout: Layout) -> int:
    return max(math.prod(layout.inner), 1)


def plan_exchange(
    group: Group,
    layout: Layout,
    dtype: torch.dtype,
    stats_words: int,
    channels: int,
    edited: Kernel | None,
) -> Planned:
    # Tiles are counted for the field with the longer rows.
    stats_packs = ceil_div(stats_words, 4)
    longer = max(layout.dim // 8, stats_packs)
    tiling = _tile(
        group, layout.entries * longer, channels, lambda tile: ceil_div(tile * stats_packs, longer)
    )
    details = f"{dtype_name(dtype)} and {stats_words} statistics"
    more = {"stats_words": stats_words}
    plan, constants = _plan(
        "helix_exchange", edited, group, layout, tiling, more, details, list_words=12
    )
    sizes = _inner(layout), layout.entries, tiling.stats_lanes, tiling.steps
    return Planned(plan, (*sizes, *constants.values()))


def _unit_words(words: int, threads: int) -> int:
    """The widest unit that leaves no thread idle."""
    return next((unit for unit in (4, 2) if unit * threads <= words), 1)


def plan_reduce(
    group: Group, layout: Layout, dtype: torch.dtype, kind: str, edited: Kernel | None
) -> Planned:
    row = layout.dim // 8

    def entries_touched(tile: int) -> int:
        """At most; a tile starts at a multiple of this common divisor within its row."""
        return (row - math.gcd(row, tile) + tile - 1) // row + 1

    tiling = _tile(group, layout.entries * row, 0, entries_touched)
    tile = tiling.lanes * tiling.depth
    more = {"stats_lanes": tiling.stats_lanes, "kind": STATS_KINDS.index(kind)}
    more["words"] = _unit_words(4 * tile, tiling.lanes * group.size)
    plan, constants = _plan(
        *("helix_reduce", edited, group, layout, tiling, more, f"{dtype_name(dtype)} with {kind}"),
        defines={"T": dtype},
        shared_bytes=group.size * (16 * tile + 8 * tiling.stats_lanes),
        list_words=9,
    )
    return Planned(plan, (_inner(layout), layout.entries, tiling.steps, *constants.values()))


def plan_merge(group: Group, layout: Layout, dtype: torch.dtype, kind: str) -> Planned:
    kernel, budget = Kernel.builtin("helix_merge"), group.budget()
    if (words := layout.entries * layout.dim // 2) > 4 * MAX_PACKS:
        raise ResourceExhausted(f"o has {4 * words} bytes a shard; the limit is {16 * MAX_PACKS}.")
    threads = min(256, budget.threads)
    constants = {"nested": layout.nested, "row_packs": layout.dim // 8, "shards": layout.ranks}
    constants["kind"] = STATS_KINDS.index(kind)
    constants["words"] = _unit_words(words, threads * budget.multiprocessors)
    blocks = min(ceil_div(words, constants["words"] * threads), 16 * budget.multiprocessors)
    variant = kernel.variant(group, threads, 1, {"T": dtype}, constants, list_words=9)
    plan = kernel.plan(group, variant, max(blocks, 1))
    return Planned(plan, (_inner(layout), layout.entries, *constants.values()))
