"""An MoE layer with random weights, stage by stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.experiments.compare import compare_rows
from workbench.experiments.figures import latency_columns
from workbench.experiments.record import (
    RANKS,
    TOKENS,
    Beside,
    Parameter,
    Point,
    Setting,
    Unavailable,
    study,
)
from workbench.experiments.records.moe import ROUTING
from workbench.models import ModelShape
from workbench.moe import Layer, Weights, draw_routing, reference
from workbench.moe.experts import run_experts
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.launch.plan import recording, replay
from workbench.runtime.world import World

STAGES = ("router and gate", "dispatch", "experts", "combine", "shared experts")
MOST_ERROR = 0.02  # of a token's output, as a share of its length; bfloat16 gives 0.005


class _Model(Parameter):
    """Whatever `ModelShape.of` takes."""

    def parse_all(self, values: object) -> list[Any]:
        several = values if isinstance(values, list | tuple) else [values]
        return [ModelShape.of(each).require_experts() for each in several]


MODEL = _Model("model", "deepseek-v3", ())


def narrowed(shape: ModelShape) -> ModelShape:
    """The same experts and gate, at a width that the emulator runs in a moment."""
    shared, latent = 8 * bool(shape.shared_intermediate), 128 * bool(shape.latent)
    return replace(shape, hidden=256, intermediate=8, shared_intermediate=shared, latent=latent)


@contextmanager
def _prepare(world: World, point: Point) -> Iterator[dict[str, Setting]]:
    """Dispatch and combine run on all ranks, and the other stages on the busiest rank alone.

    Tokens go where `routing` says, whatever the gate chose, and never to an identity expert. The
    projections to and from a latent are in no stage. The layer's output judges every stage.
    """
    tokens, device = max(point["tokens"], 1), world.devices[0]
    shape = narrowed(point["model"]) if device.type == "cpu" else point["model"]
    try:
        weights = Weights.random(shape, device=device)
        layer = Layer(world, shape, weights, max_tokens=tokens, in_flight=1)
    except torch.OutOfMemoryError as error:
        raise ResourceExhausted(f"One layer of {shape.name} does not fit: {error}") from error
    seeded = torch.Generator(device).manual_seed(0)
    x = torch.randn(world.size * tokens, shape.hidden, generator=seeded, device=device).bfloat16()
    rows = x[:, : shape.expert_hidden].contiguous()
    ids, shares = draw_routing(len(x), shape.experts, shape.top_k, point["routing"], device=device)
    with recording(world) as dispatch:
        sent = layer.exchange.dispatch(*(list(each.split(tokens)) for each in (rows, ids, shares)))
    outputs = layer.routed_experts(sent)
    with recording(world) as combine:
        y = layer.exchange.combine(outputs, sent, apply_weights=not shape.weights_inputs)

    picks = sorted(set(np.linspace(0, len(x) - 1, 4, dtype=int).tolist()))
    exact = [reference.routed(rows[t].float(), ids[t], shares[t], weights, shape) for t in picks]
    busiest = max(range(world.size), key=lambda rank: int(sent.offsets[rank][-1]))
    of_busiest = [layer.experts[busiest]], [sent.x[busiest]], [sent.offsets[busiest]]
    rows_each = len(x) * shape.top_k / shape.experts
    with World(1, backend=world.backend.name) as alone:
        one = Layer(alone, shape, weights, max_tokens=1, in_flight=1)
        runs: tuple[Callable[[], Any], ...] = (
            partial(one.route, [x[:tokens]]),
            partial(replay, world, dispatch),
            partial(run_experts, alone, *of_busiest, rows_each=rows_each),
            partial(replay, world, dispatch + combine),  # a combine cannot follow a combine
            *[partial(one.shared_experts, [x[:tokens]])] * bool(shape.shared_intermediate),
        )
        setting = partial(
            Setting,
            judge=lambda _: compare_rows(torch.cat(y)[picks], torch.stack(exact), MOST_ERROR),
            columns={"model": shape.name, "tokens": tokens, "hidden": shape.expert_hidden},
        )
        stages = {stage: setting(run) for stage, run in zip(STAGES, runs, strict=False)}
        less_dispatch = partial(Beside, stages["dispatch"].run, _difference)
        yield stages | {"combine": replace(stages["combine"], beside=less_dispatch)}


def _difference(both: Any, dispatch: Any) -> dict[str, Any]:
    return {**latency_columns(both - dispatch), "samples_us": (both - dispatch).round(3).tolist()}


def _stage(name: str, stages: dict[str, Setting]) -> Setting:
    if name not in stages:
        raise Unavailable("The model has none.")
    return stages[name]


EXPERIMENTS = (
    study(
        "moe_stages",
        "Each stage of one bfloat16 MoE layer.",
        (RANKS, MODEL, TOKENS, ROUTING),
        _prepare,
        {name: partial(_stage, name) for name in STAGES},
    ),
)
