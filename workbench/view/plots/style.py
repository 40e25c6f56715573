"""How every figure looks."""

import io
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
}
_OTHER_COLOURS = ("#8e44ad", "#b8a000", "#d6339a", "#34495e", "#e07b91", "#5d3fd3", "#8c564b")
_MARKERS = "osD^vP<>X"
_NARROW_RANGE = 6  # from its lowest value to its highest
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


def provenance(table: pd.DataFrame) -> str:
    return f"{stored_note(table)}{where(table.device.iloc[0], table.topology.iloc[0])}."


def how_timed(table: pd.DataFrame) -> str:
    modes = set(table["mode"]) if "mode" in table else set()
    return _MODES.get(modes.pop(), "") if len(modes) == 1 else ""


def stored_note(table: pd.DataFrame) -> str:
    note = f"Stored reference results, not from this run.{table.attrs.get('caveat', '')} "
    return note if table.attrs.get("stored") else ""


def origin(table: pd.DataFrame) -> str:
    """For a sentence of findings, as `provenance` is for a caption."""
    source = "Stored reference results" if table.attrs.get("stored") else "Measured in this run"
    return f"{source} ({where(table.device.iloc[0], table.topology.iloc[0])})"


def counted(count: object, noun: str) -> str:
    return f"{count} {noun}{'' if str(count) == '1' else 's'}"


def size_label(nbytes: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit}"
    return f"{nbytes:g} B"


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)


def log_y(axes: Axes) -> None:
    """With plain numbers at 1, 2 and 5, or with more where those would be too few."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(_ReadableLog(subs=(1, 2, 5), numticks=99))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


class _ReadableLog(LogLocator):
    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        if vmax < _NARROW_RANGE * vmin:
            return MaxNLocator(4).tick_values(vmin, vmax)
        return super().tick_values(vmin, vmax)
