"""The experiment record: all that sweeps, checks, panels and reports know of an operation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.runtime.errors import InvalidArgument
from workbench.runtime.kernel import Kernel
from workbench.runtime.source import C_TYPES
from workbench.runtime.tensors import dtype_name, require_choice, require_integer
from workbench.runtime.world import MAX_RANKS, World

Point = Mapping[str, Any]  # a value for each parameter
PerRank = Mapping[str, list[Tensor]]  # tensors by name, each a list over ranks

_DTYPE_NAMES = {
    **dict.fromkeys(("bf16",), "bfloat16"),
    **dict.fromkeys(("fp16", "half"), "float16"),
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp64", "double"), "float64"),
    "int": "int32",
}


@dataclass(frozen=True)
class Parameter:
    """A whole number, or one of some words. For a number, `choices` is what a slider offers."""

    name: str
    default: int | str
    choices: tuple[int, ...] | tuple[str, ...]
    least: int = 0
    most: int | None = None

    def parse(self, value: object) -> int | str:
        if isinstance(self.default, int):
            return require_integer(self.name, value, self.least, self.most)
        if isinstance(value, torch.dtype):
            value = dtype_name(value)
        if isinstance(value, str):
            value = _DTYPE_NAMES.get(value.lower(), value.lower())
        require_choice(self.name, value, self.choices)
        return str(value)

    def parse_all(self, values: object) -> list[int | str]:
        """One value or several, without repeats."""
        several = isinstance(values, Iterable) and not isinstance(values, str)
        parsed = [self.parse(each) for each in (values if several else [values])]  # type: ignore[attr-defined]
        if not parsed:
            raise InvalidArgument(f"{self.name} needs at least one value.")
        return list(dict.fromkeys(parsed))


RANKS = Parameter("ranks", 4, (1, 2, 3, 4, 6, 8, 16), least=1, most=MAX_RANKS)
TOKENS = Parameter("tokens", 16, tuple(2**power for power in range(12)))
HIDDEN = Parameter("hidden", 7168, (64, 1024, 2880, 4096, 7168, 8192, 16384), least=1)
DTYPE = Parameter("dtype", "bfloat16", ("bfloat16", "float16", "float32"))


@dataclass(frozen=True)
class Expected:
    """An output on every rank. Ours must be within `ulps` of it: with 0, equal."""

    values: list[Tensor]
    dtype: torch.dtype
    ulps: int = 0
    rounded: bool = True  # whether other contenders may differ, by adding in another order


@dataclass(frozen=True)
class Trial:
    """One point of an experiment on one world. Lists run over the local ranks."""

    experiment: Experiment
    world: World
    point: Point
    inputs: PerRank
    expected: Mapping[str, Expected]

    def fresh_outputs(self) -> PerRank:
        """Outputs that are wrong everywhere until they are written."""
        fresh = {}
        for name, expected in self.expected.items():
            like = [torch.empty_like(each, dtype=expected.dtype) for each in expected.values]
            for tensor in like:
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
            fresh[name] = like
        return fresh

    def call(self, function: Callable[..., Any], **more: Any) -> Any:
        """Call `function` as the operation itself is called."""
        experiment = self.experiment
        positional = [self.inputs[name] for name in experiment.positional]
        named = {name: x for name, x in self.inputs.items() if name not in experiment.positional}
        return function(self.world, *positional, **named, **experiment.options(self.point), **more)


@dataclass(frozen=True)
class Setting:
    """One way to run a contender. `run` makes one call and returns its outputs."""

    run: Callable[[], Any]
    configuration: Mapping[str, Any] = field(default_factory=dict)


class Unavailable(Exception):
    """A contender cannot run at this point. The message says why."""


@dataclass(frozen=True)
class Contender:
    """Of its settings, the fastest that is right gets timed.

    `tolerance` is in epsilons of the dtype, times the largest expected value. None holds it to
    the operation's own promise. `launches` says that it does nothing but launch kernels, so that
    each rank can have a stream. A `peer` may hang, and runs in a child process.
    """

    name: str
    settings: Callable[[Trial], Sequence[Setting]]
    tolerance: float | None = 8.0
    launches: bool = False
    peer: bool = False
    missing: Callable[[], str | None] = lambda: None  # what to install, if anything
    entry: object = None  # what a user gave


@dataclass(frozen=True)
class Experiment:
    """`make_inputs(point, draw)` and `oracle(inputs, point)` cover all ranks, in rank order.

    Names of inputs and outputs are the operation's own. `draw(*shape)` gives a random tensor of
    the point's dtype. `message_bytes` and `bus_factor` are as nccl-tests defines them, and
    `floor_bytes` is the least memory traffic, summed over ranks.
    """

    name: str
    summary: str
    parameters: tuple[Parameter, ...]
    make_inputs: Callable[[Point, Callable[..., Tensor]], PerRank]
    oracle: Callable[[PerRank, Point], Mapping[str, Expected]]
    message_bytes: Callable[[Point], int]
    bus_factor: Callable[[int], float]
    floor_bytes: Callable[[Point], float]
    operation: Callable[..., Any] | None = None
    contenders: tuple[Contender, ...] = ()
    kernels: tuple[str, ...] = ()  # the built-in ones that `operation` takes edits of, as kernel=
    size: str = "tokens"  # the parameter that a panel sweeps
    positional: tuple[str, ...] = ("x",)
    options: Callable[[Point], Mapping[str, Any]] = lambda point: {}
    check_points: tuple[Point, ...] = ({},)  # a check makes these calls, one after the other

    def points(self, values: Mapping[str, object]) -> dict[str, list[int | str]]:
        """The values of every parameter, with defaults for those not given."""
        names = [parameter.name for parameter in self.parameters]
        if unknown := values.keys() - set(names):
            raise InvalidArgument(
                f"{self.name} has no parameter {min(unknown)!r}; it has {', '.join(names)}."
            )
        return {p.name: p.parse_all(values.get(p.name, p.default)) for p in self.parameters}

    def defaults_for(self, entries: Iterable[object]) -> dict[str, str]:
        """The dtype that a kernel among `entries` names for its input, if any does."""
        for entry in entries:
            for each in entry.parsed.parameters if isinstance(entry, Kernel) else ():
                for dtype, names in C_TYPES.items():
                    if each.name == self.positional[0] and each.type in names:
                        return {} if dtype == torch.uint8 else {"dtype": dtype_name(dtype)}
        return {}

    def trial(self, world: World, point: Point, seed: int = 0) -> Trial:
        device, dtype = world.devices[0], getattr(torch, point.get("dtype", "float32"))
        generator = torch.Generator(device).manual_seed(seed % 2**63)

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device)
            return (values if dtype.is_floating_point else values * 50).to(dtype)

        def local(tensors: list[Tensor]) -> list[Tensor]:
            return [tensors[r].to(d) for r, d in zip(world.local_ranks, world.devices, strict=True)]

        inputs = self.make_inputs(point, draw)
        expected = {
            name: Expected(local(each.values), each.dtype, each.ulps, each.rounded)
            for name, each in self.oracle(inputs, point).items()
        }
        return Trial(self, world, point, {name: local(x) for name, x in inputs.items()}, expected)


def ours(name: str, **options: Any) -> Contender:
    """The experiment's own operation, with these options."""

    def settings(trial: Trial) -> list[Setting]:
        assert trial.experiment.operation is not None
        run = partial(trial.call, trial.experiment.operation, **trial.fresh_outputs(), **options)
        return [Setting(run)]

    return Contender(name, settings, tolerance=None, launches=True)


def from_function(name: str, function: Callable[..., Any]) -> Contender:
    return Contender(name, lambda trial: [Setting(partial(trial.call, function))])


def from_user(name: str, entry: object) -> Contender:
    """A function that is called like the operation, or a kernel."""
    if not callable(entry):
        raise InvalidArgument(f"Contender {name!r} must be a function or a Kernel, not {entry!r}.")
    if not isinstance(entry, Kernel):
        return from_function(name, entry)
    edited = ours(name, kernel=entry).settings
    settings = edited if entry.original else partial(_bind_by_name, entry)
    return Contender(name, settings, launches=True, entry=entry)


def _bind_by_name(kernel: Kernel, trial: Trial) -> list[Setting]:
    outputs = trial.fresh_outputs()
    numbers = {name: value for name, value in trial.point.items() if isinstance(value, int)}
    count = trial.inputs[trial.experiment.positional[0]][0].numel()
    offered = {**trial.inputs, **outputs, "count": count, **numbers}
    for parameter in kernel.parsed.parameters:
        if parameter.name not in offered:
            raise InvalidArgument(
                f"{trial.experiment.name} has nothing for the parameter `{parameter.name}` of "
                f"{kernel.name}. It passes these by name: {', '.join(offered)}."
            )
    arguments = [offered[parameter.name] for parameter in kernel.parsed.parameters]

    def run() -> tuple[list[Tensor], ...]:
        kernel(trial.world, *arguments)
        return tuple(outputs.values())

    return [Setting(run)]


def tensor_bytes(point: Point) -> int:
    """The size of one [tokens, hidden] tensor."""
    return int(point["tokens"] * point["hidden"] * getattr(torch, point["dtype"]).itemsize)
