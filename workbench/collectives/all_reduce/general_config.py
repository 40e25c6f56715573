"""Chooses the launch of a reduction with any operation and dtype."""

from typing import NamedTuple

import torch

from workbench.collectives.steps import PACK_BYTES, UNIT_BYTES, in_steps, is_streamed, ll_grid
from workbench.runtime.errors import NotForThisKernel
from workbench.runtime.jit.builtin import enum_in, words_of
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div, dtype_name

OPS = words_of(enum_in("collectives/all_reduce/combine.cuh", "Op"))
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
KERNELS = ("reduce_ll", "reduce_staged")
Delivery = enum_in("collectives/all_reduce/reduce_staged.cu", "Delivery")
_MOST_LL_BYTES = 128 << 10  # that a rank receives


class Reduction(NamedTuple):
    scatter: bool
    op: str
    dtype: torch.dtype
    nbytes: int  # of the input
    registered: tuple[int, int] | None  # the output's registration and offset
    kernel: str | None  # if the caller has chosen


def choose(share: Share, problem: Reduction) -> Config:
    scatter, op, dtype, nbytes, registered, asked = problem
    out_bytes = nbytes // share.ranks if scatter else nbytes
    units = ceil_div(out_bytes, UNIT_BYTES)
    grid = ll_grid(share, units) if out_bytes * share.ranks <= _MOST_LL_BYTES else None
    name = asked or ("reduce_ll" if grid else "reduce_staged")
    rule = (
        "the call asked for it" if asked else f"it is {'' if grid else 'not '}small enough for LL"
    )
    defines = {"T": dtype, "A": torch.float32 if dtype.itemsize == 2 else dtype}
    details = f"{op} of {nbytes} bytes of {dtype_name(dtype)}, {name}"
    if name == "reduce_ll":
        if grid is None:
            raise NotForThisKernel(f"{name} cannot make so large a call; reduce_staged would.")
        return Config(
            name,
            rule,
            *grid,
            defines=defines,
            constants={"op": OPS.index(op), "scatter": scatter},
            numbers={"out_bytes": out_bytes},
            workspace="sentinel",
            workspace_bytes=2 * max(units, 1) * share.ranks * PACK_BYTES,
            details=details,
        )
    delivery = Delivery.KEPT if scatter else Delivery.DIRECT if registered else Delivery.STAGED
    own = out_bytes if scatter else ceil_div(out_bytes, share.ranks * PACK_BYTES) * PACK_BYTES
    constants = {"op": OPS.index(op), "delivery": delivery, "streamed": is_streamed(share, nbytes)}
    numbers = {"offset": registered[1] if registered else 0, "bytes": nbytes, "share": own}
    details += f" at {registered}" * (delivery == Delivery.DIRECT)
    config = Config(
        name, rule, 1, share.budget.threads, 1, defines, constants, numbers, details=details
    )
    return in_steps(share, config, own, share.ranks)
