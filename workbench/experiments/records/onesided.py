"""The one-sided benchmarks. Their kernels time themselves, round by round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.experiments.contenders import of_settings
from workbench.experiments.figures import latency_columns
from workbench.experiments.record import (
    RANKS,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
)
from workbench.onesided import benchmarks
from workbench.onesided.benchmarks import Grid, Setup
from workbench.onesided.clocks import MAX_ROUNDS, Rounds, fresh_clocks, read_clocks
from workbench.onesided.floors import Bare
from workbench.onesided.transport import MEMORIES, SHARINGS, TRANSPORTS
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.tensors import ceil_div
from workbench.runtime.world import World

PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
_MAX_PAYLOAD = 1 << 30
_EMULATED_ROUNDS = 3


class Switch(Parameter):
    """On or off, however a command line or a notebook spells it."""

    def parse(self, value: object) -> bool:
        spellings = {"0": False, "false": False, "1": True, "true": True}
        if (found := spellings.get(str(value).lower())) is None:
            raise InvalidArgument(f"{self.name} must be True or False, not {value!r}.")
        return found


_RANKS = replace(RANKS, default=2, choices=(2, 3, 4, 8), least=2)
_NBYTES = Parameter("nbytes", 8, (4, 8, *(1 << n for n in range(6, 23, 2))), 1, _MAX_PAYLOAD)
_ROUNDS = Parameter("iterations", 0, (0, 16, 256, MAX_ROUNDS), most=MAX_ROUNDS)  # 0: by size
_SWITCHES = (
    Parameter("transport", "direct", TRANSPORTS),
    Parameter("sharing", "thread", SHARINGS),
    Switch("skip_credit_check", False, (False, True)),
    Parameter("source", "device", MEMORIES),
    Parameter("destination", "device", MEMORIES),
)
_MANY = (
    Parameter("producers", 128, (1, 32, 128, 1024), least=1, most=16384),
    Parameter("burst", 8, (1, 8, 64), least=1, most=4096),
)


def _setup(point: Point) -> Setup:
    return Setup(**{each.name: point[each.name] for each in fields(Setup) if each.name in point})


def _messages(point: Point) -> int:
    """How many a rank sends in a round."""
    return int(point.get("producers", 1) * point.get("burst", 1))


def _inputs(point: Point, draw: Draw) -> PerRank:
    if (nbytes := point["nbytes"] * _messages(point)) > _MAX_PAYLOAD:
        raise ResourceExhausted(f"A rank sends at most {_MAX_PAYLOAD} bytes, not {nbytes}.")
    words = (draw(ceil_div(nbytes, 4)) for _ in range(point["ranks"]))
    return {"x": [each.view(torch.uint8)[:nbytes] for each in words]}


def _in_pairs(receivers: Sequence[int], inputs: PerRank, point: Point) -> dict[str, Expected]:
    """`receivers` says which of each pair get the other's payload."""
    x = inputs["x"]
    values = [
        x[rank ^ 1] if rank % 2 in receivers and rank ^ 1 < len(x) else torch.zeros_like(x[rank])
        for rank in range(len(x))
    ]
    return {"out": Expected(values, torch.uint8)}


def _in_a_circle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    return {"out": Expected([inputs["x"][-1], *inputs["x"][:-1]], torch.uint8)}


def _rounds(world: World, point: Point, bytes_a_launch: int) -> int:
    if world.topology == "emulated":
        return int(point["iterations"] or _EMULATED_ROUNDS)
    fitting = bytes_a_launch // (point["nbytes"] * _messages(point))
    return int(point["iterations"] or min(max(fitting, 2), 512))


def _ping_options(verb: str, world: World, point: Point) -> dict[str, Any]:
    # A lone thread is slow at copying, so it gets fewer rounds of a large message.
    budget = 1 << (18 if point["transport"] == "direct" else 26)
    return {"verb": verb, "setup": _setup(point), "rounds": _rounds(world, point, budget)}


def _stream_options(world: World, point: Point) -> dict[str, Any]:
    grid = benchmarks.streaming_grid(world, point["nbytes"], point["transport"])
    return {"grid": grid, "setup": _setup(point), "rounds": _rounds(world, point, 1 << 28)}


def _rate_options(world: World, point: Point) -> dict[str, Any]:
    grid = benchmarks.message_grid(world, point["nbytes"], point["producers"], point["burst"])
    rounds = _rounds(world, point, min(point["nbytes"] << 13, 1 << 28))
    return {"grid": grid, "setup": _setup(point), "rounds": rounds}


def _slowest(world: World, clocks: list[Tensor]) -> tuple[float, list[Rounds]]:
    """A launch's mean on its slowest rank, and this process's rounds."""
    world.synchronize()
    timed = [rounds for each in clocks if (rounds := read_clocks(each))]
    own = max((each.mean_us for each in timed), default=0.0)
    return max(world.rendezvous("a sample", own)), timed


def _figures(
    trial: Trial, run: Callable[..., Any], options: Mapping[str, Any], samples: int
) -> dict[str, Any]:
    """Takes turns with the floor, launch by launch. The first launch of each only warms up."""
    world, point, rounds = trial.world, trial.point, options["rounds"]
    blocks = options.get("grid", Grid(1, 1, True, 0, 0)).blocks
    per_round = 2 if options.get("verb") == "ping_pong" else _messages(point)
    means, floor_means, pooled = [], [], []
    with Bare(world, point["transport"] if "verb" in options else None) as floor:
        for _ in range(samples + 1):
            run(clocks=(clocks := fresh_clocks(world, blocks, rounds)))
            mean, timed = _slowest(world, clocks)
            means.append(mean / per_round)
            pooled += timed if len(means) > 1 else []
            if floor.exists:
                floor(512, clocks := fresh_clocks(world, 1, 512))
                floor_means.append(_slowest(world, clocks)[0])
    latency = latency_columns(means[1:])
    median = latency["latency_us"]
    bandwidth = point["nbytes"] / median / 1e3
    figures = {
        "rounds": rounds,
        **latency,
        "samples_us": [round(mean, 6) for mean in means[1:]],
        "algbw": bandwidth,
        "busbw": bandwidth,
        "million_a_second": 1 / median,
    }
    if floor_means:
        figures["latency_floor_us"] = float(np.median(floor_means[1:]))
    if pooled:  # this process may have only receivers
        each = np.concatenate([timed.each_us for timed in pooled]) / per_round
        issue = np.concatenate([timed.issue_us for timed in pooled]) / per_round
        figures["percentiles_us"] = np.percentile(each, PERCENTILES).round(4).tolist()
        figures["issue_us"] = float(np.median(issue))
    return figures


def _experiment(
    name: str,
    summary: str,
    call: Callable[..., Any],
    options: Callable[[World, Point], dict[str, Any]],
    oracle: Callable[[PerRank, Point], dict[str, Expected]],
    check_points: tuple[Point, ...],
    parameters: tuple[Parameter, ...] = (_NBYTES,),
    floor_bytes: Callable[[Point], float] = lambda point: 0,
) -> Experiment:
    def operation(world: World, x: list[Tensor], *, point: Point, **more: Any) -> Any:
        return call(world, x, **options(world, point), **more)

    def settings(trial: Trial) -> list[Setting]:
        outputs = trial.fresh_outputs()
        run = trial.bind(operation, **outputs)
        clocked = partial(_figures, trial, run, options(trial.world, trial.point))
        return [Setting(run, outputs=outputs, clocked=clocked)]

    return Experiment(
        name=name,
        summary=summary,
        parameters=(_RANKS, *parameters, *_SWITCHES, _ROUNDS),
        make_inputs=_inputs,
        oracle=oracle,
        message_bytes=lambda point: int(point["nbytes"]),
        floor_bytes=floor_bytes,
        operation=operation,
        contenders=(of_settings("workbench", settings),),
        kernels=(call.__name__,),
        size="nbytes",
        options=lambda point, local_ranks: {"point": point},
        check_points=check_points,
    )


def _both_transports(**point: Any) -> tuple[Point, ...]:
    """Each twice, since a second launch reuses the windows of the first."""
    proxy = {"transport": "proxy", "sharing": "gpu"}
    return tuple(point | each for each in ({}, {}, proxy, proxy))


def _latency(name: str, verb: str, receivers: Sequence[int], summary: str) -> Experiment:
    options, oracle = partial(_ping_options, verb), partial(_in_pairs, receivers)
    return _experiment(
        name, summary, benchmarks.ping, options, oracle, _both_transports(nbytes=600)
    )


EXPERIMENTS = (
    _latency("put_latency", "put", [1], "One thread puts to its neighbour, and flushes."),
    _latency("get_latency", "get", [0], "One thread gets from its neighbour, and flushes."),
    _latency("signal_latency", "signal", [1], "One thread signals its neighbour, and flushes."),
    _latency("ping_pong", "ping_pong", [0, 1], "Half the round trip of a put with a signal."),
    _experiment(
        "put_bandwidth",
        "Every rank puts one message to the next, and flushes. On direct the grid shares the put.",
        benchmarks.flood,
        _stream_options,
        _in_a_circle,
        _both_transports(nbytes=33000),
        (replace(_NBYTES, default=1 << 20),),
        floor_bytes=lambda point: 2 * point["ranks"] * point["nbytes"],
    ),
    _experiment(
        "message_rate",
        "Many threads of every rank put bursts of messages to the next. The time is for each.",
        benchmarks.flood,
        _rate_options,
        _in_a_circle,
        _both_transports(producers=6, burst=3),
        (_NBYTES, *_MANY),
    ),
)
