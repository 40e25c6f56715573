"""All-reduce, alone and fused with a residual add and an RMS norm, and reduce-scatter."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.collectives import distributed
from workbench.collectives.all_reduce import config, general_config
from workbench.collectives.all_reduce.config import EpilogueKind, Problem
from workbench.collectives.steps import PACK_BYTES
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, NotForThisKernel, Unimplemented
from workbench.runtime.groups.group import Group
from workbench.runtime.groups.registered import find_registration
from workbench.runtime.launch.kernel import Kernel, edited, require_edit_of
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import Plan, plan_of, planned, share_of
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.quantized import Quantized, with_scales
from workbench.runtime.tensors import FLOATS, Tensors

ALGORITHMS = ("auto", *config.ALGORITHMS)
_ROWS = ("x", "residual", "out", "residual_out")  # the arguments that have the message's shape


class Normed(NamedTuple):
    normed: Tensors
    new_residual: Tensors


@operation
def all_reduce(
    group: Group,
    x: Tensors,
    *,
    op: str = "sum",
    algorithm: str = "auto",
    out: Tensors | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """Every rank's `x`, combined in rank order; 16-bit floats in float32, and rounded once.

    `op` is sum, prod, max, min or avg. `oneshot` and `twoshot` take sums of 16- and 32-bit floats,
    and `staged` anything. `out` may be `x`. With `async_op` the result is a handle to `wait()` on.
    `kernel` is an edited copy of a built-in kernel, to run in its place.
    """
    inputs = tensors.uniform(group, "x", x)
    dtype = inputs[0].dtype
    tensors.require_choice("op", op, general_config.OPS)
    tensors.require_choice("x's dtype", dtype, general_config.DTYPES)
    is_float_sum = op == "sum" and dtype in FLOATS
    tensors.require_choice(
        "algorithm", algorithm, (*(ALGORITHMS if is_float_sum else ["auto"]), "staged")
    )
    outputs = tensors.output(group, "out", out, inputs[0].shape, dtype)
    return Work(
        _all_reduce,
        {"x": inputs},
        {"out": outputs},
        tensors.like_input(outputs, x),
        in_place=("x",),
        async_op=async_op,
        op=op,
        algorithm=algorithm,
        kernel=kernel,
    )


@operation
def all_reduce_rmsnorm(
    group: Group,
    x: Tensors,
    weight: Tensors,
    *,
    residual: Tensors | None = None,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    algorithm: str = "auto",
    out: Tensors | None = None,
    residual_out: Tensors | None = None,
    quantize: torch.dtype | None = None,
    scale: Tensors | None = None,
    group_size: int | None = None,
    scales_out: Tensors | None = None,
    batch_invariant: bool = False,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """All-reduce `x`, add `residual`, and apply an RMS norm with gain `weight + weight_bias`.

    `x` and `residual` are [tokens, hidden]; `weight` is [hidden], in x's dtype or float32.
    `out` and `residual_out` may each be `x` or `residual`. The result is (normed, new_residual).
    With `quantize=torch.float8_e4m3fn`, normed is a `Quantized` with a scale for each row, for each
    128 columns if that is `group_size`, or with the static `scale`. With `batch_invariant`, a row's
    bits depend neither on the other rows and their number nor on the algorithm.
    """
    inputs = tensors.uniform(group, "x", x)
    shape, dtype = inputs[0].shape, inputs[0].dtype
    tensors.require_choice("x's dtype", dtype, FLOATS)
    if len(shape) != 2 or shape[1] == 0:
        raise InvalidArgument(f"x must be [tokens, hidden] with hidden > 0, not {list(shape)}.")
    weights = tensors.norm_weight(group, weight, shape[1], dtype)
    residuals = None
    if residual is not None:
        residuals = tensors.per_rank(group, "residual", residual)
        tensors.require_like("residual", residuals, shape, dtype)
    eps = tensors.require_number("eps", eps, 0.0)
    weight_bias = tensors.require_number("weight_bias", weight_bias)
    tensors.require_implemented("quantize", quantize, (None, torch.float8_e4m3fn))
    tensors.require_choice("algorithm", algorithm, ("auto", *config.KERNELS))
    tensors.require_implemented("group_size", group_size, (None, config.GROUP_SIZE))
    if group_size and (quantize is None or scale is not None):
        raise InvalidArgument("group_size goes with quantize=, and not with a static scale.")
    tensors.require_choice("batch_invariant", batch_invariant, (False, True))
    normed = tensors.output(group, "out", out, shape, quantize or dtype)
    summed = tensors.output(group, "residual_out", residual_out, shape, dtype)
    reads = {"x": inputs, "residual": residuals, "weight": weights}
    writes = {"out": normed, "residual_out": summed}
    result = tensors.like_input(normed, x)
    scales_shape = shape[0], tensors.ceil_div(shape[1], config.GROUP_SIZE) if group_size else 1
    if scales := with_scales(group, reads, writes, quantize, scale, scales_out, scales_shape):
        result = Quantized(result, tensors.like_input(scales, x), group_size and config.GROUP_SIZE)
    return Work(
        _all_reduce_rmsnorm,
        reads,
        writes,
        Normed(result, tensors.like_input(summed, x)),
        in_place=("x", "residual"),
        async_op=async_op,
        algorithm=algorithm,
        kernel=kernel,
        batch_invariant=bool(batch_invariant),
        eps=eps,
        weight_bias=weight_bias,
    )


@operation
def reduce_scatter(
    group: Group,
    x: Tensors,
    *,
    op: str = "sum",
    out: Tensors | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """This rank's share of dimension 0 of the reduction. `out` may be that share of `x`."""
    inputs = tensors.uniform(group, "x", x)
    shape, dtype = inputs[0].shape, inputs[0].dtype
    tensors.require_choice("op", op, general_config.OPS)
    tensors.require_choice("x's dtype", dtype, general_config.DTYPES)
    if not shape or shape[0] % group.size:
        raise InvalidArgument(
            f"x has shape {list(shape)}; its first dimension must be a multiple of the "
            f"{group.size} ranks."
        )
    outputs = tensors.output(group, "out", out, (shape[0] // group.size, *shape[1:]), dtype)
    return Work(
        _reduce_scatter,
        {"x": inputs},
        {"out": outputs},
        tensors.like_input(outputs, x),
        in_place=None,
        async_op=async_op,
        op=op,
        kernel=kernel,
    )


def _all_reduce(group: Group, named: Named, op: str, algorithm: str, kernel: Kernel | None) -> None:
    is_float_sum = op == "sum" and named["x"][0].dtype in FLOATS
    if kernel is not None:
        general = isinstance(kernel, Kernel) and kernel.original in general_config.KERNELS
        if not general and not is_float_sum:
            raise NotForThisKernel("One-shot and two-shot take only sums of 16- and 32-bit floats.")
    else:
        if algorithm == "auto" and _goes_in_steps(group, named["out"], is_float_sum):
            algorithm = "staged"
        general = algorithm == "staged" or not is_float_sum
    if not group.world.maps_memory:
        distributed.all_reduce(group, op, named["x"][0], named["out"][0])
    elif general:
        _reduce(group, "all_reduce", named, op, kernel, staged=algorithm == "staged")
    else:
        _sum(group, "all_reduce", named, algorithm, kernel)


def _goes_in_steps(group: Group, out: list[Tensor], is_float_sum: bool) -> bool:
    dtype, elements = out[0].dtype, out[0].numel()
    # Steps win earlier, but from here on their buffer is small beside the message.
    large = out[0].nbytes >= min(group.staging_bytes() // 4, 4 << 20)
    # Tuning times plain outputs, and steps are faster into registered ones.
    if not is_float_sum or (large and find_registration(group.world, out)):
        return large
    problem = Problem("all_reduce", "auto", elements, None, dtype, dtype, True)
    chosen = group.planned(("tuned", problem), lambda: config.tuned(share_of(group), problem))
    return chosen["algorithm"] == "staged" if chosen else large


def _all_reduce_rmsnorm(
    group: Group,
    named: Named,
    algorithm: str,
    kernel: Kernel | None,
    batch_invariant: bool,
    **norm: float,
) -> None:
    if group.world.maps_memory:
        _sum(group, "all_reduce_rmsnorm", named, algorithm, kernel, batch_invariant, **norm)
    elif batch_invariant:
        raise Unimplemented(
            "batch_invariant needs ranks that map each other's memory. These go through "
            "torch.distributed, and torch adds up a row in an order that depends on the batch."
        )
    else:
        own = {name: each[0] for name, each in named.items() if each}
        distributed.all_reduce_rmsnorm(group, own, **norm)


def _reduce_scatter(group: Group, named: Named, op: str, kernel: Kernel | None) -> None:
    x, out, rows = named["x"], named["out"], len(named["out"][0])
    ranks = list(zip(x, group.local_ranks, strict=True))
    own = [whole[rank * rows :][:rows] for whole, rank in ranks]
    others = [part for each, r in ranks for part in (each[: r * rows], each[(r + 1) * rows :])]
    tensors.require_apart({"out": out}, {"x": own, "a peer's share of x": others}, ("x",))
    if group.world.maps_memory:
        _reduce(group, "reduce_scatter", named, op, kernel)
    else:
        distributed.reduce_scatter(group, op, x[0], out[0])


def _reduce(
    group: Group, name: str, named: Named, op: str, kernel: Kernel | None, staged: bool = False
) -> None:
    scatter, first = name == "reduce_scatter", named["x"][0]
    asked = edited(kernel, general_config.KERNELS) or ("reduce_staged" if staged else None)
    found = None if scatter else find_registration(group.world, named["out"])
    place = found and (found.number, found.offset)
    problem = general_config.Reduction(scatter, op, first.dtype, first.nbytes, place, asked)
    plan = planned(group, general_config.choose, problem, kernel, name)
    plan.launch(**named, registered=found.window if found else None)


def _sum(
    group: Group,
    name: str,
    named: Named,
    algorithm: str,
    kernel: Kernel | None,
    batch_invariant: bool = False,
    eps: float = 0.0,
    weight_bias: float = 0.0,
) -> None:
    first, weight = named["x"][0], named.get("weight")
    if kernel is not None:
        offered = config.KERNELS if weight else config.ALGORITHMS
        fitting = {config.KERNELS[each]: each for each in offered if algorithm in ("auto", each)}
        algorithm = fitting[require_edit_of(kernel, list(fitting))]
    hidden = first.shape[1] if weight else None
    address_bits = (hidden or first.numel()) * first.element_size()
    for each in (*_ROWS, "weight"):
        for tensor in named.get(each) or ():
            address_bits |= tensor.data_ptr()
    static, scales = named.get("static_scale"), named.get("scales_out")
    groups = scales[0].shape[1] if scales else 0  # a row of one group is scaled as a whole
    dynamic = "GROUP_SCALES" if groups > 1 else "ROW_SCALES" if groups else "NORM"
    epilogue = EpilogueKind["STATIC_SCALE" if static else dynamic]
    dtypes, aligned = (first.dtype, (weight or [first])[0].dtype), address_bits % PACK_BYTES == 0
    problem = Problem(
        name, algorithm, first.numel(), hidden, *dtypes, aligned, epilogue, batch_invariant
    )
    start = 0
    for plan in group.planned((problem, kernel), lambda: _plan_pieces(group, problem, kernel)):
        end, width = start + plan.numbers["elements"], plan.numbers["hidden"]
        plan.launch(
            **{each: _piece(named.get(each), start, end) for each in _ROWS},
            weight=weight,
            scales=static or _piece(scales, start // width * groups, end // width * groups),
            eps=eps,
            weight_bias=weight_bias,
            only_reads="scales" if static else "",
        )
        start = end


def _piece(whole: list[Tensor] | None, start: int, end: int) -> Tensors:
    if whole is None or end - start == whole[0].numel():
        return whole
    return [each.view(-1)[start:end] for each in whole]


def _plan_pieces(group: Group, problem: Problem, kernel: Kernel | None) -> list[Plan]:
    share = share_of(group, kernel)
    plans = [
        plan_of(group, each, kernel, problem.operation) for each in config.choose(share, problem)
    ]
    for plan in plans if share.multicast else ():
        plan.workspace()  # only now does it show whether it has a multicast address
    return plans if group.multicasts == share.multicast else _plan_pieces(group, problem, kernel)
