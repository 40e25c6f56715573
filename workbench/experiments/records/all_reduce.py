"""The all-reduce, alone and fused, and the reduce-scatter."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workbench.collectives import reference
from workbench.collectives.all_reduce import config, general_config
from workbench.collectives.all_reduce.api import all_reduce, all_reduce_rmsnorm, reduce_scatter
from workbench.collectives.steps import PACK_BYTES
from workbench.experiments import rounding
from workbench.experiments.contenders import ours, ours_in_place, plain_torch
from workbench.experiments.peers import flashinfer, nccl, nccl_shared, sglang, vllm
from workbench.experiments.record import (
    FLOAT,
    HIDDEN,
    NUMBER,
    OP,
    RANKS,
    TOKENS,
    Draw,
    Expected,
    Experiment,
    PerRank,
    Point,
    Trial,
    random_rows,
    tensor_bytes,
)
from workbench.experiments.records.movement import all_parts_bytes, share_for_peers
from workbench.runtime.groups.tuning import Configuration
from workbench.runtime.launch.plan import share_of, variant_of
from workbench.runtime.world import World


def _revealing_terms(point: Point, draw: Draw) -> PerRank:
    one = partial(draw, point["tokens"], point["hidden"])
    if not getattr(torch, point["dtype"]).is_floating_point:
        return random_rows(point, draw)
    if point["op"] == "prod":  # powers of two multiply exactly
        drawn = (one() for _ in range(point["ranks"]))
        return {"x": [(0.5 + 0.5 * (x.abs() > 1)).copysign(x).to(x.dtype) for x in drawn]}
    return {"x": rounding.exact_terms(point["ranks"], one)}


def _with_norm_operands(x: list[Tensor], weight: Tensor, residual: Tensor) -> PerRank:
    # Each rank has its own copy, as it would on its own GPU.
    return {
        "x": x,
        "weight": [weight.clone() for _ in x],
        "residual": [residual.clone() for _ in x],
    }


def _fused_inputs(point: Point, draw: Draw) -> PerRank:
    weight, residual = draw(point["hidden"]), draw(point["tokens"], point["hidden"])
    return _with_norm_operands(random_rows(point, draw)["x"], weight, residual)


def _revealing_fused_inputs(point: Point, draw: Draw) -> PerRank:
    one = partial(draw, point["tokens"], point["hidden"])
    residual, *x = rounding.norm_terms(point["ranks"] + 1, one)
    return _with_norm_operands(x, draw(point["hidden"]), residual)


def reduced(x: list[Tensor], op: str) -> Expected:
    """The whole reduction, as the output of one rank."""
    total = reference.all_reduce(x, op)
    if not total.is_floating_point() or op in ("max", "min"):
        return Expected([total], total.dtype, rounded=False)
    bounds = rounding.bounds_of(
        total.flatten(),
        total.dtype,
        lambda *terms: rounding.reduction(terms, op),
        *(each.flatten() for each in x),
    )
    return Expected([total], total.dtype, bounds=[bounds.view_as(total)])


def _oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    return {"out": reduced(inputs["x"], point["op"]).select(lambda one: one * point["ranks"])}


def bounded_norm(weight: Tensor, *terms: Tensor) -> rounding.Bounded:
    return rounding.rms_norm(rounding.reduction(terms, "sum"), weight, terms[0].dtype)


def normed_sum(x: list[Tensor], weight: Tensor, residual: Tensor) -> dict[str, Expected]:
    """The norm and the new residual, as the outputs of one rank."""
    normed, z = reference.all_reduce_rmsnorm(x, weight, residual)
    of_norm = rounding.bounds_of(normed, z.dtype, partial(bounded_norm, weight), *x, residual)
    of_sum = rounding.bounds_of(
        z, z.dtype, lambda *terms: rounding.reduction(terms, "sum"), *x, residual
    )
    return {
        "out": Expected([normed], z.dtype, ulps=1, bounds=[of_norm]),
        "residual_out": Expected([z], z.dtype, bounds=[of_sum]),
    }


def _fused_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    one = normed_sum(inputs["x"], inputs["weight"][0], inputs["residual"][0])
    return Expected.joined([one] * point["ranks"])


def _stacked_reduction(x: list[Tensor], op: str = "sum") -> Tensor:
    """As one would write it in torch, with all ranks' tensors at hand."""
    stacked = torch.stack([each.to(x[0].device) for each in x])
    if op == "avg":
        return (stacked.sum(0) / len(x)).to(stacked.dtype)
    combine = {"sum": stacked.sum, "prod": stacked.prod, "max": stacked.amax, "min": stacked.amin}
    total: Tensor = combine[op](0)  # type: ignore[operator]
    return total.to(stacked.dtype)


def _torch_plain(world: World, x: list[Tensor], op: str = "sum") -> list[Tensor]:
    total = _stacked_reduction(x, op)
    return [total.to(device, copy=True) for device in world.devices]


def _torch_fused(
    world: World, x: list[Tensor], weight: list[Tensor], residual: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    total = _stacked_reduction(x)
    sums = [total.to(own.device) + own for own in residual]
    return [torch.rms_norm(z, w.shape, w, 1e-6) for z, w in zip(sums, weight, strict=True)], sums


def _whole(point: Point) -> Point:
    """A reduce-scatter's `tokens` are those of one rank's share."""
    return {**point, "tokens": point["ranks"] * point["tokens"]}


def _scatter_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    whole = reduced(inputs["x"], point["op"])
    return {"out": whole.select(lambda one: list(one[0].tensor_split(point["ranks"])))}


def _torch_scatter(world: World, x: list[Tensor], op: str = "sum") -> list[Tensor]:
    shares = _stacked_reduction(x, op).tensor_split(len(x))
    return [share.to(device) for share, device in zip(shares, world.devices, strict=True)]


def _bus_factor(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks


def _floor_bytes(point: Point, tensors_a_rank: int) -> float:
    # Two-shot puts the least on the wire. Its terms are written and read once more; the sums
    # count only where the norm stands between them and the output.
    ranks = point["ranks"]
    staged = (ranks - 1) * (2 if tensors_a_rank > 2 else 1)
    return float(tensor_bytes(point) * (ranks * tensors_a_rank + 2 * staged))


def _is_float_sum(point: Point) -> bool:
    return point.get("op", "sum") == "sum" and point["dtype"] in FLOAT.choices


def _configurations(trial: Trial) -> list[Configuration]:
    x, fused = trial.inputs["x"][0], "weight" in trial.inputs
    if not _is_float_sum(trial.point) or not x.numel():
        return []
    name, hidden = trial.experiment.name, x.shape[1] if fused else None
    aligned = (hidden or x.numel()) * x.element_size() % PACK_BYTES == 0
    problem = config.Problem(name, "auto", x.numel(), hidden, x.dtype, x.dtype, aligned)
    world, share = trial.world, share_of(trial.world)
    with world.processes.busy():
        candidates = config.candidates(share, problem).values()
        world.backend.compile_ahead([variant_of(world, each) for each in candidates])
    found = config.configurations(share, problem)
    return found if fused else [{"algorithm": "staged"}, *found]


_OURS = (
    ours("workbench"),
    ours("workbench/oneshot", algorithm="oneshot", applies=_is_float_sum),
    ours("workbench/twoshot", algorithm="twoshot", applies=_is_float_sum),
)
# Large, small, empty and large again; one and several tiles; an odd row.
_CHECK_POINTS = tuple(
    {"tokens": tokens, "hidden": hidden}
    for tokens, hidden in ((7, 512), (1, 264), (0, 64), (3, 1024), (2, 33), (7, 512))
)

EXPERIMENTS = (
    Experiment(
        name="all_reduce",
        summary="Every rank gets the sum, or another reduction, of all ranks' tensors.",
        parameters=(RANKS, TOKENS, HIDDEN, NUMBER, OP),
        make_inputs=random_rows,
        revealing_inputs=_revealing_terms,
        oracle=_oracle,
        bus_factor=_bus_factor,
        floor_bytes=lambda point: _floor_bytes(point, 2),
        operation=all_reduce,
        contenders=(
            *_OURS,
            ours("workbench/staged", algorithm="staged"),
            ours("workbench/registered", registered=True),
            ours_in_place(),
            *flashinfer.ALL_REDUCE,
            vllm.ALL_REDUCE,
            sglang.ALL_REDUCE,
            nccl.NCCL,
            nccl_shared.ALL_REDUCE,
            nccl.SYMMETRIC_MEMORY,
            plain_torch(_torch_plain),
        ),
        kernels=("oneshot", "twoshot", *general_config.KERNELS),
        options=lambda point, local_ranks: OP.unless_default(point),
        check_points=(
            *_CHECK_POINTS,
            {"tokens": 1, "hidden": 33, "op": "max"},
            {"tokens": 25, "hidden": 4096, "op": "avg"},
        ),
        configurations=_configurations,
    ),
    Experiment(
        name="all_reduce_rmsnorm",
        summary="The all-reduce, a residual add and an RMS norm, in one kernel.",
        parameters=(RANKS, TOKENS, HIDDEN, FLOAT),
        make_inputs=_fused_inputs,
        revealing_inputs=_revealing_fused_inputs,
        oracle=_fused_oracle,
        bus_factor=_bus_factor,
        floor_bytes=lambda point: _floor_bytes(point, 4),
        operation=all_reduce_rmsnorm,
        contenders=(
            *_OURS,
            ours("workbench/staged", algorithm="staged"),
            replace(ours("workbench/batch-invariant", batch_invariant=True), by_default=False),
            *flashinfer.ALL_REDUCE,
            sglang.ALL_REDUCE,
            plain_torch(_torch_fused),
        ),
        positional=("x", "weight"),
        kernels=tuple(config.KERNELS.values()),
        check_points=(*_CHECK_POINTS, {"tokens": 37, "hidden": 512}),  # the last in several steps
        configurations=_configurations,
    ),
    Experiment(
        name="reduce_scatter",
        summary="Every rank gets its own [tokens, hidden] share of the reduction.",
        parameters=(RANKS, TOKENS, HIDDEN, NUMBER, OP),
        make_inputs=lambda point, draw: random_rows(_whole(point), draw),
        revealing_inputs=lambda point, draw: _revealing_terms(_whole(point), draw),
        oracle=_scatter_oracle,
        message_bytes=all_parts_bytes,
        bus_factor=share_for_peers,
        # The inputs, the outputs, and all terms but the owners' written and read once.
        floor_bytes=lambda point: (3 * point["ranks"] - 1) * all_parts_bytes(point),
        operation=reduce_scatter,
        contenders=(ours("workbench"), ours_in_place(), nccl.NCCL, plain_torch(_torch_scatter)),
        kernels=general_config.KERNELS,
        options=lambda point, local_ranks: OP.unless_default(point),
        check_points=(
            {"tokens": 3, "hidden": 512},
            {"tokens": 7, "hidden": 4096, "op": "max"},
            {"tokens": 1, "hidden": 64, "op": "prod"},
            {"tokens": 0, "hidden": 8},
            {"tokens": 1, "hidden": 37, "op": "avg"},
            {"tokens": 2, "hidden": 40},
            {"tokens": 3, "hidden": 1111, "op": "min"},
        ),
    ),
)
