"""Reduce-scatter."""

from functools import partial
from typing import Any

from workbench.collectives import distributed, reduction_plan
from workbench.runtime import overlap, tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.group import Group, require_group
from workbench.runtime.kernel import Kernel
from workbench.runtime.repeat import repeatable
from workbench.runtime.tensors import Tensors


@repeatable
def reduce_scatter(
    group: Group,
    x: Tensors,
    *,
    op: str = "sum",
    out: Tensors | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Any:
    """This rank's share of dimension 0 of the reduction. `out` may be that share of `x`."""
    inputs = tensors.uniform(require_group(group), "x", x)
    shape, dtype = inputs[0].shape, inputs[0].dtype
    tensors.require_choice("op", op, reduction_plan.OPS)
    tensors.require_choice("x's dtype", dtype, reduction_plan.DTYPES)
    if not shape or shape[0] % group.size:
        raise InvalidArgument(
            f"x has shape {list(shape)}; its first dimension must be a multiple of the "
            f"{group.size} ranks."
        )
    outputs = tensors.output(group, "out", out, (shape[0] // group.size, *shape[1:]), dtype)
    if out is not None:
        rows = len(outputs[0])
        shares = [
            piece
            for whole, rank in zip(inputs, group.local_ranks, strict=True)
            for piece in (whole[: rank * rows], whole[(rank + 1) * rows :])
        ]
        own = [
            whole[r * rows : (r + 1) * rows]
            for whole, r in zip(inputs, group.local_ranks, strict=True)
        ]
        tensors.require_apart({"out": outputs}, {"x": own, "a peer's share of x": shares}, ("x",))
    if group.world.maps_memory:
        launch = partial(
            reduction_plan.reduce, group, "reduce_scatter", op, inputs, outputs, kernel
        )
    else:
        launch = partial(distributed.reduce_scatter, group, op, inputs[0], outputs[0])
    return overlap.run(group, async_op, launch, tensors.like_input(outputs, x), inputs, outputs)
