"""Pictures and sentences for the one-sided benchmarks."""

import numpy as np
import pandas as pd
from IPython.display import Markdown
from matplotlib.axes import Axes

from workbench.experiments.records.onesided import PERCENTILES
from workbench.view.plots.style import Plot, colours, provenance, size_label, source
from workbench.view.plots.sweep_plot import plot_sweep

_WAITS = {"direct": "a bare store and fence", "proxy": "a bare round trip to the CPU"}
_RING = ["ranks", "sharing", "skip_credit_check"]


def _paths(table: pd.DataFrame) -> pd.DataFrame:
    """The rows with the first value of each of the ring's switches, named by their memories."""
    timed = table.dropna(subset="latency_us")
    rows = timed[(timed[_RING] == timed[_RING].iloc[0]).all(axis=1)]
    return rows.assign(path=rows.source + " to " + rows.destination)


def _smallest(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["nbytes"] == rows["nbytes"].min()]


def _by_transport(
    table: pd.DataFrame, title: str, note: str
) -> tuple[Plot, list[tuple[Axes, str, pd.DataFrame]]]:
    rows = _smallest(_paths(table))
    groups, first = list(rows.groupby("transport")), rows.iloc[0]
    figure = Plot(1 + 5 * len(groups), 4)
    figure.suptitle(
        f"{title}: {size_label(first['nbytes'])}, sharing by {first.sharing}, credits "
        f"{'skipped' if first.skip_credit_check else 'checked'}",
        fontsize=11,
    )
    figure.caption(f"{provenance(table)} {note}")
    panels = []
    for axes, (transport, own) in zip(
        figure.subplots(1, len(groups), squeeze=False)[0], groups, strict=True
    ):
        axes.set_title(str(transport), fontsize=10)
        panels.append((axes, str(transport), own))
    return figure, panels


def plot_breakdown(table: pd.DataFrame) -> Plot:
    """One put and flush, cut into the put, the floor within the flush, and the rest of that."""
    note = "The floor is timed apart."
    figure, panels = _by_transport(table, "Where a put's time goes", note)
    for axes, transport, rows in panels:
        flush = rows.latency_us - rows.issue_us
        floor = np.minimum(rows.reindex(columns=["latency_floor_us"]).iloc[:, 0].fillna(0), flush)
        put = "load and store" if transport == "direct" else "post a descriptor"
        rest = "the thread's copy" if transport == "proxy" else "the rest"
        parts = {
            f"put: {put}": (rows.issue_us, "#0b5cad"),
            f"flush: {_WAITS.get(transport, 'no floor')}": (floor, "#a9b4bf"),
            f"flush: {rest}": (flush - floor, "#ef8a17"),
        }
        left = 0 * flush
        for label, (width, colour) in parts.items():
            bars = axes.barh(rows.path, width, left=left, label=label, color=colour, height=0.6)
            left = left + width
        axes.bar_label(bars, [f" {each:.2f}" for each in rows.latency_us], fontsize=9)
        axes.set(xlabel="µs", xlim=(0, 1.14 * rows.latency_us.max()), ylim=(len(rows) - 0.5, -0.5))
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize=9)
    return figure


def plot_distributions(table: pd.DataFrame) -> Plot:
    """Each put's own time, by percentile."""
    note = "Every put is timed by the kernel's cycle counter."
    figure, panels = _by_transport(table, "Single puts", note)
    for axes, _, rows in panels:
        for row in rows.itertuples():
            colour = colours([row.path])[row.path]
            axes.plot(row.percentiles_us, marker="o", markersize=3, color=colour, label=row.path)
        labels = ["min", *(f"{each:g}" for each in PERCENTILES[1:-1]), "max"]
        axes.set_xticks(range(len(labels)), labels, fontsize=8)
        axes.set(xlabel="percentile", ylabel="µs", ylim=(0, None))
    panels[-1][0].legend(frameon=False, fontsize=9)
    return figure


def plot_sizes(table: pd.DataFrame, metric: str = "latency_us") -> Plot:
    """A panel for each transport, and a line for each pair of memories."""
    rows = _paths(table)
    rows = rows.assign(contender=rows.path).drop(columns=["source", "destination"])
    rows.attrs = table.attrs
    return plot_sweep(rows, metric)


def switches(table: pd.DataFrame) -> pd.DataFrame:
    """Microseconds for the smallest put, under every combination of the switches."""
    return (
        _smallest(table[table.ranks == table.ranks.min()])
        .pivot_table("latency_us", ["transport", *_RING[1:]], ["source", "destination"], sort=False)
        .round(2)
    )


def verbs(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Microseconds for the smallest message of each experiment."""
    rows = pd.concat([_smallest(_paths(table)) for table in tables])
    return rows.pivot_table("latency_us", "experiment", ["transport", "path"], sort=False).round(3)


def findings(table: pd.DataFrame) -> Markdown:
    """Each transport's quickest path against its floor, and its slowest."""
    rows = _smallest(_paths(table))
    lines = [f"{source(table)}\n"]
    for transport, own in rows.sort_values("latency_us").groupby("transport"):
        best, worst = own.iloc[0], own.iloc[-1]
        text = (
            f"- On `{transport}`, a put of {size_label(best['nbytes'])} and its flush take "
            f"**{best.latency_us:.2f} µs** from {best.path}"
        )
        if transport in _WAITS:
            text += (
                f", {best.latency_us / best.latency_floor_us:.2f}x {_WAITS[transport]} "
                f"({best.latency_floor_us:.2f} µs)"
            )
        slowest = f" From {worst.path} they take {worst.latency_us:.2f} µs." * (len(own) > 1)
        lines.append(f"{text}.{slowest}")
    return Markdown("\n".join(lines))
