"""The kernel that streams experts' matrices."""

from typing import Any

import torch

from workbench.experiments.contenders import of_settings
from workbench.experiments.record import (
    HIDDEN,
    RANKS,
    TOKENS,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
)
from workbench.experiments.rounding import Bounded
from workbench.moe.product import product, tiles_for
from workbench.moe.weights import narrow, widen
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.launch.kernel import Kernel

_FLOAT32_SUMS = 2**-20  # of the sum of the products' sizes; a tensor core cuts its terms off


def _inputs(point: Point, draw: Draw) -> PerRank:
    """Experts get random shares of the rows, and some none."""
    if point["hidden"] % 16:
        raise InvalidArgument(f"hidden must be a multiple of 16, not {point['hidden']}.")
    ranks, experts, tokens = range(point["ranks"]), point["experts"], point["tokens"]
    x = [draw(tokens, point["hidden"]) for _ in ranks]
    matrices = [draw(experts, point["outputs"], point["hidden"]) / 8 for _ in ranks]
    counts = (draw(tokens, experts).argmax(1).bincount(minlength=experts) for _ in ranks)
    offsets = [torch.nn.functional.pad(each.cumsum(0), (1, 0)).int() for each in counts]
    if point["weights"] == "native":
        return {"x": x, "matrices": matrices, "offsets": offsets}
    values, scales = map(list, zip(*map(narrow, matrices), strict=True))
    return {"x": x, "matrices": values, "offsets": offsets, "scales": scales}


def _revealing_inputs(point: Point, draw: Draw) -> PerRank:
    return _inputs(point, lambda *shape: draw(*shape).abs())


def _oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    values, slack = [], []
    for rank, x in enumerate(inputs["x"]):
        scales = inputs["scales"][rank] if "scales" in inputs else None
        matrices = widen(inputs["matrices"][rank], scales, torch.float64)
        pairs = list(
            zip(x.double().split(inputs["offsets"][rank].diff().tolist()), matrices, strict=True)
        )
        values.append(torch.cat([rows @ matrix.mT for rows, matrix in pairs]))
        sizes = torch.cat([rows.abs() @ matrix.abs().mT for rows, matrix in pairs])
        slack.append(_FLOAT32_SUMS * sizes)
    dtype = inputs["x"][0].dtype
    bounds = [Bounded(*each).around(each[0], dtype) for each in zip(values, slack, strict=True)]
    return {"out": Expected(values, dtype, ulps=1, slack=slack, bounds=bounds)}


def _settings(trial: Trial, kernel: Kernel | None = None) -> list[Setting]:
    named: dict[str, Any] = {**trial.inputs, **trial.fresh_outputs(), "kernel": kernel}
    tiles = tiles_for(trial.point["tokens"] / trial.point["experts"])

    def run() -> Any:
        return product(trial.world, dtype=named["x"][0].dtype, tiles=tiles, **named)

    return [Setting(run, outputs={"out": named["out"]})]


def _matrix_bytes(point: Point) -> int:
    used = min(point["experts"], point["tokens"]) * point["outputs"] * point["hidden"]
    return int(used * (1 if point["weights"] == "fp8" else 2))


EXPERIMENTS = (
    Experiment(
        name="moe_product",
        summary="Each rank multiplies its rows by their experts' matrices. Nothing is sent.",
        parameters=(
            *(RANKS, TOKENS, HIDDEN),
            Parameter("outputs", 64, (64, 768, 2048, 7168), least=1),
            Parameter("experts", 4, (1, 4, 16, 32), least=1, most=2048),
            Parameter("dtype", "bfloat16", ("bfloat16", "float16")),
            Parameter("weights", "native", ("native", "fp8")),
        ),
        make_inputs=_inputs,
        revealing_inputs=_revealing_inputs,
        oracle=_oracle,
        message_bytes=_matrix_bytes,
        contenders=(of_settings("workbench", _settings),),
        kernels=("moe_product",),
        with_kernel=_settings,
        check_points=(
            {"tokens": 37, "hidden": 272, "outputs": 40},
            {"tokens": 3, "hidden": 64, "outputs": 9, "experts": 40},
        ),
    ),
)
