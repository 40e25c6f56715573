"""The experiment record: all that sweeps, checks, panels and reports know of an operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.collectives.all_reduce.general_config import OPS
from workbench.models import ModelShape
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.foreign.library import Launcher
from workbench.runtime.groups.tuning import Configuration
from workbench.runtime.jit.source import C_TYPES
from workbench.runtime.jit.variant import MAX_RANKS
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import dtype_name, require_choice, require_integer, require_number
from workbench.runtime.world import World

Point = Mapping[str, Any]  # a value for each parameter
PerRank = Mapping[str, list[Tensor]]  # tensors by name, each a list over ranks
Draw = Callable[..., Tensor]  # gives a random tensor of a shape

_DTYPE_NAMES = {
    **dict.fromkeys(("bf16",), "bfloat16"),
    **dict.fromkeys(("fp16", "half"), "float16"),
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp64", "double"), "float64"),
    "int": "int32",
}


@dataclass(frozen=True)
class Parameter:
    """A number, or one of some words. For a number, `choices` is what a slider offers."""

    name: str
    default: Any
    choices: tuple[Any, ...] = ()
    least: int = 0
    most: int | None = None

    def parse(self, value: object) -> Any:
        if isinstance(self.default, float):
            with suppress(ValueError):  # a command line gives it as text
                value = float(value) if isinstance(value, str) else value
            return require_number(self.name, value)
        if isinstance(self.default, int):
            return require_integer(self.name, value, self.least, self.most)
        if isinstance(value, torch.dtype):
            value = dtype_name(value)
        if isinstance(value, str):
            value = _DTYPE_NAMES.get(value.lower(), value.lower())
        require_choice(self.name, value, self.choices or [self.default])
        return str(value)

    def unless_default(self, point: Point) -> dict[str, Any]:
        """As a keyword argument. A user's function need not take what it is never given."""
        return {} if point[self.name] == self.default else {self.name: point[self.name]}

    def parse_all(self, values: object) -> list[Any]:
        """One value or several, without repeats."""
        several = isinstance(values, Iterable) and not isinstance(values, str)
        parsed = [self.parse(each) for each in (values if several else [values])]  # type: ignore[attr-defined]
        if not parsed:
            raise InvalidArgument(f"{self.name} needs at least one value.")
        return list(dict.fromkeys(parsed))


RANKS = Parameter("ranks", 4, (1, 2, 3, 4, 6, 8, 16), least=1, most=MAX_RANKS)
TOKENS = Parameter("tokens", 16, tuple(2**power for power in range(12)))
HIDDEN = Parameter("hidden", 7168, (64, 1024, 2880, 4096, 7168, 8192, 16384), least=1)
FLOAT = Parameter("dtype", "bfloat16", ("bfloat16", "float16", "float32"))
NUMBER = Parameter(
    "dtype", "bfloat16", ("bfloat16", "float16", "float32", "float64", "int32", "int64")
)
OP = Parameter("op", "sum", OPS)
MAX_POINTS = 10_000
_USUAL = {each.name: each for each in (RANKS, TOKENS, HIDDEN, FLOAT)}
# What `wb.sweep`, `wb.check` and `wb.tune` take for themselves, and the columns of their tables.
_TAKEN = (
    *("experiment", "world", "backend", "contenders", "contender", "mode", "streams", "samples"),
    *("calls", "warmup", "checks", "rtol", "atol", "seed", "progress", "bytes", "again", "subject"),
    *("oracle", "schedules", "timeout", "multicast", "strict", "correct", "device", "topology"),
    *("note", "metric", "model"),
)


def _parameter(name: str, values: Any) -> Parameter:
    """From a default, or from choices of which the first is the default."""
    if name in _TAKEN or not str(name).isidentifier():
        raise InvalidArgument(f"A parameter cannot be named {name!r}.")
    listed: list[Any] = list(values) if isinstance(values, list | tuple | range) else [values]
    if usual := _USUAL.get(name):
        return replace(usual, default=(NUMBER if name == "dtype" else usual).parse_all(listed)[0])
    kinds = {type(each) for each in listed}
    if kinds not in ({int}, {bool}, {float}, {int, float}, {str}):
        raise InvalidArgument(f"{name} needs numbers or else words, not {values!r}.")
    listed = [
        float(each) if float in kinds else each.lower() if str in kinds else each for each in listed
    ]
    return Parameter(name, listed[0], tuple(listed), least=min(0, *listed) if int in kinds else 0)


def no_options(point: Point, ranks: Sequence[int]) -> Mapping[str, Any]:
    return {}


def tensor_bytes(point: Point) -> int:
    """The size of one [tokens, hidden] tensor."""
    dtype = getattr(torch, point.get("dtype", "float32"))
    return int(point["tokens"] * point["hidden"] * dtype.itemsize)


def random_rows(point: Point, draw: Draw, parts: int = 1) -> PerRank:
    """An `x` for each rank, of `parts` times [tokens, hidden]."""
    return {"x": [draw(parts * point["tokens"], point["hidden"]) for _ in range(point["ranks"])]}


@dataclass(frozen=True)
class Expected:
    """An output on every rank, and how far from it each element may be.

    Ours must be within `ulps` of it: with 0, equal. Other contenders may round at other places,
    and get the `bounds` that `rounding` works out from each element's own terms.
    """

    values: list[Tensor]
    dtype: torch.dtype
    ulps: float = 0
    rounded: bool = True  # false where data only moves, and every contender's must be equal
    slack: float | list[Tensor] = 0.0  # an absolute error that is allowed too
    bounds: list[Tensor] | None = None
    rtol: float = 0.0  # with `atol`, what the user allows a lossy kernel on top
    atol: float = 0.0

    def select(self, choose: Callable[[list[Tensor]], list[Tensor]]) -> Expected:
        """With `choose` applied to each list over ranks."""
        lists = {name: value for name, value in vars(self).items() if isinstance(value, list)}
        chosen: dict[str, Any] = {name: choose(value) for name, value in lists.items()}
        return replace(self, **chosen)

    @staticmethod
    def joined(ranks: Sequence[Mapping[str, Expected]]) -> dict[str, Expected]:
        """The outputs of all ranks, from those of each."""
        joined = {}
        for output, first in ranks[0].items():
            lists: dict[str, Any] = {
                name: [tensor for rank in ranks for tensor in getattr(rank[output], name)]
                for name, value in vars(first).items()
                if isinstance(value, list)
            }
            joined[output] = replace(first, **lists)
        return joined


@dataclass(frozen=True)
class Trial:
    """One point of an experiment on one world. Lists run over the local ranks."""

    experiment: Experiment
    world: World
    point: Point
    inputs: PerRank
    expected: Mapping[str, Expected]
    prepared: Any = None  # what a study's `prepare` gave

    def fresh_outputs(self, registered: bool = False) -> PerRank:
        """Outputs that are wrong everywhere until they are written."""
        fresh = {}
        for name, expected in self.expected.items():
            if registered:
                like = self.world.empty(expected.values[0].shape, expected.dtype)
            else:
                like = [torch.empty_like(each, dtype=expected.dtype) for each in expected.values]
            for tensor in like:
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
            fresh[name] = like
        return fresh

    def with_own_inputs(self) -> Trial:
        """For a contender that may overwrite them."""
        return replace(self, inputs={k: [x.clone() for x in v] for k, v in self.inputs.items()})

    def bind(self, function: Callable[..., Any], **more: Any) -> Callable[[], Any]:
        """`function`, ready to be called as the operation itself is called."""
        experiment = self.experiment
        positional = [self.inputs[name] for name in experiment.positional]
        named = {name: x for name, x in self.inputs.items() if name not in experiment.positional}
        options = experiment.options(self.point, self.world.local_ranks)
        return partial(function, self.world, *positional, **named, **options, **more)

    def call(self, function: Callable[..., Any], **more: Any) -> Any:
        return self.bind(function, **more)()


class Beside(NamedTuple):
    """A run that is timed in turns with a setting's. `figures` gets the samples of both."""

    run: Callable[[], Any]
    figures: Callable[[Any, Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Setting:
    """One way to run a contender. `run` makes one call and returns its outputs."""

    run: Callable[[], Any]
    configuration: Mapping[str, Any] = field(default_factory=dict)
    outputs: PerRank = field(default_factory=dict)  # those that are known beforehand
    own_inputs: PerRank = field(default_factory=dict)  # copies, which it may overwrite
    # For a kernel that times itself: takes a number of samples, and gives the row's figures.
    clocked: Callable[[int], Mapping[str, Any]] | None = None
    # For a study: its rule for what `run` returns, more columns, and what to time beside it.
    judge: Callable[[Any], Any] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    beside: Callable[[], Beside] | None = None


class Unavailable(Exception):
    """A contender cannot run at this point. The message says why."""


@dataclass(frozen=True)
class Contender:
    """Of its settings, the fastest that is right gets timed.

    A `tolerance` of None holds it to the operation's own promise. With a number it gets the
    oracle's bounds, or where there are none, that many epsilons of each element or of a typical
    one. `launches` says that it does nothing but launch kernels, so that each rank can have a
    stream. A `peer` may hang, and runs in a child process.
    """

    name: str
    settings: Callable[[Trial], Sequence[Setting]]
    tolerance: float | None = 3.0
    launches: bool = False
    peer: bool = False
    missing: Callable[[], str | None] = lambda: None  # what to install, if anything
    entry: object = None  # what a user gave
    by_default: bool = True
    eager_only: bool = False
    # Whether one thread launches it on several GPUs, where it waits without a deadline. It is then
    # never captured in a graph, and runs in a child process.
    drives_all_gpus: Callable[[World], bool] = lambda world: False


@dataclass(frozen=True)
class Experiment:
    """`make_inputs(point, draw)` and `oracle(inputs, point)` cover all ranks, in rank order.

    Names of inputs and outputs are the operation's own. `draw(*shape)` gives a random tensor of
    the point's dtype. `message_bytes` and `bus_factor` are as nccl-tests defines them, and
    `floor_bytes` is the least memory traffic, summed over ranks.

    For an operation of your own (docs/own-operation.md), `parameters` may be a dict of defaults or
    choices, `contenders` a dict of kernels and functions, and `configurations` a list of launch
    options. The oracle may give plain lists of tensors.
    """

    name: str
    summary: str
    parameters: tuple[Parameter, ...]
    make_inputs: Callable[[Point, Draw], PerRank]
    oracle: Callable[[PerRank, Point], Mapping[str, Any]]
    message_bytes: Callable[[Point], int] = tensor_bytes
    bus_factor: Callable[[int], float] = lambda ranks: 1.0
    floor_bytes: Callable[[Point], float] = lambda point: 0  # and so no copy floor
    operation: Callable[..., Any] | None = None
    contenders: tuple[Contender, ...] = ()
    kernels: tuple[str, ...] = ()  # the built-in ones that `operation` takes edits of, as kernel=
    size: str = "tokens"  # the parameter that a panel sweeps
    positional: tuple[str, ...] = ("x",)
    in_place: bool = False  # whether the operation overwrites `x` and takes no `out`
    # Its keyword arguments at a point, given the local ranks.
    options: Callable[[Point, Sequence[int]], Mapping[str, Any]] = no_options
    # For an operation that is not one call: our settings with an edit of one of its kernels.
    with_kernel: Callable[[Trial, Kernel], Sequence[Setting]] | None = None
    check_points: tuple[Point, ...] = ({},)  # a check makes these calls, one after the other
    # What `wb.tune` tries. The operation gets each in turn from `world.tuning.choose`.
    configurations: Callable[[Trial], Sequence[Configuration]] | None = None
    # Like `make_inputs`, but no terms cancel, so that a small fault cannot pass for rounding.
    # Contenders that are not held to the operation's promise are checked on these too.
    revealing_inputs: Callable[[Point, Draw], PerRank] | None = None
    # A study's layers or models at a point, which live while its contenders are measured.
    prepare: Callable[[World, Point], AbstractContextManager[Any]] = lambda *_: nullcontext()

    def __post_init__(self) -> None:
        from workbench.experiments.contenders import from_user  # which imports this module

        given: dict[str, Any] = vars(self)
        if isinstance(parameters := given["parameters"], Mapping):
            made = {"ranks": RANKS} | {k: _parameter(k, each) for k, each in parameters.items()}
            given["parameters"] = tuple(made.values())
        if isinstance(contenders := given["contenders"], Mapping):
            given["contenders"] = tuple(from_user(*each) for each in contenders.items())
        if isinstance(configurations := given["configurations"], Sequence):
            given["configurations"] = lambda trial: configurations
        if self.message_bytes is tensor_bytes and not {"tokens", "hidden"} <= self.names:
            raise InvalidArgument(
                f"{self.name} lacks the parameters tokens and hidden, so it needs message_bytes=, "
                "and size= to name the parameter that a panel sweeps."
            )

    @property
    def names(self) -> set[str]:
        return {each.name for each in self.parameters}

    def with_model(self, values: Mapping[str, object]) -> dict[str, object]:
        """`values`, where `model` has become those of its sizes that are not given."""
        if "model" in (names := self.names):
            return dict(values)
        given = {name: value for name, value in values.items() if name != "model"}
        if values.get("model") is None:
            return given
        shape = ModelShape.of(values["model"])
        sizes = {"hidden": shape.hidden, "dim": shape.head_dim or None}
        if "experts" in names:
            experts = shape.gate_width if "scoring" in names else shape.experts
            sizes |= {"hidden": shape.expert_hidden, "experts": experts, **shape.gate_options()}
        return {k: size for k, size in sizes.items() if k in names and size is not None} | given

    def points(self, values: Mapping[str, object]) -> dict[str, list[Any]]:
        """The values of every parameter, with defaults for those not given."""
        values = self.with_model(values)
        names = [parameter.name for parameter in self.parameters]
        if unknown := values.keys() - set(names):
            raise InvalidArgument(
                f"{self.name} has no parameter {min(unknown)!r}; it has {', '.join(names)}."
            )
        return {p.name: p.parse_all(values.get(p.name, p.default)) for p in self.parameters}

    def grid(self, given: Mapping[str, object]) -> list[Point]:
        """Every combination, by rank count. `bytes` stands for the shape of a message that size."""
        given = self.with_model(given)
        values = self.points({name: value for name, value in given.items() if name != "bytes"})
        if "bytes" in given:
            if self.size in given:
                raise InvalidArgument(f"Give bytes or {self.size}, not both.")
            values["bytes"] = Parameter("bytes", 0, ()).parse_all(given["bytes"])
        if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
            raise InvalidArgument(
                f"That is {count} points, and a sweep takes at most {MAX_POINTS}."
            )
        values = {"ranks": values["ranks"]} | values
        points = [dict(zip(values, at, strict=True)) for at in product(*values.values())]
        keep_hidden = "hidden" in given or "hidden" not in values
        return [self._sized(point, keep_hidden) for point in points]

    def _sized(self, point: dict[str, Any], keep_hidden: bool) -> Point:
        if (nbytes := point.pop("bytes", None)) is None:
            return point
        unit = {**point, self.size: 1, **({} if keep_hidden else {"hidden": 1})}
        count = nbytes // self.message_bytes(unit)  # rounded down, as in nccl-tests
        return unit | {self.size if keep_hidden or count == 0 else "hidden": count}

    def defaults_for(self, entries: Iterable[object]) -> dict[str, str]:
        """The dtype that a kernel among `entries` names for its input, if any does."""
        for entry in entries:
            for each in entry.parameters if isinstance(entry, Kernel | Launcher) else ():
                for dtype, names in C_TYPES.items():
                    if each.name == self.positional[0] and each.type in names:
                        return {} if dtype == torch.uint8 else {"dtype": dtype_name(dtype)}
        return {}

    def reveals(self, contender: Contender) -> bool:
        """Whether it is to be checked on the revealing inputs too."""
        return self.revealing_inputs is not None and contender.tolerance is not None

    def trial(
        self,
        world: World,
        point: Point,
        seed: int = 0,
        *,
        revealing: bool = False,
        rtol: float = 0.0,
        atol: float = 0.0,
    ) -> Trial:
        device, dtype = world.devices[0], getattr(torch, point.get("dtype", "float32"))
        generator = torch.Generator(device).manual_seed(seed % 2**63)

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device)
            return values.to(dtype) if dtype.is_floating_point else (values * 50).long().to(dtype)

        def local(tensors: list[Tensor]) -> list[Tensor]:
            return [tensors[r].to(d) for r, d in zip(world.local_ranks, world.devices, strict=True)]

        inputs = ((revealing and self.revealing_inputs) or self.make_inputs)(point, draw)
        right = self.oracle(inputs, point)
        for what, named in (("make_inputs", inputs), ("oracle", right)):
            _require_per_rank(f"{self.name}: {what}", named, world.size)
        expected = {
            name: replace(_as_expected(each, dtype).select(local), rtol=rtol, atol=atol)
            for name, each in right.items()
        }
        return Trial(self, world, point, {name: local(x) for name, x in inputs.items()}, expected)


def _require_per_rank(label: str, named: object, ranks: int) -> None:
    if not isinstance(named, Mapping):
        raise InvalidArgument(f"{label} must give a dict by name, not a {type(named).__name__}.")
    for name, each in named.items():
        each = each.values if isinstance(each, Expected) else each
        is_list = isinstance(each, list | tuple) and all(isinstance(own, Tensor) for own in each)
        if not is_list or len(each) != ranks:
            raise InvalidArgument(f"{label} must give a list of {ranks} tensors for {name!r}.")


def _as_expected(right: Expected | Sequence[Tensor], dtype: torch.dtype) -> Expected:
    """Values in float64 stand for results in the point's dtype."""
    if isinstance(right, Expected):
        return right
    return Expected(list(right), dtype if right[0].dtype == torch.float64 else right[0].dtype)


def study(
    name: str,
    summary: str,
    parameters: tuple[Parameter, ...],
    prepare: Callable[[World, Point], AbstractContextManager[Any]],
    contenders: Mapping[str, Callable[[Any], Setting]],
) -> Experiment:
    """The record of a whole layer or model, which has no one message and no floors.

    Each contender makes its setting, with a `judge`, from what `prepare` gave.
    """

    def settings(make: Callable[[Any], Setting], trial: Trial) -> list[Setting]:
        return [make(trial.prepared)]

    return Experiment(
        name,
        summary,
        parameters,
        make_inputs=lambda point, draw: {},
        oracle=lambda inputs, point: {},
        message_bytes=lambda point: 0,
        contenders=tuple(Contender(k, partial(settings, make)) for k, make in contenders.items()),
        prepare=prepare,
    )
