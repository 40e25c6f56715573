"""Checks and then times the contenders at one point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.bench import floors
from workbench.bench.timer import Timed, interleave
from workbench.experiments.compare import first_difference
from workbench.experiments.record import Contender, Setting, Trial, Unavailable
from workbench.runtime.errors import CollectiveTimeout, KernelFault

Row = dict[str, Any]
_PROBE_CALLS, _PROBE_SAMPLES = 40, 3


@dataclass(frozen=True)
class Method:
    mode: str
    rank_streams: bool
    samples: int


def measure(trial: Trial, contenders: Sequence[Contender], method: Method) -> list[Row]:
    """A row for each contender. One that cannot run here has `correct` None, and a `note`."""
    rows, timing = [], []
    for contender in contenders:
        row = _blank_row(trial, contender, method)
        rows.append(row)
        try:
            right = _right_settings(trial, contender, row)
        except Unavailable as reason:
            row["note"] = str(reason)
            continue
        if right and trial.world.topology != "emulated":
            streams = row["streams"] == "per-rank"
            setting = _fastest(trial, right, method.mode, streams)
            row["configuration"] = {**setting.configuration, "settings_tried": len(right)}
            if timed := _prepare(trial, setting, method.mode, streams, row):
                timing.append((contender, row, timed))
    if not timing:
        return rows

    latency = Timed(trial.world, floors.latency_floor(trial), method.mode, method.rank_streams)
    copy = Timed(trial.world, floors.copy_floor(trial), method.mode, method.rank_streams)
    interleave([*(timed for _, _, timed in timing), latency, copy], method.samples)
    for contender, row, timed in timing:
        row |= {"latency_floor_us": latency.median, "copy_floor_us": copy.median}
        if wrong := first_difference(timed.result, trial.expected, contender.tolerance):
            row |= {"correct": False, "note": f"After repeated calls: {wrong}"}
        else:
            row |= _figures(trial, timed, method.mode)
    return rows


def _blank_row(trial: Trial, contender: Contender, method: Method) -> Row:
    world, on_gpu = trial.world, trial.world.topology != "emulated"
    per_rank = method.rank_streams and contender.launches
    return {
        "experiment": trial.experiment.name,
        "contender": contender.name,
        **trial.point,
        "bytes": trial.experiment.message_bytes(trial.point),
        "correct": None,
        **dict.fromkeys(("latency_us", "algbw", "busbw"), math.nan),
        "device": world.device_name,
        "topology": world.topology,
        "mode": method.mode if on_gpu else "untimed",
        "streams": ("per-rank" if per_rank else "one") if on_gpu else "none",
        "note": "",
    }


def _right_settings(trial: Trial, contender: Contender, row: Row) -> list[Setting]:
    world, right = trial.world, []
    for setting in contender.settings(trial):
        if world.topology == "emulated":
            world.traffic.clear()
        try:
            result = setting.run()
            world.synchronize()
            wrong = first_difference(result, trial.expected, contender.tolerance)
        except (CollectiveTimeout, KernelFault) as error:
            world.reset()
            wrong = f"{type(error).__name__}: {error}"
        if wrong:
            row["note"] = wrong
            continue
        right.append(setting)
        if world.topology == "emulated" and (contender.launches or world.traffic.bytes.any()):
            row["wire_bytes"] = int(world.traffic.bytes.sum(1).max())
            row["messages"] = int(world.traffic.messages.sum(1).max())
            row["hops"] = int(world.traffic.hops.max())
        if contender.peer:  # its settings share their outputs, and each must write them itself
            for tensor in (tensor for output in result for tensor in output):
                tensor.fill_(math.nan)
    row["correct"] = bool(right)
    return right


def _fastest(trial: Trial, settings: list[Setting], mode: str, streams: bool) -> Setting:
    def probe(setting: Setting) -> float:
        timed = Timed(trial.world, setting.run, mode, streams, _PROBE_CALLS)
        interleave([timed], _PROBE_SAMPLES)
        return timed.median

    return settings[0] if len(settings) == 1 else min(settings, key=probe)


def _prepare(trial: Trial, setting: Setting, mode: str, streams: bool, row: Row) -> Timed | None:
    try:
        return Timed(trial.world, setting.run, mode, streams)
    except (CollectiveTimeout, KernelFault) as error:
        trial.world.reset()
        row |= {"correct": False, "note": f"After repeated calls: {error}"}
    except RuntimeError as error:
        if "captur" not in str(error).lower():
            raise
        torch.cuda.synchronize()
        row["note"] = 'It cannot be captured in a CUDA graph; time it with mode="eager".'
    return None


def _figures(trial: Trial, timed: Timed, mode: str) -> Row:
    low, median, high = np.percentile(timed.samples, (10, 50, 90)).tolist()
    algbw = trial.experiment.message_bytes(trial.point) / median / 1e3
    figures = {
        "latency_us": median,
        "latency_p10_us": low,
        "latency_p90_us": high,
        "algbw": algbw,
        "busbw": algbw * trial.experiment.bus_factor(trial.world.size),
        "samples_us": [round(sample, 3) for sample in timed.samples],
    }
    if mode == "eager":
        figures["host_us"] = float(np.median(timed.host_samples))
    return figures
