"""Grids and workspaces of the Helix kernels (kernels/collectives/helix/).

The rules come from a sweep on an H200 (bf16, dimension 512, 2 to 8 ranks sharing it).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from workbench.collectives.helix.fields import Layout
from workbench.runtime.backend.interface import FLAG_COUNT
from workbench.runtime.errors import NotForThisKernel, ResourceExhausted
from workbench.runtime.jit.builtin import enum_in, words_of
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div, dtype_name

STATS_KINDS = words_of(enum_in("collectives/helix/helix_softmax.cuh", "StatsKind"))
Tiling = enum_in("collectives/helix/helix_trade.cuh", "Tiling")
MAX_PACKS = 2**28  # for a peer; the kernels count their words in 32 bits
WORKSPACES = {"sentinel": 10 << 20, "staging": 19 << 20}  # the most bytes of each
_DEPTH = 4  # kernels/collectives/helix/helix_trade.cuh
_STREAMED_BYTES = 48 << 10  # of input, for a multiprocessor
_THREADS = 512
_DIRECT_PACKS_A_THREAD = 2
EXCHANGE_KERNELS = ("helix_small", "helix_exchange", "helix_direct")


class Problem(NamedTuple):
    layout: Layout
    dtype: torch.dtype
    stats: Any  # how many words a row has, for an exchange; their kind, for a merge
    channels: int = 0
    place: "Place | None" = None
    kernel: str | None = None  # if the caller has chosen

    @property
    def numbers(self) -> dict[str, int]:
        return {"inner": max(math.prod(self.layout.inner), 1), "entries": self.layout.entries}

    @property
    def constants(self) -> dict[str, int]:
        return {"nested": self.layout.nested, "row_packs": self.layout.dim // 8}


class Place(NamedTuple):
    """Where a registered output lies on every rank."""

    registration: int
    offset: int
    strides: tuple[int, int, int]


class Tiles(NamedTuple):
    channels: int
    lanes: int  # a block's threads for each rank
    depth: int
    stats_lanes: int
    steps: int
    single: bool


def _lanes(share: Share, threads: int) -> int:
    """Whole warps, or whole sectors of 32 bytes, where there are that many."""
    lanes = max(min(threads, share.budget.threads) // share.ranks, 1)
    return lanes - lanes % next(unit for unit in (32, 2, 1) if unit <= lanes)


def workspace_size(share: Share, name: str) -> int:
    """Two halves of two areas, for two blocks on a multiprocessor with the fullest tiles."""
    budget = share.budget
    threads = 2 * budget.multiprocessors * max(budget.threads, share.ranks)
    return min(ceil_div(2 * 2 * threads * (_DEPTH + 1) * 16, 1024) * 1024, WORKSPACES[name])


def max_channels(share: Share) -> int:
    """Two blocks on a multiprocessor, while the staging buffer holds their narrowest tiles."""
    held = WORKSPACES["staging"] // (2 * 2 * 2 * _THREADS * 16)
    return min(2 * share.budget.multiprocessors, held, FLAG_COUNT // share.ranks)


def _tile(share: Share, packs: int, channels: int, stats_lanes: Callable[[int], int]) -> Tiles:
    """`stats_lanes(n)` is how many packs of statistics go with a tile of n packs of outputs."""
    if packs > MAX_PACKS:
        raise ResourceExhausted(
            f"partial_o has {16 * packs} bytes for each rank, and the limit is {16 * MAX_PACKS}."
        )
    multiprocessors, widest = share.budget.multiprocessors, _lanes(share, _THREADS)
    most = channels or max_channels(share)

    def fits(tiles: Tiles) -> bool:
        a_source = tiles.lanes * tiles.depth
        a_source += min(ceil_div(tiles.stats_lanes, 8) * 8, tiles.lanes)
        nbytes = 2 * 2 * tiles.channels * share.ranks * a_source * 16
        room = workspace_size(share, "sentinel" if tiles.single else "staging")
        return tiles.stats_lanes <= tiles.lanes and nbytes <= room

    # One step, with as little as can be for each thread. A block a multiprocessor leaves room for
    # the next launch to start early, and few wide blocks start sooner than many narrow ones.
    narrowest = min(max(_lanes(share, 128), 32), widest)
    shapes = [(lanes, 1, 1) for lanes in (narrowest, 2 * narrowest) if lanes < widest]
    for lanes, depth, blocks in [*shapes, (widest, 1, 1), (widest, 2, 1), (widest, 2, 2)]:
        count = max(ceil_div(packs, lanes * depth), 1)
        tiles = Tiles(channels or count, lanes, depth, stats_lanes(lanes * depth), 1, True)
        if count <= (channels or min(blocks * multiprocessors, most)) and fits(tiles):
            return tiles

    for depth in range(_DEPTH, 0, -1):
        count = ceil_div(packs, widest * depth)
        steps = max(ceil_div(count, most), 1)
        used = channels or max(ceil_div(count, steps), 1)
        tiles = Tiles(used, widest, depth, stats_lanes(widest * depth), steps, False)
        if fits(tiles):
            return tiles
    raise AssertionError("tiles of depth 1 always fit")


def _communicating(share: Share, problem: Problem, config: Config, single: bool) -> Config:
    """With what all the kernels that trade rows have in common."""
    layout, name = problem.layout, "sentinel" if single else "staging"
    size = f"{layout.entries} entries of {layout.dim} {dtype_name(problem.dtype)}"
    return replace(
        config,
        constants={**problem.constants, **config.constants},
        numbers={**problem.numbers, **config.numbers},
        list_words=9 if config.kernel == "helix_reduce" else 12,
        workspace=name,
        workspace_bytes=workspace_size(share, name),
        details=f"{size} {config.details}, {config.kernel}",
    )


def _is_streamed(share: Share, packs: int) -> bool:
    """With `packs` for each rank."""
    return 16 * packs * share.ranks >= _STREAMED_BYTES * share.budget.multiprocessors


def _tiled(share: Share, name: str, tiles: Tiles, details: str) -> Config:
    if tiles.single:
        rule = "one Lamport step holds it"
        tiling = Tiling.SMALL if tiles.channels <= share.budget.multiprocessors else Tiling.SINGLE
    else:
        rule = f"it takes {tiles.steps} fenced steps"
        packs = tiles.steps * tiles.channels * tiles.lanes * tiles.depth
        tiling = Tiling.STREAMED if _is_streamed(share, packs) else Tiling.STEPS
    constants = {"lanes": tiles.lanes, "depth": tiles.depth, "tiling": tiling}
    grid = tiles.channels, tiles.lanes * share.ranks
    return Config(
        name, rule, *grid, constants=constants, numbers={"steps": tiles.steps}, details=details
    )


def _small_grid(share: Share, packs: int) -> tuple[int, int] | None:
    """Blocks and threads for a thread a pack, if that leaves room for the next launch."""
    budget = share.budget
    for threads in (min(each, budget.threads) for each in (128, 256)):
        blocks = max(ceil_div(packs, threads), 1) * share.ranks
        room = budget.multiprocessors * budget.threads
        if blocks <= 2 * budget.multiprocessors and blocks * threads <= room:
            return blocks, threads
    return None


def choose_exchange(share: Share, problem: Problem) -> Config:
    layout, _, stats_words, channels, place, asked = problem
    if channels == 0:
        tuned = share.tuned("helix_all_to_all", layout.entries, dim=layout.dim, stats=stats_words)
        channels = int(tuned.get("channels", 0))
    row_packs, stats_packs = layout.dim // 8, ceil_div(stats_words, 4)
    lanes, packs = _lanes(share, _THREADS), layout.entries * row_packs
    small = not channels and _small_grid(share, layout.entries * (row_packs + stats_packs))
    stats_bytes = 2 * 16 * share.ranks * layout.entries * stats_packs
    direct = place and stats_bytes <= workspace_size(share, "staging") and packs <= MAX_PACKS
    # A smaller call is over before a handshake and a fence would be.
    large = packs > _DIRECT_PACKS_A_THREAD * share.budget.multiprocessors * lanes
    name = asked or (
        "helix_small" if small else "helix_direct" if direct and large else "helix_exchange"
    )
    if not {"helix_small": small, "helix_direct": direct}.get(name, True):
        raise NotForThisKernel(f"{name} cannot make this call; helix_exchange would.")
    details, constants = f"and {stats_words} statistics", {"stats_words": stats_words}
    if small and name == "helix_small":
        config = Config(
            name, "a thread for each pack fits", *small, constants=constants, details=details
        )
        return _communicating(share, problem, config, single=True)
    if place and name == "helix_direct":
        count = max(ceil_div(packs, _DEPTH * lanes), 1)
        blocks = channels or ceil_div(count, ceil_div(count, max_channels(share)))
        config = Config(
            name,
            "its output is registered",
            blocks,
            lanes * share.ranks,
            constants=constants | {"lanes": lanes, "streamed": _is_streamed(share, packs)},
            numbers={"o_offset": place.offset},
            details=f"{details}, into {place}",
        )
        return _communicating(share, problem, config, single=False)
    longer = max(row_packs, stats_packs)  # tiles are counted for the field with longer rows
    tiles = _tile(
        share, layout.entries * longer, channels, lambda tile: ceil_div(tile * stats_packs, longer)
    )
    config = _tiled(share, name, tiles, details)
    numbers = {**config.numbers, "stats_lanes": tiles.stats_lanes}
    config = replace(config, constants={**config.constants, **constants}, numbers=numbers)
    return _communicating(share, problem, config, tiles.single)


def _unit_words(words: int, threads: int) -> int:
    """The widest unit that leaves no thread idle."""
    return next((unit for unit in (4, 2) if unit * threads <= words), 1)


def choose_reduce(share: Share, problem: Problem) -> Config:
    row = problem.layout.dim // 8

    def entries_touched(tile: int) -> int:
        """At most; a tile starts at a multiple of this common divisor within its row."""
        return (row - math.gcd(row, tile) + tile - 1) // row + 1

    tiles = _tile(share, problem.layout.entries * row, 0, entries_touched)
    config = _tiled(share, "helix_reduce", tiles, f"with {problem.stats}")
    tile, kind = tiles.lanes * tiles.depth, STATS_KINDS.index(problem.stats)
    constants = {**config.constants, "stats_lanes": tiles.stats_lanes, "kind": kind}
    constants["words"] = _unit_words(4 * tile, config.threads)
    nbytes = share.ranks * (16 * tile + 8 * tiles.stats_lanes)
    config = replace(config, defines={"T": problem.dtype}, constants=constants, shared_bytes=nbytes)
    return _communicating(share, problem, config, tiles.single)


def choose_merge(share: Share, problem: Problem) -> Config:
    layout, budget = problem.layout, share.budget
    if (words := layout.entries * layout.dim // 2) > 4 * MAX_PACKS:
        raise ResourceExhausted(f"o has {4 * words} bytes a shard; the limit is {16 * MAX_PACKS}.")
    threads = min(256, budget.threads)
    unit = _unit_words(words, threads * budget.multiprocessors)
    constants = {"shards": layout.ranks, "kind": STATS_KINDS.index(problem.stats), "words": unit}
    blocks = max(min(ceil_div(words, unit * threads), 16 * budget.multiprocessors), 1)
    rule, constants = f"a thread merges {4 * unit} bytes", constants | problem.constants
    defines = {"T": problem.dtype}
    return Config(
        "helix_merge", rule, blocks, threads, 1, defines, constants, problem.numbers, list_words=9
    )
