"""The load balancer's kernels: counting expert ids, and routing them to slots."""

from functools import cache

import torch
from torch import Tensor

from workbench.balance import Placement, Statistics, plan, reference, route, synthetic_loads
from workbench.balance.loads import MAX_EXPERTS
from workbench.experiments.contenders import of_settings, ours
from workbench.experiments.record import (
    RANKS,
    Contender,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
)
from workbench.runtime.tensors import ceil_div

TOKENS = Parameter("tokens", 16, tuple(4**power for power in range(8)))
EXPERTS = Parameter("experts", 256, (8, 64, 128, 256, 384, 896, 2560), 1, MAX_EXPERTS)
TOP_K = Parameter("top_k", 8, (1, 2, 4, 8, 16), least=1)
SHARES = Parameter("shares", "even", ("even", "load-aware"))


@cache
def _placement(ranks: int, experts: int, shares: str) -> Placement:
    """An eighth more slots than experts, for synthetic loads."""
    planned_for, latest = synthetic_loads(2, 1, experts)
    placement = plan(planned_for, ranks, ceil_div(experts * 9, 8 * ranks), method="greedy")
    return placement if shares == "even" else placement.with_shares(latest)


def placement_at(point: Point) -> Placement:
    return _placement(point["ranks"], point["experts"], point["shares"])


def _inputs(point: Point, draw: Draw) -> PerRank:
    """Ids as those loads give them, of which one in a hundred names no expert."""
    loads = synthetic_loads(2, 1, point["experts"])[1, 0]
    ids = []
    for _ in range(point["ranks"]):
        uniform = torch.special.ndtr(draw(point["tokens"], point["top_k"])) * 1.01
        ends = (loads.cumsum(0) / loads.sum()).float().to(uniform.device)
        ids.append(torch.searchsorted(ends, uniform).int())
    return {"expert_ids": ids}


def _routes(inputs: PerRank, point: Point) -> dict[str, Expected]:
    ids = inputs["expert_ids"]
    routes = reference.Routes(placement_at(point), device=ids[0].device)
    slots = [routes(each, rank, len(ids)) for rank, each in enumerate(ids)]
    return {"out": Expected(slots, torch.int32)}


def _counts(inputs: PerRank, point: Point) -> dict[str, Expected]:
    counts = [reference.count(ids, point["experts"]) for ids in inputs["expert_ids"]]
    return {"count": Expected(counts, torch.int32)}


def _route_and_count(trial: Trial) -> list[Setting]:
    outputs, statistics = trial.fresh_outputs(), Statistics(trial.world, trial.point["experts"])
    return [Setting(trial.bind(route, **outputs, statistics=statistics), outputs=outputs)]


def _count(trial: Trial) -> list[Setting]:
    statistics = Statistics(trial.world, trial.point["experts"])

    def run() -> list[Tensor]:
        statistics.update(trial.inputs["expert_ids"])
        return statistics.count

    return [Setting(run)]


def _torch_route(trial: Trial) -> list[Setting]:
    world, placement = trial.world, placement_at(trial.point)
    routes = [reference.Routes(placement, device=device) for device in world.devices]
    own = list(zip(routes, trial.inputs["expert_ids"], world.local_ranks, strict=True))
    return [Setting(lambda: [each(ids, rank, world.size) for each, ids, rank in own])]


def _torch_count(trial: Trial) -> list[Setting]:
    ids, experts = trial.inputs["expert_ids"], trial.point["experts"]
    return [Setting(lambda: [reference.count(each, experts) for each in ids])]


def _id_bytes(point: Point) -> int:
    return int(4 * point["tokens"] * point["top_k"])


EXPERIMENTS = (
    Experiment(
        name="expert_route",
        summary="Every rank turns its [tokens, top_k] expert ids into slot ids.",
        parameters=(RANKS, TOKENS, EXPERTS, TOP_K, SHARES),
        make_inputs=_inputs,
        oracle=_routes,
        message_bytes=_id_bytes,
        floor_bytes=lambda point: 2 * point["ranks"] * _id_bytes(point),
        operation=route,
        contenders=(
            ours("workbench"),
            of_settings("workbench/with-statistics", _route_and_count),
            Contender("torch", _torch_route),
        ),
        positional=("expert_ids",),
        options=lambda point, local_ranks: {"placement": placement_at(point)},
        check_points=({"tokens": 1}, {"tokens": 37, "shares": "load-aware"}, {"tokens": 0}),
    ),
    Experiment(
        name="expert_statistics",
        summary="Every rank counts its [tokens, top_k] expert ids, and updates its loads.",
        parameters=(RANKS, TOKENS, EXPERTS, TOP_K),
        make_inputs=_inputs,
        oracle=_counts,
        message_bytes=_id_bytes,
        floor_bytes=lambda point: point["ranks"] * _id_bytes(point),
        contenders=(
            of_settings("workbench", _count),
            Contender("torch", _torch_count),
        ),
        positional=("expert_ids",),
        options=lambda point, local_ranks: {"experts": point["experts"]},
        check_points=({"tokens": 3}, {"tokens": 260}, {"tokens": 0}),
    ),
)
