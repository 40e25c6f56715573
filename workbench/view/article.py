"""What the notebooks share: their parameters, their measurements and the sentences about them."""

import ast
import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Markdown

from workbench.bench.sweep import sweep
from workbench.experiments import find_experiment
from workbench.experiments.contenders import from_user
from workbench.experiments.figures import geometric_mean
from workbench.experiments.record import Parameter
from workbench.formats.nccl_log import read_nccl_tests
from workbench.formats.parameters import parse_yaml, split_list
from workbench.formats.results import reference_results
from workbench.runtime.cpu.emulation import Traffic
from workbench.runtime.errors import InvalidArgument, KernelFault
from workbench.runtime.files import REFERENCE_RESULTS
from workbench.runtime.world import World, resolve_backend
from workbench.view.panels.panel import Panel, explore
from workbench.view.plots.peer_plot import PEERS, release_of, speedups
from workbench.view.plots.rank_plots import plot_traffic
from workbench.view.plots.style import Plot, counted, measured_on, size_label, source
from workbench.view.plots.sweep_plot import plot_sweep

_MAIN = ("workbench", "workbench/registered", "nccl", "torch-symmetric-memory", "torch")
_EMULATED_TOKENS = [1, 2, 4, 8]
_GPU_ENTRIES = [4**power for power in range(7)]
_GPU_BYTES, _EMULATED_BYTES = ([1 << power for power in range(10, end, 4)] for end in (27, 19))


def parse_value(value: object) -> object:
    """A command line gives lists as text: `2,4,8` or `[2, 4, 8]`."""
    if not isinstance(value, str):
        return value
    items = split_list(value)
    return _parse_item(value) if items is None else list(map(_parse_item, items))


def _parse_item(text: str) -> object:
    """A number, a truth value or a quoted word. Anything else, such as a path, stays as it is."""
    try:
        parsed = parse_yaml("A parameter", text)
    except InvalidArgument:
        return text
    is_quoted = isinstance(parsed, str) and text.startswith(("'", '"'))
    return parsed if is_quoted or isinstance(parsed, int | float) else text


def assigned_names(source: str) -> list[str]:
    statements = [each for each in ast.parse(source).body if isinstance(each, ast.Assign)]
    return [name.id for each in statements for name in each.targets if isinstance(name, ast.Name)]


def _refuse_unknown(known: list[str]) -> None:
    """papermill only warns of a misspelt parameter, and runs it as a cell of its own."""
    shell = get_ipython()
    for cell in shell.user_ns.get("In", []) if shell else []:
        injected = assigned_names(cell) if cell.startswith("# Parameters\n") else []
        if unknown := [name for name in injected if name not in known]:
            raise InvalidArgument(
                f"This notebook has no parameter {unknown[0]!r}; it has {', '.join(known)}."
            )


class Article:
    """A notebook's checked parameters, and sweeps that use them. Pass it every one.

    `tokens=None` or `bytes=None` is a wide range on a GPU, and a few small ones on the emulator.
    With `devices`, each rank gets one of them and `ranks` is their number. `others` are the
    notebook's own parameters, which the experiment does not know.
    """

    def __init__(
        self,
        experiment: str,
        *,
        backend: str,
        devices: object = None,
        others: Mapping[str, object] | None = None,
        **parameters: object,
    ) -> None:
        _refuse_unknown(["backend", "devices", *parameters, *(others or {})])
        record = find_experiment(experiment)
        self._sizes: dict[str, Any] = {}
        given = {key: parse_value(value) for key, value in parameters.items() if value is not None}
        given = record.with_model(given)
        listed: Any = parse_value(devices)
        self.devices: Any = [listed] if isinstance(listed, int) else listed
        self.backend = resolve_backend(backend)
        if self.devices is not None:
            with World(backend=backend, devices=self.devices) as world:
                given["ranks"], self.backend = world.size, world.backend.name
        if "tokens" in parameters and "tokens" not in given:
            whole = next(each.choices for each in record.parameters if each.name == "tokens")
            given["tokens"] = whole if self.on_gpu else _EMULATED_TOKENS
        if "entries" in parameters and "entries" not in given:
            given["entries"] = _GPU_ENTRIES if self.on_gpu else _EMULATED_TOKENS[::2]
        if "bytes" in parameters:
            sizes = given.pop("bytes", _GPU_BYTES if self.on_gpu else _EMULATED_BYTES)
            self._sizes = {"bytes": Parameter("bytes", 0, ()).parse_all(sizes)}
        self.values = {key: value for key, value in record.points(given).items() if key in given}
        self.ranks = int(max(self.values["ranks"]))
        self._model = (others or {}).get("model")

    @property
    def on_gpu(self) -> bool:
        return self.backend == "cuda"

    def first(self, name: str) -> Any:
        return self.values[name][0]

    def world(self) -> World:
        return World(self.ranks, backend=self.backend, devices=self.devices)

    def sweep(self, experiment: str, **more: Any) -> pd.DataFrame:
        """Sweep the notebook's parameters in context. A wrong result, unless a peer's, raises."""
        method = {"backend": self.backend, "mode": "in_context"}
        arguments: dict[str, Any] = {**self.values, **self._sizes, **method, **more}
        if self.devices is None:
            table = sweep(experiment, **arguments)
        else:
            with self.world() as world:
                table = sweep(experiment, world=world, **arguments)
        peers = [each.name for each in find_experiment(experiment).contenders if each.tolerance]
        return self.kept(table, experiment, peers)

    def kept(self, table: pd.DataFrame, experiment: str, peers: Sequence[str] = ()) -> pd.DataFrame:
        """`table`, if it is right. A wrong result is an error, unless it is a peer's."""
        for row in table[~table.correct & ~table.contender.isin(peers)].itertuples():
            raise KernelFault(
                f"{experiment}: {row.contender} is wrong at {row.ranks} ranks: {row.note}"
            )
        return table

    def timings(self, table: pd.DataFrame, stored_as: str | None = None) -> pd.DataFrame:
        """`table` if it was timed; otherwise the stored GPU results, labelled as such, if any."""
        if table.latency_us.notna().any():
            return table
        names = [stored_as] if stored_as else table.experiment.unique()
        found = [name for name in names if (REFERENCE_RESULTS / f"{name}.json").is_file()]
        if not found:
            return table.iloc[:0]
        stored = pd.concat(map(reference_results, found), ignore_index=True)
        stored.attrs |= {"stored": True, "caveat": self._differences(table, stored)}
        return stored

    def _differences(self, table: pd.DataFrame, stored: pd.DataFrame) -> str:
        """A sentence on the parameters in which the stored results are not this notebook's."""
        record = find_experiment(table.experiment.iloc[0], studies=True)
        names = [each.name for each in record.parameters if each.name != record.size]
        asked = {name: set(table[name].dropna()) for name in names if name in table}
        # The emulator runs a model at a narrower width than it has.
        of_model = {} if "model" in asked else record.with_model({"model": self._model})
        asked |= {name: {size} for name, size in of_model.items()}
        has = {name: set(stored[name].dropna()) for name in asked if name in stored}
        if not (differing := [name for name in has if not has[name] & asked[name]]):
            return ""

        def listed(values: Mapping[str, set[Any]]) -> str:
            return ", ".join(f"{k} {'/'.join(map(str, sorted(values[k])))}" for k in differing)

        another = "another model's, with" if {"model", *of_model} & {*differing} else "for"
        return f" They are {another} {listed(has)}; this notebook has {listed(asked)}."

    def explore(self, experiment: str, **more: Any) -> Panel:
        """A panel whose controls start at the notebook's parameters."""
        known = {each.name for each in find_experiment(experiment).parameters}
        values = {name: own for name, own in self.values.items() if name in known}
        return explore(experiment, **{**values, "backend": self.backend, **more})

    def sweep_all(self, experiments: Sequence[str]) -> pd.DataFrame:
        """Several experiments in one table: our default, registered outputs, and the rivals."""
        tables = []
        for name in experiments:
            own = [each.name for each in find_experiment(name).contenders]
            tables.append(self.sweep(name, contenders=[each for each in own if each in _MAIN]))
        return joined(tables)

    def who_sends_what(self, calls: Mapping[str, tuple[str, Any]], **point: Any) -> Plot:
        """Draws each (experiment, contender) from one small call on the emulator."""
        counted: dict[str, Traffic] = {}
        for title, (experiment, entry) in calls.items():
            record = find_experiment(experiment)
            built_in = {each.name: each for each in record.contenders}
            contender = built_in[entry] if isinstance(entry, str) else from_user(title, entry)
            at = record.grid({**point, **record.defaults_for([entry])})[0]
            with World(int(at["ranks"]), backend="cpu") as world:
                contender.settings(record.trial(world, at))[0].run()
                counted[title] = copy.deepcopy(world.traffic)
        return plot_traffic(counted)


def joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table, with the first one's environment."""
    table = pd.concat(tables, ignore_index=True)
    table.attrs = tables[0].attrs
    return table


def if_timed(show: Callable[..., Any], table: pd.DataFrame, *arguments: Any) -> Any:
    """`show(table, ...)`, unless `timings` had nothing to give."""
    if table.empty:
        return Markdown("*This needs a GPU: the emulator times nothing, and no result is stored.*")
    return show(table, *arguments)


def beside_log(table: pd.DataFrame, path: object) -> Plot:
    """Our timings beside an nccl-tests log. Without one, a made-up curve shows how that looks."""
    if path is None:
        ours = table[
            (table.experiment == table.experiment.iloc[0]) & (table.ranks == table.ranks.max())
        ]
        log = ours[ours.contender == "workbench"][
            ["experiment", "ranks", "bytes", "dtype", "correct"]
        ]
        log = log.assign(contender="synthetic", device="no device", topology="made up")
        log["latency_us"] = 20 + log["bytes"] / 2e5
    else:
        log = read_nccl_tests(Path(str(path)))
        ours = table[table.experiment.isin(log.experiment)]
        alike = ours.ranks.isin(log.ranks)
        ours = ours[alike if alike.any() else ours.ranks == ours.ranks.max()]
    both = pd.concat([ours[ours.contender == "workbench"], log], ignore_index=True)
    # One panel: dtype and operation hardly change a collective's time.
    both = both.drop(columns=["dtype", "op", "root", "mode", "hidden"], errors="ignore")
    both.attrs = table.attrs
    return plot_sweep(both, "latency_us")


def correctness(table: pd.DataFrame) -> Markdown:
    """How many results agree with the oracle, and who could not take part."""
    names = ", ".join(f"`{name}`" for name in table.experiment.unique())
    lines = [
        f"**{table.correct.sum()} of {len(table)}** results of {names} agree with the oracle "
        f"({measured_on(table)})."
    ]
    for name, rows in table[~table.correct].groupby("contender"):
        lines.append(f"`{name}` is wrong at {len(rows)} points, and gets no time there.")
    for name, reason in table.attrs.get("skipped", {}).items():
        if name not in set(table.contender):
            lines.append(f"`{name}` did not run. {reason}")
    return Markdown(" ".join(lines))


def findings(table: pd.DataFrame) -> Markdown:
    """What the timings say, in sentences."""
    lines = [f"{source(table)}\n"]
    for experiment, rows in table.groupby("experiment", sort=False):
        timed = rows[rows["bytes"] > 0].dropna(subset="latency_us")
        timed = timed[timed.ranks == timed.ranks.max()].sort_values("bytes")
        ours, registered = (
            timed[timed.contender == name] for name in ("workbench", "workbench/registered")
        )
        if ours.empty:
            continue
        small, large = ours.iloc[0], ours.iloc[-1]
        text = (
            f"- `{experiment}` at {counted(small.ranks, 'rank')} takes {small.latency_us:.2f} µs "
            f"for {size_label(small['bytes'])}, "
            f"{small.latency_us / small.latency_floor_us:.1f}x the "
            f"latency floor. At {size_label(large['bytes'])} it runs at "
            f"{large.copy_floor_us / large.latency_us:.0%} of the copy floor's speed"
        )
        for best in registered.tail(1).itertuples():
            text += f", and at {best.copy_floor_us / best.latency_us:.0%} into a registered output"
        text += "."
        for rival in PEERS:
            if len(ratios := speedups(rows, rival)):
                text += (
                    f" It is **{geometric_mean(ratios):.2f}x** as fast as "
                    f"{release_of(rival, table)} at its best, by geometric mean over {len(ratios)} "
                    f"points ({ratios.min():.2f}x to {ratios.max():.2f}x)."
                )
        lines.append(text)
    return Markdown("\n".join(lines))
