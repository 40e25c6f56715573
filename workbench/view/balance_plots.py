"""The load balancer's figures."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator, NullFormatter

from workbench.balance import Placement
from workbench.balance.planning.policy import Replay
from workbench.view.balance_study import GREEDY, NONE, OURS, Study, slowest_ranks
from workbench.view.plots.style import Plot, counted, log_y

_COLOURS = {NONE: "#8a8a8a", GREEDY: "#ef8a17", OURS: "#0b5cad"}
_STRATEGIES = {"fixed": "#8a8a8a", "live": _COLOURS[OURS], "live greedy": _COLOURS[GREEDY]}
_IMBALANCE = "busiest rank / mean - 1"


def slots(loads: list[int], placements: dict[str, Placement]) -> Plot:
    """A small example: each rank's slots, stacked by their tokens."""
    figure = Plot(4.4 * len(placements), 3.2)
    grid = figure.subplots(1, len(placements), sharey=True)
    for axes, (name, placement) in zip(grid, placements.items(), strict=True):
        heights = np.zeros(placement.ranks)
        for slot, expert in enumerate(placement.slot_to_expert[0].tolist()):
            rank, replicas = slot // placement.slots_per_rank, int(placement.replicas[0, expert])
            height = loads[expert] / replicas
            colour = f"C{expert % 10}"
            axes.bar(rank, height, bottom=heights[rank], color=colour, alpha=0.55, edgecolor="w")
            label = f"expert {expert}" if replicas == 1 else f"1/{replicas} of {expert}"
            axes.text(rank, heights[rank] + height / 2, label, ha="center", va="center", size=8)
            heights[rank] += height
        axes.axhline(heights.mean(), color="k", linewidth=1, linestyle="--", zorder=0)
        axes.set(title=name, xlabel="rank", xticks=range(placement.ranks))
    grid[0].set_ylabel("tokens")
    figure.caption(
        "A made-up layer. A step lasts as long as the tallest stack; dashes mark the mean."
    )
    return figure


def heat_map(study: Study) -> Plot:
    loads = study.unseen[0].numpy()
    figure = Plot(10, 2.2 + min(len(loads) / 20, 3))
    axes = figure.subplots()
    relative = np.maximum(loads / loads.mean(1, keepdims=True), 0.1)
    image = axes.imshow(
        relative, aspect="auto", cmap="RdBu_r", norm=LogNorm(0.1, 10), interpolation="nearest"
    )
    figure.colorbar(image, label="load / the layer's mean", format="{x:g}", extend="both")
    ticks = range(0, len(loads), -(-len(loads) // 8))
    axes.set_yticks(ticks, [str(study.layer_ids[tick]) for tick in ticks])
    axes.set(xlabel="expert", ylabel="layer")
    axes.grid(False)
    figure.caption(f"{study.source}; the first {study.judged} workload.")
    return figure


def rank_loads(study: Study, plans: dict[str, Placement] | None = None, layer: int = 0) -> Plot:
    """Under one-layer `plans` for `layer`; by default, under the study's for a typical one."""
    if plans is None:
        layer = study.typical_layer
        plans = {name: placement[layer] for name, placement in study.placements.items()}
    figure = Plot(10, 3.2)
    grid = figure.subplots(1, len(plans), sharey=True)
    for axes, (name, placement) in zip(grid, plans.items(), strict=True):
        loads = placement.rank_loads(study.unseen[0, layer])[0].numpy()
        _bars(axes, name, loads / loads.mean(), "busiest {:.2f}x")
    grid[0].set_ylabel("rank's tokens / mean")
    figure.caption(
        f"{study.source}. Layer {study.layer_ids[layer]} of the first {study.judged} workload, on "
        f"{plans[OURS].ranks} ranks of {plans[OURS].slots_per_rank} slots."
    )
    return figure


def expert_times(table: pd.DataFrame) -> Plot:
    sizes, names = table.tokens.unique(), table.contender.unique()
    figure = Plot(10, 2.4 * len(sizes) + 1)
    grid = figure.subplots(len(sizes), len(names), sharey="row", squeeze=False)
    for row, tokens in zip(grid, sizes, strict=True):
        for axes, name in zip(row, names, strict=True):
            own = table[(table.tokens == tokens) & (table.contender == name)].sort_values("rank")
            _bars(axes, name, own.latency_us.to_numpy(), "slowest {:.0f} µs")
        row[0].set_ylabel(f"{tokens} tokens a rank:\nexpert time (µs)")
    figure.caption(_of_expert_times(table))
    return figure


def spare_slots(table: pd.DataFrame) -> Plot:
    slowest = slowest_ranks(table)
    figure = Plot(10, 3.2)
    grid = figure.subplots(1, len(slowest), squeeze=False)[0]
    for axes, (tokens, times) in zip(grid, slowest.iterrows(), strict=True):
        axes.bar_label(axes.bar(times.index.astype(str), times, color=_COLOURS[OURS]), fmt="%.0f")
        axes.set_title(f"{counted(f'{tokens:,}', 'token')} a rank", fontsize=10)
        axes.set_xlabel("spare slots")
        axes.margins(y=0.1)
    grid[0].set_ylabel("slowest rank's experts (µs)")
    figure.caption(_of_expert_times(table))
    return figure


def _of_expert_times(table: pd.DataFrame) -> str:
    first = table.iloc[0]
    return (
        f"{'Stored results. ' * bool(table.attrs.get('stored'))}{first.loads}. {first.model} "
        f"experts in bfloat16; the {first.ranks} ranks took turns on one {first.device}."
    )


def _bars(axes: Axes, name: str, heights: np.ndarray, worst: str) -> None:
    axes.bar(range(len(heights)), heights, color=_COLOURS[name])
    axes.axhline(heights.mean(), color="k", linewidth=1, linestyle="--")
    axes.set_title(f"{name}: {worst.format(heights.max())}", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("rank")


def imbalance_curves(study: Study) -> Plot:
    figure = Plot(10, 3.8)
    spare, batch = figure.subplots(1, 2, sharey=True)
    for axes, table in ((spare, study.by_spare_slots()), (batch, study.by_batch_size())):
        for name, colour in _COLOURS.items():
            axes.plot(table.index, table[name], marker="o", color=colour, label=name)
        if axes is batch:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xticks(table.index, map(str, table.index))
        log_y(axes)
    spare.set(xlabel="spare slots", ylabel=_IMBALANCE, title="over a whole run")
    batch.set(xlabel="tokens of a rank (top-8)", title="in one step")
    batch.legend(frameon=False)
    figure.caption(f"{study.caption} {study.judged.title()} workloads, a sample of the layers.")
    return figure


def drift(study: Study, replay: Replay) -> Plot:
    figure = Plot(10, 3.8)
    axes = figure.subplots()
    for name, values in replay.imbalance.items():
        base, _, shares = name.partition(", ")
        label = f"{name}: mean {values.mean():.3f}, {replay.moves[name].mean():.0f} moves a window"
        axes.plot(values, "--" if shares else "-", color=_STRATEGIES[base], label=label)
    log_y(axes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="window", ylabel=_IMBALANCE)
    figure.side_legend()
    figure.caption(f"{study.caption} Replayed on the host, for a sample of the layers.")
    return figure
