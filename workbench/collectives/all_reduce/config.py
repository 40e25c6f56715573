"""Chooses the launches of an all-reduce of float sums, alone or with the norm."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from workbench.collectives.all_reduce import tiling
from workbench.collectives.all_reduce.tiling import Layout
from workbench.collectives.steps import PACK_BYTES
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.groups.group import MAX_WORKSPACE_BYTES
from workbench.runtime.groups.tuning import Configuration
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.jit.source import Define
from workbench.runtime.launch.config import Config, Share
from workbench.runtime.tensors import ceil_div, dtype_name

ALGORITHMS = ("oneshot", "twoshot")
KERNELS = {"oneshot": "oneshot", "twoshot": "twoshot", "staged": "norm_staged"}  # with the norm
Tiling = enum_in("collectives/all_reduce/tiles.cuh", "Tiling")
EpilogueKind = enum_in("collectives/epilogue.cuh", "EpilogueKind")
GROUP_SIZE = int(enum_in("collectives/epilogue.cuh", "ScaleGroup").GROUP_SIZE)
_MOST_STAGED_ELEMENTS, _MOST_STAGED_ROWS = 1 << 27, 1 << 18  # of a launch: steps have 20 bits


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
    if may_stage and tiling.wants_staging(share.ranks, packs, share.budget):
        return "staged", "a buffer for the whole message would not stay in L2"
    if tiling.wants_one_shot(share.ranks, packs):
        return "oneshot", "its extra bytes cost less than a second hop"
    return "twoshot", "a second hop costs less than one-shot's extra bytes"


def _most_units(ranks: int, problem: Problem, algorithm: str, unit_packs: int) -> int:
    if algorithm == "staged":
        return min(_MOST_STAGED_ELEMENTS // (problem.hidden or 1), _MOST_STAGED_ROWS)
    # Rows are padded to whole packs, which for tiny odd ones is most of the workspace.
    copies = 3 * ranks if algorithm == "oneshot" else 6
    message_bytes = problem.elements * problem.dtype.itemsize
    allowed = min(MAX_WORKSPACE_BYTES, (1 << 19) + copies * message_bytes * 4 // 5)
    slack = tiling.workspace_bytes(algorithm, ranks, 1)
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
            layout = tiling.for_flat(algorithm, ceil_div(elements, problem.per_pack), budget)
        else:
            rows, row_packs = elements // problem.hidden, ceil_div(problem.hidden, problem.per_pack)
            if problem.batch_invariant:
                layout = tiling.for_any_batch(algorithm, row_packs, budget)
            else:
                layout = tiling.for_rows(algorithm, share.ranks, max(rows, 1), row_packs, budget)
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
    constants["streamed"] = tiling.is_streamed(packs, share.budget)
    numbers = {"elements": elements, "hidden": hidden}
    details = f"{problem.elements} elements" + f" in rows of {hidden}" * fused
    details += f", {dtype_name(problem.dtype)}, {algorithm}"
    details += ", batch-invariant" * problem.batch_invariant
    if algorithm == "staged":
        nbytes = tiling.staging_bytes(layout, share.ranks, blocks)
    else:
        nbytes = tiling.workspace_bytes(algorithm, share.ranks, max(packs, 1))
        details += ", multicast" * share.multicast
        constants["multicast"] = share.multicast
        constants["warps"] = layout.cluster * layout.threads // 32 * fused
    if algorithm == "twoshot":
        numbers["term_packs"] = tiling.term_packs(share.ranks, packs)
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
            layouts += tiling.layouts_for_flat(algorithm, packs, share.budget)
        else:
            rows = problem.elements // problem.hidden
            layouts += tiling.layouts_for_rows(algorithm, rows, packs, share.budget)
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
