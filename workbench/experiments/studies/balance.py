"""What the load balancer costs an MoE layer, and what it saves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.balance import Balancer, Placement, Statistics
from workbench.balance.reference import Routes
from workbench.experiments.compare import compare_rows
from workbench.experiments.record import (
    RANKS,
    TOKENS,
    Beside,
    Experiment,
    Parameter,
    Point,
    Setting,
    study,
)
from workbench.experiments.studies.moe_stages import MOST_ERROR
from workbench.models import ModelShape
from workbench.moe import Layer, Weights, draw_routing
from workbench.moe.experts import Experts, activate, run_experts
from workbench.runtime.world import World

PLAIN, COUNTED, LIVE = "no balancer", "statistics and routing", "live balancer"
_MODEL = ModelShape.of("deepseek-v3")
_CHECKED_ROWS = 8


@contextmanager
def _steps(world: World, point: Point) -> Iterator[dict[str, Setting]]:
    """Experts are narrow, so that microseconds show, and never move, so all do the same work."""
    shape = replace(_MODEL, hidden=1024, intermediate=128, shared_intermediate=0)
    weights = Weights.random(shape, device=world.devices[0])
    layer = Layer(world, shape, weights, max_tokens=max(point["tokens"], 128))
    x = [torch.randn(point["tokens"], shape.hidden, device=d).bfloat16() for d in world.devices]
    expected = torch.cat(layer(x))
    placement = Placement.contiguous(shape.experts, ranks=world.size)
    counted = {"placement": placement, "statistics": Statistics(world, shape.experts)}
    balancer = Balancer(world, placement.slots_per_rank, max_moves=0, load_aware=False)
    balanced = balancer.add_layer([torch.zeros(shape.experts)])

    def step(routing: Mapping[str, Any], holding: Callable[[], Any] = nullcontext) -> Any:
        logits = layer.logits(x)
        with holding():
            chosen = layer.gate(logits, **routing)
            slots = chosen.slots if routing else chosen.ids
            sent = layer.exchange.dispatch(x, slots, chosen.weights)
            outputs = layer.routed_experts(sent)
        return layer.exchange.combine(outputs, sent)

    plain = Setting(partial(step, {}), judge=lambda y: compare_rows(torch.cat(y), expected, 0))
    added = Beside(plain.run, lambda own, plain: {"added_us": float(np.median(own - plain))})
    live = partial(step, {"placement": balanced}, balanced.step)
    yield {
        PLAIN: plain,
        COUNTED: replace(plain, run=partial(step, counted), beside=lambda: added),
        LIVE: replace(plain, run=live, beside=lambda: added),
    }


def expert_time(
    placements: Mapping[str, Placement], loads: Tensor, source: str, shape: ModelShape = _MODEL
) -> Experiment:
    """Each rank's time in its experts for one step, under each of some one-layer `placements`.

    Every rank draws `tokens` tokens from that layer's `loads`, which `source` names. The ranks
    then take turns in a world of one, as each would have a GPU to itself.
    """
    slots = max(placement.slots_per_rank for placement in placements.values())
    ranks = min(placement.ranks for placement in placements.values())
    weights_on = cache(lambda device: Weights.random(replace(shape, experts=slots), device=device))

    @cache
    def rows_of_slots(name: str, tokens: int, device: torch.device) -> Tensor:
        placement, routes = placements[name], Routes(placements[name], device=device)
        ids, _ = draw_routing(ranks * tokens, placement.experts, shape.top_k, loads, device=device)
        routed = torch.cat([routes(own, rank, ranks) for rank, own in enumerate(ids.chunk(ranks))])
        return routed.flatten().bincount(minlength=placement.slots).view(ranks, -1)

    def setting(name: str, at: tuple[World, Point]) -> Setting:
        world, point = at
        weights = weights_on(device := world.devices[0])
        own = rows_of_slots(name, point["tokens"], device)[point["rank"]]
        offsets = torch.nn.functional.pad(own.cumsum(0), (1, 0)).int()
        x = torch.randn(int(own.sum()), shape.expert_hidden, device=device).bfloat16()
        # The last rows of the fullest slot are compared with float32.
        first, end = offsets[(slot := int(own.argmax())) : slot + 2].tolist()
        rows = slice(max(first, end - _CHECKED_ROWS), end)
        inner = activate(x[rows].float() @ weights.gate_up[slot].float().mT, shape)
        expected = inner @ weights.down[slot].float().mT
        experts = Experts(weights, shape, range(len(own)), torch.bfloat16, device)
        rows_each = ranks * point["tokens"] * shape.top_k / placements[name].experts
        return Setting(
            partial(run_experts, world, [experts], [x], [offsets], rows_each=rows_each),
            judge=lambda y: compare_rows(y[0][rows], expected, MOST_ERROR),
            columns={"ranks": ranks, "rows": len(x), "model": shape.name, "loads": source},
        )

    return study(
        "expert_time",
        "One rank's experts, with the rows that a placement gives it.",
        (replace(RANKS, default=1, most=1), TOKENS, Parameter("rank", 0, (), most=ranks - 1)),
        lambda world, point: nullcontext((world, point)),
        {name: partial(setting, name) for name in placements},
    )


EXPERIMENTS = (
    study(
        "balanced_step",
        "A layer's step without a balancer, with its counting and routing, and with its signals.",
        (RANKS, TOKENS),
        _steps,
        {name: itemgetter(name) for name in (PLAIN, COUNTED, LIVE)},
    ),
)
