"""The all-reduce that ends in FP8, beside the two launches that it replaces."""

from dataclasses import replace
from typing import Any

import torch

from workbench.collectives import reference
from workbench.collectives.all_reduce import all_reduce, all_reduce_rmsnorm
from workbench.experiments.all_reduce import EXPERIMENTS as _ALL_REDUCES
from workbench.experiments.contenders import ours
from workbench.experiments.record import (
    Contender,
    Expected,
    PerRank,
    Point,
    Setting,
    Trial,
    tensor_bytes,
)
from workbench.layers.norms import norm
from workbench.runtime.world import World

_FUSED, _FP8 = _ALL_REDUCES[1], torch.float8_e4m3fn


def _oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    exact = _FUSED.oracle(inputs, point)
    normed = exact["out"].values[0]
    scales = reference.row_scales(normed)
    values = (normed / scales).clamp(-reference.FP8_MAX, reference.FP8_MAX)
    return {
        "out": Expected([values] * point["ranks"], _FP8, ulps=1),
        "scales_out": Expected([scales] * point["ranks"], torch.float32, ulps=1),
        "residual_out": exact["residual_out"],
    }


def _fused(world: World, *tensors: Any, **options: Any) -> Any:
    normed, z = all_reduce_rmsnorm(world, *tensors, quantize=_FP8, **options)
    return normed.values, normed.scales, z


def _unfused(trial: Trial) -> list[Setting]:
    world, inputs, outputs = trial.world, trial.inputs, trial.fresh_outputs()
    sums = [torch.empty_like(own) for own in inputs["x"]]
    options: dict[str, Any] = {"residual": inputs["residual"], "quantize": _FP8, **outputs}

    def run() -> Any:
        norm(world, all_reduce(world, inputs["x"], out=sums), inputs["weight"], **options)
        return tuple(outputs.values())

    return [Setting(run, outputs=outputs)]


def _floor_bytes(point: Point) -> float:
    fp8_bytes = point["tokens"] * point["hidden"]
    return float(_FUSED.floor_bytes(point) - point["ranks"] * (tensor_bytes(point) - fp8_bytes))


EXPERIMENTS = (
    replace(
        _FUSED,
        name="all_reduce_rmsnorm_fp8",
        summary="The all-reduce, a residual add, an RMS norm and FP8 with a scale for each row.",
        oracle=_oracle,
        floor_bytes=_floor_bytes,
        operation=_fused,
        contenders=(
            ours("workbench"),
            Contender("workbench/unfused", _unfused, None, launches=True),
        ),
        kernels=(),
        check_points=({"tokens": 7, "hidden": 512}, {"tokens": 2, "hidden": 33}),
        configurations=None,
    ),
)
