"""How the Helix exchange depends on its channel count."""

import pandas as pd

from workbench.collectives.helix.api import max_channels
from workbench.view.article import Article
from workbench.view.plots.style import Plot, counted, log_x, log_y, provenance


def sweep_channels(run: Article) -> pd.DataFrame:
    """At the most ranks, for a few of the entry counts, with 0 and every power of two."""
    with run.world() as world:
        counts = [0, *(2**power for power in range(max_channels(world).bit_length()))]
    point = {"ranks": run.ranks, "entries": run.values["entries"][::-2], "dim": run.first("dim")}
    return run.sweep("helix_all_to_all", **point, channels=counts, contenders=["workbench"])


def plot_channels(table: pd.DataFrame) -> Plot:
    figure = Plot(11, 4)
    grid = figure.subplots(1, 2)
    for axes, metric in zip(grid, ("latency_us", "busbw"), strict=True):
        for entries, rows in table[table.entries > 0].groupby("entries"):
            given = rows[rows.channels > 0].sort_values("channels")
            (line,) = axes.plot(given.channels, given[metric], "o-", ms=4, label=f"{entries:,}")
            for value in rows[rows.channels == 0][metric]:
                axes.axhline(value, color=line.get_color(), linestyle=":", linewidth=1)
        log_x(axes, "channels")
        log_y(axes)
    grid[0].set_ylabel("latency (µs)")
    grid[1].set_ylabel("bus bandwidth (GB/s)")
    figure.side_legend(title="entries")
    figure.suptitle(
        f"helix_all_to_all, {counted(table.ranks.iloc[0], 'rank')}, dim {table.dim.iloc[0]}",
        fontsize=11,
    )
    figure.caption(f"{provenance(table)} Medians. A dotted line is channels=0.")
    return figure
