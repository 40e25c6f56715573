"""The layer kernels beside torch and the copy floor: a notebook's sweeps, plots and sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Markdown
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from workbench.experiments import find_experiment
from workbench.experiments.record import TOKENS
from workbench.experiments.records.layers import EXPERIMENTS
from workbench.formats.results import reference_results
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import ceil_div, require_choice, require_integer
from workbench.view.article import Article, joined
from workbench.view.panels.call_panel import CallPanel
from workbench.view.plots.style import Plot, band, log_x, log_y, source

DECODE_TOKENS = 128  # and fewer
_COLOURS = {"workbench": "#0b5cad", "torch.compile": "#ef8a17", "torch": "#8a8a8a"}
# How often a layer of Llama 3 8B in FP8 calls each, its width, and whether ranks split that.
_IN_A_LAYER = {
    "norm": (2, 4096, False),
    "quantize": (2, 4096, False),
    "rope_write": (1, 4096, True),
    "activation": (1, 14336, True),
}


class LayerStudy:
    def __init__(self, run: Article, compiled: bool) -> None:
        require_choice("compiled", compiled, (False, True))
        self._run = run
        self._timings: pd.DataFrame | None = None
        self._contenders = [name for name in _COLOURS if compiled or name != "torch.compile"]

    def sweep(self) -> pd.DataFrame:
        tables = []
        for record in EXPERIMENTS:
            more = {"scales": ["token", "group"]} if record.name == "quantize" else {}
            tables.append(self._run.sweep(record.name, contenders=self._contenders, **more))
        self._timings = self._run.timings(table := joined(tables))
        return table

    @property
    def timings(self) -> pd.DataFrame:
        """Those of this run, or without a GPU the stored ones."""
        return stored_timings() if self._timings is None else self._timings

    def plot_latency(self) -> Plot:
        def draw(axes: Axes, rows: pd.DataFrame) -> None:
            _lines(axes, rows, rows.latency_us, rows.latency_p10_us, rows.latency_p90_us)
            floor = rows.groupby("tokens").copy_floor_us.min()
            axes.plot(floor.index, floor, "k--", lw=1, label="copy floor")
            log_y(axes)

        return self._grid(draw, "latency (µs)")

    def plot_roofline(self) -> Plot:
        def draw(axes: Axes, rows: pd.DataFrame) -> None:
            times = rows.latency_us, rows.latency_p10_us, rows.latency_p90_us
            _lines(axes, rows, *(rows.copy_floor_us / each for each in times))
            axes.axhline(1, color="k", ls="--", lw=1, label="copy floor")
            axes.yaxis.set_major_formatter(PercentFormatter(1))

        return self._grid(draw, "share of the copy floor's speed")

    def findings(self) -> Markdown:
        """With the stored results too, if this run had no torch.compile."""
        tables = [self.timings]
        if "torch.compile" not in set(tables[0].contender):
            tables.append(stored_timings())
        return Markdown("\n\n".join(map(_findings, tables)))

    def plot_layer(self, ranks: int, tokens: int) -> Plot:
        """What the kernels cost one rank in one layer, read off the timings by input size."""
        table, ranks = self.timings, require_integer("ranks", ranks, 1)
        found = {name: _layer_costs(table, name, ranks, tokens) for name in _COLOURS}
        if not (known := {name: costs for name, costs in found.items() if costs}):
            raise InvalidArgument(f"No timings are as large as a layer of {tokens} tokens.")
        figure = Plot(8, 3.6)
        axes, places = figure.subplots(), np.arange(len(_IN_A_LAYER))
        for index, (name, costs) in enumerate(known.items()):
            at = places + (index - (len(known) - 1) / 2) * 0.27
            label = f"{name}: {sum(costs):.1f} µs"
            bars = axes.bar(at, costs, 0.25, color=_COLOURS[name], label=label)
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.set_xticks(places, [f"{n} x {name}" for name, (n, *_) in _IN_A_LAYER.items()])
        axes.set(
            ylabel="µs", title=f"One rank of {ranks} in a layer of Llama 3 8B, {tokens} tokens"
        )
        figure.side_legend()
        figure.caption(f"An estimate, interpolated by input size. {source(table)}")
        return figure

    def panel(self) -> CallPanel:
        controls = {"ranks": ((1, 2, 3, 4, 8), 4), "tokens": (TOKENS.choices, 16)}
        return CallPanel("study.plot_layer", self.plot_layer, **controls)

    def _grid(self, draw: Any, label: str) -> Plot:
        kernels = list(_kernels(table := self.timings))
        figure, grid = Plot.of_panels(len(kernels), label)
        for axes, (title, rows) in zip(grid, kernels, strict=True):
            draw(axes, rows)
            axes.set_title(title, fontsize=10)
            log_x(axes, "tokens")
            sizes = rows.tokens.unique()
            axes.set_xticks(sizes[:: ceil_div(len(sizes), 6)])
        figure.side_legend()
        first = _one_shape(table).iloc[0]
        figure.suptitle(f"{first['dtype']}, hidden {first.hidden}", fontsize=11)
        figure.caption(f"{source(table)} Median, with the 10th to 90th percentile as a band.")
        return figure


def stored_timings() -> pd.DataFrame:
    return joined([reference_results(each.name) for each in EXPERIMENTS])


def _layer_costs(table: pd.DataFrame, contender: str, ranks: int, tokens: int) -> list[float]:
    """Empty if that would go beyond what the contender was timed at."""
    costs = []
    for name, (calls, width, is_split) in _IN_A_LAYER.items():
        shape = {"tokens": tokens, "hidden": ceil_div(width, ranks) if is_split else width}
        record = find_experiment(name)
        nbytes = record.message_bytes(record.grid(shape)[0])
        rows = table[(table.experiment == name) & (table.contender == contender)]
        times = rows[rows.scales != "group"].groupby("bytes").latency_us.min().dropna()
        if times.empty or nbytes > times.index[-1]:
            return []
        costs.append(calls * float(np.interp(nbytes, times.index, times)))
    return costs


def _one_shape(table: pd.DataFrame) -> pd.DataFrame:
    keys = table[["ranks", "hidden", "dtype"]]
    return table[(keys == keys.iloc[0]).all(axis=1) & table.latency_us.notna()]


def _kernels(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    rows = _one_shape(table)
    titles = rows.experiment + (", by " + rows.scales).fillna("")
    for title, own in rows.groupby(titles, sort=False):
        yield str(title), own.sort_values("tokens")


def _lines(axes: Axes, rows: pd.DataFrame, *figures: pd.Series) -> None:
    for name, colour in _COLOURS.items():
        if (own := rows.contender == name).any():
            # A size that it was not timed at leaves a gap.
            sizes = rows.tokens.unique()
            middle, low, high = (x[own].set_axis(rows.tokens[own]).reindex(sizes) for x in figures)
            width = 2.5 if name == "workbench" else 1.3
            axes.plot(sizes, middle, "o-", color=colour, label=name, lw=width, ms=4)
            band(axes, sizes, low, high, colour)


def _findings(table: pd.DataFrame) -> str:
    lines = [f"{source(table)}\n"]
    for title, rows in _kernels(table):
        times = rows.pivot_table("latency_us", "tokens", "contender")
        large = rows[rows.contender == "workbench"].iloc[-1]
        text = (
            f"- `{title}` runs at **{large.copy_floor_us / large.latency_us:.0%}** of the copy "
            f"floor's speed at {large.tokens:,} tokens."
        )
        rival = "torch.compile" if "torch.compile" in times else "torch"
        if rival in times and len(
            ratios := (times[rival] / times.workbench).loc[:DECODE_TOKENS].dropna()
        ):
            text += (
                f" Up to {ratios.index[-1]} tokens it is {ratios.min():.2f}x to "
                f"{ratios.max():.2f}x as fast as `{rival}`."
            )
        lines.append(text)
    return "\n".join(lines)
