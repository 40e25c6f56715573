"""The all-reduce, alone and fused."""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.collectives import reference
from workbench.collectives.all_reduce import all_reduce, all_reduce_rmsnorm
from workbench.experiments import flashinfer
from workbench.experiments.record import (
    DTYPE,
    HIDDEN,
    RANKS,
    TOKENS,
    Expected,
    Experiment,
    PerRank,
    Point,
    from_function,
    ours,
    tensor_bytes,
)
from workbench.runtime.world import World


def _inputs(point: Point, draw: Callable[..., Tensor]) -> PerRank:
    return {"x": [draw(point["tokens"], point["hidden"]) for _ in range(point["ranks"])]}


def _fused_inputs(point: Point, draw: Callable[..., Tensor]) -> PerRank:
    weight, residual = draw(point["hidden"]), draw(point["tokens"], point["hidden"])
    # Each rank has its own copy, as it would on its own GPU.
    return {
        **_inputs(point, draw),
        "weight": [weight.clone() for _ in range(point["ranks"])],
        "residual": [residual.clone() for _ in range(point["ranks"])],
    }


def _oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    total = reference.all_reduce(inputs["x"])
    return {"out": Expected([total] * point["ranks"], total.dtype)}


def _fused_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    normed, z = reference.all_reduce_rmsnorm(
        inputs["x"], inputs["weight"][0], inputs["residual"][0]
    )
    return {
        "out": Expected([normed] * point["ranks"], z.dtype, ulps=1),
        "residual_out": Expected([z] * point["ranks"], z.dtype),
    }


def _torch_sum(world: World, x: list[Tensor]) -> list[Tensor]:
    total = torch.stack([each.to(x[0].device) for each in x]).sum(0)
    return [total.to(device, copy=True) for device in world.devices]


def _torch_fused(
    world: World, x: list[Tensor], weight: list[Tensor], residual: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    total = torch.stack([each.to(x[0].device) for each in x]).sum(0)
    sums = [total.to(own.device) + own for own in residual]
    return [torch.rms_norm(z, w.shape, w, 1e-6) for z, w in zip(sums, weight, strict=True)], sums


def _bus_factor(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks


def _floor_bytes(point: Point, tensors_a_rank: int) -> float:
    # Two-shot puts the least on the wire. Its terms are written and read once more; the sums
    # count only where the norm stands between them and the output.
    ranks = point["ranks"]
    staged = (ranks - 1) * (2 if tensors_a_rank > 2 else 1)
    return float(tensor_bytes(point) * (ranks * tensors_a_rank + 2 * staged))


_OURS = (
    ours("workbench"),
    ours("workbench/oneshot", algorithm="oneshot"),
    ours("workbench/twoshot", algorithm="twoshot"),
)
# Large, small, empty and large again; one and several tiles; an odd row.
_CHECK_POINTS = tuple(
    {"tokens": tokens, "hidden": hidden}
    for tokens, hidden in ((7, 512), (1, 264), (0, 64), (3, 1024), (2, 33), (7, 512))
)

EXPERIMENTS = (
    Experiment(
        name="all_reduce",
        summary="Every rank gets the sum of all ranks' tensors.",
        parameters=(RANKS, TOKENS, HIDDEN, DTYPE),
        make_inputs=_inputs,
        oracle=_oracle,
        message_bytes=tensor_bytes,
        bus_factor=_bus_factor,
        floor_bytes=lambda point: _floor_bytes(point, 2),
        operation=all_reduce,
        contenders=(*_OURS, *flashinfer.ALL_REDUCE, from_function("torch", _torch_sum)),
        kernels=("oneshot", "twoshot"),
        check_points=_CHECK_POINTS,
    ),
    Experiment(
        name="all_reduce_rmsnorm",
        summary="The all-reduce, a residual add and an RMS norm, in one kernel.",
        parameters=(RANKS, TOKENS, HIDDEN, DTYPE),
        make_inputs=_fused_inputs,
        oracle=_fused_oracle,
        message_bytes=tensor_bytes,
        bus_factor=_bus_factor,
        floor_bytes=lambda point: _floor_bytes(point, 4),
        operation=all_reduce_rmsnorm,
        contenders=(*_OURS, *flashinfer.ALL_REDUCE, from_function("torch", _torch_fused)),
        positional=("x", "weight"),
        kernels=("oneshot", "twoshot"),
        check_points=_CHECK_POINTS,
    ),
)
