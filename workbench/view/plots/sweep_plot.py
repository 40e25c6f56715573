"""A sweep's figures against message size, in one panel for each value of the other parameters."""

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MultipleLocator, NullFormatter

from workbench.experiments import all_experiments
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.tensors import require_choice
from workbench.view.plots.style import (
    Plot,
    band,
    colours,
    counted,
    how_timed,
    line_look,
    literal,
    log_y,
    size_label,
    stored_note,
    where,
)

METRICS = {
    "latency_us": "latency (µs)",
    "busbw": "bus bandwidth (GB/s)",
    "algbw": "algorithm bandwidth (GB/s)",
    "wire_bytes": "bytes that the busiest rank sends",
    "messages": "messages that the busiest rank sends",
}
_MAX_PANELS = 24
_FEW_SIZES = 4  # each of which gets a tick
# How a title words a parameter. The values of the first ones say what they are.
_TITLES = {
    **dict.fromkeys(("experiment", "dtype", "op", "splits", "mode"), "{}"),
    **dict.fromkeys(("transport", "sharing", "routing", "layout"), "{}"),
    "top_k": "top {}",
    "wire": "{} wire",
    "scales": "{} scales",
    "source": "from {}",
    "destination": "to {}",
    "skip_credit_check": "skip credits: {}",
    "burst": "bursts of {}",
}
_FLOORS = {"latency_floor_us": ("latency floor", ":"), "copy_floor_us": ("copy floor", "--")}


def available_metrics(table: pd.DataFrame) -> list[str]:
    return [name for name in METRICS if name in table and table[name].notna().any()]


def plot_sweep(table: pd.DataFrame, metric: str | None = None) -> Plot:
    if missing := {"contender", "bytes", "device", "topology", "correct"} - set(table):
        raise InvalidArgument(f"The table is not a sweep: it lacks {', '.join(sorted(missing))}.")
    available = available_metrics(table)
    metric = metric or next(iter(available), "latency_us")
    require_choice("metric", metric, list(METRICS))
    if metric not in available:
        raise InvalidArgument(
            f"The table has no {metric}: only right results are measured, times only on a GPU, "
            "and traffic only on the emulator."
        )
    wrong = sorted(set(table.contender[~table.correct.astype(bool)]))
    shown = table[table[metric].notna() & (table["bytes"] > 0)].copy()
    if shown.empty:
        raise InvalidArgument("Every message in the table is empty, so there is nothing to plot.")
    if "hidden" in shown and shown.hidden.isna().any():
        shown = shown.drop(columns="hidden")
    # Results from different machines are never joined in one line.
    places = shown[["device", "topology"]].drop_duplicates().values.tolist()
    if len(places) > 1:
        shown["contender"] += "\n(" + shown.device + ", " + shown.topology + ")"
    keys = _panel_keys(shown)
    panels = list(shown.groupby(keys, dropna=False)) if keys else [((), shown)]
    if len(panels) > _MAX_PANELS:
        raise ResourceExhausted(f"That is {len(panels)} panels; select at most {_MAX_PANELS}.")

    figure, grid = Plot.of_panels(len(panels), METRICS[metric])
    palette = colours(list(dict.fromkeys(shown.contender)))
    for axes, (values, panel) in zip(grid, panels, strict=True):
        _draw(axes, panel, metric, palette)
        axes.set_title(literal(", ".join(map(_name, keys, values))), fontsize=10)
    figure.side_legend([line for axes in grid for line in axes.lines])

    fixed = [
        _name(key, shown[key].iloc[0])
        for key in ["experiment", *_parameters(shown)]
        if key in shown and shown[key].nunique() == 1 and shown[key].notna().all()
    ]
    figure.suptitle(literal(", ".join(fixed)), fontsize=11, wrap=True)
    notes = [stored_note(table) + " | ".join(where(*place) for place in places) + "."]
    if "latency_p10_us" in shown and metric in ("latency_us", "algbw", "busbw"):
        notes += how_timed(shown), "Median, with the 10th to 90th percentile as a band."
    if wrong:
        notes.append(f"Left out where wrong: {', '.join(wrong)}.")
    figure.caption(" ".join(filter(None, notes)))
    return figure


def _parameters(table: pd.DataFrame) -> list[str]:
    """A sweep's stand between `contender` and `bytes`. One that counts a size is on the axis."""
    columns = list(table)
    sizes = {record.size for record in all_experiments().values()}
    own = columns[columns.index("contender") + 1 : columns.index("bytes")]
    return [name for name in dict.fromkeys(["ranks", *own, "dtype"]) if name not in sizes]


def _panel_keys(table: pd.DataFrame) -> list[str]:
    """Rows are joined in a line only if they differ in nothing but their size."""
    records = all_experiments().values()
    declared = [each.name for record in records for each in record.parameters]
    varied = [
        name
        for name in dict.fromkeys(["experiment", *declared, "mode"])
        if name in table and table[name].nunique() > 1
    ]
    sizes = {record.size for record in records} | (set() if "tokens" in varied else {"hidden"})
    keys = [name for name in varied if name not in sizes]
    # A user's own experiment has its parameters before `bytes`, and one of them is its size.
    for name in table.columns[: list(table).index("bytes")]:
        if name not in {*declared, *keys, "contender"}:
            at_one_size = table.groupby([*keys, "contender", "bytes"], dropna=False)[name]
            keys += [name] if at_one_size.nunique().max() > 1 else []
    return keys


def _name(key: str, value: object) -> str:
    shown = f"{value:g}" if isinstance(value, float) else value
    if key in ("channels", "iterations") and not value:
        return f"default {key}"
    if key in ("ranks", "channels", "experts", "producers"):
        return counted(shown, key[:-1])
    return _TITLES[key].format(shown) if key in _TITLES else f"{key} {shown}"


def size_axis(axes: Axes, sizes: pd.Series) -> None:
    octaves = math.log2(sizes.max() / sizes.min())
    axes.set_xscale("log", base=2)
    if sizes.nunique() <= _FEW_SIZES and octaves <= _FEW_SIZES:
        axes.set_xticks(sorted(set(sizes)))
    else:
        base = 2 ** max(math.ceil(octaves / 4), 1)
        axes.xaxis.set_major_locator(LogLocator(base=base, numticks=99))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: size_label(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("message size")


def _power_of_two(at_most: float) -> float:
    return float(2 ** math.floor(math.log2(at_most)))


def _draw(axes: Axes, panel: pd.DataFrame, metric: str, palette: dict[str, str]) -> None:
    def in_metric(rows: pd.DataFrame, column: str) -> pd.Series:
        times = rows[column]
        return times if metric == "latency_us" else rows[metric] * rows.latency_us / times

    timed = metric in ("latency_us", "algbw", "busbw")
    for name, unsorted in panel.groupby("contender", sort=False):
        rows, colour = unsorted.sort_values("bytes"), palette[str(name)]
        look = line_look(list(palette).index(name), colour)
        axes.plot(rows["bytes"], rows[metric], label=literal(name), **look)
        if timed and "latency_p10_us" in rows:
            spread = in_metric(rows, "latency_p10_us"), in_metric(rows, "latency_p90_us")
            band(axes, rows["bytes"], *spread, colour)
    for column, (label, dashes) in _FLOORS.items():
        if timed and column in panel and (metric == "latency_us" or column == "copy_floor_us"):
            rows = panel.dropna(subset=column).drop_duplicates("bytes").sort_values("bytes")
            axes.plot(rows["bytes"], in_metric(rows, column), dashes, color="k", lw=1, label=label)

    sizes = FuncFormatter(lambda value, _: size_label(value))
    size_axis(axes, panel["bytes"])
    if panel[metric].min() > 0 and metric == "wire_bytes":
        if panel[metric].max() >= 4 * panel[metric].min():
            axes.set_yscale("log", base=2)
        elif axes.get_yscale() == "linear":
            axes.yaxis.set_major_locator(MultipleLocator(_power_of_two(panel[metric].max() / 4)))
        axes.yaxis.set_major_formatter(sizes)
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif panel[metric].min() > 0 and metric not in ("algbw", "busbw"):
        log_y(axes)
