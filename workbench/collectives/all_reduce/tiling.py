"""Chooses how a one-shot or two-shot all-reduce is laid over the GPU.

The rules come from a sweep of shapes on an H200 (bf16, hidden 7168, 2 to 8 ranks sharing it).
Elsewhere `wb.tune` may find better among the layouts that this module also lists.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from workbench.collectives.steps import PACK_BYTES
from workbench.runtime.backend.interface import Budget
from workbench.runtime.tensors import ceil_div

# Of a message, for each multiprocessor. From the first on, its tensors push the buffer out of L2.
# From the second, divided by the rank count, a buffer for all of it no longer fits there.
STREAMED_BYTES, STAGED_BYTES = 24 << 10, 320 << 10
CHUNK = 32  # packs that a warp moves at once


@dataclass(frozen=True)
class Layout:
    algorithm: str
    packs: int  # that a thread holds of a tile
    threads: int
    cluster: int
    clusters: int  # at most

    @property
    def tile_packs(self) -> int:
        return self.packs * self.threads * self.cluster


def term_packs(ranks: int, packs: int) -> int:
    """The size of two-shot's first area: whole chunks, for every rank alike."""
    return ceil_div(packs, CHUNK * ranks) * CHUNK * ranks


def workspace_bytes(algorithm: str, ranks: int, packs: int) -> int:
    if algorithm == "oneshot":
        return 2 * PACK_BYTES * ranks * ceil_div(packs, CHUNK) * CHUNK
    return 2 * PACK_BYTES * (term_packs(ranks, packs) + packs)


def staging_bytes(layout: Layout, ranks: int, blocks: int) -> int:
    """Two halves of two steps' terms and sums (kernels/collectives/all_reduce/norm_staged.cu)."""
    chunks = ceil_div(layout.packs * layout.threads // CHUNK, ranks) * ranks
    return 2 * blocks * 4 * chunks * CHUNK * PACK_BYTES


def wants_staging(ranks: int, packs: int, budget: Budget) -> bool:
    """For the fused call. With two ranks it would gain little, and take more hops."""
    return ranks > 2 and packs * PACK_BYTES * min(ranks, 8) >= STAGED_BYTES * budget.multiprocessors


def wants_one_shot(ranks: int, packs: int) -> bool:
    """Until its extra bytes, summed over ranks, cost more than two-shot's extra hop."""
    return packs * PACK_BYTES * (ranks - 1) * (ranks - 2) <= 2 << 20


def is_streamed(packs: int, budget: Budget) -> bool:
    """Whether the tensors would push the buffer out of L2."""
    return packs * PACK_BYTES >= STREAMED_BYTES * budget.multiprocessors


def _whole_warps(threads: int, budget: Budget) -> int:
    return min(ceil_div(threads, CHUNK) * CHUNK, budget.threads)


def for_rows(algorithm: str, ranks: int, rows: int, row_packs: int, budget: Budget) -> Layout:
    blocks, most = budget.multiprocessors, budget.threads
    if algorithm == "staged":  # two blocks on a multiprocessor: one works while the other waits
        cluster = min(ceil_div(row_packs, 2 * most), budget.cluster, blocks)
        each = ceil_div(row_packs, cluster)
        packs = 2 if each > most // 2 else 1
        threads = _whole_warps(ceil_div(each, packs), budget)
        return Layout(algorithm, packs, threads, cluster, 2 * blocks // cluster)
    # A multiprocessor's loads and stores limit a block, so few rows spread over all that there are.
    spread = min(blocks // rows, budget.cluster)
    if row_packs <= 2 * most * spread:
        each = min(max(ceil_div(row_packs, spread), most // (4 if ranks <= 2 else 8)), row_packs)
        packs = ceil_div(each, most)
        threads = _whole_warps(ceil_div(each, packs), budget)
        return Layout(algorithm, packs, threads, ceil_div(row_packs, packs * threads), rows)
    # As few packs a thread as leave room for the next launch to start early.
    half = blocks * most // 2
    packs = next((held for held in (1, 2, 4) if rows * row_packs <= held * half), 0)
    if not packs:  # narrow blocks, while two on a multiprocessor hold all rows
        packs = 4 if rows <= 2 * blocks or ranks <= 2 else 2
        width = most // 2 if packs == 4 else most
    else:
        width = most // 2 if packs > 1 else most
    cluster = min(ceil_div(row_packs, packs * max(width, CHUNK)), budget.cluster, blocks)
    each = ceil_div(row_packs, cluster)
    while packs > 1 and each <= packs * CHUNK // 2:  # short rows would leave packs idle
        packs //= 2
    packs = max(packs, 2) if each > most else packs
    threads = _whole_warps(ceil_div(each, packs), budget)
    return Layout(algorithm, packs, threads, cluster, blocks * min(most // threads, 4) // cluster)


def for_any_batch(algorithm: str, row_packs: int, budget: Budget) -> Layout:
    """A row's squares are added in an order that its packs, threads and cluster fix.

    Here those follow from the row's length, for as long as a rank has a whole multiprocessor.
    """
    packs = 2 if row_packs > budget.threads // 2 else 1
    threads = _whole_warps(ceil_div(row_packs, packs), budget)
    stacked = 2 if algorithm == "staged" else min(budget.threads // threads, 4)
    return Layout(algorithm, packs, threads, 1, stacked * budget.multiprocessors)


def for_flat(algorithm: str, packs: int, budget: Budget) -> Layout:
    """Without the norm a tile is any span of packs, and needs no cluster."""
    each = ceil_div(packs, budget.multiprocessors)
    held = 2 if each > (budget.threads // 2 if algorithm == "twoshot" else budget.threads) else 1
    threads = _whole_warps(max(ceil_div(each, held), 2 * CHUNK), budget)
    return Layout(algorithm, held, threads, 1, budget.multiprocessors)


def layouts_for_rows(algorithm: str, rows: int, row_packs: int, budget: Budget) -> Iterator[Layout]:
    """Those worth timing: a row is one tile, and no warp is idle."""
    narrowest = ceil_div(row_packs, 2 * budget.threads)
    for cluster, packs in product((1, 2, 4, 8), (1, 2, 4)):
        needed = ceil_div(row_packs, cluster * packs)
        # With many rows there is nothing to gain from spreading each.
        spreads = cluster <= 2 * narrowest or cluster * rows <= 4 * budget.multiprocessors
        busy = needed >= CHUNK or cluster * packs == 1
        if spreads and busy and cluster <= budget.cluster and needed <= budget.threads:
            yield from _grids(algorithm, packs, _whole_warps(needed, budget), cluster, budget)


def layouts_for_flat(algorithm: str, packs: int, budget: Budget) -> Iterator[Layout]:
    """Those whose tile is within a factor of 4 of the default's."""
    usual = for_flat(algorithm, packs, budget).tile_packs
    for held, threads in product((1, 2, 4), (64, 128, 256, 512)):
        busy = held == 1 or held * threads <= packs
        if busy and threads <= budget.threads and usual <= 4 * held * threads <= 16 * usual:
            yield from _grids(algorithm, held, threads, 1, budget)


def _grids(
    algorithm: str, packs: int, threads: int, cluster: int, budget: Budget
) -> Iterator[Layout]:
    for stacked in (1, 2, 4):  # blocks on a multiprocessor
        clusters = stacked * budget.multiprocessors // cluster
        if clusters and stacked * threads <= 2 * budget.threads:
            yield Layout(algorithm, packs, threads, cluster, clusters)
