"""Plans the launches of a one-shot or two-shot all-reduce."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.collectives import sum_config
from workbench.collectives.sum_config import PACK_BYTES, Config
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.group import MAX_WORKSPACE_BYTES, Group
from workbench.runtime.kernel import Kernel
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import ceil_div, dtype_name

ONE_TILE, ONE_TILE_A_ROW, WIDE_ROWS = range(3)  # kernels/collectives/tiles.cuh


class Problem(NamedTuple):
    operation: str
    algorithm: str
    elements: int
    hidden: int | None  # None without the norm, when rows mean nothing
    dtype: torch.dtype
    weight_dtype: torch.dtype
    aligned: bool
    kernel: Kernel | None


@dataclass(frozen=True)
class Piece:
    """One launch, for the elements from `start` on."""

    plan: Plan
    config: Config
    start: int
    elements: int
    hidden: int
    trailing: tuple[int, ...]  # the kernel's last arguments

    def of(self, tensors: list[Tensor] | None) -> list[Tensor] | None:
        if tensors is None or self.elements == tensors[0].numel():
            return tensors
        return [each.view(-1)[self.start : self.start + self.elements] for each in tensors]


def plan_pieces(group: Group, problem: Problem, config: Config | None = None) -> list[Piece]:
    """As few launches as the workspace's bounds allow, of nearly equal size."""
    per_pack = PACK_BYTES // problem.dtype.itemsize
    unit = problem.hidden or per_pack  # pieces end between rows
    units, unit_packs = ceil_div(problem.elements, unit), ceil_div(unit, per_pack)
    algorithm = problem.algorithm
    if algorithm == "auto":
        algorithm = sum_config.choose_algorithm(group.size, units * unit_packs)

    # Rows are padded to whole packs, which for tiny odd ones is most of the workspace.
    copies = 3 * group.size if algorithm == "oneshot" else 6
    message_bytes = problem.elements * problem.dtype.itemsize
    allowed = min(MAX_WORKSPACE_BYTES, (1 << 19) + copies * message_bytes * 4 // 5)
    slack = sum_config.workspace_bytes(algorithm, group.size, 1)
    pack_cost = 2 * PACK_BYTES * (group.size if algorithm == "oneshot" else 2)
    most = (allowed - slack) // (pack_cost * unit_packs)
    if most == 0 and units:
        raise ResourceExhausted(
            f"{problem.operation}: one row of {unit} elements does not fit the workspace of "
            f"{algorithm} at {group.size} ranks."
        )
    step = ceil_div(units, ceil_div(units, most)) * unit if units else 1
    return [
        _plan_piece(group, problem, algorithm, start, min(step, problem.elements - start), config)
        for start in range(0, max(problem.elements, 1), step)
    ]


def _plan_piece(
    group: Group, problem: Problem, algorithm: str, start: int, elements: int, config: Config | None
) -> Piece:
    per_pack = PACK_BYTES // problem.dtype.itemsize
    fused = problem.hidden is not None
    kernel = problem.kernel or Kernel.builtin(algorithm)
    budget = group.budget()
    # The multicast address reaches the whole world.
    multicast = bool(group.header.multicast) and group.size == group.world.size
    while True:
        if problem.hidden is None:
            packs = ceil_div(elements, per_pack)
            chosen = config or sum_config.for_flat(algorithm, packs, budget)
            row_packs = chosen.tile_packs
            hidden, rows = row_packs * per_pack, ceil_div(packs, row_packs)
        else:
            hidden, rows = problem.hidden, elements // problem.hidden
            row_packs = ceil_div(hidden, per_pack)
            packs = rows * row_packs
            chosen = config or sum_config.for_rows(
                algorithm, group.size, max(rows, 1), row_packs, budget
            )
        clusters = max(min(rows, chosen.clusters), 1)
        walk = ONE_TILE if rows <= clusters else ONE_TILE_A_ROW
        walk = WIDE_ROWS if row_packs > chosen.tile_packs else walk
        # Other processes may have other alignments. All compile both, and agree on the grid.
        variants = {
            aligned: kernel.variant(
                group,
                chosen.threads,
                chosen.cluster,
                {"T": problem.dtype, "W": problem.weight_dtype, "PACKS": chosen.packs},
                {"walk": walk, "aligned": aligned, "fused": fused, "multicast": multicast},
            )
            for aligned in ((True, False) if group.world.processes.size > 1 else [problem.aligned])
        }
        blocks, resident = (
            clusters * chosen.cluster,
            min(map(group.resident_blocks, variants.values())),
        )
        # Clusters cannot span the GPU's partitions, so fewer may fit than the budget suggests.
        if config or budget.multiprocessors == 1 or blocks <= resident:
            break
        budget = replace(budget, multiprocessors=budget.multiprocessors - 1)

    size = f"{problem.elements} elements" + (f" in rows of {hidden}" if fused else "")
    plan = kernel.plan(
        group,
        variants[problem.aligned],
        blocks,
        workspace_bytes=sum_config.workspace_bytes(algorithm, group.size, max(packs, 1)),
        workspace_name="sentinel",
        operation=problem.operation,
        details=f"{size}, {dtype_name(problem.dtype)}, {algorithm}{', multicast' * multicast}",
    )
    areas = (sum_config.term_packs(group.size, packs),) if algorithm == "twoshot" else ()
    return Piece(
        plan, chosen, start, elements, hidden, (walk, problem.aligned, fused, multicast, *areas)
    )
