"""Runs a program under each schedule, in a child of its own, which may crash or never end."""

import ctypes
import os
import pickle
import select
import signal
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from workbench.checks.programs import LONGEST_RUN, Settings
from workbench.checks.verdict import Verdict
from workbench.runtime.cpu import native
from workbench.runtime.cpu.emulation import Emulation
from workbench.runtime.cudart.runtime import Runtime
from workbench.runtime.errors import InternalError, ResourceExhausted, WorkbenchError
from workbench.runtime.files import replacing

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_MOST_OUTPUT_BYTES = 4000  # its end is kept

Result = Verdict | WorkbenchError


def main() -> None:
    parent, name, built, settings, seeds, path = pickle.loads(Path(sys.argv[2]).read_bytes())
    _end_with(parent)
    torch.set_num_threads(1)
    native.emulator()
    result: Result = Verdict(name, settings.gpus, 0, 0, unit="GPU")
    for seed in seeds:
        if isinstance(result, Verdict) and result:
            result = _run_once(result, built, settings, seed, path.with_name(f"schedule {seed}"))
    _save(result, path)
    os._exit(0)  # tearing Python down takes a second


def _end_with(parent: int) -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _save(result: object, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(result))


def _run_once(before: Verdict, built: Path, settings: Settings, seed: int, path: Path) -> Result:
    reading, writing = os.pipe()
    parent = os.getpid()
    if not (child := os.fork()):
        try:
            _end_with(parent)
            for descriptor in (1, 2):
                os.dup2(writing, descriptor)
            _Child(before, settings, seed, path).run(built)
        finally:
            os._exit(1)
    os.close(writing)
    seconds = LONGEST_RUN * settings.timeout
    status, output = _wait_for(child, reading, seconds)
    os.close(reading)
    unfinished = replace(before, schedules=before.schedules + 1), False
    found, was_stopped = pickle.loads(path.read_bytes()) if path.exists() else unfinished
    if isinstance(found, WorkbenchError):
        return found
    if status == -signal.SIGKILL and found:
        return ResourceExhausted(
            f"The check of {before.subject} was killed, most likely for want of memory. It takes "
            "about 36 KiB for each thread that it follows, so try smaller grids or fewer GPUs."
        )
    ending = ""
    if status is None:
        ending = (
            f"The program was still running after {seconds:g} s, and was stopped. "
            "A longer timeout gives it more time."
        )
    elif status < 0:
        name, meaning = signal.Signals(-status).name, signal.strsignal(-status)
        ending = f"The program crashed on the host: {name} ({meaning})."
    elif status and not was_stopped:
        ending = f"Wrong result: the program exited with status {status}."
    verdict: Verdict = replace(found, output=output)
    problem = "\n\n".join(filter(None, [verdict.problem, ending]))
    return replace(verdict, problem=problem, seed=seed) if problem else verdict


def _wait_for(child: int, pipe: int, seconds: float) -> tuple[int | None, str]:
    """Its exit status, or None if it had to be stopped; and the end of its output."""
    deadline, output, status = time.monotonic() + seconds, b"", None
    while status is None and time.monotonic() < deadline:
        ended, code = os.waitpid(child, os.WNOHANG)
        status = os.waitstatus_to_exitcode(code) if ended else None
        if select.select([pipe], [], [], 0 if ended else 0.02)[0]:
            output = (output + (more := os.read(pipe, 1 << 16)))[-_MOST_OUTPUT_BYTES:]
            time.sleep(0 if more else 0.002)
    if status is None:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return status, output.decode(errors="replace").rstrip()


class _Child:
    """It saves what it finds as it goes, since the program may abort on its own wrong result."""

    def __init__(self, before: Verdict, settings: Settings, seed: int, path: Path) -> None:
        self._before, self._settings, self._path = before, settings, path
        self._emulation = emulation = Emulation(
            settings.gpus, seed, settings.timeout, one_host=True
        )
        emulation.tracker, emulation.ll128 = native.Tracker(), settings.ll128
        self._runtime = Runtime(emulation, 0)
        self._runtime.after_call = self._after_call
        self._saved: object = 0, ""

    def run(self, built: Path) -> NoReturn:
        name = self._before.subject.removesuffix(".cu")
        words = [os.fsencode(each) for each in (name, *self._settings.arguments)]
        at_exit = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(self._at_exit)
        _LIBC.on_exit(at_exit, None)  # it runs after the program's own destructors
        _LIBC.setlinebuf(ctypes.c_void_p.in_dll(_LIBC, "stdout"))  # a crash loses no line
        with self._runtime.watching(self._when_overdue):
            try:
                program = self._runtime.load(str(built), built)
            except WorkbenchError as error:
                self._stop(error)
            environment = ctypes.c_void_p.in_dll(_LIBC, "environ")
            argv = (ctypes.c_char_p * (len(words) + 1))(*words)
            _LIBC.exit(program.main(len(words), argv, environment))
        raise AssertionError

    def _verdict(self, problem: str = "") -> Verdict:
        emulation, process = self._emulation, self._runtime.process
        problems = process.refused_launch, emulation.fault, problem
        text = "\n\n".join(str(each) for each in problems if each)
        verdict = self._before.with_schedule(emulation, text, self._settings.strict)
        return replace(verdict, calls=process.launches.total())

    def _after_call(self) -> None:
        error, emulation = self._runtime.error, self._emulation
        if error and not isinstance(error, WorkbenchError):
            error = InternalError("".join(traceback.format_exception(error)))
        if error or isinstance(error := emulation.fault, ResourceExhausted):
            self._stop(error)
        if emulation.fault:
            self._stop(self._verdict())
        found = emulation.summary["races"] if emulation.summary else 0, emulation.unwritten
        if found != self._saved:
            self._saved = found
            _save((self._verdict(), False), self._path)

    def _when_overdue(self) -> None:
        site = self._runtime.last_site
        problem = (
            f"The program never ends: for {self._settings.timeout:g} s no kernel ran, "
            "and the host made no CUDA call that starts work."
        )
        if site and site.line.text:
            problem += f" Its last was {site.function} at {site.line.with_callers()}."
        self._stop(self._verdict(f"{problem} A longer timeout gives it more time."))

    def _at_exit(self, status: int, _: object) -> None:
        with self._emulation.lock:
            self._emulation.finish()
            self._after_call()
            _save((self._verdict(), False), self._path)
            _LIBC.fflush(None)
            os._exit(status & 0xFF)

    def _stop(self, result: object) -> NoReturn:
        _save((result, True), self._path)
        _LIBC.fflush(None)
        os._exit(1)
