"""Grids and workspaces of the Helix kernels (kernels/collectives/helix_*).

The rules come from a sweep on an H200 (bf16, dimension 512, 2 to 8 ranks sharing it).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from workbench.collectives.helix_fields import Layout
from workbench.runtime.backend import FLAG_COUNT, Variant
from workbench.runtime.errors import NotForThisKernel, ResourceExhausted
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel, builtin_or_edit, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import ceil_div, dtype_name

STATS_KINDS = ("max_sum", "lse", "lse2")  # as kernels/collectives/helix_softmax.cuh numbers them
MAX_PACKS = 2**28  # for a peer; the kernels count their words in 32 bits
_MOST_BYTES = {"sentinel": 10 << 20, "staging": 19 << 20}
_DEPTH = 4  # kernels/collectives/helix_trade.cuh
_SMALL, _SINGLE, _STEPS, _STREAMED = range(4)  # the same
_STREAMED_BYTES = 48 << 10  # of input, for a multiprocessor
_THREADS = 512
_DIRECT_PACKS_A_THREAD = 2
EXCHANGE_KERNELS = ("helix_small", "helix_exchange", "helix_direct")


class Planned(NamedTuple):
    plan: Plan
    arguments: tuple[Any, ...]  # those after the strides
    direct: bool = False


class Place(NamedTuple):
    """Where a registered output lies on every rank."""

    registration: int
    offset: int
    strides: tuple[int, int, int]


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
    return min(ceil_div(2 * 2 * threads * (_DEPTH + 1) * 16, 1024) * 1024, _MOST_BYTES[name])


def workspace_bytes(group: Group) -> int:
    return sum(_workspace(group, name) for name in _MOST_BYTES)


def max_channels(group: Group) -> int:
    """Two blocks on a multiprocessor, while the staging buffer holds their narrowest tiles."""
    held = _MOST_BYTES["staging"] // (2 * 2 * 2 * _THREADS * 16)
    return min(2 * group.budget().multiprocessors, held, FLAG_COUNT // group.size)


def _tile(group: Group, packs: int, channels: int, stats_lanes: Callable[[int], int]) -> Tiling:
    """`stats_lanes(n)` is how many packs of statistics go with a tile of n packs of outputs."""
    if packs > MAX_PACKS:
        raise ResourceExhausted(
            f"partial_o has {16 * packs} bytes for each rank, and the limit is {16 * MAX_PACKS}."
        )
    multiprocessors, widest = group.budget().multiprocessors, _lanes(group, _THREADS)
    most = channels or max_channels(group)

    def fits(tiling: Tiling) -> bool:
        a_source = tiling.lanes * tiling.depth
        a_source += min(ceil_div(tiling.stats_lanes, 8) * 8, tiling.lanes)
        nbytes = 2 * 2 * tiling.channels * group.size * a_source * 16
        room = _workspace(group, "sentinel" if tiling.single else "staging")
        return tiling.stats_lanes <= tiling.lanes and nbytes <= room

    # One step, with as little as can be for each thread. A block a multiprocessor leaves room for
    # the next launch to start early, and few wide blocks start sooner than many narrow ones.
    narrowest = min(max(_lanes(group, 128), 32), widest)
    shapes = [(lanes, 1, 1) for lanes in (narrowest, 2 * narrowest) if lanes < widest]
    for lanes, depth, blocks in [*shapes, (widest, 1, 1), (widest, 2, 1), (widest, 2, 2)]:
        tiles = max(ceil_div(packs, lanes * depth), 1)
        tiling = Tiling(channels or tiles, lanes, depth, stats_lanes(lanes * depth), 1, True)
        if tiles <= (channels or min(blocks * multiprocessors, most)) and fits(tiling):
            return tiling

    for depth in range(_DEPTH, 0, -1):
        tiles = ceil_div(packs, widest * depth)
        steps = max(ceil_div(tiles, most), 1)
        used = channels or max(ceil_div(tiles, steps), 1)
        tiling = Tiling(used, widest, depth, stats_lanes(widest * depth), steps, False)
        if fits(tiling):
            return tiling
    raise AssertionError("tiles of depth 1 always fit")


def _plan(
    kernel: Kernel, group: Group, variant: Variant, blocks: int, single: bool, details: str
) -> Plan:
    for name in _MOST_BYTES:  # both now, so that a call of any size can be captured after this
        group.workspace(name, _workspace(group, name))
    name = "sentinel" if single else "staging"
    return kernel.plan(
        group,
        variant,
        blocks,
        workspace_bytes=_workspace(group, name),
        workspace_name=name,
        operation="helix_reduce" if kernel.name == "helix_reduce" else "helix_all_to_all",
        details=f"{details}, {kernel.name}",
    )


def _rows(layout: Layout) -> dict[str, int]:
    return {"nested": layout.nested, "row_packs": layout.dim // 8}


def _is_streamed(group: Group, packs: int) -> bool:
    """With `packs` for each rank."""
    return 16 * packs * group.size >= _STREAMED_BYTES * group.budget().multiprocessors


def _tiles(group: Group, tiling: Tiling) -> dict[str, int]:
    if tiling.single:
        pace = _SMALL if tiling.channels <= group.budget().multiprocessors else _SINGLE
    else:
        packs = tiling.steps * tiling.channels * tiling.lanes * tiling.depth
        pace = _STREAMED if _is_streamed(group, packs) else _STEPS
    return {"lanes": tiling.lanes, "depth": tiling.depth, "pace": pace}


def _small_grid(group: Group, packs: int) -> tuple[int, int] | None:
    """Blocks and threads for a thread a pack, if that leaves room for the next launch."""
    budget = group.budget()
    for threads in (min(each, budget.threads) for each in (128, 256)):
        blocks = max(ceil_div(packs, threads), 1) * group.size
        room = budget.multiprocessors * budget.threads
        if blocks <= 2 * budget.multiprocessors and blocks * threads <= room:
            return blocks, threads
    return None


def _inner(layout: Layout) -> int:
    return max(math.prod(layout.inner), 1)


def plan_exchange(
    group: Group,
    layout: Layout,
    dtype: torch.dtype,
    stats_words: int,
    channels: int,
    place: Place | None,
    edited: Kernel | None,
) -> Planned:
    if channels == 0:
        shape = {"dim": layout.dim, "stats": stats_words}
        tuned = group.world.tuning.choose(group, "helix_all_to_all", layout.entries, **shape)
        channels = int(tuned.get("channels", 0))
    stats_packs, sizes = ceil_div(stats_words, 4), (_inner(layout), layout.entries)
    small = not channels and _small_grid(group, layout.entries * (layout.dim // 8 + stats_packs))
    stats_bytes = 2 * 16 * group.size * layout.entries * stats_packs
    packs = layout.entries * layout.dim // 8
    can_be_direct = place and stats_bytes <= _workspace(group, "staging") and packs <= MAX_PACKS
    # A smaller call is over before a greeting and a fence would be.
    large = packs > _DIRECT_PACKS_A_THREAD * group.budget().multiprocessors * _lanes(
        group, _THREADS
    )
    name = (
        "helix_small" if small else "helix_direct" if can_be_direct and large else "helix_exchange"
    )
    if edited is not None:
        name = require_edit_of(edited, EXCHANGE_KERNELS)
        if not {"helix_small": small, "helix_direct": can_be_direct}.get(name, True):
            raise NotForThisKernel(f"{name} cannot make this call; helix_exchange would.")
    kernel = edited or Kernel.builtin(name)
    details = f"{layout.entries} entries of {layout.dim} {dtype_name(dtype)}"
    details += f" and {stats_words} statistics"
    if small and name == "helix_small":
        constants = _rows(layout) | {"stats_words": stats_words}
        variant = kernel.variant(group, small[1], constants=constants, list_words=12)
        plan = _plan(kernel, group, variant, small[0], True, details)
        return Planned(plan, (*sizes, *constants.values()))
    if place and name == "helix_direct":
        lanes = _lanes(group, _THREADS)
        tiles = max(ceil_div(packs, _DEPTH * lanes), 1)
        blocks = channels or ceil_div(tiles, ceil_div(tiles, max_channels(group)))
        constants = _rows(layout) | {"lanes": lanes, "stats_words": stats_words}
        constants["streamed"] = _is_streamed(group, packs)
        variant = kernel.variant(group, lanes * group.size, constants=constants, list_words=12)
        plan = _plan(kernel, group, variant, blocks, False, f"{details}, into {place}")
        return Planned(plan, (*sizes, place.offset, *constants.values()), direct=True)

    longer = max(layout.dim // 8, stats_packs)  # tiles are counted for the field with longer rows
    tiling = _tile(
        group, layout.entries * longer, channels, lambda tile: ceil_div(tile * stats_packs, longer)
    )
    constants = _rows(layout) | _tiles(group, tiling) | {"stats_words": stats_words}
    variant = kernel.variant(group, tiling.lanes * group.size, constants=constants, list_words=12)
    plan = _plan(kernel, group, variant, tiling.channels, tiling.single, details)
    return Planned(plan, (*sizes, tiling.stats_lanes, tiling.steps, *constants.values()))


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
    tile, threads = tiling.lanes * tiling.depth, tiling.lanes * group.size
    constants = _rows(layout) | _tiles(group, tiling) | {"stats_lanes": tiling.stats_lanes}
    constants |= {"kind": STATS_KINDS.index(kind), "words": _unit_words(4 * tile, threads)}
    kernel = builtin_or_edit("helix_reduce", edited)
    shared_bytes = group.size * (16 * tile + 8 * tiling.stats_lanes)
    variant = kernel.variant(group, threads, 1, {"T": dtype}, constants, shared_bytes, 9)
    details = f"{layout.entries} entries of {layout.dim} {dtype_name(dtype)} with {kind}"
    plan = _plan(kernel, group, variant, tiling.channels, tiling.single, details)
    return Planned(plan, (_inner(layout), layout.entries, tiling.steps, *constants.values()))


def plan_merge(group: Group, layout: Layout, dtype: torch.dtype, kind: str) -> Planned:
    kernel, budget = Kernel.builtin("helix_merge"), group.budget()
    if (words := layout.entries * layout.dim // 2) > 4 * MAX_PACKS:
        raise ResourceExhausted(f"o has {4 * words} bytes a shard; the limit is {16 * MAX_PACKS}.")
    threads = min(256, budget.threads)
    constants = _rows(layout) | {"shards": layout.ranks, "kind": STATS_KINDS.index(kind)}
    constants["words"] = _unit_words(words, threads * budget.multiprocessors)
    blocks = min(ceil_div(words, constants["words"] * threads), 16 * budget.multiprocessors)
    variant = kernel.variant(group, threads, 1, {"T": dtype}, constants, list_words=9)
    plan = kernel.plan(group, variant, max(blocks, 1))
    return Planned(plan, (_inner(layout), layout.entries, *constants.values()))
