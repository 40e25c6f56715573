"""Makes contenders of our operations, of functions and of users' kernels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from workbench.experiments.record import Contender, Point, Setting, Trial, Unavailable, no_options
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import digest
from workbench.runtime.foreign.library import Launcher
from workbench.runtime.foreign.peers import workspace_table
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.world import World

_SPARE_WORKSPACE_BYTES = 64 << 10  # for flags
_LAUNCH_OPTIONS = ("blocks", "threads", "cluster", "shared_bytes")


def of_settings(
    name: str, settings: Callable[[Trial], Sequence[Setting]], by_default: bool = True
) -> Contender:
    """One of ours: it is held to the operation's own promise, and only launches kernels."""
    return Contender(name, settings, tolerance=None, launches=True, by_default=by_default)


def ours(
    name: str,
    *,
    registered: bool = False,
    applies: Callable[[Point], bool] = lambda point: True,
    **options: Any,
) -> Contender:
    """The experiment's own operation with `options`, and perhaps with `registered` outputs."""

    def settings(trial: Trial) -> list[Setting]:
        operation = trial.experiment.operation
        assert operation is not None
        # Registered buffers have one size on all ranks.
        if not applies(trial.point) or (registered and trial.point.get("splits") == "uneven"):
            raise Unavailable("It is not meant for these parameters.")
        outputs = trial.fresh_outputs(registered)
        if not trial.experiment.in_place:
            return [Setting(trial.bind(operation, **outputs, **options), outputs=outputs)]
        for target, source in zip(outputs["out"], trial.inputs["x"], strict=True):
            target.copy_(source)
        own = replace(trial, inputs={"x": outputs["out"]})
        return [Setting(own.bind(operation, **options), outputs=outputs)]

    return of_settings(name, settings)


def ours_in_place() -> Contender:
    """The smaller of `x` and `out` is the rank's own part of the larger, as in nccl-tests."""

    def settings(trial: Trial) -> list[Setting]:
        assert trial.experiment.operation is not None
        x, out = [each.clone() for each in trial.inputs["x"]], list(trial.fresh_outputs()["out"])
        for index, rank in enumerate(trial.world.local_ranks):
            rows = min(len(x[index]), len(out[index]))
            own = slice(rank * rows, (rank + 1) * rows)
            if len(x[index]) < len(out[index]):
                x[index] = out[index][own].copy_(x[index])
            else:
                out[index] = x[index][own] if len(out[index]) < len(x[index]) else x[index]
        run = replace(trial, inputs={"x": x}).bind(trial.experiment.operation, out=out)
        return [Setting(run, own_inputs={"x": x})]

    return of_settings("workbench/in-place", settings, by_default=False)


def from_function(name: str, function: Callable[..., Any]) -> Contender:
    def settings(trial: Trial) -> list[Setting]:
        own = trial.with_own_inputs()
        return [Setting(own.bind(function, **_asked_for(function, trial)), own_inputs=own.inputs)]

    return Contender(name, settings)


def _asked_for(function: Callable[..., Any], trial: Trial) -> dict[str, Any]:
    """An experiment's own parameters, as far as the function names them."""
    own = trial.point.keys() - {"ranks", "tokens", "hidden", "dtype", *trial.inputs}
    if trial.experiment.options is not no_options or trial.experiment.operation or not own:
        return {}
    return {name: trial.point[name] for name in inspect.signature(function).parameters.keys() & own}


def plain_torch(function: Callable[..., Any]) -> Contender:
    """A function that reads all ranks' tensors directly."""

    def settings(trial: Trial) -> list[Setting]:
        if len(trial.world.local_ranks) < trial.world.size:
            raise Unavailable("It needs all ranks in one process.")
        return list(from_function("torch", function).settings(trial))

    return Contender("torch", settings)


def from_user(name: str, entry: object) -> Contender:
    """A function that is called like the operation, a kernel, or a library's launcher."""
    if not callable(entry):
        raise InvalidArgument(f"Contender {name!r} must be a function or a Kernel, not {entry!r}.")
    if isinstance(entry, Launcher):
        return Contender(name, partial(_bind_by_name, entry), launches=True, entry=entry)
    if not isinstance(entry, Kernel):
        return from_function(name, entry)
    direct = entry.original in ("move_direct", "helix_direct")
    edited = ours(name, kernel=entry, registered=direct).settings

    def settings(trial: Trial) -> Sequence[Setting]:
        if entry.original and trial.experiment.with_kernel:
            return trial.experiment.with_kernel(trial, entry)
        return edited(trial) if entry.original else _bind_by_name(entry, trial)

    return Contender(name, settings, launches=True, entry=entry)


def _bind_by_name(kernel: Kernel | Launcher, trial: Trial) -> list[Setting]:
    outputs, inputs = trial.fresh_outputs(), trial.with_own_inputs().inputs
    numbers = {name: value for name, value in trial.point.items() if not isinstance(value, str)}
    world, first = trial.world, inputs[trial.experiment.positional[0]][0]
    offered = {**inputs, **outputs, "count": first.numel(), **numbers}
    offered |= {"rank": list(world.local_ranks), "buffers": None}
    if any(parameter.name == "buffers" for parameter in kernel.parameters):
        nbytes = _SPARE_WORKSPACE_BYTES + 2 * world.size * first.nbytes
        offered["buffers"] = workspace_table(world, f"of {kernel.name} {id(kernel)}", nbytes)
    for parameter in kernel.parameters:
        if parameter.name not in offered:
            raise InvalidArgument(
                f"{trial.experiment.name} has nothing for the parameter `{parameter.name}` of "
                f"{kernel.name}. It passes these by name: {', '.join(offered)}."
            )
    if shared := [each.name for each in kernel.parameters if getattr(each, "is_symmetric", False)]:
        offered |= (moved := _registered(world, {name: offered[name] for name in shared}))
        inputs, outputs = (
            {k: moved.get(k, x) for k, x in each.items()} for each in (inputs, outputs)
        )
    arguments, options = [offered[each.name] for each in kernel.parameters], _tuned(kernel, trial)

    def run() -> tuple[list[Tensor], ...]:
        kernel(trial.world, *arguments, **options)
        return tuple(outputs.values())

    return [Setting(run, outputs=outputs, own_inputs=inputs)]


def _registered(world: World, named: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the tensors, in one registered allocation."""
    for name, tensors in named.items():
        if (
            not isinstance(tensors, list)
            or len({getattr(x, "shape", None) for x in tensors} - {None}) != 1
        ):
            raise InvalidArgument(
                f"{name} cannot be a wb::Symmetric: it needs a tensor of one shape on all ranks."
            )
    *starts, nbytes = accumulate(
        (x[0].nbytes + -x[0].nbytes % 256 for x in named.values()), initial=0
    )
    memory = world.empty(nbytes, torch.uint8)
    return {
        name: [
            whole[start : start + own.nbytes].view(own.dtype).view(own.shape).copy_(own)
            for whole, own in zip(memory, tensors, strict=True)
        ]
        for start, (name, tensors) in zip(starts, named.items(), strict=True)
    }


def _tuned(kernel: Kernel | Launcher, trial: Trial) -> dict[str, Any]:
    """The launch options that `wb.tune` is trying or has found, in an experiment of one's own."""
    record, shape = trial.experiment, dict(trial.point)
    if record.configurations is None or record.operation or not isinstance(kernel, Kernel):
        return {}
    size, _ = shape.pop(record.size), shape.pop("ranks")
    name = f"{record.name} by {kernel.name} {digest(kernel.source)[:12]}"  # an edit starts afresh
    chosen = trial.world.tuning.choose(trial.world, name, size, shape=str(shape))
    defines = {name: value for name, value in chosen.items() if name not in _LAUNCH_OPTIONS}
    options = {name: value for name, value in chosen.items() if name in _LAUNCH_OPTIONS}
    return {**options, "defines": defines} if defines else options
