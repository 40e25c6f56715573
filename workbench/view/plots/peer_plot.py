"""How many times as fast as a peer we are, point by point."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from workbench.experiments.figures import geometric_mean
from workbench.runtime.tensors import ceil_div
from workbench.view.plots.style import (
    Plot,
    counted,
    how_timed,
    log_y,
    measured_on,
    size_label,
)

_WIDE_RANGE = 6
PEERS = {"sglang": "SGLang", "flashinfer": "FlashInfer", "nccl": "NCCL"}
_COLOURS = ("#2aa9c9", "#0b5cad", "#8e44ad", "#34495e")  # by rank count


def speedups(table: pd.DataFrame, rival: str) -> pd.Series:
    """At each point, the best time of the contenders named `rival...` over ours."""
    named = ("experiment", "ranks", "bytes", "dtype", "hidden", "dim", "channels", "experts")
    keys = [
        key
        for key in (*named, "routing", "layout", "wire")
        if key in table and table[key].notna().all()
    ]
    ours = table[table.contender == "workbench"].groupby(keys).latency_us.min()
    theirs = table[table.contender.str.startswith(rival)].groupby(keys).latency_us.min()
    return (theirs / ours).dropna()


def release_of(peer: str, table: pd.DataFrame) -> str:
    """Such as SGLang 1.0.1, if the table says which release ran."""
    release = table.attrs.get("environment", {}).get("versions", {}).get(peer, "")
    return f"{PEERS[peer]} {release}".strip()


class Race(NamedTuple):
    title: str
    peer: str
    tables: Sequence[pd.DataFrame]

    @property
    def ratios(self) -> pd.Series:
        return pd.concat([speedups(table, self.peer) for table in self.tables])

    @property
    def release(self) -> str:
        return release_of(self.peer, self.tables[0])


def headline_table(races: Sequence[Race]) -> str:
    """In Markdown."""
    lines = [
        "| Our speed at | Against | Geometric mean | Lowest | Points | Lost |",
        "|---" * 6 + "|",
    ]
    for race in races:
        ratios = race.ratios
        lines.append(
            f"| {race.title} | {race.release} | **{geometric_mean(ratios):.2f}x** | "
            f"{ratios.min():.2f}x | {len(ratios)} | {(ratios < 1).sum()} |"
        )
    return "\n".join(lines)


def plot_against_peers(races: Sequence[Race]) -> Plot:
    """A panel for each race, with a mark for each point at which both ran."""
    columns = min(len(races), 2)
    rows = ceil_div(len(races), columns)
    figure = Plot(5 * columns, 3.2 * rows + 0.5)
    for index, race in enumerate(races):
        axes, points = figure.add_subplot(rows, columns, index + 1), race.ratios.rename("ratio")
        _draw(axes, points.reset_index())
        title = f"{race.title}\n{geometric_mean(points):.2f}x {race.release} by geometric mean"
        axes.set_title(title, fontsize=10)
    lines, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside upper center", ncols=len(lines), frameon=False)
    first = races[0].tables[0]
    figure.caption(
        f"{measured_on(first)}. {how_timed(first)} "
        "The peer's best setting is the orange line, and a point that we lose has a red ring."
    )
    return figure


def _draw(axes: Axes, points: pd.DataFrame) -> None:
    width = next((k for k in ("dim", "hidden") if k in points and points[k].nunique() > 1), None)
    for colour, (ranks, own) in zip(_COLOURS, points.groupby("ranks"), strict=False):
        *narrower, widest = [line for _, line in own.groupby(width)] if width else [own]
        look: dict[str, Any] = {"color": colour, "markersize": 3}
        axes.plot(widest["bytes"], widest.ratio, "o-", label=counted(ranks, "rank"), **look)
        for line in narrower:
            axes.plot(line["bytes"], line.ratio, "o:", **look)
    if width:
        words = f"solid: {width} {points[width].max()}\ndotted: {width} {points[width].min()}"
        axes.text(0.02, 0.97, words, transform=axes.transAxes, va="top", fontsize=8)
    lost = points[points.ratio < 1]
    axes.plot(lost["bytes"], lost.ratio, "o", color="#c8371e", markerfacecolor="none", markersize=8)
    axes.axhline(1, color="#ef8a17", linewidth=1.5)
    axes.set_xscale("log", base=8)
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: size_label(value)))
    axes.set(xlabel="a rank's message", ylabel="times as fast")
    if points.ratio.max() > _WIDE_RANGE:
        log_y(axes)
