"""The MoE gate, and dispatch with combine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor

from workbench.experiments.contenders import of_settings, ours
from workbench.experiments.peers import flashinfer_moe
from workbench.experiments.record import (
    FLOAT,
    HIDDEN,
    RANKS,
    TOKENS,
    Contender,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
    random_rows,
    tensor_bytes,
)
from workbench.experiments.rounding import FLOAT32_NOISE, Bounded, bounds_of, total
from workbench.models import SCORINGS
from workbench.moe import Exchange, draw_routing, gate, reference, routing
from workbench.moe.exchange.api import KERNELS, LAYOUTS
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.world import World


@dataclass(frozen=True)
class _Routing(Parameter):
    """Also takes another exponent, or the path of an expert-load file."""

    def parse(self, value: object) -> str:
        if not isinstance(value, str | PathLike):
            raise InvalidArgument(f"routing must be a name or a path, not {value!r}.")
        return str(fspath(value))


EXPERTS = Parameter("experts", 256, (8, 16, 64, 128, 256, 384, 896), least=1, most=1 << 14)
TOP_K = Parameter("top_k", 8, (1, 2, 4, 6, 8, 16), least=1, most=32)
ROUTING = _Routing("routing", "uniform", routing.KINDS)
_APPROXIMATE_TANH = 2**-11  # the relative error that PTX gives for tanh.approx.f32
_GATE_SHAPE = (
    Parameter("groups", 8, (1, 2, 4, 8), least=1, most=32),
    Parameter("top_groups", 4, (1, 2, 3, 4), least=1, most=32),
    Parameter("scoring", "sigmoid", SCORINGS),
)


def _gate_options(point: Point, local_ranks: Sequence[int] = ()) -> dict[str, Any]:
    chosen = {name: point[name] for name in ("top_k", "groups", "scoring")}
    return chosen | {"top_groups": min(point["top_groups"], point["groups"]), "scale": 2.5}


def _gate_inputs(point: Point, draw: Draw) -> PerRank:
    """Rows in which no two scores are so close that rounding could change the choice."""
    experts, options = point["experts"], _gate_options(point)
    in_a_group, left = divmod(experts, point["groups"])
    if left or point["top_k"] > in_a_group * options["top_groups"]:
        raise InvalidArgument(f"{experts} experts do not go with {options}.")
    size = 1 / experts if point["scoring"] == "softmax" else 1.0
    rows, bias = draw(256, experts), 0.1 * size * draw(experts).float()
    ids = [
        reference.gate(rows.double(), bias=bias + sign * noise, **options)[0]
        for noise in 3e-4 * size * draw(3, experts).double()
        for sign in (1, -1)
    ]
    clear = rows[(torch.stack(ids) == ids[0]).all(0).all(1)]
    picks = torch.arange(point["ranks"] * point["tokens"], device=rows.device) % len(clear)
    logits = clear[picks].view(point["ranks"], point["tokens"], experts)
    return {"logits": [own.clone() for own in logits], "bias": [bias] * point["ranks"]}


def _bounded_weights(logits: Tensor, ids: Tensor, weights: Tensor, point: Point) -> Bounded:
    if point["scoring"] != "sigmoid":
        return Bounded.exact(weights).off_by(FLOAT32_NOISE)
    # FlashInfer's sigmoid is (1 + tanh(x / 2)) / 2, with the GPU's approximate tanh.
    scores = logits.double().gather(1, ids.long()).sigmoid()
    error = _APPROXIMATE_TANH * (scores - 0.5).abs()
    shares = Bounded(scores, error) / Bounded(scores.sum(1, True), error.sum(1, True))
    return (shares * Bounded.exact(weights.sum(1, True))).off_by(FLOAT32_NOISE)


def _gate_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    exact = [
        reference.gate(own.double(), bias=inputs["bias"][0], **_gate_options(point))
        for own in inputs["logits"]
    ]
    bounds = [
        _bounded_weights(logits, ids, weights, point).around(weights, torch.float32)
        for logits, (ids, weights) in zip(inputs["logits"], exact, strict=True)
    ]
    return {
        "ids": Expected([ids for ids, _ in exact], torch.int32),
        "weights": Expected([each for _, each in exact], torch.float32, ulps=1, bounds=bounds),
    }


def _gate(world: World, logits: Any, *, ids: Any, weights: Any, **options: Any) -> Any:
    return gate(world, logits, out=(ids, weights), **options)


def _gate_in_torch(trial: Trial) -> list[Setting]:
    """The calls that models make."""
    options = _gate_options(trial.point)
    groups, top_groups = options["groups"], options["top_groups"]

    def one(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        scores = reference.scores_of(logits.float(), options["scoring"])
        biased = scores + bias
        if top_groups < groups:
            grouped = biased.unflatten(1, (groups, -1))
            worth = grouped.topk(min(2, grouped.shape[2])).values.sum(-1)
            shut = torch.full_like(worth, -math.inf).scatter_(
                1, worth.topk(top_groups).indices, 0.0
            )
            biased = (grouped + shut[..., None]).flatten(1)
        ids = biased.topk(options["top_k"]).indices
        weights = scores.gather(1, ids)
        return ids.int(), weights * (options["scale"] / weights.sum(-1, keepdim=True))

    def run() -> tuple[list[Tensor], ...]:
        return tuple(map(list, zip(*map(one, *trial.inputs.values()), strict=True)))

    return [Setting(run)]


def _logit_bytes(point: Point) -> int:
    return tensor_bytes({**point, "hidden": point["experts"]})


def _gate_floor(point: Point) -> int:
    return int(point["ranks"] * (_logit_bytes(point) + 8 * point["tokens"] * point["top_k"]))


def _exchange_inputs(point: Point, draw: Draw) -> PerRank:
    x = random_rows(point, draw)["x"]
    seed = int(draw(4).float().abs().sum() * 1e6)
    shape = point["ranks"] * point["tokens"], point["experts"], point["top_k"]
    drawn = draw_routing(*shape, point["routing"], seed=seed, device=x[0].device)
    ids, weights = ([own.clone() for own in each.tensor_split(len(x))] for each in drawn)
    return {"x": x, "ids": ids, "weights": weights}


def bounded_combine(
    point: Point, x: Tensor, ids: Tensor, weights: Tensor, *added: Tensor
) -> Bounded:
    """The sum of what comes back for each token, and of the tensors that are `added` to it."""
    here, row = reference.on_rank(ids, point["experts"], point["ranks"]), Bounded.exact(x)
    times = here.any(1) if point["layout"] == "by_rank" else weights * here.any(2)
    factors = [Bounded.exact(each).rounded(x.dtype) for each in times.double().split(1, 1)]
    terms = [(row * factor).rounded(x.dtype) for factor in factors]
    return total([*terms, *map(Bounded.exact, added)], x.dtype)


def _exchange_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    """Every expert returns its input."""
    results, bounds, by_rank = [], [], point["layout"] == "by_rank"
    for x, ids, weights in zip(*inputs.values(), strict=True):
        if point["wire"] == "fp8":
            x = reference.dequantize(*reference.quantize(x), x.dtype)
        copies = reference.on_rank(ids, point["experts"], point["ranks"]).any(1)
        results.append(x.float() * (copies if by_rank else weights).sum(1, keepdim=True))
        bounds.append(
            bounds_of(results[-1], x.dtype, partial(bounded_combine, point), x, ids, weights)
        )
    dtype = inputs["x"][0].dtype
    exact = by_rank and dtype != torch.float32
    # Each rank's part is rounded, and may be subnormal.
    limits = torch.finfo(dtype)
    ulps, slack = (0, 0.0) if exact else (2, point["top_k"] * limits.tiny * limits.eps)
    return {"out": Expected(results, dtype, ulps, slack=slack, bounds=bounds)}


def _stays_in_place(point: Point) -> bool:
    return (point["layout"], point["wire"]) == ("by_rank", "native")


def exchange_at(trial: Trial, **options: Any) -> Exchange:
    point, dtype = trial.point, trial.inputs["x"][0].dtype
    options |= {name: point[name] for name in ("experts", "hidden", "top_k", "layout")}
    most = max(point["tokens"], 1)
    return Exchange(trial.world, max_tokens=most, dtype=dtype, in_flight=1, **options)


def _round_trip(trial: Trial, kernel: Kernel | None = None, in_place: bool = True) -> list[Setting]:
    point, outputs, dtype = trial.point, trial.fresh_outputs(), trial.inputs["x"][0].dtype
    in_place = in_place and _stays_in_place(point)
    exchange = exchange_at(trial, fp8=point["wire"] == "fp8", in_place=in_place, kernel=kernel)
    widened = None
    if point["wire"] == "fp8":  # widening is the experts' work, so it is done once, untimed
        sent = exchange.dispatch(*trial.inputs.values())
        trial.world.synchronize()
        rows = zip(sent.x, sent.scales, strict=True)
        widened = [reference.dequantize(*each, dtype) for each in rows]
        exchange.combine(widened, sent)
        trial.world.synchronize()

    def run() -> Any:
        sent = exchange.dispatch(*trial.inputs.values())
        return exchange.combine(widened or sent.x, sent, out=outputs["out"])

    return [Setting(run, outputs=outputs)]


@cache
def _copies(ranks: int, experts: int, top_k: int, kind: str) -> float:
    """The ranks that a token goes to, on average."""
    ids = draw_routing(4096, experts, top_k, kind).ids
    return float(reference.on_rank(ids, experts, ranks).any(1).sum()) / len(ids)


def _exchange_floor(point: Point) -> float:
    ranks, top_k = point["ranks"], point["top_k"]
    copies = _copies(ranks, point["experts"], top_k, point["routing"])
    on_wire = 2 * copies * (ranks - 1) / ranks  # written and read
    narrow = 1 / getattr(torch, point["dtype"]).itemsize if point["wire"] == "fp8" else 1
    if _stays_in_place(point):  # a row is written once at each rank, and read from there
        rows = 1 + 2 * copies + 1
    elif point["layout"] == "by_rank":  # dispatch lands in its output
        rows = 1 + copies * narrow + copies + on_wire + 1
    else:
        rows = 1 + (on_wire + top_k) * narrow + top_k + on_wire + 1
    return float(rows * ranks * tensor_bytes(point))


EXPERIMENTS = (
    Experiment(
        name="moe_gate",
        summary="Each rank chooses the experts of its own tokens. Nothing is sent.",
        parameters=(
            *(RANKS, TOKENS, EXPERTS, TOP_K, *_GATE_SHAPE),
            Parameter("dtype", "float32", FLOAT.choices),
        ),
        make_inputs=_gate_inputs,
        oracle=_gate_oracle,
        message_bytes=_logit_bytes,
        floor_bytes=_gate_floor,
        operation=_gate,
        contenders=(ours("workbench"), flashinfer_moe.GATE, Contender("torch", _gate_in_torch)),
        positional=("logits",),
        options=_gate_options,
        check_points=(
            {"tokens": 3},
            {"tokens": 2, "experts": 60, "groups": 1, "scoring": "softmax"},
        ),
    ),
    Experiment(
        name="moe_exchange",
        summary="Dispatch and combine, with experts that return their input.",
        parameters=(
            *(RANKS, TOKENS, HIDDEN, EXPERTS, TOP_K, FLOAT, ROUTING),
            Parameter("layout", "by_rank", LAYOUTS),
            Parameter("wire", "native", ("native", "fp8")),
        ),
        make_inputs=_exchange_inputs,
        oracle=_exchange_oracle,
        floor_bytes=_exchange_floor,
        contenders=(
            of_settings("workbench", _round_trip),
            of_settings(
                "workbench/out-of-place", partial(_round_trip, in_place=False), by_default=False
            ),
            *flashinfer_moe.EXCHANGE,
        ),
        kernels=KERNELS,
        with_kernel=_round_trip,
        configurations=lambda trial: [{"algorithm": "unfenced"}, {"algorithm": "fenced"}],
        check_points=(
            {"tokens": 37, "hidden": 128, "experts": 16, "top_k": 2},  # enough to be pulled
            {"tokens": 4, "hidden": 320, "experts": 8, "top_k": 3, "layout": "by_expert"},
        ),
    ),
)
