"""Pictures of ranks: who sends what to whom, and what each did when."""

import math
import textwrap
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.patches import Patch

from workbench.checks.verdict import Verdict
from workbench.runtime.cpu.emulation import Traffic
from workbench.runtime.cpu.findings.events import END
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.timeline import Timeline
from workbench.view.plots.style import Plot, counted, literal, size_label, where

_EMULATOR = "CPU emulator"
_RACE, _STEP = "#d1242f", "#0b5cad"
_ARROW = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.14", "shrinkA": 14, "shrinkB": 14}


def plot_traffic(named: Mapping[str, Traffic]) -> Plot:
    """Ranks on a circle, with an arrow as thick as the bytes that it carries."""
    columns = min(len(named), 3)
    rows = math.ceil(len(named) / columns)
    figure = Plot(max(3.5 * columns, 6), 3.4 * rows + 0.5)
    grid = figure.subplots(rows, columns, squeeze=False).flatten()
    heaviest = max(max(traffic.bytes.max() for traffic in named.values()), 1)
    for axes, (name, traffic) in zip(grid, named.items(), strict=False):
        ranks = len(traffic.bytes)
        angles = np.pi / 2 - 2 * np.pi * np.arange(ranks) / ranks
        places = list(zip(np.cos(angles), np.sin(angles), strict=True))
        for source, target in zip(*np.nonzero(traffic.bytes), strict=True):
            share = traffic.bytes[source, target] / heaviest
            width, colour = 0.3 + 12 * share / max(ranks, 3), _STEP if share > 0.02 else "#cccccc"
            arrow = _ARROW | {"lw": width, "color": colour}
            axes.annotate("", places[target], places[source], arrowprops=arrow)
        for rank, place in enumerate(places):
            disc = {"boxstyle": "circle,pad=0.45", "fc": "white", "ec": "#333333"}
            axes.text(*place, str(rank), ha="center", va="center", bbox=disc)
        most, hops = size_label(traffic.bytes.sum(1).max()), traffic.hops.max()
        title = f"{name}\na rank sends up to {most}; {counted(hops, 'hop')}"
        axes.set_title(literal(title.strip()), fontsize=10)
        axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    for axes in grid:
        axes.axis("off")
    figure.caption(f"Counted on the {_EMULATOR}. Grey arrows carry only flags.")
    return figure


def plot_timeline(timeline: Timeline) -> Plot:
    """Block 0 of each rank. Under PDL a call starts early, so odd calls are drawn below."""
    phases = [phase for phase in timeline.phases if phase.block == 0]
    if not phases:
        raise InvalidArgument(
            "The timeline is empty: launch in `with world.timeline():`, and plot after it."
        )
    ranks = sorted({phase.rank for phase in phases})
    names = list(dict.fromkeys(phase.name for phase in phases if phase.name != "start"))
    palette = {name: colormaps["tab10"](i % 10) for i, name in enumerate(names)}
    palette["start"] = 0.88, 0.88, 0.88, 1
    figure = Plot(10, 1.6 + 0.45 * len(ranks))
    axes = figure.subplots()
    height = 0.38 if len({phase.call for phase in phases}) > 1 else 0.76
    axes.barh(
        [phase.rank - 0.38 + phase.call % 2 * height for phase in phases],
        [phase.end - phase.start for phase in phases],
        height,
        [phase.start for phase in phases],
        align="edge",
        color=[palette[phase.name] for phase in phases],
    )
    axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
    axes.invert_yaxis()
    axes.set_xlabel(f"time ({timeline.unit})")
    axes.set_title(
        literal(", ".join(dict.fromkeys(phase.operation for phase in phases))), fontsize=11
    )
    keys = [Patch(color=palette[name], label=literal(name)) for name in ["start", *names]]
    figure.side_legend(keys)
    clock = "In-kernel clock."
    if timeline.clocks > 1:
        clock = f"The clocks of {timeline.clocks} GPUs, aligned to within a flag's latency."
    elif timeline.topology == "emulated":
        clock = "Steps show order, not speed."
    figure.caption(f"{where(timeline.device, timeline.topology)}. Block 0 of each rank. {clock}")
    return figure


def plot_verdict(verdict: Verdict) -> Plot:
    """The steps around a failure, from the top down, with an arrow between accesses that race."""
    shown = verdict.around_failure()
    if not shown:
        figure = Plot(9, 0.8)
        why = "The check passed" if verdict.passed else "The ranks never synchronised"
        figure.suptitle(f"{why}, so there are no steps to draw.", fontsize=11)
        return figure
    headings = dict(sorted({each.column: each.heading for each in shown}.items()))
    figure = Plot(max(9, 3.6 * len(headings)), 1.7 + 0.3 * len(shown))
    axes = figure.subplots()
    for column in headings:
        axes.axvline(column, color="#cccccc", zorder=0)
    for row, each in enumerate(shown):
        ends = each.action == END
        colour = _RACE if each.races else "#555555" if ends else _STEP
        size = 9 if each.races or ends else 5
        axes.plot(each.column, row, "_" if ends else "o", color=colour, markersize=size)
        outside = verdict.races and each.column == 0  # which leaves the middle to the arrow
        x, align = (each.column - 0.04, "right") if outside else (each.column + 0.04, "left")
        ink = _RACE if each.races else "black"
        axes.text(x, row, literal(each.label), ha=align, va="center", fontsize=9, color=ink)
    if racing := [(each.column, row) for row, each in enumerate(shown) if each.races]:
        arrow = {"arrowstyle": "<->", "color": _RACE, "linestyle": "--", "shrinkA": 6, "shrinkB": 6}
        axes.annotate("", racing[1], racing[0], arrowprops=arrow)
    axes.set_xticks(list(headings), list(headings.values()))
    axes.xaxis.tick_top()
    axes.set(
        yticks=[],
        xlim=(-1.3, 2.3) if racing else (-0.2, len(headings)),
        ylim=(len(shown) - 0.4, -0.6),
    )
    axes.spines[:].set_visible(False)
    axes.grid(False)
    title = f"Race on {verdict.races[0].where}" if racing else verdict.subject
    axes.set_title(literal(textwrap.fill(title, 90)), fontsize=11)
    figure.caption(f"{_EMULATOR}; seed={verdict.seed}. {verdict.picture_title}, from the top.")
    return figure
