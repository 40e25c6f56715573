"""Looks for races and wrong results on the emulator, under many schedules."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product
from typing import Any

import torch
from torch import Tensor

from workbench.bench.progress import Progress, progress_bar
from workbench.checks.programs import Settings, check_program
from workbench.checks.verdict import Verdict
from workbench.experiments import all_experiments, find_experiment
from workbench.experiments.compare import Comparison, compare, worst
from workbench.experiments.contenders import from_user
from workbench.experiments.record import (
    RANKS,
    Contender,
    Expected,
    Experiment,
    Point,
    Setting,
    Unavailable,
)
from workbench.runtime.cpu import native
from workbench.runtime.cpu.backend import CpuBackend
from workbench.runtime.errors import (
    InvalidArgument,
    NotForThisKernel,
    ResourceExhausted,
    WorkbenchError,
)
from workbench.runtime.foreign.library import Launcher
from workbench.runtime.foreign.linking import Build, Paths
from workbench.runtime.groups.group import MAX_WORKSPACE_BYTES
from workbench.runtime.groups.registered import find_registration
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import require_integer, require_number
from workbench.runtime.world import World, require_seconds

MIN_CALLS = 4  # enough for a rank to run ahead, and for both buffers to be used again
MAX_MESSAGE_BYTES = 4 << 20
_WRONG = "Wrong result in call"
_QUEUED = "A check queues kernels. If torch reads a result of one, call world.synchronize() first."

Judge = Callable[[], Comparison]  # compares a call's result with the oracle, once it has run
Script = Callable[[World], list[Judge]]  # queues calls on a world


def check(
    subject: str | os.PathLike[str] | Experiment | Kernel | Callable[..., Any],
    experiment: str | Experiment | None = None,
    *,
    oracle: Callable[[], Any] | None = None,
    ranks: int = 4,
    schedules: int = 8,
    seed: int = 0,
    timeout: float = 10.0,
    multicast: bool = False,
    rtol: float = 0.0,
    atol: float = 0.0,
    strict: bool = False,
    ll128: bool = False,
    full_grid: bool = False,
    gpus: int | None = None,
    include: Paths = (),
    defines: Mapping[str, Any] | None = None,
    flags: Sequence[str] = (),
    arguments: Sequence[object] = (),
    progress: Progress = True,
    **parameters: object,
) -> Verdict:
    """Run `subject` on the emulator, tracking happens-before, and compare it with the oracle.

    - `check("all_reduce")` checks a built-in operation.
    - `check(kernel_or_function, "all_gather")` checks yours as a contender in that experiment.
    - `check(function, oracle=...)` checks a sequence of calls: `function(world)` makes them and
      returns tensors, and `oracle()` returns what they should be. Without one, only races,
      faults and endless waits are found. Call `world.synchronize()` before torch reads a result.
    - `check("repro.cu", gpus=2)` builds a whole CUDA program with `include`, `defines` and `flags`,
      and runs it with `arguments`. An exit status other than 0 is a wrong result.

    Each element may be off by what rounding can do to it, and for a lossy kernel by
    `atol + rtol * abs(right value)` more.

    Known benign patterns are notes, which fail only a `strict` check. `ll128` takes a warp's
    aligned store of 128 bytes to land whole, as on NVLink. With `full_grid`, built-in operations
    choose the grids and clusters of an H100, which takes longer.

    Schedule i has the seed `seed + i`. The first one that fails ends the check.
    """
    ranks = int(RANKS.parse(ranks))
    seed = require_integer("seed", seed, 0)
    schedules = require_integer("schedules", schedules, 1, 100_000)
    rtol, atol = require_number("rtol", rtol, 0), require_number("atol", atol, 0)
    seeds = range(seed, seed + schedules)
    if isinstance(subject, os.PathLike) or (isinstance(subject, str) and subject.endswith(".cu")):
        others: dict[str, object] = {"experiment": experiment, "oracle": oracle}
        others |= {"rtol": rtol, "atol": atol, **parameters}
        others |= {"multicast": multicast, "full_grid": full_grid, "ranks": ranks != 4}
        if given := [name for name, value in others.items() if value]:
            raise InvalidArgument(f"A program takes no {given[0]}=. It has gpus= and arguments=.")
        if isinstance(arguments, str):
            raise InvalidArgument(f"arguments must be a list of words, not {arguments!r}.")
        count = require_integer("gpus", 2 if gpus is None else gpus, 1, 64)
        words, seconds = [*map(str, arguments)], require_seconds("timeout", timeout)
        settings = Settings(count, words, seconds, bool(strict), bool(ll128))
        build = Build.of(subject, include, defines, flags, True)
        return check_program(build, settings, seeds, progress)
    if gpus is not None or include or defines or flags or arguments:
        raise InvalidArgument(
            "gpus, include, defines, flags and arguments are for a program's .cu file."
        )
    name, script = script_of(subject, experiment, oracle, {**parameters}, ranks, rtol, atol)
    verdict = check_script(
        name,
        script,
        ranks,
        seeds,
        timeout=timeout,
        multicast=multicast,
        strict=strict,
        ll128=ll128,
        full_grid=full_grid,
        progress=progress,
    )
    may_use_torch = not isinstance(subject, str | Experiment | Kernel | Launcher)
    if may_use_torch and verdict.problem.startswith(_WRONG) and not verdict.races:
        return replace(verdict, problem=f"{verdict.problem}\n{_QUEUED}")
    return verdict


def check_script(
    name: str,
    script: Script,
    ranks: int,
    seeds: range,
    *,
    timeout: float = 10.0,
    multicast: bool = False,
    strict: bool = False,
    ll128: bool = False,
    full_grid: bool = False,
    progress: Progress = False,
) -> Verdict:
    verdict, compared = Verdict(name, ranks, 0, 0), Comparison()
    with progress_bar(f"check {name}", len(seeds), progress) as advance:
        for seed in seeds:
            with World(
                ranks, backend="cpu", timeout=timeout, seed=seed, multicast=bool(multicast)
            ) as world:
                backend = world.backend
                assert isinstance(backend, CpuBackend)
                emulation = backend.emulation
                emulation.tracker = native.Tracker()
                emulation.ll128, backend.full_grid = bool(ll128), bool(full_grid)
                # Growing moves the buffers, which would hide their reuse. Untouched pages are free.
                world.least_workspace_bytes = MAX_WORKSPACE_BYTES
                compared = worst([compared, _run(script, world)])
                verdict = replace(
                    verdict.with_schedule(emulation, compared.wrong or "", strict),
                    calls=backend.calls,
                    max_error=compared.max_error,
                    error_ratio=compared.error_ratio,
                )
                if not verdict:
                    return verdict
            advance()
    if verdict.calls == 0:
        raise InvalidArgument(f"{name} launched no kernel on the world, so nothing was checked.")
    return verdict


def _run(script: Script, world: World) -> Comparison:
    try:
        with world.deferred():
            judges = script(world)
    except WorkbenchError as error:
        if not world.has_failed:  # a bad argument or a compile error, not a finding
            raise
        return Comparison(f"{type(error).__name__}: {error}")
    return worst(judge().prefixed(f"{_WRONG} {number}: ") for number, judge in enumerate(judges))


def script_of(
    subject: Any,
    experiment: str | Experiment | None,
    oracle: Callable[[], Any] | None,
    parameters: dict[str, object],
    ranks: int,
    rtol: float,
    atol: float,
) -> tuple[str, Script]:
    named = isinstance(subject, str | Experiment)
    if not named and not callable(subject):
        raise InvalidArgument(f"Cannot check {subject!r}: give a name, a Kernel or a function.")
    if isinstance(subject, Kernel | Launcher) and experiment is None:
        original = subject.original if isinstance(subject, Kernel) else None
        users = [each for each in all_experiments().values() if original in each.kernels]
        if not users:
            raise InvalidArgument(
                f'Say what {subject.name} computes, as in check(kernel, "all_gather"), or pass '
                "a function that launches it."
            )
        experiment = users[0]
    name = getattr(subject, "name", getattr(subject, "__name__", str(subject)))
    if not named and experiment is None:
        if parameters:
            raise InvalidArgument(f"{min(parameters)!r} means nothing without an experiment.")
        if oracle is None and (rtol or atol):
            raise InvalidArgument("rtol and atol mean nothing without an experiment or an oracle.")
        return name, partial(_sequence, subject, oracle, rtol, atol)
    if oracle is not None or (named and experiment is not None):
        raise InvalidArgument("Give one experiment, or a function and its oracle; not both.")

    record = find_experiment(subject if experiment is None else experiment)
    if named:
        contenders = [each for each in record.contenders if each.tolerance is None]
        contenders = contenders or [each for each in record.contenders if each.launches]
    else:
        contenders = [from_user(name, subject)]
    # A user's own kernel need not take empty or odd sizes.
    ours = named or getattr(subject, "original", None)
    takes_all = ours or record.name not in all_experiments()
    bases = record.check_points if takes_all else record.check_points[:1]
    given = {**record.defaults_for([subject]), **record.with_model(parameters), "ranks": ranks}
    points = [point for base in bases for point in record.grid({**base, **given})]
    if (largest := max(map(record.message_bytes, points))) > MAX_MESSAGE_BYTES:
        raise ResourceExhausted(
            f"A check takes messages of up to {MAX_MESSAGE_BYTES} bytes, not {largest}."
        )
    return name, partial(_contend, record, points, contenders, rtol, atol)


def _contend(
    record: Experiment,
    points: list[Point],
    contenders: Sequence[Contender],
    rtol: float,
    atol: float,
    world: World,
) -> list[Judge]:
    calls = list(product(points, contenders, [False]))
    calls += product(points[:1], filter(record.reveals, contenders), [True])
    queued = islice(cycle(calls), max(len(calls), MIN_CALLS))
    judges: list[Judge] = []
    for number, (point, contender, revealing) in enumerate(queued):
        # Each call has new data, or stale data would pass.
        trial = record.trial(world, point, number, revealing=revealing, rtol=rtol, atol=atol)
        try:
            setting = contender.settings(trial)[0]
            _touch(world, setting)
            result = setting.run()
            _touch(world, setting)
        except (Unavailable, NotForThisKernel):
            continue
        judges.append(partial(compare, result, trial.expected, contender.tolerance))
    if not judges:
        raise InvalidArgument(f"No call of {record.name} with these parameters can use it.")
    return judges


def _touch(world: World, setting: Setting) -> None:
    """Peers can reach a registered tensor, so the work before and after the call matters."""
    for tensors in (*setting.own_inputs.values(), *setting.outputs.values()):
        if find_registration(world, tensors):
            as_bytes = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
            Kernel.builtin("touch")(world, as_bytes, tensors[0].nbytes, 0, threads=32)


def _sequence(
    function: Callable[[World], Any],
    oracle: Callable[[], Any] | None,
    rtol: float,
    atol: float,
    world: World,
) -> list[Judge]:
    backend = world.backend
    assert isinstance(backend, CpuBackend)
    judges: list[Judge] = []
    for _ in range(MIN_CALLS):
        result = function(world)
        if oracle is not None:
            judges.append(partial(_compare, _flatten(result), _flatten(oracle()), rtol, atol))
        if backend.calls >= MIN_CALLS:
            break
    return judges


def _flatten(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    if not isinstance(nested, list | tuple):
        raise InvalidArgument(f"A result is tensors, in lists or tuples, not {nested!r}.")
    return [tensor for item in nested for tensor in _flatten(item)]


def _compare(got: list[Tensor], right: list[Tensor], rtol: float, atol: float) -> Comparison:
    if len(got) != len(right):
        return Comparison(f"There are {len(got)} tensors, and the oracle has {len(right)}.")
    expected = {
        f"tensor {number} ": Expected([wanted], ours.dtype, rtol=rtol, atol=atol)
        for number, (ours, wanted) in enumerate(zip(got, right, strict=True))
    }
    found = compare(tuple(got), expected, Contender.tolerance)
    return found._replace(wrong=found.wrong and found.wrong.replace(" [0]", ""))
