"""The MoE calls that do two things in one launch, beside the launches that they replace."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench import balance
from workbench.balance import reference as balance_reference
from workbench.collectives.reference import all_reduce_rmsnorm
from workbench.experiments.contenders import of_settings
from workbench.experiments.record import (
    Contender,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
    tensor_bytes,
)
from workbench.experiments.records import moe
from workbench.experiments.records.balance import SHARES, placement_at
from workbench.experiments.rounding import Bounded, bounds_of, norm_terms, rms_norm
from workbench.layers.rows.norms import norm
from workbench.moe import gate, reference
from workbench.runtime.launch.kernel import Kernel

_GATE, _EXCHANGE = moe.EXPERIMENTS


def _exchange_inputs(point: Point, draw: Draw) -> PerRank:
    """Tokens and weights have so few bits that float32 sums are exact in any order."""
    sent, weight = _EXCHANGE.make_inputs(point, draw), draw(point["hidden"])
    added = ["residual", *["shared"] * point["shared"]]
    return {
        "x": [own.bfloat16().to(own.dtype) for own in sent["x"]],
        "ids": sent["ids"],
        "weights": [(own * 64).ceil() / 64 for own in sent["weights"]],
        "weight": [weight.clone() for _ in sent["x"]],
        **{name: [draw(*own.shape) for own in sent["x"]] for name in added},
    }


def _revealing_inputs(point: Point, draw: Draw) -> PerRank:
    inputs, one = _exchange_inputs(point, draw), partial(draw, point["tokens"], point["hidden"])
    names = [name for name in ("x", "residual", "shared") if name in inputs]
    # A token comes back up to top_k times, so its terms must leave room for that many.
    ranks = [norm_terms(point["top_k"] + 2, one)[:3] for _ in range(point["ranks"])]
    return {**inputs, **{name: [own[i] for own in ranks] for i, name in enumerate(names)}}


def _bounded_norm(point: Point, weight: Tensor, x: Tensor, *others: Tensor) -> Bounded:
    return rms_norm(moe.bounded_combine(point, x, *others), weight, x.dtype)


def _exchange_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    """Every expert returns its input."""
    results, dtype = [], inputs["x"][0].dtype
    for rank, x in enumerate(inputs["x"]):
        here = reference.on_rank(inputs["ids"][rank], point["experts"], point["ranks"])
        times = here.any(1)
        if point["layout"] == "by_expert":
            times = (here * inputs["weights"][rank][..., None]).sum(1)
        total = torch.zeros_like(x, dtype=torch.float64)
        for own in times.unbind(1):
            total += (x.double() * own[:, None]).to(dtype)
        terms = [total.to(dtype), *inputs.get("shared", [])[rank : rank + 1]]
        weight = inputs["weight"][rank]
        normed, z = all_reduce_rmsnorm(terms, weight, inputs["residual"][rank])
        own_inputs = [each[rank] for name, each in inputs.items() if name != "weight"]
        of_norm = bounds_of(normed, dtype, partial(_bounded_norm, point, weight), *own_inputs)
        of_sum = bounds_of(z, dtype, partial(moe.bounded_combine, point), *own_inputs)
        results.append(
            {
                "out": Expected([normed], dtype, ulps=1, bounds=[of_norm]),
                "residual_out": Expected([z], dtype, bounds=[of_sum]),
            }
        )
    return Expected.joined(results)


def _round_trip(trial: Trial, kernel: Kernel | None = None, fused: bool = True) -> list[Setting]:
    inputs, outputs = trial.inputs, trial.fresh_outputs()
    exchange = moe.exchange_at(trial, kernel=kernel)
    options: dict[str, Any] = {name: inputs[name] for name in ("weight", "residual")} | {**outputs}

    def run() -> Any:
        sent = exchange.dispatch(inputs["x"], inputs["ids"], inputs["weights"])
        if fused:
            return exchange.combine(sent.x, sent, shared=inputs.get("shared"), **options)
        y = exchange.combine(sent.x, sent, out=outputs["out"])
        return norm(trial.world, y, second_residual=inputs.get("shared"), **options)

    return [Setting(run, outputs=outputs)]


def _routing_oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    chosen = _GATE.oracle(inputs, point)
    ids = chosen["ids"].values
    routes = balance_reference.Routes(placement_at(point), device=ids[0].device)
    slots = [routes(own, rank, len(ids)) for rank, own in enumerate(ids)]
    counts = [balance_reference.count(own, point["experts"]) for own in ids]
    return {**chosen, "slots": Expected(slots, torch.int32), "count": Expected(counts, torch.int32)}


def _gate_and_route(
    trial: Trial, kernel: Kernel | None = None, fused: bool = True
) -> list[Setting]:
    world, outputs = trial.world, trial.fresh_outputs()
    statistics = balance.Statistics(world, trial.point["experts"])
    statistics.count = outputs["count"]
    routing: dict[str, Any] = {"placement": placement_at(trial.point), "statistics": statistics}
    ids, weights, slots, _ = outputs.values()

    def run() -> Any:
        if fused:
            trial.call(gate, out=(ids, weights, slots), kernel=kernel, **routing)
        else:
            trial.call(gate, out=(ids, weights))
            balance.route(world, ids, out=slots, **routing)
        return tuple(outputs.values())

    return [Setting(run, outputs=outputs)]


EXPERIMENTS = (
    Experiment(
        name="moe_exchange_rmsnorm",
        summary="Dispatch, and a combine that adds the residual and applies an RMS norm.",
        parameters=(
            *(each for each in _EXCHANGE.parameters if each.name != "wire"),
            Parameter("shared", 1, (0, 1), most=1),  # whether a shared expert's output is added
        ),
        make_inputs=_exchange_inputs,
        revealing_inputs=_revealing_inputs,
        oracle=_exchange_oracle,
        floor_bytes=lambda point: (
            _EXCHANGE.floor_bytes({**point, "wire": "native"})
            + (2 + point["shared"]) * point["ranks"] * tensor_bytes(point)
        ),
        contenders=(
            of_settings("workbench", _round_trip),
            # The norm's own kernel rounds once for both terms, so its bits differ.
            Contender("workbench/unfused", partial(_round_trip, fused=False), launches=True),
        ),
        kernels=("moe_combine",),
        with_kernel=_round_trip,
        check_points=(
            {"tokens": 7, "hidden": 1040, "experts": 16, "top_k": 2},
            {"tokens": 2, "hidden": 520, "experts": 8, "top_k": 3, "layout": "by_expert"},
        ),
    ),
    replace(
        _GATE,
        name="moe_gate_route",
        summary="Each rank chooses its tokens' experts, counts them and routes them to slots.",
        parameters=(*_GATE.parameters, SHARES),
        oracle=_routing_oracle,
        floor_bytes=lambda point: (
            _GATE.floor_bytes(point) + 4 * point["ranks"] * point["tokens"] * point["top_k"]
        ),
        operation=None,
        contenders=(
            of_settings("workbench", _gate_and_route),
            of_settings("workbench/unfused", partial(_gate_and_route, fused=False)),
        ),
        with_kernel=_gate_and_route,
        check_points=({"tokens": 3}, {"tokens": 13, "shares": "load-aware"}),
    ),
)
