"""The cost model's estimates, its fit and its errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import FuncFormatter, PercentFormatter

from workbench.estimates.fabric import Fabric
from workbench.estimates.predict import MAX_VALIDATED_RANKS, crossovers, varied_beside_size
from workbench.runtime.errors import ResourceExhausted
from workbench.runtime.tensors import require_choice
from workbench.view.plots.style import Plot, band, colours, literal, log_y, size_label
from workbench.view.plots.sweep_plot import METRICS, size_axis

_MAX_PANELS = 24
_UNVALIDATED = f"Past {MAX_VALIDATED_RANKS} GPUs it is unvalidated."


def _line_names(table: pd.DataFrame) -> list[str]:
    """Rows are joined in a line only if they differ in nothing but their size."""
    varied = varied_beside_size(table)
    return [
        ", ".join(
            [row["contender"], *(f"{key}={row[key]}" for key in varied if pd.notna(row[key]))]
        )
        for row in table.to_dict("records")
    ]


def plot_estimates(table: pd.DataFrame, metric: str | None = None) -> Plot:
    metric = metric or "latency_us"
    require_choice("metric", metric, ("latency_us", "algbw", "busbw", "wire_bytes"))
    table = table[table["bytes"] > 0]
    labels = _line_names(table)
    keys = [key for key in ("device", "experiment") if table[key].nunique() > 1] + ["ranks"]
    panels = list(table.assign(contender=labels).groupby(keys))
    if not 0 < len(panels) <= _MAX_PANELS:
        raise ResourceExhausted(f"That is {len(panels)} panels; select 1 to {_MAX_PANELS}.")
    legend_inches = max(1.6, 0.6 + 0.07 * max(map(len, labels)))
    figure, grid = Plot.of_panels(len(panels), f"estimated {METRICS[metric]}", legend_inches)
    # An algorithm has the colour of our kernel for it.
    named = {
        name: f"workbench/{name}" if name in ("oneshot", "twoshot") else name for name in labels
    }
    palette = colours(list(named.values()))
    for axes, (values, panel) in zip(grid, panels, strict=False):
        for name, unsorted in panel.groupby("contender", sort=False):
            line, colour = unsorted.sort_values("bytes"), palette[named[name]]
            marker = "o" if len(line) < 3 else ""
            axes.plot(line["bytes"], line[metric], color=colour, marker=marker, label=literal(name))
            if metric != "wire_bytes":
                factor = 1 + line.error_p90
                band(axes, line["bytes"], line[metric] / factor, line[metric] * factor, colour)
        title = ", ".join([*map(str, values[:-1]), f"{values[-1]} ranks"])
        axes.set_title(literal(title + " (unvalidated)" * (not panel.validated.any())), fontsize=10)
        size_axis(axes, panel["bytes"])
    if metric in ("latency_us", "wire_bytes"):
        log_y(grid[0])
    figure.side_legend([line for axes in grid for line in axes.lines])
    figure.suptitle(literal(f"Estimate: {', '.join(table.experiment.unique())}"), fontsize=11)
    figure.caption(
        f"A model's estimate for {' | '.join(table.device.unique())}; nothing here was measured. "
        f"Where it was tested, its median error was {table.error.max():.0%} and 9 in 10 errors lay "
        "within the band "
        f"({table.attrs.get('error_basis', 'see the table')}). "
        + _UNVALIDATED
        * bool(table.ranks.max() > MAX_VALIDATED_RANKS)
    )
    return figure


def plot_fit(fabric: Fabric) -> Plot:
    assert fabric.measured is not None
    figure = Plot(8, 4)
    axes = figure.subplots()
    for ranks, unsorted in fabric.measured.groupby("ranks"):
        rows = unsorted.sort_values("bytes")
        (line,) = axes.plot(rows["bytes"], rows.estimate_us, label=f"{ranks} ranks")
        axes.plot(rows["bytes"], rows.latency_us, "o", color=line.get_color(), markersize=3.5)
    size_axis(axes, fabric.measured["bytes"])
    log_y(axes)
    axes.set_ylabel(METRICS["latency_us"])
    axes.legend(frameon=False)
    figure.caption(f"Dots are the data, and lines the model's estimates for {fabric.name}.")
    return figure


def plot_errors(summary: Mapping[str, Any]) -> Plot:
    """Draws what `model_errors.summarise` gives."""
    groups = summary["groups"]
    figure = Plot(max(3.8 * len(groups), 7), 3.9)
    grid = figure.subplots(1, len(groups), squeeze=False, sharey=True).flatten()
    lines = {"error": ("model", "#0b5cad"), "naive_error": ("naive guess", "#8a8a8a")}
    for axes, (name, group) in zip(grid, groups.items(), strict=True):
        by_size = pd.DataFrame(group["by_size"])
        for column, (label, colour) in lines.items():
            text = f"{label}: median {group[column]:.1%}"
            axes.plot(by_size["bytes"], by_size[column], "o-", color=colour, ms=3, label=text)
        axes.set_title(literal(f"{name} ({group['rows']} rows)"), fontsize=10)
        axes.legend(frameon=False, fontsize=9, loc="upper right")
        size_axis(axes, by_size["bytes"])
    grid[0].set_ylim(0, 1.3 * grid[0].get_ylim()[1])
    grid[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    grid[0].set_ylabel("median error of the estimate")
    figure.caption(
        f"Errors at {' and '.join(map(str, summary['ranks']))} GPUs, after fitting to fewer. The "
        f"naive guess is the time of the next smaller count. Data: {summary['source']}."
    )
    return figure


def plot_crossovers(fabric: Fabric) -> Plot:
    table = crossovers(fabric, range(3, 73))
    figure = Plot(8, 4)
    axes = figure.subplots()
    ranks, top = table.ranks, table["bytes"].replace(np.inf, np.nan).max() * 8
    band(axes, ranks, table.low_bytes, table.high_bytes.clip(upper=top), "#0b5cad")
    axes.plot(ranks, table["bytes"], color="#0b5cad")
    axes.axvspan(MAX_VALIDATED_RANKS, ranks.max(), color="k", alpha=0.05, linewidth=0)
    for x, y, text in ((0.04, 0.06, "one-shot wins"), (0.7, 0.75, "two-shot wins")):
        axes.text(x, y, text, transform=axes.transAxes)
    axes.text(MAX_VALIDATED_RANKS * 1.03, top * 0.9, "unvalidated", va="top", color="#555555")
    axes.set(xscale="log", xlabel="ranks", ylabel="estimated message size", xlim=(3, ranks.max()))
    axes.set_yscale("log", base=2)
    axes.set_ylim(table["bytes"].min() / 4, top)
    axes.set_xticks(ticks := [3, 4, 8, 16, 32, 72], map(str, ticks))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: size_label(value)))
    figure.caption(
        f"A model's estimate for {fabric.name}. In the band the two differ by less than its median "
        f"error, {fabric.accuracy.median:.0%}. At 2 ranks one-shot always wins. {_UNVALIDATED}"
    )
    return figure
