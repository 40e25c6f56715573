"""A decode step by rank count and parallel mode: the sweep, plots and sentences of a notebook."""

import copy
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Markdown
from matplotlib.axes import Axes

from workbench.bench.decode_step import sweep_decode_step
from workbench.experiments.studies.decode_step import MODE, MODEL, UNFUSED
from workbench.formats.results import reference_results
from workbench.layers import Decoder
from workbench.layers.model.random_models import random_model
from workbench.runtime.errors import InvalidArgument, KernelFault
from workbench.runtime.world import World
from workbench.view.article import Article, parse_value
from workbench.view.panels.call_panel import CallPanel
from workbench.view.plots.rank_plots import plot_traffic
from workbench.view.plots.style import Plot, counted, measured_on, source

_COLOURS = {
    "workbench/tensor": "#0b5cad",
    UNFUSED: "#2aa9c9",
    "workbench/sequence": "#2e9e5b",
    "workbench/expert": "#b45fd0",
    "workbench/helix": "#c8371e",
}
_NO_MODELS = Markdown("Nothing ran here: the models need `pip install transformers`.")


class DecodeStudy:
    def __init__(self, run: Article, model: object, parallel: object, **options: Any) -> None:
        self._run, self._options = run, options
        self._checked: pd.DataFrame | None = None
        self._models = MODEL.parse_all(parse_value(model))
        self._modes = MODE.parse_all(parse_value(parallel))

    def who_sends_what(self) -> Plot | Markdown:
        if not find_spec("transformers"):
            return _NO_MODELS
        return self.plot_traffic(str(self._models[0]), 4)

    def plot_traffic(self, model: str, ranks: int) -> Plot:
        """One step of four requests through a small model, on the emulator."""
        network, counted = random_model(model), {}
        for mode in map(str, self._modes):
            if (model, mode) != ("llama", "expert"):
                with World(ranks, backend="cpu") as world:
                    Decoder(world, network, parallel=mode, max_length=16, max_tokens=16)([[1]] * 4)
                    counted[mode] = copy.deepcopy(world.traffic)
        if not counted:
            raise InvalidArgument("llama has no experts, so there is nothing to run.")
        return plot_traffic(counted)

    def check(self) -> Markdown:
        """Runs the sweep. A wrong result is an error."""
        if not find_spec("transformers"):
            return _NO_MODELS
        ranks, backend = self._run.values["ranks"], self._run.backend
        table = sweep_decode_step(
            self._models, ranks, self._modes, backend=backend, **self._options
        )
        for row in table[~table.correct].itertuples():
            raise KernelFault(f"{row.contender} is wrong for {row.model} at {row.ranks} ranks.")
        self._checked, ratios = table, 2 * table.error_ratio  # twice its error is allowed
        return Markdown(
            f"**All {len(table)}** steps give the logits of transformers "
            f"({measured_on(table)}). Their error is "
            f"{ratios.min():.2f}x to {ratios.max():.2f}x its own."
        )

    @property
    def timings(self) -> pd.DataFrame:
        """Those of this run, or without a GPU the stored ones."""
        if self._checked is not None and self._checked.latency_us.notna().any():
            return self._checked
        return reference_results("decode_step")

    def plot_steps(self) -> Plot:
        table = self.timings
        models = list(table.groupby("model", sort=False))
        figure = Plot(4 * len(models) + 2.6, 6.6)
        grid = figure.subplots(2, len(models), squeeze=False, sharex="col")
        for (top, bottom), (_, rows) in zip(grid.T, models, strict=True):
            _bars(top, rows, "communication_us", "latency_us")
            _bars(bottom, rows, "communication_us")
            top.set_title(_title(rows), fontsize=10)
            bottom.set_xlabel("ranks")
        grid[0, 0].set_ylabel("step (µs): compute is pale")
        grid[1, 0].set_ylabel("communication alone (µs)")
        figure.side_legend()
        figure.caption(source(table))
        return figure

    def plot_modes(self, model: str, ranks: int) -> Plot:
        table = self.timings
        rows = table[(table.model == model) & (table.ranks == ranks)].iloc[::-1]
        if rows.empty:
            raise InvalidArgument(f"These timings have no {model} at {ranks} ranks.")
        figure = Plot(8, 3.4)
        axes, colours = figure.subplots(), rows.contender.map(_COLOURS)
        names, talking = rows.contender.str.removeprefix("workbench/"), rows.communication_us
        axes.barh(names, talking, color=colours)
        bars = axes.barh(names, rows.latency_us - talking, left=talking, color=colours, alpha=0.3)
        labels = [
            f"{row.latency_us:.0f} µs, {row.communication_us:.0f} in {row.collectives} collectives"
            for row in rows.itertuples()
        ]
        axes.bar_label(bars, labels, label_type="center", fontsize=9)
        axes.set_xlabel("step (µs): compute is pale")
        axes.set_title(f"{_title(rows)}, {counted(ranks, 'rank')}", fontsize=10)
        figure.caption(source(table))
        return figure

    def findings(self) -> Markdown:
        table = self.timings
        lines = [f"{source(table)}\n"]
        for (model, ranks), rows in table.groupby(["model", "ranks"], sort=False):
            by_name = rows.set_index("contender")
            if UNFUSED in by_name.index:
                fused, unfused = by_name.loc["workbench/tensor"], by_name.loc[UNFUSED]
                saved, sums = unfused.latency_us - fused.latency_us, 2 * fused.layers
                spread = max(each.latency_p90_us - each.latency_p10_us for each in (fused, unfused))
                lines.append(
                    f"- `{model}` at {counted(ranks, 'rank')} takes {fused.latency_us:.0f} µs, "
                    f"{fused.communication_us / fused.latency_us:.1%} of it in collectives. Fusing "
                    f"saves **{saved:.1f} µs** ({saved / unfused.latency_us:.1%}), or "
                    f"{saved / sums:.1f} µs an all-reduce; samples spread over {spread:.1f} µs."
                )
        return Markdown("\n".join(lines))

    def panel(self) -> CallPanel:
        table = self.timings
        models, ranks = (table[key].unique().tolist() for key in ("model", "ranks"))
        controls = {"model": (models, models[0]), "ranks": (ranks, 4 if 4 in ranks else ranks[-1])}
        return CallPanel("study.plot_modes", self.plot_modes, **controls)


def _title(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    return f"{first.model}: {first.layers} layers, {first.requests} x {first.length} tokens"


def _bars(axes: Axes, rows: pd.DataFrame, column: str, whole: str | None = None) -> None:
    """What `column` leaves of `whole` is pale."""
    ranks = sorted(set(rows.ranks))
    names = [name for name in _COLOURS if name in set(rows.contender)]
    width = 0.84 / len(names)
    for place, name in enumerate(names):
        own, colour = rows[rows.contender == name], _COLOURS[name]
        at = np.searchsorted(ranks, own.ranks) + (place - (len(names) - 1) / 2) * width
        axes.bar(at, own[column], width, color=colour, label=name.removeprefix("workbench/"))
        if whole is not None:
            rest = own[whole] - own[column]
            axes.bar(at, rest, width, bottom=own[column], color=colour, alpha=0.3)
    axes.set_xticks(range(len(ranks)), ranks)
