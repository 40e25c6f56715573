"""What the scale-out notebook shows beside its plots."""

import html
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
from IPython.display import Markdown

from workbench.bench.sweep import sweep
from workbench.estimates import cost_model, model_errors
from workbench.estimates.fabric import Fabric
from workbench.estimates.predict import MAX_RANKS, MAX_VALIDATED_RANKS, crossovers, predict
from workbench.formats.latency_table import read_latencies
from workbench.runtime.errors import InvalidArgument, KernelFault
from workbench.view.article import parse_value
from workbench.view.estimate_plots import plot_estimates
from workbench.view.panels.frame import STYLE, Frame, control
from workbench.view.plots.style import size_label

_MADE_UP = cost_model.Links(2.0, 1.5, 0.1, 250.0, 30.0, 350.0)
_HANDSHAKE_BYTES = 8  # to each peer


def measurements(path: object) -> pd.DataFrame:
    """The user's files; or without any, noisy times of a machine that does not exist."""
    if path is not None:
        return read_latencies(parse_value(path))
    ranks, size = (each.ravel() for each in np.meshgrid([2, 4, 8], 2 ** np.arange(8, 30)))
    times = cost_model.best_us(_MADE_UP, "all_reduce", ["oneshot", "twoshot"], ranks, size)
    times *= np.random.default_rng(0).lognormal(0, 0.08, len(times))
    names = {"system": "synthetic", "op": "all_reduce"}
    return read_latencies(
        pd.DataFrame({"ranks": ranks, "bytes": size, "latency_us": times, **names})
    )


def fit(latencies: pd.DataFrame, series: object) -> Fabric:
    """`series` is text such as `library=vllm version=0.24.0 mode=graph`."""
    words = series.replace(",", " ").split() if isinstance(series, str) else series or []
    if not isinstance(words, list) or not all("=" in str(word) for word in words):
        raise InvalidArgument(f'series must be like "library=vllm mode=graph", not {series!r}.')
    return Fabric.fit(latencies, **dict(str(word).split("=", 1) for word in words))


def parameters(fabric: Fabric) -> Markdown:
    rows = [f"| `{name}` | {value:.3g} |" for name, value in fabric.links._asdict().items()]
    return Markdown("\n".join(["| Parameter | Fitted (µs, GB/s) |", "|---|---|", *rows]))


def formulas_against_emulator(ranks: list[int], nbytes: int) -> Markdown:
    """Raises unless the model's formulas give what the emulator counts for the real kernels."""
    names = ["workbench/oneshot", "workbench/twoshot"]
    counted = sweep("all_reduce", backend="cpu", ranks=ranks, bytes=nbytes, contenders=names)
    lines = ["| Ranks | Algorithm | Hops | Bytes, counted | Bytes, formula |", "|---" * 5 + "|"]
    for row in counted.itertuples():
        name = row.contender.removeprefix("workbench/")
        formula = cost_model.ALGORITHMS["all_reduce"][name](row.ranks, nbytes)
        data = row.wire_bytes - _HANDSHAKE_BYTES * (row.ranks - 1)
        if formula != (row.hops, data, row.launches):
            raise KernelFault(f"The model has {formula} for {name}; the emulator counts {row}.")
        lines.append(f"| {row.ranks} | {name} | {row.hops} | {data} | {formula.wire_bytes:.0f} |")
    lines.append(f"\nThe busiest rank's data for {size_label(nbytes)}, on the CPU emulator.")
    return Markdown("\n".join(lines))


def errors(latencies: pd.DataFrame, path: object) -> dict[str, Any]:
    """From the user's data if it has enough rank counts, and otherwise the stored ones."""
    if path is None or model_errors.held_out(latencies).empty:
        stored = model_errors.stored()
        return stored | {"source": f"stored errors on the {stored['source']}"}
    return model_errors.summarise(latencies, str(path))


def error_findings(summary: dict[str, Any]) -> Markdown:
    lines = [
        f"Median errors at {' and '.join(map(str, summary['ranks']))} GPUs, after fitting to fewer "
        f"({html.escape(summary['source'])}).\n"
    ]
    for name, group in summary["groups"].items():
        lines.append(
            f"- {html.escape(name)}: **{group['error']:.1%}** over {group['rows']} rows, where the "
            f"naive guess is off by {group['naive_error']:.1%}."
        )
    return Markdown("\n".join(lines))


def crossover_findings(fabric: Fabric, ranks: object) -> Markdown:
    lines = [
        f"Estimates for {html.escape(fabric.name)}, with a median error of "
        f"{fabric.accuracy.median:.0%} ({fabric.accuracy.basis}).\n"
    ]
    for row in crossovers(fabric, ranks).itertuples():
        text = "one-shot always wins."
        if np.isfinite(row.bytes):
            text = f"two-shot wins from about {size_label(_rounded(row.bytes))}."
        unvalidated = " Unvalidated." * (row.ranks > MAX_VALIDATED_RANKS)
        lines.append(f"- At {row.ranks} ranks {text}{unvalidated}")
    return Markdown("\n".join(lines))


def _rounded(nbytes: float) -> float:
    unit = 1 << 10 * int(np.log2(nbytes) // 10)
    return float(f"{nbytes / unit:.2g}") * unit


class Panel(Frame):
    """Estimates for a fabric that the sliders describe, starting from `fabric`."""

    def __init__(self, fabric: Fabric) -> None:
        common = {"continuous_update": False, "style": STYLE}
        operations = list(cost_model.ALGORITHMS)
        controls = {
            "operation": control("operation", operations, operations[0]),
            "ranks": widgets.IntSlider(4, 2, MAX_RANKS, description="ranks", **common),
        }
        for name, value in fabric.links._asdict().items():
            middle = np.log10(max(value, 1e-3))
            span = {"value": 10**middle, "min": middle - 1.5, "max": middle + 1.5, "step": 0.05}
            controls[name] = widgets.FloatLogSlider(**span, description=name, **common)
        super().__init__(controls)

    def _draw(self, **chosen: Any) -> tuple[bytes, str]:
        operation, ranks = chosen.pop("operation"), chosen.pop("ranks")
        links = {name: float(f"{value:.3g}") for name, value in chosen.items()}
        described = ", ".join(f"{name}={value:g}" for name, value in links.items())
        return plot_estimates(predict(operation, links, ranks=ranks)).png(), (
            f"fabric = wb.Fabric({described})\n"
            f"wb.plot(wb.predict({operation!r}, fabric, ranks={ranks}))"
        )
