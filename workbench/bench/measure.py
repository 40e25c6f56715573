"""Checks and then times the contenders at one point."""

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.bench import floors
from workbench.bench.timer import Timed, interleave
from workbench.experiments.compare import Comparison, compare, worst
from workbench.experiments.figures import latency_columns
from workbench.experiments.record import Contender, Experiment, Point, Setting, Trial, Unavailable
from workbench.runtime.errors import CollectiveTimeout, KernelFault, NotForThisKernel
from workbench.runtime.jit.code_hash import code_hashes
from workbench.runtime.launch.plan import recording
from workbench.runtime.world import World

Row = dict[str, Any]
_PROBE_CALLS, _PROBE_SAMPLES = 40, 3
_AFTER_TIMING = "After repeated calls: "
_NO_GRAPH = (
    "One thread that launches it on several GPUs from a CUDA graph is likely to deadlock. "
    'Use torchrun, or time it with mode="eager".'
)


@dataclass(frozen=True)
class Method:
    mode: str
    rank_streams: bool
    samples: int
    calls: int | None = None
    warmup: int = 0
    checks: int = 1
    rtol: float = 0.0
    atol: float = 0.0


def measure(
    record: Experiment,
    world: World,
    point: Point,
    seed: int,
    contenders: Sequence[Contender],
    method: Method,
) -> list[Row]:
    """A row for each contender. One that cannot run here has `correct` None, and a `note`."""
    _free_old_graphs(world)
    # The oracle may keep one process much longer than another.
    with world.processes.starting(), record.prepare(world, point) as prepared:
        trial = record.trial(world, point, seed, rtol=method.rtol, atol=method.atol)
        trial, rows, timing = replace(trial, prepared=prepared), [], []
        for contender in contenders:
            rows.append(row := _blank_row(trial, contender, method))
            no_graph = contender.eager_only or contender.drives_all_gpus(world)
            if no_graph and method.mode != "eager":
                row["note"] = 'Time it with mode="eager".' if contender.eager_only else _NO_GRAPH
                continue
            try:
                others = _other_trials(trial, contender, seed, method)
                right = _right_settings(trial, others, contender, row)
            except (Unavailable, NotForThisKernel) as reason:
                row["note"] = str(reason)
                continue
            if right and world.topology != "emulated" and right[0].clocked:
                _read_clocks(trial, contender, right[0], method, row)
            elif right and world.topology != "emulated":
                setting, timed = _prepare(trial, right, method, row)
                timing += [(contender, row, setting, timed)] if timed else []
        if timing:
            _time(trial, timing, method)
        return rows


def _free_old_graphs(world: World) -> None:
    """torch keeps their memory until it runs out, and within a capture cannot free it even then."""
    for device in {each for each in world.devices if each.type == "cuda"}:
        total = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.memory_reserved(device) > total / 4:
            gc.collect()
            torch.cuda.empty_cache()


def _time(
    trial: Trial, timing: list[tuple[Contender, Row, Setting, Timed]], method: Method
) -> None:
    world, runs = trial.world, {}
    if trial.experiment.floor_bytes(trial.point):
        runs["copy_floor_us"] = floors.copy_floor(trial)
    if trial.expected and world.maps_memory:
        runs["latency_floor_us"] = floors.latency_floor(trial)
    ready = partial(Timed, world, mode=method.mode, calls=method.calls)
    all_floors = {name: ready(run, rank_streams=method.rank_streams) for name, run in runs.items()}
    besides = {each.name: setting.beside() for each, _, setting, _ in timing if setting.beside}
    others = {name: ready(beside.run, rank_streams=False) for name, beside in besides.items()}
    own = [timed for *_, timed in timing]
    interleave([*own, *others.values(), *all_floors.values()], method.samples)
    for contender, row, setting, timed in timing:
        row |= {name: floor.median for name, floor in all_floors.items()}
        if _still_right(row, compare_after_timing(trial, setting, contender, timed)):
            row |= _figures(trial, timed, method.mode)
            if other := others.get(contender.name):
                samples = np.array(timed.samples), np.array(other.samples)
                row |= besides[contender.name].figures(*samples)


def _read_clocks(
    trial: Trial, contender: Contender, setting: Setting, method: Method, row: Row
) -> None:
    assert setting.clocked is not None
    figures = dict(setting.clocked(method.samples))
    found = compare(tuple(setting.outputs.values()), trial.expected, contender.tolerance)
    if not _still_right(row, _anywhere(trial.world, found).prefixed(_AFTER_TIMING)):
        return
    if trial.experiment.floor_bytes(trial.point):
        floor = Timed(trial.world, floors.copy_floor(trial), "graph", False)
        interleave([floor], method.samples)
        figures["copy_floor_us"] = floor.median
    row |= {"mode": "in-kernel", "streams": "one", **figures}


def _judge(trial: Trial, setting: Setting, contender: Contender, result: Any) -> Comparison:
    if setting.judge is not None:
        return Comparison(*setting.judge(result))
    return compare(result, trial.expected, contender.tolerance)


def compare_a_call(trial: Trial, setting: Setting, contender: Contender) -> Comparison:
    """Make one call, and compare its results in all processes."""
    world = trial.world
    world.rendezvous(f"checking {contender.name}")
    try:
        result = setting.run()
        world.synchronize()
        found = _anywhere(world, _judge(trial, setting, contender, result))
    except (CollectiveTimeout, KernelFault) as error:
        return Comparison(_recover(world, error))
    if contender.peer:  # its settings share their outputs, and each must write them itself
        for tensor in (tensor for output in result for tensor in output):
            tensor.fill_(math.nan if tensor.is_floating_point() else -1)
    return found


def compare_after_timing(
    trial: Trial, setting: Setting, contender: Contender, timed: Timed
) -> Comparison:
    # One that works in place has been feeding on its own results.
    fed = any(not all(map(torch.equal, x, trial.inputs[k])) for k, x in setting.own_inputs.items())
    found = Comparison() if fed else _judge(trial, setting, contender, timed.result)
    return _anywhere(trial.world, found).prefixed(_AFTER_TIMING)


def _anywhere(world: World, found: Comparison) -> Comparison:
    return worst(Comparison(*each) for each in world.rendezvous("a verdict", found))


def _still_right(row: Row, found: Comparison) -> bool:
    """Enters one more comparison in the row."""
    found = worst([found, Comparison(None, row["max_error"], row["error_ratio"])])
    row |= {"max_error": found.max_error, "error_ratio": found.error_ratio}
    if found.wrong:
        row |= {"correct": False, "note": found.wrong}
    return not found.wrong


def _blank_row(trial: Trial, contender: Contender, method: Method) -> Row:
    world, on_gpu = trial.world, trial.world.topology != "emulated"
    per_rank = method.rank_streams and contender.launches
    return {
        "experiment": trial.experiment.name,
        "contender": contender.name,
        **trial.point,
        "bytes": trial.experiment.message_bytes(trial.point),
        "correct": None,
        **dict.fromkeys(("max_error", "error_ratio", "latency_us", "algbw", "busbw"), math.nan),
        **({"rtol": method.rtol, "atol": method.atol} if method.rtol or method.atol else {}),
        "device": world.device_name,
        "topology": world.topology,
        "transport": trial.point.get("transport", world.transport),
        "mode": method.mode if on_gpu else "untimed",
        "streams": ("per-rank" if per_rank else "one") if on_gpu else "none",
        "note": "",
    }


def _other_trials(
    first: Trial, contender: Contender, seed: int, method: Method
) -> Iterator[tuple[str, Trial]]:
    """Each with the words that open a note on it. They are made one by one, to save memory."""
    record = first.experiment
    trial = partial(record.trial, first.world, first.point, rtol=method.rtol, atol=method.atol)
    for more in range(1, method.checks if first.inputs else 0):
        yield "", trial(seed + more)
    if record.reveals(contender):
        yield "On inputs whose terms cannot cancel: ", trial(seed, revealing=True)


def _right_settings(
    trial: Trial, others: Iterator[tuple[str, Trial]], contender: Contender, row: Row
) -> list[Setting]:
    """Those that are right in every trial. The row gets their errors, or else the others'."""
    world, settings, found = trial.world, contender.settings(trial), []
    for setting in settings:
        row |= setting.columns
        if emulated := world.topology == "emulated":
            world.traffic.clear()
        with recording(world) as launched:
            found.append(compare_a_call(trial, setting, contender))
        if emulated and not found[-1].wrong:
            row |= _traffic(world, contender, len(launched))
        elif not emulated and contender.entry is None:
            with world.processes.busy():
                row["kernels"] = code_hashes(call.plan.variant.source for call in launched)
    while not all(each.wrong for each in found) and (another := next(others, None)):
        words, other = another
        for index, setting in enumerate(contender.settings(other)):
            if not found[index].wrong:
                again = compare_a_call(other, setting, contender).prefixed(words)
                found[index] = worst([found[index], again])
    right = [each for each in found if not each.wrong]
    _still_right(row, worst(right or found))
    row |= {"correct": bool(right), "note": worst(found).wrong or ""}
    return [setting for setting, each in zip(settings, found, strict=True) if not each.wrong]


def _traffic(world: World, contender: Contender, launches: int) -> Row:
    traffic = world.traffic
    if not traffic.bytes.any() and not (contender.launches and world.maps_memory):
        return {}
    counts = [counted.sum(1).max().item() for counted in (traffic.bytes, traffic.messages)]
    everywhere = world.rendezvous("traffic", [*counts, traffic.total_hops, launches])
    names = "wire_bytes", "messages", "hops", "launches"
    return dict(zip(names, np.max(everywhere, 0).tolist(), strict=True))


def _recover(world: World, error: Exception) -> str:
    if world.processes.size > 1:  # the others may be dead, and then nothing more can be measured
        raise error
    world.reset()
    return f"{type(error).__name__}: {error}"


def _prepare(
    trial: Trial, settings: list[Setting], method: Method, row: Row
) -> tuple[Setting, Timed | None]:
    """The fastest setting, ready to be timed."""
    world, streams, setting = trial.world, row["streams"] == "per-rank", settings[0]

    def probe(candidate: Setting) -> float:
        timed = Timed(world, candidate.run, method.mode, streams, most_calls=_PROBE_CALLS)
        return timed.probe(_PROBE_SAMPLES)

    # torch.distributed cannot be captured where it waits for the device.
    mode = row["mode"] = method.mode if world.maps_memory else "eager"
    try:
        setting = min(settings, key=probe) if len(settings) > 1 and mode == method.mode else setting
        row["configuration"] = {**setting.configuration, "settings_tried": len(settings)}
        return setting, Timed(world, setting.run, mode, streams, method.calls, method.warmup)
    except (CollectiveTimeout, KernelFault) as error:
        row |= {"correct": False, "note": _AFTER_TIMING + _recover(world, error)}
    except RuntimeError as error:
        if "captur" not in str(error).lower():
            raise
        torch.cuda.synchronize()
        row["note"] = 'It cannot be captured in a CUDA graph; time it with mode="eager".'
    return setting, None


def _figures(trial: Trial, timed: Timed, mode: str) -> Row:
    figures: Row = latency_columns(timed.samples)
    if trial.expected:
        algbw = trial.experiment.message_bytes(trial.point) / figures["latency_us"] / 1e3
        figures |= {"algbw": algbw, "busbw": algbw * trial.experiment.bus_factor(trial.world.size)}
    figures["samples_us"] = [round(sample, 3) for sample in timed.samples]
    if mode == "eager":
        figures["host_us"] = float(np.median(timed.host_samples))
    return figures
