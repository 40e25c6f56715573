"""How every figure looks."""

import io
import math
import zlib
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

_COLOURS = {
    "workbench": "#0b5cad",
    "workbench/oneshot": "#2aa9c9",
    "workbench/twoshot": "#2e9e5b",
    "workbench/staged": "#7a5c3e",
    "workbench/registered": "#b45fd0",
    "flashinfer/oneshot": "#ef8a17",
    "flashinfer/twoshot": "#c8371e",
    "workbench/unfused": "#2aa9c9",
    "workbench/out-of-place": "#2aa9c9",
    "flashinfer": "#ef8a17",
    "flashinfer/fused": "#c8371e",
    "flashinfer/then-merge": "#ef8a17",
    "flashinfer/sentinel": "#c8371e",
    "flashinfer/vllm": "#b8a000",
    "sglang": "#d6339a",
    "nccl": "#76b900",
    "nccl/shared-gpu": "#76b900",
    "torch": "#8a8a8a",
    "device to device": "#0b5cad",
    "device to host": "#2e9e5b",
    "host to device": "#ef8a17",
    "host to host": "#b45fd0",
}
_OTHER_COLOURS = ("#8e44ad", "#b8a000", "#d6339a", "#34495e", "#e07b91", "#5d3fd3", "#8c564b")
_MARKERS = "osD^vP<>X"
_NARROW_RANGE, _WIDE_RANGE = 6, 1000  # from its lowest value to its highest
_TOPOLOGIES = {
    "shared-gpu": "all ranks share this one GPU, so nothing crosses NVLink",
    "multi-gpu": "one GPU for each rank",
}
_MODES = {
    "graph": "Calls are back to back.",
    "in_context": "Each call follows a plain kernel, as in a model.",
}


class Plot(Figure):
    """A figure that shows itself in a notebook, without pyplot's global state."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    @staticmethod
    def of_panels(
        count: int, label: str, legend_inches: float = 1.9, sharey: bool = True
    ) -> tuple["Plot", list[Axes]]:
        """With `count` axes in rows. The first of each row has the y axis's `label`."""
        columns = 2 if count == 4 else min(count, 3)
        rows = math.ceil(count / columns)
        figure = Plot(max(3.7 * columns, 6.5) + legend_inches, 3 * rows + 1)
        grid = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
        for unused in grid[count:]:
            unused.remove()
        for axes in grid[::columns]:
            axes.set_ylabel(label)
        return figure, grid[:count]

    def add_subplot(self, *place: Any, **options: Any) -> Any:
        axes = super().add_subplot(*place, **options)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.6)
        axes.set_axisbelow(True)
        return axes

    def side_legend(self, handles: Sequence[Any] = (), title: str | None = None) -> None:
        """Of `handles`, or else of each label in any of its axes."""
        handles = handles or [e for axes in self.axes for e in axes.get_legend_handles_labels()[0]]
        named = {each.get_label(): each for each in handles}
        look: dict[str, Any] = {"frameon": False, "fontsize": 9, "title": title}
        self.legend(named.values(), named, loc="outside right center", **look)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, str]]:
        return self.png(), {"alt": self.alt_text()}

    def alt_text(self) -> str:
        """Its titles, what its axes show, and its caption."""
        sentences = [self.get_suptitle(), *(axes.get_title() for axes in self.axes)]
        for axes in self.axes:
            sentences.append(" against ".join(filter(None, [axes.get_ylabel(), axes.get_xlabel()])))
        sentences.append(self.get_supxlabel())
        plain = (" ".join(each.replace(r"\$", "$").split()).rstrip(".") for each in sentences)
        return "".join(f"{each}. " for each in dict.fromkeys(plain) if each).strip()

    def caption(self, text: str) -> None:
        self.supxlabel(literal(text), fontsize=9, color="#555555", wrap=True)


def literal(text: object) -> str:
    """Keeps matplotlib from reading a user's name as mathematics."""
    return str(text).replace("$", r"\$")


def colours(names: list[str]) -> dict[str, str]:
    """A contender's colour follows from its name, unless another in the same plot has it."""
    chosen: dict[str, str] = {}
    for name in names:
        first = zlib.crc32(name.encode()) % len(_OTHER_COLOURS)
        order = _OTHER_COLOURS[first:] + _OTHER_COLOURS[:first]
        free = next((colour for colour in order if colour not in chosen.values()), order[0])
        chosen[name] = _COLOURS.get(name.partition("\n")[0], free)  # a second line says where
    return chosen


def line_look(place: int, colour: str) -> dict[str, Any]:
    """The first line is wide and the others are hollow and dashed, so that equal ones all show."""
    return {
        "color": colour,
        "marker": _MARKERS[place % len(_MARKERS)],
        "markersize": 7 if place else 5,
        "markerfacecolor": "none" if place else colour,
        "linewidth": 1.3 if place else 3,
        "linestyle": (place, (5, 2)) if place else "-",
    }


def where(device: str, topology: str) -> str:
    return f"{device}; {topology}" + (
        f": {_TOPOLOGIES[topology]}" if topology in _TOPOLOGIES else ""
    )


def measured_on(table: pd.DataFrame) -> str:
    return where(table.device.iloc[0], table.topology.iloc[0])


def provenance(table: pd.DataFrame) -> str:
    return f"{stored_note(table)}{measured_on(table)}."


def how_timed(table: pd.DataFrame) -> str:
    modes = set(table["mode"]) if "mode" in table else set()
    return _MODES.get(modes.pop(), "") if len(modes) == 1 else ""


def stored_note(table: pd.DataFrame) -> str:
    note = f"Stored reference results, not from this run.{table.attrs.get('caveat', '')} "
    return note if table.attrs.get("stored") else ""


def origin(table: pd.DataFrame) -> str:
    """For a sentence of findings, as `provenance` is for a caption."""
    source = "Stored reference results" if table.attrs.get("stored") else "Measured in this run"
    return f"{source} ({measured_on(table)})"


def source(table: pd.DataFrame) -> str:
    """The origin as a sentence, and how stored results differ from what was asked for."""
    return f"{origin(table)}.{table.attrs.get('caveat', '')}"


def counted(count: object, noun: str) -> str:
    return f"{count} {noun}{'' if str(count) == '1' else 's'}"


def size_label(nbytes: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit}"
    return f"{nbytes:g} B"


def band(axes: Axes, x: Any, low: Any, high: Any, colour: Any) -> None:
    axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)


def log_x(axes: Axes, label: str) -> None:
    """For counts that double."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(label)


def log_y(axes: Axes) -> None:
    """With plain numbers at 1, 2 and 5, or with more or fewer where the range asks for that."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(_ReadableLog(subs=(1, 2, 5), numticks=99))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


class _ReadableLog(LogLocator):
    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        if vmax < _NARROW_RANGE * vmin:
            return MaxNLocator(4).tick_values(vmin, vmax)
        if vmax > _WIDE_RANGE * vmin:
            return LogLocator(numticks=99).tick_values(vmin, vmax)
        return super().tick_values(vmin, vmax)
