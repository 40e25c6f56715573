"""Pictures of an MoE layer: its traffic, its stages, and what FP8 costs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown

from workbench.experiments.record import TOKENS
from workbench.experiments.records.moe import ROUTING
from workbench.experiments.studies.moe_stages import STAGES, narrowed
from workbench.models import ModelShape
from workbench.moe import Exchange, draw_routing
from workbench.runtime.world import World
from workbench.view.article import parse_value
from workbench.view.plots.style import (
    Plot,
    band,
    colours,
    counted,
    line_look,
    literal,
    log_x,
    log_y,
    provenance,
    where,
)

_STAGE_COLOURS = ("#8e44ad", "#0b5cad", "#b5b5b5", "#2aa9c9", "#6f6f6f")


def _routing_name(routing: object) -> str:
    return literal(Path(str(routing)).name)


def sweep_point(
    shape: ModelShape, tokens: object, routing: object, loads: object, on_gpu: bool
) -> dict[str, Any]:
    """A notebook's parameters as those of a sweep. The emulator gets narrower and fewer tokens."""
    usual = [1, 4, 16, 128, 1024] if on_gpu else [1, 8]
    return {
        "model": shape if on_gpu else narrowed(shape),
        "tokens": TOKENS.parse_all(usual if tokens is None else parse_value(tokens)),
        "routing": [
            *(ROUTING.parse_all(loads) if loads else ()),
            *ROUTING.parse_all(parse_value(routing)),
        ],
    }


def plot_token_traffic(world: World, model: Any, routings: Sequence[Any], tokens: int = 64) -> Plot:
    """The tokens that real dispatches carried from each rank to each, under each routing."""
    shape = ModelShape.of(model).require_experts()
    sizes = {"experts": shape.experts, "top_k": shape.top_k}
    exchange = Exchange(world, **sizes, hidden=8, max_tokens=tokens, in_flight=1)  # type: ignore[arg-type]
    x = [torch.zeros(tokens, 8, dtype=torch.bfloat16, device=device) for device in world.devices]
    figure = Plot(3.1 * len(routings) + 1.2, 3.7)
    grid = figure.subplots(1, len(routings), squeeze=False)[0]
    for axes, routing in zip(grid, routings, strict=True):
        drawn = [
            draw_routing(tokens, shape.experts, shape.top_k, routing, seed=rank, device=device)
            for rank, device in enumerate(world.devices)
        ]
        sent = exchange.dispatch(x, *map(list, zip(*drawn, strict=True)))
        counts = np.array([own.tolist() for own in sent.send_counts])
        exchange.combine(sent.x, sent)
        image = axes.imshow(counts / tokens, vmin=0, vmax=1, cmap="Blues")
        axes.grid(False)
        copies = counts.sum() / (tokens * world.size)
        axes.set_title(f"{_routing_name(routing)}\n{copies:.1f} ranks a token", fontsize=10)
        ticks = range(0, world.size, max(world.size // 8, 1))
        axes.set(xlabel="to rank", ylabel="from rank", xticks=ticks, yticks=ticks)
    figure.colorbar(image, ax=grid, label="share of the sender's tokens", shrink=0.8)
    figure.caption(
        f"{shape.name}: top {shape.top_k} of {shape.experts}, {tokens} tokens a rank. Counted by "
        f"dispatch ({where(world.device_name, world.topology)}). Named routings are synthetic."
    )
    return figure


def plot_stages(table: pd.DataFrame) -> Plot:
    points = table.pivot_table(
        "latency_us", ["ranks", "routing", "tokens"], "contender", sort=False
    )
    labels = [
        f"{counted(tokens, 'token')}, {_routing_name(routing)}, {counted(ranks, 'rank')}"
        for ranks, routing, tokens in points.index
    ]
    figure = Plot(10, 0.36 * len(points) + 1.9)
    axes, left = figure.subplots(), np.zeros(len(points))
    for stage, colour in zip(STAGES, _STAGE_COLOURS, strict=True):
        if stage in points:
            bars = axes.barh(labels, points[stage], left=left, color=colour, label=stage)
            left += points[stage].to_numpy()
    axes.bar_label(bars, [f" {total:,.0f}" for total in left], fontsize=9)
    axes.set(xlabel="time (µs)", xlim=(0, 1.08 * left.max()))
    axes.invert_yaxis()
    figure.side_legend()
    figure.suptitle(literal(f"One MoE layer of {table.model.iloc[0]}, bfloat16"), fontsize=11)
    figure.caption(
        f"{provenance(table)} Medians. Dispatch and combine run on all ranks, and the other "
        "stages on the busiest rank alone."
    )
    return figure


def stage_findings(table: pd.DataFrame) -> Markdown:
    points = table.pivot_table("latency_us", ["tokens", "ranks", "routing"], "contender")
    lines = [f"{provenance(table)}\n"]
    for (tokens, ranks, routing), times in points.iloc[sorted({0, len(points) - 1})].iterrows():
        exchange = times["dispatch"] + times["combine"]
        lines.append(
            f"- With {counted(tokens, 'token')} on each of {counted(ranks, 'rank')} "
            f"(`{Path(routing).name.replace('`', '')}`), the stages add up to {times.sum():,.0f} "
            f"µs. Dispatch and combine take {exchange:.1f} µs, or {exchange / times.sum():.0%}."
        )
    return Markdown("\n".join(lines))


def plot_layer(table: pd.DataFrame) -> Plot:
    """The whole layer's time as a multiple of its weight floor, for each model and its weights."""
    panels = table.groupby(["model", "weights"])
    figure, grid = Plot.of_panels(len(panels), "time / weight floor", 1.3, sharey=False)
    palette = colours(list(table.contender.unique()))
    for axes, ((model, kind), rows) in zip(grid, panels, strict=True):
        ratios = rows.assign(ratio=rows.latency_us / rows.weight_floor_us).pivot_table(
            "ratio", ["ranks", "tokens"], "contender", sort=False
        )
        places, width = np.arange(len(ratios)), 0.8 / len(ratios.columns)
        for index, name in enumerate(ratios):
            axes.bar(places + index * width, ratios[name], width, color=palette[name], label=name)
        axes.axhline(1, color="k", linewidth=1, linestyle="--")
        axes.set_xticks(places + 0.4 - width / 2, [f"{r} x {t}" for r, t in ratios.index], size=8)
        axes.set_title(literal(f"{model}, {kind}"), fontsize=10)
        axes.set_xlabel("ranks x tokens")
    figure.side_legend()
    figure.caption(
        f"{provenance(table)} The dashed floor is the time to read the weights that a batch uses."
    )
    return figure


def plot_skew(table: pd.DataFrame) -> Plot:
    """Our dispatch plus combine against tokens, with a line for each routing."""
    ours = table[(table.contender == "workbench") & (table.ranks == table.ranks.max())]
    figure = Plot(7.5, 4)
    axes = figure.subplots()
    for place, (routing, unsorted) in enumerate(ours.groupby("routing", sort=False)):
        rows, look = unsorted.sort_values("tokens"), line_look(place, f"C{place}")
        axes.plot(rows.tokens, rows.latency_us, label=_routing_name(routing), **look)
        band(axes, rows.tokens, rows.latency_p10_us, rows.latency_p90_us, look["color"])
    log_x(axes, "tokens a rank")
    axes.set_ylabel("dispatch plus combine (µs)")
    log_y(axes)
    axes.legend(frameon=False, title="routing")
    axes.set_title(
        f"{counted(ours.ranks.iloc[0], 'rank')}, hidden {ours.hidden.iloc[0]}", fontsize=11
    )
    figure.caption(f"{provenance(table)} Median, with the 10th to 90th percentile as a band.")
    return figure


def plot_fp8_errors(table: pd.DataFrame) -> Plot:
    figure = Plot(7.5, 3.8)
    axes = figure.subplots()
    for name, rows in table.groupby("of", sort=False):
        low, median, high = (
            100 * rows.groupby("outlier").error.quantile(q) for q in (0.1, 0.5, 0.9)
        )
        (line,) = axes.plot(median.index, median, "o-", ms=4, label=name)
        band(axes, median.index, low, high, line.get_color())
    axes.set(xscale="log", xlabel="size of one outlier in each group of 128, against the others")
    axes.set(ylabel="error (% of the length)", ylim=(0, None))
    axes.legend(frameon=False)
    figure.caption(
        f"{provenance(table)} Synthetic tokens; the median, and the 10th to 90th percentile."
    )
    return figure
