"""Chooses the launches of an all-reduce of float sums, alone or with the norm.

The rules come from a sweep of shapes on an H200 (bf16, hidden 7168, 2 to 8 ranks sharing it).
Elsewhere `wb.tune` may find better among the layouts that `candidates` lists.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch

from workbench.collectives.steps import PACK_BYTES
from workbench.runtime.backend.interface import Budget
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.groups.group import MAX_WORKSPACE_BYTES
from workbench.runtime.groups.tuning import Configuration
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.jit.source import Define
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div, dtype_name

ALGORITHMS = ("oneshot", "twoshot")
KERNELS = {"oneshot": "oneshot", "twoshot": "twoshot", "staged": "norm_staged"}  # with the norm
Tiling = enum_in("collectives/all_reduce/tiles.cuh", "Tiling")
EpilogueKind = enum_in("collectives/epilogue.cuh", "EpilogueKind")
GROUP_SIZE = int(enum_in("collectives/epilogue.cuh", "ScaleGroup").GROUP_SIZE)
_MOST_STAGED_ELEMENTS, _MOST_STAGED_ROWS = 1 << 27, 1 << 18  # of a launch: steps have 20 bits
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


class Problem(NamedTuple):
    operation: str
    algorithm: str
    elements: int
    hidden: int | None  # None without the norm, when rows mean nothing
    dtype: torch.dtype
    weight_dtype: torch.dtype
    aligned: bool
    epilogue: int = EpilogueKind.NORM  # if there is a norm
    batch_invariant: bool = False

    @property
    def per_pack(self) -> int:
        return PACK_BYTES // self.dtype.itemsize


def tuned(share: Share, problem: Problem) -> Configuration:
    """What `wb.tune` found for `auto`."""
    shape: dict[str, int | str] = {"dtype": dtype_name(problem.dtype)}
    if problem.hidden is not None:
        shape |= {"hidden": problem.hidden, "weight": dtype_name(problem.weight_dtype)}
    return share.tuned(problem.operation, problem.elements // (problem.hidden or 1), **shape)


def choose(share: Share, problem: Problem) -> list[Config]:
    """A launch for each piece: as few as the workspace's bounds allow, of nearly equal size."""
    unit = problem.hidden or problem.per_pack  # pieces end between rows
    units, unit_packs = ceil_div(problem.elements, unit), ceil_div(unit, problem.per_pack)
    found: Any = tuned(share, problem) if problem.algorithm == "auto" else {}
    algorithm, rule = _algorithm(share, problem, found, units * unit_packs)
    most = _most_units(share.ranks, problem, algorithm, unit_packs)
    if most == 0 and units:
        raise ResourceExhausted(
            f"{problem.operation}: one row of {unit} elements does not fit the workspace of "
            f"{algorithm} at {share.ranks} ranks."
        )
    step = ceil_div(units, ceil_div(units, most)) * unit if units else 1
    layout = Layout(**found) if "threads" in found and not problem.batch_invariant else None
    return [
        _fitting(share, problem, algorithm, rule, min(step, problem.elements - start), layout)
        for start in range(0, max(problem.elements, 1), step)
    ]


def _algorithm(share: Share, problem: Problem, found: Any, packs: int) -> tuple[str, str]:
    if found:
        return found["algorithm"], "tuning found it fastest"
    if problem.algorithm != "auto":
        return problem.algorithm, "the call asked for it"
    # Staging has no multicast, and would put more on the wire than two-shot does with it.
    may_stage = problem.hidden is not None and not share.multicast
    if may_stage and wants_staging(share.ranks, packs, share.budget):
        return "staged", "a buffer for the whole message would not stay in L2"
    if wants_one_shot(share.ranks, packs):
        return "oneshot", "its extra bytes cost less than a second hop"
    return "twoshot", "a second hop costs less than one-shot's extra bytes"


def _most_units(ranks: int, problem: Problem, algorithm: str, unit_packs: int) -> int:
    if algorithm == "staged":
        return min(_MOST_STAGED_ELEMENTS // (problem.hidden or 1), _MOST_STAGED_ROWS)
    # Rows are padded to whole packs, which for tiny odd ones is most of the workspace.
    copies = 3 * ranks if algorithm == "oneshot" else 6
    message_bytes = problem.elements * problem.dtype.itemsize
    allowed = min(MAX_WORKSPACE_BYTES, (1 << 19) + copies * message_bytes * 4 // 5)
    slack = workspace_bytes(algorithm, ranks, 1)
    pack_cost = 2 * PACK_BYTES * (ranks if algorithm == "oneshot" else 2)
    return (allowed - slack) // (pack_cost * unit_packs)


def _fitting(
    share: Share, problem: Problem, algorithm: str, rule: str, elements: int, tuned: Layout | None
) -> Config:
    if tuned is not None:
        config = config_of(share, problem, tuned, elements, rule)
        # Unaligned tensors take more registers than those that it was tuned on.
        if config.blocks <= _resident(share, config):
            return config
    budget = share.budget
    while True:
        if problem.hidden is None:
            layout = for_flat(algorithm, ceil_div(elements, problem.per_pack), budget)
        else:
            rows, row_packs = elements // problem.hidden, ceil_div(problem.hidden, problem.per_pack)
            if problem.batch_invariant:
                layout = for_any_batch(algorithm, row_packs, budget)
            else:
                layout = for_rows(algorithm, share.ranks, max(rows, 1), row_packs, budget)
        config = config_of(share, problem, layout, elements, rule)
        # Clusters cannot span the GPU's partitions, so fewer may fit than the budget suggests.
        if config.blocks <= _resident(share, config) or budget.multiprocessors == 1:
            return config
        budget = replace(budget, multiprocessors=budget.multiprocessors - 1)


def _resident(share: Share, config: Config) -> int:
    """Other processes may have other alignments. All compile both, and agree on the grid."""
    both = (True, False) if share.processes > 1 else [config.constants["aligned"]]
    builds = (replace(config, constants={**config.constants, "aligned": each}) for each in both)
    return min(map(share.resident, builds))


def config_of(share: Share, problem: Problem, layout: Layout, elements: int, rule: str) -> Config:
    """The launch that covers `elements` in this layout."""
    fused, algorithm, per_pack = problem.hidden is not None, layout.algorithm, problem.per_pack
    hidden = problem.hidden or layout.tile_packs * per_pack
    rows, row_packs = ceil_div(elements, hidden), ceil_div(hidden, per_pack)
    packs = rows * row_packs if fused else ceil_div(elements, per_pack)
    blocks = max(min(rows, layout.clusters), 1) * layout.cluster
    is_full = problem.aligned and packs == blocks * layout.threads * layout.packs
    tiles = Tiling.FULL if is_full else Tiling.ONE_TILE
    if row_packs > layout.tile_packs:
        tiles = Tiling.WIDE_ROWS
    elif rows * layout.cluster > blocks:
        tiles = Tiling.ONE_TILE_A_ROW
    epilogue = problem.epilogue if fused else EpilogueKind.SUMS
    defines: dict[str, Define] = {"T": problem.dtype, "W": problem.weight_dtype}
    defines["O"] = torch.float8_e4m3fn if epilogue > EpilogueKind.NORM else problem.dtype
    constants = {"tiling": tiles, "aligned": problem.aligned, "epilogue_kind": epilogue}
    constants["streamed"] = is_streamed(packs, share.budget)
    numbers = {"elements": elements, "hidden": hidden}
    details = f"{problem.elements} elements" + f" in rows of {hidden}" * fused
    details += f", {dtype_name(problem.dtype)}, {algorithm}"
    details += ", batch-invariant" * problem.batch_invariant
    if algorithm == "staged":
        nbytes = staging_bytes(layout, share.ranks, blocks)
    else:
        nbytes = workspace_bytes(algorithm, share.ranks, max(packs, 1))
        details += ", multicast" * share.multicast
        constants["multicast"] = share.multicast
        constants["warps"] = layout.cluster * layout.threads // 32 * fused
    if algorithm == "twoshot":
        numbers["term_packs"] = term_packs(share.ranks, packs)
    return Config(
        KERNELS[algorithm],
        rule,
        blocks,
        layout.threads,
        layout.cluster,
        defines | {"PACKS": layout.packs},
        constants,
        numbers,
        workspace="staging" if algorithm == "staged" else "sentinel",
        workspace_bytes=nbytes,
        details=details,
    )


def candidates(share: Share, problem: Problem) -> dict[Layout, Config]:
    """The layouts that are worth timing."""
    layouts: list[Layout] = []
    packs = ceil_div(problem.hidden or problem.elements, problem.per_pack)
    for algorithm in ALGORITHMS:
        if problem.hidden is None:
            layouts += layouts_for_flat(algorithm, packs, share.budget)
        else:
            rows = problem.elements // problem.hidden
            layouts += layouts_for_rows(algorithm, rows, packs, share.budget)
    return {each: config_of(share, problem, each, problem.elements, "") for each in layouts}


def configurations(share: Share, problem: Problem) -> list[Configuration]:
    """What `wb.tune` tries: each algorithm under the default rules, and in other layouts."""
    # Layouts that differ only in clusters which have no row, or no room, are one.
    distinct = dict.fromkeys(
        replace(each, clusters=min(config.blocks, _resident(share, config)) // each.cluster)
        for each, config in candidates(share, problem).items()
    )
    algorithms = ALGORITHMS if problem.hidden is None else KERNELS
    named: list[Configuration] = [{"algorithm": algorithm} for algorithm in algorithms]
    return named + [asdict(each) for each in distinct if each.clusters]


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
