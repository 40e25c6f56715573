"""Controls for an experiment, made from its record, above a plot that follows them."""

import html
import sys
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython.core.getipython import get_ipython

from workbench.bench.sweep import sweep
from workbench.experiments import all_experiments, find_experiment
from workbench.experiments.record import Experiment
from workbench.formats.results import unreported
from workbench.runtime.errors import WorkbenchError
from workbench.runtime.world import resolve_backend
from workbench.view.panels import offers
from workbench.view.panels.background import Job, stop_on_interrupt
from workbench.view.panels.frame import STYLE, Frame, control
from workbench.view.panels.offers import Offer
from workbench.view.plots.sweep_plot import METRICS, available_metrics, plot_sweep

HERE, STORED = "this machine", "stored GPU results"
_TIMED, _COUNTED = ["latency_us", "busbw", "algbw"], ["wire_bytes", "messages"]


class Panel(Frame):
    """`table` is what is plotted. A sweep can be stopped, so it draws in a way of its own."""

    def __init__(
        self, record: Experiment, options: dict[str, Any], values: Mapping[str, object]
    ) -> None:
        self._record, self._options, self._given = record, options, record.points(values)
        self._on_gpu = resolve_backend(options["backend"]) == "cuda"
        self._cache: dict[str, pd.DataFrame] = {}
        self.table = pd.DataFrame()
        # The control that picks stored results gives way to a parameter of its name.
        self._origin = "results" if "source" in self._given else "source"
        start = {k: v[0] if isinstance(v[0], str) else max(v) for k, v in self._given.items()}
        # What was last asked for. Stored results cost nothing, so they start with all sizes.
        self._wanted: dict[str, Any] = start | {"metric": None, self._origin: HERE}
        self._stored_size, self._arranging = sys.maxsize, False
        if (
            offers.has_stored(record)
            and not self._on_gpu
            and not _own_entries(options["contenders"])
        ):
            self._wanted[self._origin] = STORED
        self._bar = widgets.FloatProgress(max=1)
        self.stop_button = widgets.Button(description="Stop")
        self.stop_button.on_click(lambda _: self._job.stop())
        self._busy = widgets.HBox([self._bar, self.stop_button])
        super().__init__(self._make_controls(), [self._busy])
        stop_on_interrupt()

    def wait(self, seconds: float = 600) -> None:
        """Return once the plot has caught up with the controls."""
        self._job.done.wait(seconds)

    def _make_controls(self) -> dict[str, Any]:
        record, controls = self._record, {}
        if offers.has_stored(record):
            controls[self._origin] = control("from", [HERE, STORED], self._wanted[self._origin])
        controls["metric"] = widgets.Dropdown(description="show", style=STYLE)
        if {"experts", "top_k"} <= self._given.keys():
            controls["model"] = widgets.Dropdown(description="model", style=STYLE)
        for each in record.parameters:
            label = f"{each.name} up to" if each.name == record.size else each.name
            controls[each.name] = control(label, [each.default], each.default)
        return controls

    def _on_change(self, change: Any) -> None:
        if self._arranging:
            return
        name = next(name for name, each in self.controls.items() if each is change.owner)
        if name == self._record.size and self._wanted[self._origin] == STORED:
            self._stored_size = change.new
        elif name == "model" and change.new != offers.OTHER_MODEL:
            self._wanted |= self._record.with_model({"model": change.new})
        else:
            self._wanted[name] = change.new
        self._refresh(in_background=True)

    def _refresh(self, in_background: bool = False) -> None:
        self._job = job = Job(on_stop=lambda: self._say("Stopping..."))
        stored, code, sentence = self._arrange()
        chosen = self._chosen()
        self._say("")
        self._bar.value, self._busy.layout.display = 0, None if stored is None else "none"
        begin = job.start if in_background else job.run
        begin(lambda job: self._sweep(job, chosen, stored, code, sentence))

    def _say(self, sentence: str) -> None:
        self.message.value = html.escape(sentence)

    def _arrange(self) -> tuple[pd.DataFrame | None, str, str]:
        """Have the controls offer what exists. For stored results: the rows, code and a caveat."""
        record, wanted, rows, code, sentence = self._record, self._wanted, None, "", ""
        if wanted[self._origin] == STORED:
            offered, rows, code = offers.of_stored(
                record, wanted | {record.size: self._stored_size}
            )
            metrics = available_metrics(rows)
            if lacking := [
                f"{name} {wanted[name]}"
                for name, offer in offered.items()
                if name != record.size and offer.chosen not in (wanted[name], offers.ALL)
            ]:
                sentence = f"Nothing is stored for {', '.join(lacking)}, so this is the nearest. "
        else:
            offered = offers.to_sweep(record, self._given, wanted)
            metrics = _TIMED if self._on_gpu else _COUNTED
        if "model" in self.controls:
            offered["model"] = offers.models(record, offered, only_offered=rows is not None)
        metric = wanted["metric"] if wanted["metric"] in metrics else metrics[0]
        offered["metric"] = Offer([(METRICS[name], name) for name in metrics], metric)
        self._arranging = True
        try:
            for name, offer in offered.items():
                with (widget := self.controls[name]).hold_sync():
                    if list(widget.options) != offer.values:
                        widget.options = offer.values
                    widget.value, widget.disabled = offer.chosen, len(offer.values) == 1
        finally:
            self._arranging = False
        return rows, code, sentence

    def _sweep(
        self, job: Job, chosen: dict[str, Any], table: pd.DataFrame | None, code: str, sentence: str
    ) -> None:
        shown = None
        try:
            if table is None:
                table, code = self._measured(job, chosen)
            shown = _drawn(table, chosen["metric"], code, sentence)
        except KeyboardInterrupt:
            pass
        except Exception as error:  # a user's contender may raise anything
            kind = "" if isinstance(error, WorkbenchError) else f"{type(error).__name__}: "
            shown, table = (None, "", f"{kind}{error}"), pd.DataFrame()
        if job is not self._job:  # a later change has taken over
            return
        if shown is None:
            self._say("Stopped. The plot is still the earlier one.")
        else:
            self.table = table
            self._show(*shown)
        self._busy.layout.display = "none"

    def _measured(self, job: Job, chosen: Mapping[str, Any]) -> tuple[pd.DataFrame, str]:
        def report(done: int, total: int) -> None:
            self._bar.value = done / total
            job.raise_if_stopped()  # Python drops an interrupt that lands in a finaliser

        record, size = self._record, self._record.size
        point = {name: chosen[name] for name in self._given}
        sizes = offers.to_sweep(record, self._given, point)[size].values
        point[size] = [each for each in sizes if each <= point[size]]
        arguments = [f"{key}={value!r}" for key, value in point.items()]
        arguments.append(f"mode={self._options['mode']!r}")
        if self._options["backend"] != "auto":
            arguments.append(f"backend={self._options['backend']!r}")
        if self._options["contenders"]:
            arguments.append(f"contenders={_as_code(self._options['contenders'])}")
        code = f"table = wb.sweep({_spelling(record)}, {', '.join(arguments)})"
        if code not in self._cache:
            with unreported(), job.interruptible():
                self._cache[code] = sweep(record, progress=report, **self._options, **point)
        return self._cache[code], code


def _drawn(
    table: pd.DataFrame, metric: str, code: str, sentence: str
) -> tuple[bytes | None, str, str]:
    available = available_metrics(table)
    if available and metric not in available:
        sentence += f"These results have no {METRICS[metric]}, so this is {METRICS[available[0]]}. "
        metric = available[0]
    for row in table[~table.correct].drop_duplicates("contender").itertuples():
        sentence += f"{row.contender} is wrong: {row.note} "
    if not available:
        return None, code, sentence or "These results are right, but have no figure to plot."
    return plot_sweep(table, metric).png(), f"{code}\nwb.plot(table, {metric!r})", sentence


def _own_entries(contenders: Any) -> list[Any]:
    """The kernels and functions among a sweep's `contenders`."""
    if isinstance(contenders, Mapping):
        return list(contenders.values())
    if isinstance(contenders, list | tuple):
        return [entry for each in contenders for entry in _own_entries(each)]
    return [] if contenders is None or isinstance(contenders, str) else [contenders]


def _spelling(record: Experiment) -> str:
    """Its name if it is built in, and otherwise the notebook's variable for it."""
    if all_experiments().get(record.name) is record:
        return repr(record.name)
    variables = getattr(get_ipython(), "user_ns", {}).items()
    return next((k for k, each in list(variables) if each is record and k[0] != "_"), "experiment")


def _as_code(contenders: Any) -> str:
    """Kernels and functions appear under their own names."""
    if isinstance(contenders, str):
        return repr(contenders)
    if isinstance(contenders, Mapping):
        return "{" + ", ".join(f"{k!r}: {_as_code(v)}" for k, v in contenders.items()) + "}"
    if isinstance(contenders, list | tuple):
        return "[" + ", ".join(map(_as_code, contenders)) + "]"
    return str(getattr(contenders, "name", getattr(contenders, "__name__", "...")))


def explore(
    experiment: str | Experiment, *, backend: str = "auto", contenders: Any = None, **values: object
) -> Panel:
    """A panel for JupyterLab that sweeps `experiment`. `values` are where its controls start.

    Without a GPU it opens on the stored results, unless some of the `contenders` are yours.
    """
    record = find_experiment(experiment)
    values = {**record.defaults_for(_own_entries(contenders)), **values}
    options = {"backend": backend, "contenders": contenders, "mode": "in_context"}
    return Panel(record, options, values)
