"""Runs jobs on the native emulator (kernels/emulator/job.h), here or in a child process."""

import ctypes
import json
import mmap
import os
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, c_double, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from workbench.runtime.cpu.compiler import build_emulator
from workbench.runtime.errors import KernelFault, ResourceExhausted

# A child that keeps storing, and so looks alive, is stopped after this many timeouts.
_LONGEST_RUN = 12
_PARTS = {
    "emulator": ("scheduler", "barriers", "workspace", "accesses", "summary", "process"),
    "tracker": ("tracker",),
}
_ONE_RUN_AT_A_TIME = threading.Lock()


class Range(ctypes.Structure):
    _fields_ = (("begin", c_uint64), ("end", c_uint64))


class Region(ctypes.Structure):
    _fields_ = (("range", Range), ("owner", c_int32))


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameters", Range),
        ("tensors", POINTER(Range)),
        *(
            (name, c_uint32)
            for name in (
                *("tensor_count", "call", "rank", "local_rank", "stream", "blocks"),
                *("threads", "cluster", "shared_bytes", "pdl", "lateness"),
            )
        ),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("launches", POINTER(Launch)),
        ("launch_count", c_uint64),
        ("regions", POINTER(Region)),
        ("region_count", c_uint64),
        ("seed", c_uint64),
        ("first_step", c_uint64),
        ("patience", c_double),
        ("host_patience", c_double),
        ("failed", c_void_p),
        ("progress", POINTER(c_uint64)),
        ("summary_file", c_int32),
        ("event_file", c_int32),
        ("tensor_file", c_int32),
    )


def build_all() -> None:
    for name, parts in _PARTS.items():
        build_emulator(name, parts)


@cache
def emulator() -> ctypes.CDLL:
    # Global, because kernels find the emulator's functions by name when they load.
    return ctypes.CDLL(str(build_emulator("emulator", _PARTS["emulator"])), mode=ctypes.RTLD_GLOBAL)


@cache
def _tracker() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build_emulator("tracker", _PARTS["tracker"])))
    library.wb_tracker_new.restype = c_void_p
    library.wb_tracker_report.restype = ctypes.c_char_p
    return library


class Tracker:
    """Happens-before over all the jobs that it is fed."""

    def __init__(self) -> None:
        self._library = _tracker()
        self._handle = c_void_p(self._library.wb_tracker_new())

    def feed(self, job: _Job) -> None:
        self._library.wb_tracker_feed(self._handle, ctypes.byref(job))

    def report(self) -> Any:
        return json.loads(self._library.wb_tracker_report(self._handle))

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._library.wb_tracker_delete(self._handle)


def run(
    launches: Sequence[Launch],
    regions: Sequence[Region],
    *,
    failures: int,
    seed: int,
    first_step: int,
    timeout: float,
    patience: float,
    isolated: bool,
    tracker: Tracker | None,
) -> Any:
    """Run the launches to their end, and return the emulator's summary."""
    with _ONE_RUN_AT_A_TIME, ExitStack() as stack:

        def scratch_file(wanted: bool) -> int:
            return stack.enter_context(tempfile.TemporaryFile()).fileno() if wanted else -1

        progress = c_uint64.from_buffer(mmap.mmap(-1, 8))
        job = _Job(
            (Launch * len(launches))(*launches),
            len(launches),
            (Region * len(regions))(*regions),
            len(regions),
            seed,
            first_step,
            patience,
            timeout,
            failures,
            ctypes.pointer(progress),
            scratch_file(True),
            scratch_file(tracker is not None),
            scratch_file(isolated),
        )
        if isolated:
            # A wait that lasts until its deadline must not look like a loop that never ends.
            _run_in_child(job, progress, timeout + (timeout if regions else patience))
        else:
            emulator().wb_run(ctypes.byref(job))
        if tracker is not None:
            tracker.feed(job)
        text = os.pread(job.summary_file, os.fstat(job.summary_file).st_size, 0)
        return json.loads(text.decode(errors="replace"))


def _run_in_child(job: _Job, progress: c_uint64, timeout: float) -> None:
    child = emulator().wb_run_in_child(ctypes.byref(job))
    if child < 0:
        raise ResourceExhausted("The emulator could not start a child process.")
    started = moved = time.monotonic()
    seen, warned, ended = 0, False, 0
    try:
        while True:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                break
            now = time.monotonic()
            if progress.value != seen:
                seen, moved = progress.value, now
            overdue = max(now - moved - timeout, now - started - _LONGEST_RUN * timeout)
            if overdue > 0 and (not warned or overdue > 2):
                # The first signal lets the child say where it is.
                os.kill(child, signal.SIGKILL if warned else signal.SIGALRM)
                warned = True
            time.sleep(min(0.0005 + (now - started) / 20, 0.05))
    finally:
        if not ended:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if status:
        code = os.waitstatus_to_exitcode(status)
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        raise KernelFault(f"The kernel's process died ({how}). Call world.reset() to go on.")
    emulator().wb_fetch_tensors(ctypes.byref(job))
