"""Searches an operation's configurations, and keeps the winners in the tuning table."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import pandas as pd

from workbench.bench.environment import measured_table
from workbench.bench.measure import Row, compare_a_call, compare_after_timing
from workbench.bench.progress import Progress, progress_bar
from workbench.bench.sweep import checked_grid, where_to_run
from workbench.bench.timer import Timed, interleave
from workbench.experiments import all_experiments, find_experiment
from workbench.experiments.compare import Comparison, worst
from workbench.experiments.contenders import from_user
from workbench.experiments.record import Experiment, Point, Setting, Trial
from workbench.formats.results import keep_for_report
from workbench.runtime.errors import (
    CompileError,
    InvalidArgument,
    KernelFault,
    ResourceExhausted,
    Unimplemented,
)
from workbench.runtime.groups.tuning import Configuration, Entry, Key
from workbench.runtime.jit.code_hash import code_hashes
from workbench.runtime.jit.source import Source
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.launch.plan import recording
from workbench.runtime.tensors import require_choice, require_integer
from workbench.runtime.world import World

MARGIN = 0.03  # by which a configuration must beat the defaults, twice
_PROBE_CALLS, _PROBE_SAMPLES, _SAMPLES = 16, 3, 7
_FINALISTS = 3
_HOPELESS = 1.5  # an algorithm this much slower than the best gets no other layouts
_HALVINGS = 3  # of the gap between two sizes that different algorithms win
_DEFAULTS: Configuration = {}


def tune(
    experiment: str | Experiment,
    *,
    world: World | None = None,
    backend: str = "auto",
    contender: Any = None,
    streams: str = "one",
    again: bool = False,
    seed: int = 0,
    progress: Progress = True,
    **parameters: object,
) -> pd.DataFrame:
    """Find the fastest right configuration at each point, for `algorithm="auto"` to use.

    `parameters` are a sweep's, but by default all sizes are tuned. Each winner is saved when it is
    found, and `world` and all worlds made later use it. Points that the file already has are not
    searched unless `again`, so the same call goes on after an interrupt.

    In an experiment of your own, it finds the launch options of `contender`, a kernel or its name
    and by default the first, for later sweeps and checks.

    The emulator checks every configuration, but it times nothing and so keeps nothing.
    """
    record = find_experiment(experiment)
    if record.configurations is None:
        others = [name for name, each in all_experiments().items() if each.configurations]
        raise InvalidArgument(f"{record.name} has nothing to tune. These do: {', '.join(others)}.")
    tunable = {c.name: c for c in record.contenders if c.entry or c.name == "workbench"}
    if isinstance(contender, Kernel) and not record.operation:
        tunable[contender.name], contender = from_user(contender.name, contender), contender.name
    require_choice("contender", contender := contender or next(iter(tunable), None), list(tunable))
    record = replace(record, contenders=(tunable[contender],))
    require_choice("streams", streams, ("one", "per-rank"))
    seed = require_integer("seed", seed, 0)
    backend = where_to_run(world, backend, parameters)
    if "bytes" in parameters:
        raise InvalidArgument(f"Tuning is for exact shapes: give {record.size}, not bytes.")
    sizes = next(
        each.choices or (each.default,) for each in record.parameters if each.name == record.size
    )
    parameters.setdefault(record.size, sizes if backend == "cuda" else sizes[:1])
    points = checked_grid(record, parameters, world, backend)
    if world is not None and world.processes.rank:
        progress = False

    rows: list[Row] = []
    with progress_bar(f"tuning {record.name}", len(points), progress) as advance:
        for ranks, same_ranks in groupby(points, key=lambda point: point["ranks"]):
            own = nullcontext(world) if world else World(ranks, backend=backend, seed=seed)
            with own as running, running.processes.starting():
                if not running.maps_memory:
                    raise Unimplemented("These ranks use torch.distributed, which we cannot tune.")
                tuner = _Tuner(record, running, streams == "per-rank", again, seed)
                for series in _by_size(list(same_ranks), record.size):
                    rows += tuner.series(series, advance)
    if not rows:
        raise InvalidArgument(f"{record.name} has nothing to tune with these parameters.")
    keep_for_report(table := measured_table(rows), f"{record.name} tuning")
    return table


def _by_size(points: list[Point], size: str) -> list[list[Point]]:
    """The points that differ in nothing but their size, from small to large."""
    series: dict[tuple[Any, ...], list[Point]] = {}
    for point in sorted(points, key=lambda point: point[size]):
        others = tuple(value for name, value in point.items() if name != size)
        series.setdefault(others, []).append(point)
    return list(series.values())


def _is_algorithm(configuration: Configuration) -> bool:
    return set(configuration) == {"algorithm"}


class _Tuner:
    def __init__(
        self, record: Experiment, world: World, rank_streams: bool, again: bool, seed: int
    ) -> None:
        self._record, self._world, self._seed = record, world, seed
        self._rank_streams, self._again = rank_streams, again

    def series(self, points: list[Point], advance: Callable[[], object]) -> list[Row]:
        rows = []
        for point in points:
            rows += self._point(point, "full")
            advance()
        thresholds = [row for pair in pairwise(rows) for row in self._threshold(points[0], *pair)]
        return sorted(rows + thresholds, key=lambda row: row[self._record.size])

    def _threshold(self, point: Point, low: Row, high: Row) -> Iterator[Row]:
        size = self._record.size
        for _ in range(_HALVINGS):
            if low["algorithm"] == high["algorithm"] or high[size] - low[size] < 2:
                return
            for middle in self._point({**point, size: (low[size] + high[size]) // 2}, "threshold"):
                yield middle
                same = middle["algorithm"] == low["algorithm"]
                low, high = (middle, high) if same else (low, middle)

    def _point(self, point: Point, extent: str) -> list[Row]:
        record, world = self._record, self._world
        assert record.configurations is not None
        began, trial = time.monotonic(), record.trial(world, point, self._seed)
        offered = [
            each for each in record.configurations(trial) if extent == "full" or _is_algorithm(each)
        ]
        if not offered:
            return []
        search = _Search(trial, self._rank_streams)
        entry = None if self._again else world.tuning.find(search.key)
        resumed = entry is not None and entry.tried >= len(offered)
        if entry is None or not resumed:
            entry = search.run(offered)
            if not math.isnan(entry.tuned_us):
                world.tuning.keep(search.key, replace(entry, kernels=code_hashes(search.sources)))
        algbw = record.message_bytes(point) / entry.tuned_us / 1e3
        row = {
            "experiment": record.name,
            "contender": record.contenders[0].name,
            **point,
            "bytes": record.message_bytes(point),
            "correct": True,
            "max_error": search.errors.max_error,
            "error_ratio": search.errors.error_ratio,
            "latency_us": entry.tuned_us,
            "default_us": entry.default_us,
            "speedup": entry.default_us / entry.tuned_us,
            "configuration": dict(entry.configuration),
            "algorithm": entry.algorithm,
            "search": "earlier" if resumed else extent,
            "tried": entry.tried,
            "seconds": round(time.monotonic() - began, 2),
            "rejected": len(search.faults),
            "note": next(iter(search.faults), ""),
            "algbw": algbw,
            "busbw": algbw * record.bus_factor(world.size),
            "device": world.device_name,
            "topology": world.topology,
        }
        return [row]


class _Search:
    """The configurations of one point. `faults` says which were left out, and why, and `errors`
    has the largest errors of the others."""

    def __init__(self, trial: Trial, rank_streams: bool) -> None:
        self._trial, self._world, self._rank_streams = trial, trial.world, rank_streams
        self._ours = trial.experiment.contenders[0]
        self.faults: list[str] = []
        self.sources: set[Source] = set()  # of the kernels that it has launched
        with self._world.tuning.trying(_DEFAULTS) as asked:
            self.errors = compare_a_call(trial, self._setting(), self._ours)
        if fault := self.errors.wrong:
            raise KernelFault(f"{trial.experiment.name} is wrong at {dict(trial.point)}: {fault}")
        if len(set(asked)) != 1:
            raise InvalidArgument(
                f"{trial.experiment.name} must look up one entry with world.tuning.choose() while "
                f"it plans a call, and it looked up {len(set(asked))}."
            )
        self.key: Key = asked[0]

    def run(self, offered: Sequence[Configuration]) -> Entry:
        algorithms = self._probe([each for each in offered if _is_algorithm(each)])
        hopeless = [
            each["algorithm"] for us, each in algorithms if us > _HOPELESS * algorithms[0][0]
        ]
        layouts = self._probe(
            [e for e in offered if not _is_algorithm(e) and e.get("algorithm") not in hopeless]
        )
        if self._world.topology == "emulated" and not algorithms + layouts:
            return Entry(_DEFAULTS, "", math.nan, math.nan, len(offered))

        finalists = [each for _, each in algorithms if each["algorithm"] not in hopeless]
        final = self._race([_DEFAULTS, *finalists, *(each for _, each in layouts[:_FINALISTS])])
        algorithm = next((str(each["algorithm"]) for _, each in final if _is_algorithm(each)), "")
        if self._gain(final) > MARGIN:
            # The best of many is partly the luckiest, so it races again with new buffers.
            final = self._race([_DEFAULTS, final[0][1]])
        default_us = self._default_us(final)
        tuned_us, winner = final[0] if self._gain(final) > MARGIN else (default_us, _DEFAULTS)
        return Entry(winner, algorithm, round(default_us, 3), round(tuned_us, 3), len(offered))

    def _default_us(self, ranking: list[tuple[float, Configuration]]) -> float:
        for microseconds, configuration in ranking:
            if configuration == _DEFAULTS:
                return microseconds
        raise KernelFault(f"{self._trial.experiment.name} is wrong: {self.faults[-1]}")

    def _gain(self, ranking: list[tuple[float, Configuration]]) -> float:
        return self._default_us(ranking) / ranking[0][0] - 1

    def _probe(self, configurations: list[Configuration]) -> list[tuple[float, Configuration]]:
        """A rough ranking. One at a time, since each holds outputs of its own."""
        times = [self._race([each], _PROBE_CALLS, _PROBE_SAMPLES) for each in configurations]
        return sorted((found for each in times for found in each), key=lambda pair: pair[0])

    def _race(
        self, configurations: list[Configuration], calls: int | None = None, samples: int = _SAMPLES
    ) -> list[tuple[float, Configuration]]:
        """The times of those that are right before and after, fastest first."""
        ready = [(each, *found) for each in configurations if (found := self._ready(each, calls))]
        interleave([timed for *_, timed in ready], samples)
        right = [
            (timed.median, each)
            for each, setting, timed in ready
            if self._accept(each, compare_after_timing(self._trial, setting, self._ours, timed))
        ]
        return sorted(right, key=lambda pair: pair[0])

    def _ready(
        self, configuration: Configuration, calls: int | None
    ) -> tuple[Setting, Timed] | None:
        with self._world.tuning.trying(configuration):
            try:
                setting = self._setting()
                with recording(self._world) as launched:
                    found = compare_a_call(self._trial, setting, self._ours)
                self.sources |= {call.plan.variant.source for call in launched}
                if self._accept(configuration, found):
                    timed = _timed(self._world, setting, self._rank_streams, calls)
                    return (setting, timed) if timed else None
            except (ResourceExhausted, CompileError) as error:
                self._accept(configuration, Comparison(str(error)))
        return None

    def _accept(self, configuration: Configuration, found: Comparison) -> bool:
        if found.wrong:
            self.faults.append(f"{dict(configuration)}: {found.wrong}")
            self._world.reset()  # it may have left its workspace dirty
        else:
            self.errors = worst([self.errors, found])
        return not found.wrong

    def _setting(self) -> Setting:
        return self._ours.settings(self._trial)[0]


def _timed(world: World, setting: Setting, rank_streams: bool, calls: int | None) -> Timed | None:
    if world.topology == "emulated":
        return None
    return Timed(world, setting.run, "in_context", rank_streams, calls)
