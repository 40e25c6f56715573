"""The all-reduce that ends in FP8, beside the two launches that it replaces."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.collectives import reference
from workbench.collectives.all_reduce.api import all_reduce, all_reduce_rmsnorm
from workbench.collectives.all_reduce.config import GROUP_SIZE
from workbench.experiments.contenders import of_settings, ours
from workbench.experiments.record import (
    Contender,
    Expected,
    PerRank,
    Point,
    Setting,
    Trial,
    tensor_bytes,
)
from workbench.experiments.records.all_reduce import EXPERIMENTS as _ALL_REDUCES
from workbench.experiments.records.all_reduce import bounded_norm, normed_sum
from workbench.experiments.rounding import FLOAT32_NOISE, Bounded, bounds_of, reduction, to_fp8
from workbench.layers.rows.norms import norm
from workbench.layers.rows.quantized import quantize
from workbench.runtime.world import World

_FUSED, _FP8 = _ALL_REDUCES[1], torch.float8_e4m3fn
_Bounding = Callable[..., Bounded]


def quantized(
    rows: Tensor, compute: _Bounding, unscaled: _Bounding, *inputs: Tensor
) -> dict[str, Expected]:
    """One rank's float64 `rows` as FP8 and a scale for each.

    `compute(*inputs)` bounds the rows. `unscaled` may leave out a factor that a whole row shares,
    since its error goes into the scale alone.
    """
    scales = reference.row_scales(rows)
    values = (rows / scales).clamp(-reference.FP8_MAX, reference.FP8_MAX)
    of_values = bounds_of(values, _FP8, lambda *own: to_fp8(unscaled(*own))[0], *inputs)
    of_scales = bounds_of(scales, torch.float32, lambda *own: to_fp8(compute(*own))[1], *inputs)
    # Ours round to nearest, after float32's noise in the row and in its scale.
    noise = (3 * FLOAT32_NOISE * values.abs()).float()
    return {
        "out": Expected([values], _FP8, ulps=0.5, slack=[noise], bounds=[of_values]),
        "scales_out": Expected([scales], torch.float32, ulps=1, bounds=[of_scales]),
    }


def _oracle(inputs: PerRank, point: Point, group_size: int | None = None) -> dict[str, Expected]:
    x, weight, residual = inputs["x"], inputs["weight"][0], inputs["residual"][0]
    exact, hidden = normed_sum(x, weight, residual), point["hidden"]
    size = group_size or hidden

    def in_groups(rows: Tensor) -> Tensor:
        return torch.unflatten(torch.nn.functional.pad(rows, (0, -hidden % size)), 1, (-1, size))

    def grouped(rows: Bounded) -> Bounded:
        return Bounded(in_groups(rows.value), in_groups(rows.error.expand_as(rows.value)))

    def normed(*terms: Tensor) -> Bounded:
        return grouped(bounded_norm(weight, *terms))

    def unscaled(*terms: Tensor) -> Bounded:
        weighted = reduction(terms, "sum") * Bounded.exact(weight)
        return grouped(weighted.off_by(FLOAT32_NOISE).after_roundings(2, weight.dtype))

    narrow = quantized(in_groups(exact["out"].values[0]), normed, unscaled, *x, residual)
    one = {
        name: output.select(lambda own: [own[0].flatten(1)[:, :hidden]])
        for name, output in narrow.items()
    }
    return Expected.joined([one | {"residual_out": exact["residual_out"]}] * point["ranks"])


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


def _then_quantize(trial: Trial) -> list[Setting]:
    world, inputs, outputs = trial.world, trial.inputs, trial.fresh_outputs()
    normed = [torch.empty_like(own) for own in inputs["x"]]
    out, scales, z = outputs.values()

    def run() -> Any:
        trial.call(all_reduce_rmsnorm, out=normed, residual_out=z)
        quantize(world, normed, _FP8, group_size=GROUP_SIZE, out=out, scales_out=scales)
        return out, scales, z

    return [Setting(run, outputs=outputs)]


def _floor_bytes(point: Point) -> float:
    fp8_bytes = point["tokens"] * point["hidden"]
    return float(_FUSED.floor_bytes(point) - point["ranks"] * (tensor_bytes(point) - fp8_bytes))


_BY_ROW = replace(
    _FUSED,
    name="all_reduce_rmsnorm_fp8",
    summary="The all-reduce, a residual add, an RMS norm and FP8 with a scale for each row.",
    oracle=_oracle,
    floor_bytes=_floor_bytes,
    operation=_fused,
    contenders=(ours("workbench"), of_settings("workbench/unfused", _unfused)),
    kernels=(),
    check_points=({"tokens": 7, "hidden": 512}, {"tokens": 2, "hidden": 33}),
    configurations=None,
)
_BY_GROUP = replace(
    _BY_ROW,
    name="all_reduce_rmsnorm_fp8_groups",
    summary=f"The fused all-reduce into FP8, with a scale for each {GROUP_SIZE} columns.",
    oracle=partial(_oracle, group_size=GROUP_SIZE),
    operation=partial(_fused, group_size=GROUP_SIZE),
    # It rounds the norm to x's dtype on the way, so it gets a peer's allowance.
    contenders=(ours("workbench"), Contender("workbench/unfused", _then_quantize, launches=True)),
    check_points=({"tokens": 7, "hidden": 512}, {"tokens": 2, "hidden": 161}),
)
EXPERIMENTS = _BY_ROW, _BY_GROUP
