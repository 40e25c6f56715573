"""What the parts of the stand-in runtime share: one process's threads, and how they wait."""

import ctypes
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NewType
from weakref import WeakValueDictionary

from cuda.bindings.runtime import cudaError_t
from torch import Tensor

from workbench.runtime.cpu import limits
from workbench.runtime.cpu.emulation import Emulation, Point, Stream
from workbench.runtime.cpu.lines import Line, SourceFiles
from workbench.runtime.cpu.program import Program
from workbench.runtime.cpu.symbols import QueuedForeign
from workbench.runtime.jit import nvcc

Int = NewType("Int", int)  # a parameter of 32 bits; the others have 64


class Refusal(Exception):
    """Makes the call return one of CUDA's errors."""

    def __init__(self, error: str, reason: str = "") -> None:
        super().__init__(f"{error}{reason and ': '}{reason}")
        self.code = int(getattr(cudaError_t, error))


def put(address: int, value: object, kind: Any = ctypes.c_int32) -> None:
    if not address:
        raise Refusal("cudaErrorInvalidValue", "a pointer for a result is null")
    kind.from_address(address).value = value


class _Loaded(ctypes.Structure):
    """Dl_info."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_uint64),
        ("symbol", ctypes.c_uint64 * 2),
    )


@dataclass(frozen=True)
class Site:
    """Where the host made a call. The line is looked up only if it is shown."""

    function: str
    callers: tuple[int, ...]
    files: Mapping[str, str]  # the built file of each copy that was loaded

    @cached_property
    def line(self) -> Line:
        lines, sources = [], SourceFiles(foreign=True)
        for address in self.callers:
            loaded = _Loaded()
            ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(loaded))
            if built := self.files.get(os.fsdecode(loaded.file or b"")):
                offset = hex(address - loaded.base - 1)
                _, places = nvcc.tool("addr2line", "-i", "-e", built, offset)
                for place in places.splitlines():
                    file, _, number = place.partition(" (disc")[0].rpartition(":")
                    lines += [sources.line(file, int(number))] if number.isdigit() else []
        return sources.users(lines)


@dataclass
class HostThread:
    device: int
    last_error: Refusal | None = None
    site: Site = Site("", (), {})
    streams: dict[int, Stream] = field(default_factory=dict)  # its own default ones, by device


class Process:
    """A program, or one rank of a world."""

    def __init__(self, emulation: Emulation, number: int) -> None:
        self.emulation, self.number = emulation, number
        self.multiprocessors = limits.MULTIPROCESSORS  # what it is told
        self.call: int | None = None  # of a world, while a library's launcher runs
        self.tensors: WeakValueDictionary[tuple[str, int], Tensor] = WeakValueDictionary()
        self.launches: Counter[int] = Counter()  # of kernels, by GPU
        self.peers: set[tuple[int, int]] = set()  # who was given access to whom
        self.refused_launch: Refusal | None = None
        self.last_submission = self.last_progress = time.monotonic()
        self.own_threads = 1  # with more than these, another may yet launch what a kernel waits for
        self._others_turn = threading.Condition(emulation.lock)  # a call holds that lock
        self.threads: dict[int, HostThread] = defaultdict(lambda: HostThread(number))

    @property
    def thread(self) -> HostThread:
        return self.threads[threading.get_native_id()]

    def device(self, number: int) -> int:
        if not 0 <= number < self.emulation.gpus:
            raise Refusal("cudaErrorInvalidDevice", f"there are {self.emulation.gpus} GPUs")
        return number

    def queued(
        self, name: str, gpu: int, program: Program, variables: Tensor, site: Site | None = None
    ) -> QueuedForeign:
        """The next launch on `gpu`. A copy or a fill is reported at the host's `site`."""
        number = self.launches[gpu] if self.call is None else self.call
        reached = variables, self.emulation.regions, self._reachable_tensors()
        line = (lambda: site.line) if site else None
        return QueuedForeign(name, gpu, number, program, *reached, self.emulation.unit, line)

    def _reachable_tensors(self) -> dict[str, Tensor]:
        """Those that launchers were given, which may have kept their addresses."""
        named: dict[str, Tensor] = {}
        for (name, _), tensor in reversed(list(self.tensors.items())):
            while name in named:
                name += "'"
            named[name] = tensor
        return named

    def wait(self, goal: Point) -> None:
        while not self.reached(goal, patient=count_threads() > self.own_threads):
            self._others_turn.wait(1e-3)

    def reached(self, goal: Point, *, patient: bool) -> bool:
        """Runs for a while. Patience ends when nothing has moved for the timeout."""
        emulation = self.emulation
        with emulation.lock:
            before = emulation.summary and emulation.summary["progress"]
            is_over = emulation.go_on(goal, self.number, patient=patient and not self.is_overdue)
            self.note_progress(before)
        if emulation.fault:
            raise Refusal("cudaErrorLaunchFailure")
        return is_over

    def note_progress(self, before: int | None) -> None:
        summary = self.emulation.summary
        if summary and (summary["progress"] != before or not (summary["stuck"] or summary["done"])):
            self.last_progress = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        quiet_seconds = time.monotonic() - max(self.last_progress, self.last_submission)
        return quiet_seconds > self.emulation.timeout


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))
