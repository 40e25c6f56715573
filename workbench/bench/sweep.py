"""Runs an experiment over a grid of parameters."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import pandas as pd
import torch

from workbench.bench import peer_process
from workbench.bench.environment import measured_table
from workbench.bench.measure import Method, Row, measure
from workbench.bench.progress import Progress, progress_bar
from workbench.bench.timer import MODES
from workbench.experiments import find_experiment
from workbench.experiments.contenders import from_user
from workbench.experiments.record import Contender, Experiment, Point
from workbench.formats.results import keep_for_report
from workbench.runtime.backend.interface import MAX_RANK_STREAMS
from workbench.runtime.cuda.compiler import require_gpu
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import require_choice, require_integer, require_number
from workbench.runtime.world import World, resolve_backend

MAX_EMULATED_BYTES = 1 << 30  # of one message, over all ranks


def sweep(
    experiment: str | Experiment,
    *,
    world: World | None = None,
    backend: str = "auto",
    contenders: Mapping[str, Any] | Sequence[Any] | None = None,
    mode: str = "graph",
    streams: str = "auto",
    samples: int = 21,
    calls: int | None = None,
    warmup: int = 0,
    checks: int = 1,
    rtol: float = 0.0,
    atol: float = 0.0,
    seed: int = 0,
    progress: Progress = True,
    **parameters: object,
) -> pd.DataFrame:
    """Check every contender at every combination of `parameters`, and time those that are right.

    A dict of `contenders` adds yours to the built-in ones: kernels, or functions that are called
    like the operation. A list names exactly who runs; its items are built-in names, kernels or
    such dicts. `mode` is `graph` (back to back), `in_context` (each call after a plain kernel, as
    in a model), `cold` (L2 flushed) or `eager`. `streams` is `one` or `per-rank`; `auto` gives each
    rank a stream when a peer takes part. A sample is `calls` calls, by default enough for 2 ms,
    after `warmup` more. `checks` is how many inputs each result is checked on. `bytes=` may stand
    in for the shape, as the size that nccl-tests would print.

    Each element may be off by what rounding can do to it, and for a lossy kernel by
    `atol + rtol * abs(right value)` more. `max_error` and `error_ratio` say how far off a row was.

    The emulator checks results and counts traffic, and leaves the times empty.
    """
    record = find_experiment(experiment, studies=True)
    require_choice("mode", mode, MODES)
    require_choice("streams", streams, ("auto", "one", "per-rank"))
    backend = where_to_run(world, backend, parameters)
    if world is not None and world.processes.size > 1:
        streams = "one"  # each process has one rank, and its own stream
    chosen, skipped = _choose(record, contenders, backend, streams)
    implied = record.defaults_for(contender.entry for contender in chosen)
    points = checked_grid(record, implied | parameters, world, backend)
    with_peers = any(contender.peer for contender in chosen)
    seed, samples = require_integer("seed", seed, 0), require_integer("samples", samples, 1, 10_000)

    calls = None if calls is None else require_integer("calls", calls, 1, 100_000)
    warmup = require_integer("warmup", warmup, 0, 100_000)
    checks = require_integer("checks", checks, 1, 1000)
    lossy = require_number("rtol", rtol, 0), require_number("atol", atol, 0)
    if world is not None and world.processes.rank:
        progress = False

    rows: list[Row] = []
    with progress_bar(record.name, len(points), progress) as advance:
        for ranks, same_ranks in groupby(points, key=lambda point: point["ranks"]):
            per_rank = streams == "per-rank" or (with_peers and ranks <= MAX_RANK_STREAMS)
            method = Method(mode, per_rank, samples, calls, warmup, checks, *lossy)
            own = nullcontext(world) if world else World(ranks, backend=backend, seed=seed)
            with own as running:
                for found in _measure_all(record, running, list(same_ranks), chosen, method, seed):
                    rows += found
                    advance()
    skipped |= {row["contender"]: row["note"] for row in rows if row["correct"] is None}
    table = measured_table([row for row in rows if row["correct"] is not None], skipped)
    keep_for_report(table, record.name)
    return table


def where_to_run(world: World | None, backend: str, parameters: dict[str, object]) -> str:
    """The backend's name. A world settles it, and gives `parameters` their default ranks."""
    if world is None:
        if (backend := resolve_backend(backend)) == "cuda":
            require_gpu()
        return backend
    if not isinstance(world, World):
        raise InvalidArgument(f"world must be a World, not a {type(world).__name__}.")
    parameters.setdefault("ranks", world.size)
    return world.backend.name


def checked_grid(
    record: Experiment, parameters: Mapping[str, object], world: World | None, backend: str
) -> list[Point]:
    points = record.grid(parameters)
    if world is not None and any(point["ranks"] != world.size for point in points):
        raise InvalidArgument(f"ranks={parameters['ranks']!r}, but the world has {world.size}.")
    largest = max(points, key=lambda point: record.message_bytes(point) * point["ranks"])
    nbytes, ranks = record.message_bytes(largest), largest["ranks"]
    if nbytes > (limit := _most_message_bytes(ranks, world, backend)):
        raise ResourceExhausted(
            f"A rank's message has {nbytes} bytes, and at {ranks} ranks this backend takes {limit}."
        )
    return points


def _most_message_bytes(ranks: int, world: World | None, backend: str) -> int:
    if backend == "cpu":
        return MAX_EMULATED_BYTES // ranks
    devices: Sequence[torch.device | None] = world.devices if world else [None] * ranks
    # A rank's inputs and every contender's outputs take about 13 messages on its GPU. The oracle
    # holds all ranks' inputs and outputs on the first.
    messages = Counter({devices[0]: 3 * ranks})
    for device in devices:
        messages[device] += 13
    return min(torch.cuda.mem_get_info(device)[1] // count for device, count in messages.items())


def _choose(
    record: Experiment, contenders: object, backend: str, streams: str
) -> tuple[list[Contender], dict[str, str]]:
    """The contenders that run, and why the others do not."""
    built_in = {contender.name: contender for contender in record.contenders}
    if isinstance(contenders, str | Kernel):
        contenders = [contenders]
    if not isinstance(contenders, Sequence | Mapping | None):
        raise InvalidArgument(f"contenders must be a dict or a list, not {contenders!r}.")
    by_default = [name for name, contender in built_in.items() if contender.by_default]
    chosen: dict[str, Contender] = {}
    for item in contenders if isinstance(contenders, Sequence) else [*by_default, contenders or {}]:
        if isinstance(item, str):
            require_choice("a contender", item, list(built_in))
            chosen[item] = built_in[item]
            continue
        named = item if isinstance(item, Mapping) else {getattr(item, "name", "yours"): item}
        for name, entry in named.items():
            if not isinstance(name, str) or name in built_in or name in chosen:
                raise InvalidArgument(f"Give the contender {name!r} a name that is not in use.")
            chosen[name] = from_user(name, entry)
    skipped = {}
    for name, contender in chosen.items():
        reason = "It needs a GPU." if contender.peer and backend == "cpu" else contender.missing()
        if contender.peer and streams == "one":
            reason = reason or "It needs a stream for each rank, in one process."
        if reason:
            skipped[name] = reason
    if len(skipped) == len(chosen):
        raise InvalidArgument(f"No contender can run. {' '.join(set(skipped.values()))}".strip())
    return [each for name, each in chosen.items() if name not in skipped], skipped


def _measure_all(
    record: Experiment,
    world: World,
    points: list[Point],
    contenders: list[Contender],
    method: Method,
    seed: int,
) -> Iterator[list[Row]]:
    """Each point's rows. Built-in contenders follow a peer into its process, to run beside it."""
    away = [each for each in contenders if method.mode == "eager" and each.drives_all_gpus(world)]
    if any(contender.peer for contender in contenders):
        away = [contender for contender in contenders if contender in record.contenders]
    here = [contender for contender in contenders if contender not in away]
    names = [contender.name for contender in away]
    with peer_process.measuring(record, world, points, names, method, seed) as arriving:
        for point in points:
            rows = next(arriving) if away else []
            yield rows + (measure(record, world, point, seed, here, method) if here else [])
