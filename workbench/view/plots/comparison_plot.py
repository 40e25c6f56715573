"""A comparison's ratios against message size."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from workbench.bench.compare import (
    CONFIDENCE,
    FASTER,
    INCONCLUSIVE,
    SLOWER,
    THRESHOLD,
    WRONG,
    summary,
)
from workbench.runtime.errors import InvalidArgument
from workbench.view.plots.style import Plot, counted, literal, where
from workbench.view.plots.sweep_plot import size_axis

_LOOKS = {
    FASTER: ("#2e9e5b", "v"),
    SLOWER: ("#c8371e", "^"),
    INCONCLUSIVE: ("#7a7a7a", "o"),
    WRONG: ("#000000", "x"),
}
_MAX_PANELS = 24


def plot_comparison(table: pd.DataFrame, title: str = "") -> Plot:
    if missing := {"experiment", "contender", "ratio", "ratio_low", "ratio_high"} - set(table):
        raise InvalidArgument(f"The table is no comparison: it lacks {', '.join(sorted(missing))}.")
    drawn = table[table.ratio.notna() | (table.verdict == WRONG)]
    if drawn.empty:
        raise InvalidArgument("No point of the comparison has a ratio.")
    keys = [
        k for k in ("experiment", "ranks", "contender") if k in drawn and drawn[k].nunique() > 1
    ]
    while keys and drawn.groupby(keys).ngroups > _MAX_PANELS:
        keys.pop()
    panels = list(drawn.groupby(keys)) if keys else [((), drawn)]
    figure, grid = Plot.of_panels(len(panels), "B's time against A's")
    threshold = table.attrs.get("threshold", THRESHOLD)
    for axes, (values, panel) in zip(grid, panels, strict=True):
        _draw(axes, panel, threshold)
        named = zip(keys, values, strict=True)
        names = (counted(value, "rank") if key == "ranks" else str(value) for key, value in named)
        axes.set_title(literal(", ".join(names)), fontsize=10)
    marks = [
        Line2D([], [], color=colour, marker=marker, linestyle="", label=verdict)
        for verdict, (colour, marker) in _LOOKS.items()
        if verdict != WRONG or WRONG in set(drawn.verdict)
    ]
    figure.side_legend(marks)
    figure.suptitle(literal(title or summary(table)), fontsize=10)
    places = list(dict.fromkeys(where(*place) for place in table.attrs.get("places", [])))
    notes = ["Stored reference results, not from this run."] * bool(table.attrs.get("stored"))
    notes += [f"{' | '.join(places)}."] * bool(places)
    notes.append(
        f"Bars are {CONFIDENCE:.0%} intervals; the band is the {100 * threshold:g}% threshold."
    )
    figure.caption(" ".join(notes))
    return figure


def _draw(axes: Axes, panel: pd.DataFrame, threshold: float) -> None:
    sized = "bytes" in panel and (panel["bytes"] > 0).any()
    panel = panel.assign(x=panel["bytes"].clip(lower=1) if sized else range(len(panel)))
    axes.axhspan(1 / (1 + threshold), 1 + threshold, color="#0b5cad", alpha=0.08, linewidth=0)
    axes.axhline(1, color="k", linewidth=0.8)
    for verdict, rows in panel.groupby("verdict"):
        colour, marker = _LOOKS[str(verdict)]
        axes.vlines(rows.x, rows.ratio_low, rows.ratio_high, color=colour)
        axes.plot(rows.x, rows.ratio.fillna(1), marker, color=colour, markersize=5)
    if sized:
        size_axis(axes, panel.x)
    else:
        axes.set_xlabel("point")
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{100 * (ratio - 1):+.4g}%"))
