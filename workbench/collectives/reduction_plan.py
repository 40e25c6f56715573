"""Chooses and launches the kernel of a reduction with any operation and dtype."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.collectives.steps import UNIT_BYTES, is_streamed, plan_steps, tagged_grid
from workbench.collectives.sum_config import PACK_BYTES
from workbench.runtime.errors import NotForThisKernel
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.registered import find_registration
from workbench.runtime.tensors import ceil_div, dtype_name

OPS = ("sum", "prod", "max", "min", "avg")  # kernels/collectives/combine.cuh
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
KERNELS = ("reduce_tagged", "reduce_staged")
KEPT, STAGED, DIRECT = range(3)  # kernels/collectives/reduce_staged.cu
_MOST_TAGGED_BYTES = 128 << 10  # that a rank receives


class Reduction(NamedTuple):
    operation: str
    op: str
    dtype: torch.dtype
    nbytes: int  # of the input
    registered: tuple[int, int] | None
    name: str | None  # the kernel, if the caller has chosen
    kernel: Kernel | None


def reduce(
    group: Group,
    operation: str,
    op: str,
    x: list[Tensor],
    out: list[Tensor],
    kernel: Kernel | None,
    name: str | None = None,
) -> None:
    if kernel is not None:
        name = require_edit_of(kernel, KERNELS)
    scatter, nbytes = operation == "reduce_scatter", x[0].nbytes
    found = None if scatter else find_registration(group.world, out)
    place = found and (found.number, found.offset)
    problem = Reduction(operation, op, x[0].dtype, nbytes, place, name, kernel)
    plan, trailing = group.planned(problem, lambda: _plan(group, problem))
    plan.launch(x, out, *trailing, registered=found.window if found else None)


def _plan(group: Group, problem: Reduction) -> tuple[Plan, tuple[int, ...]]:
    scatter, op = problem.operation == "reduce_scatter", OPS.index(problem.op)
    out_bytes = problem.nbytes // group.size if scatter else problem.nbytes
    units = ceil_div(out_bytes, UNIT_BYTES)
    grid = tagged_grid(group, units) if out_bytes * group.size <= _MOST_TAGGED_BYTES else None
    name = problem.name or ("reduce_tagged" if grid else "reduce_staged")
    kernel = problem.kernel or Kernel.builtin(name)
    defines = {
        "T": problem.dtype,
        "A": torch.float32 if problem.dtype.itemsize == 2 else problem.dtype,
    }
    details = f"{problem.op} of {problem.nbytes} bytes of {dtype_name(problem.dtype)}, {name}"

    trailing: tuple[int, ...]
    if name == "reduce_tagged":
        if grid is None:
            raise NotForThisKernel(
                f"{kernel.name} cannot make so large a call; reduce_staged would."
            )
        blocks, workspace_name, nbytes = (
            grid[0],
            "sentinel",
            max(units, 1) * group.size * PACK_BYTES,
        )
        variant = kernel.variant(group, grid[1], 1, defines, {"op": op, "scatter": scatter})
        trailing = out_bytes, op, scatter
    else:
        delivery = KEPT if scatter else DIRECT if problem.registered else STAGED
        share = out_bytes if scatter else ceil_div(out_bytes, group.size * PACK_BYTES) * PACK_BYTES
        streamed = is_streamed(group, problem.nbytes)
        constants = {"op": op, "delivery": delivery, "streamed": streamed}
        variant = kernel.variant(group, group.budget().threads, 1, defines, constants)
        blocks, runs, nbytes = plan_steps(group, variant, share, areas=1 + (delivery == STAGED))
        offset = problem.registered[1] if problem.registered else 0
        workspace_name = "staging"
        trailing = offset, problem.nbytes, share, op, delivery, runs, streamed
        details += f" at {problem.registered}" * (delivery == DIRECT)
    plan = kernel.plan(
        group,
        variant,
        blocks,
        workspace_bytes=2 * nbytes,
        workspace_name=workspace_name,
        operation=problem.operation,
        details=details,
    )
    return plan, trailing
