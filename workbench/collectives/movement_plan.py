"""Chooses and launches the kernel of an all-gather, a broadcast or an all-to-all."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from workbench.collectives.steps import (
    RUN_BYTES,
    UNIT_BYTES,
    is_streamed,
    most_blocks,
    plan_steps,
    tagged_grid,
)
from workbench.collectives.sum_config import PACK_BYTES
from workbench.runtime.errors import NotForThisKernel
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.registered import find_registration
from workbench.runtime.tensors import ceil_div, dtype_name

ALL_GATHER, BROADCAST, ALL_TO_ALL, UNEVEN = range(4)  # kernels/collectives/routes.cuh
KERNELS = ("move_tagged", "move_staged", "move_direct")


class Move(NamedTuple):
    """What all ranks agree on."""

    operation: str
    pattern: int
    root: int
    row_bytes: tuple[int, ...]  # of each tensor; with even parts, of the part for one peer
    dtypes: tuple[str, ...]
    registered: tuple[int, int] | None  # the output's registration and offset
    kernel: Kernel | None


def move(
    group: Group,
    operation: str,
    pattern: int,
    x: list[tuple[Tensor, ...]],
    out: list[tuple[Tensor, ...]],
    row_bytes: Sequence[int],
    kernel: Kernel | None,
    root: int = 0,
    ends: list[tuple[int, ...]] | None = None,
) -> None:
    if kernel is not None:
        require_edit_of(kernel, KERNELS)
    found = None
    if len(row_bytes) == 1 and pattern != UNEVEN and row_bytes[0] % PACK_BYTES == 0:
        found = find_registration(group.world, [own[0] for own in out])
    dtypes = tuple(dtype_name(tensor.dtype) for tensor in x[0])
    place = found and (found.number, found.offset)
    problem = Move(operation, pattern, root, tuple(row_bytes), dtypes, place, kernel)
    name, plan, trailing = group.planned(problem, lambda: _plan(group, problem))
    if name == "move_direct":
        assert found is not None
        first = [own[0] for own in x], [own[0] for own in out]
        plan.launch(*first, found.offset, row_bytes[0], pattern, root, registered=found.window)
    elif name == "move_tagged":
        plan.launch(x, out, problem.row_bytes, pattern, root, *trailing)
    else:
        plan.launch(x, out, problem.row_bytes, pattern, root, ends or (), *trailing)


def _plan(group: Group, problem: Move) -> tuple[str, Plan, tuple[int, ...]]:
    even, tensors = problem.pattern != UNEVEN, len(problem.row_bytes)
    units = max(sum(ceil_div(nbytes, UNIT_BYTES) for nbytes in problem.row_bytes), 1)
    grid = tagged_grid(group, units * group.size) if even else None
    # With uneven splits no rank knows the largest, so all take the same grid for any size.
    usable = ["move_tagged"] * bool(grid) + ["move_direct"] * bool(problem.registered)
    name = [*usable, "move_staged"][0]
    if problem.kernel and problem.kernel.original in [*usable, "move_staged"]:
        name = str(problem.kernel.original)
    elif problem.kernel:
        raise NotForThisKernel(f"{problem.kernel.name} cannot make this call; {name} would.")
    kernel = problem.kernel or Kernel.builtin(name)

    threads, constants = group.budget().threads, {"pattern": problem.pattern}
    workspace_name, nbytes = "staging", 0
    trailing: tuple[int, ...] = ()
    if name == "move_tagged":
        assert grid is not None
        blocks, workspace_name, trailing = grid[0], "sentinel", (units,)
        variant = kernel.variant(group, grid[1], constants=constants, list_words=3 * tensors)
        nbytes = units * group.size * PACK_BYTES
    elif name == "move_direct":
        variant = kernel.variant(group, threads, constants=constants)
        wanted = ceil_div(problem.row_bytes[0], RUN_BYTES * threads // 32)
        blocks = min(most_blocks(group, variant), wanted)
    else:
        words = 3 * tensors + (0 if even else group.size)
        padded = sum(ceil_div(each, RUN_BYTES) * RUN_BYTES for each in problem.row_bytes)
        constants["streamed"] = problem.pattern == ALL_TO_ALL and is_streamed(
            group, padded * group.size
        )
        variant = kernel.variant(group, threads, constants=constants, list_words=words)
        blocks, runs, nbytes = plan_steps(group, variant, padded if even else None, areas=1)
        trailing = runs, constants["streamed"]

    sizes = ", ".join(map("{} bytes of {}".format, problem.row_bytes, problem.dtypes))
    details = f"{sizes} a {'peer' if even else 'row'}, {name}"
    details += f", root {problem.root}" * (problem.pattern == BROADCAST)
    details += f" at {problem.registered}" * (name == "move_direct")
    plan = kernel.plan(
        group,
        variant,
        blocks,
        workspace_bytes=2 * nbytes,
        workspace_name=workspace_name,
        operation=problem.operation,
        details=details,
    )
    return name, plan, trailing
