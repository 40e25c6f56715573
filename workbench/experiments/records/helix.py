"""The Helix exchange, alone and fused with the merge."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.collectives import reference
from workbench.collectives.helix.api import (
    helix_all_to_all,
    helix_merge,
    helix_reduce,
    max_channels,
)
from workbench.collectives.helix.config import EXCHANGE_KERNELS
from workbench.experiments.contenders import of_settings, ours, plain_torch
from workbench.experiments.peers import flashinfer_helix
from workbench.experiments.record import (
    RANKS,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
)
from workbench.experiments.records.movement import share_for_peers
from workbench.experiments.rounding import FLOAT32_NOISE, Bounded, bounds_of, exact_terms, total
from workbench.runtime.world import World

ENTRIES = Parameter("entries", 16, tuple(2**power for power in range(13)))
DIM = Parameter("dim", 512, (64, 128, 256, 512), least=8)
HALF = Parameter("dtype", "bfloat16", ("bfloat16", "float16"))
CHANNELS = Parameter("channels", 0, (0, 1, 2, 4, 8, 16))


def _inputs(point: Point, draw: Draw) -> PerRank:
    rows, ranks = (point["entries"], point["ranks"]), range(point["ranks"])
    return {
        "partial_o": [draw(*rows, point["dim"]) for _ in ranks],
        "softmax_stats": [
            torch.stack([draw(*rows).float(), draw(*rows).float().exp() + 1], -1) for _ in ranks
        ],
    }


def _revealing_inputs(point: Point, draw: Draw) -> PerRank:
    one = partial(draw, point["entries"], point["ranks"], point["dim"])
    return {**_inputs(point, draw), "partial_o": exact_terms(point["ranks"], one)}


def _exchanged(partial_o: list[Tensor], softmax_stats: list[Tensor]) -> tuple[list[Tensor], ...]:
    return tuple(reference.helix_all_to_all(field, 1) for field in (partial_o, softmax_stats))


def _exchange_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    return {
        name: Expected(values, values[0].dtype, rounded=False)
        for name, values in zip(("out", "stats_out"), _exchanged(**inputs), strict=True)
    }


def _merged(o: list[Tensor], stats: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [
        reference.helix_merge(own.to(dtype), *pairs.to(dtype).unbind(-1))
        for own, pairs in zip(o, stats, strict=True)
    ]


def _terms(o: Tensor, stats: Tensor) -> Tensor:
    """`[entries, ranks, dim]`: each shard's output times its share of the softmax."""
    most, exponentials = stats.double().unbind(-1)
    return (most + exponentials.log()).softmax(-1)[..., None] * o


def _bounded_merge(o: Tensor, stats: Tensor) -> Bounded:
    # A shard's share and its product may be rounded too.
    terms = [Bounded.exact(term).off_by(FLOAT32_NOISE) for term in _terms(o, stats).unbind(1)]
    return total([term.after_roundings(2, o.dtype) for term in terms], o.dtype)


def _reduce_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    o, stats = _exchanged(**inputs)
    merged, dtype = _merged(o, stats, torch.float64), o[0].dtype
    fields = list(zip(o, stats, strict=True))
    # Ours round once to the dtype, after float32 sums whose terms can cancel.
    slack = [FLOAT32_NOISE * _terms(*own).abs().sum(1).float() for own in fields]
    bounds = [
        bounds_of(exact, dtype, _bounded_merge, *own)
        for exact, own in zip(merged, fields, strict=True)
    ]
    return {"out": Expected(merged, dtype, ulps=1, slack=slack, bounds=bounds)}


def _exchange(world: World, *fields: Any, out: Any, stats_out: Any, **options: Any) -> Any:
    return helix_all_to_all(world, *fields, out=(out, stats_out), **options)


def _torch_exchange(world: World, *fields: list[Tensor], channels: int = 0) -> Any:
    return _exchanged(*fields)


def _torch_reduce(world: World, *fields: list[Tensor]) -> list[Tensor]:
    o, stats = _exchanged(*fields)
    return [each.to(o[0].dtype) for each in _merged(o, stats, torch.float32)]


def _unfused(trial: Trial) -> list[Setting]:
    between = tuple([torch.empty_like(own) for own in field] for field in trial.inputs.values())
    outputs = trial.fresh_outputs()

    def run() -> Any:
        exchanged = trial.call(helix_all_to_all, out=between)
        return helix_merge(trial.world, *exchanged, out=outputs["out"])

    return [Setting(run, outputs=outputs)]


def _channel_counts(trial: Trial) -> list[dict[str, int]]:
    most = 0 if trial.point["channels"] else max_channels(trial.world)
    counts = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, most // 2, most}
    return [{"channels": count} for count in sorted(counts) if 0 < count <= most]


def _message_bytes(point: Point) -> int:
    return int(point["entries"] * point["ranks"] * (2 * point["dim"] + 8))


_experiment = partial(
    Experiment,
    make_inputs=_inputs,
    message_bytes=_message_bytes,
    bus_factor=share_for_peers,
    size="entries",
    positional=("partial_o", "softmax_stats"),
)
_CHECK_POINTS = ({"entries": 3, "dim": 64}, {"entries": 1, "dim": 64}, {"entries": 0, "dim": 64})

EXPERIMENTS = (
    _experiment(
        name="helix_all_to_all",
        summary="Every rank gets all ranks' partial outputs and statistics for its own heads.",
        parameters=(RANKS, ENTRIES, DIM, HALF, CHANNELS),
        oracle=_exchange_oracle,
        # The inputs, the outputs, and all but a rank's own part written and read once.
        floor_bytes=lambda point: (4 * point["ranks"] - 2) * _message_bytes(point),
        operation=_exchange,
        contenders=(
            ours("workbench"),
            ours("workbench/registered", registered=True),
            flashinfer_helix.EXCHANGE,
            plain_torch(_torch_exchange),
        ),
        kernels=EXCHANGE_KERNELS,
        configurations=_channel_counts,
        options=lambda point, local_ranks: CHANNELS.unless_default(point),
        # The last takes several steps.
        check_points=(*_CHECK_POINTS, *({"entries": n, "dim": 64, "channels": 1} for n in (2, 40))),
    ),
    _experiment(
        name="helix_reduce",
        summary="Every rank gets the attention output of its own heads, merged over all shards.",
        parameters=(RANKS, ENTRIES, DIM, HALF),
        revealing_inputs=_revealing_inputs,
        oracle=_reduce_oracle,
        floor_bytes=lambda point: (3 * point["ranks"] - 1) * _message_bytes(point),
        operation=helix_reduce,
        contenders=(
            ours("workbench"),
            of_settings("workbench/unfused", _unfused),
            flashinfer_helix.FUSED_MERGE,
            flashinfer_helix.EXCHANGE_THEN_MERGE,
            plain_torch(_torch_reduce),
        ),
        kernels=("helix_reduce",),
        check_points=(*_CHECK_POINTS, {"entries": 200, "dim": 64}),
    ),
)
