"""The GPUs of one world or program: their streams, what is queued on those, and how it ran."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from workbench.runtime.backend.failure import Failures
from workbench.runtime.cpu import native
from workbench.runtime.cpu.findings import faults
from workbench.runtime.cpu.limits import Shape
from workbench.runtime.cpu.program import Module
from workbench.runtime.cpu.regions import Regions, range_of
from workbench.runtime.cpu.symbols import Queued, QueuedForeign
from workbench.runtime.errors import KernelFault, WorkbenchError
from workbench.runtime.jit.variant import MAX_RANKS
from workbench.runtime.tensors import Address, extent

Point = dict[int, int]  # a moment in several streams: by stream, the ticket of its latest launch


def latest(*points: Point) -> Point:
    return dict(sorted(item for point in points for item in point.items()))


def tensor_ranges(tensors: Sequence[Tensor | Address]) -> list[native.Range]:
    return [range_of(each.data_ptr(), extent(each), native.TENSOR) for each in tensors]


@dataclass(eq=False)
class Stream:
    number: int
    gpu: int
    process: int
    blocking: bool = False  # it and its GPU's default stream wait for each other
    last: Point = field(default_factory=dict)
    awaited: Point = field(default_factory=dict)  # events
    ends_in_kernel: bool = True


class Entry(NamedTuple):
    queued: Queued
    launch: native.Launch
    windows: Sequence[native.Range] = ()  # reachable beside the regions
    delay: float = 0.0
    held: object = None  # what the launch points to


class Traffic:
    """Matrices indexed [source, destination], since the world was made or `clear()` was called.

    `bytes` includes flags and handshakes. `messages` counts one warp's store to one peer as one.
    `hops` is the longest chain of dependent messages, within a call, that ends in that pair.
    `total_hops` adds up the longest chains of calls that ran one after the other.
    """

    def __init__(self, size: int) -> None:
        self.bytes = np.zeros((size, size), np.int64)
        self.messages = np.zeros_like(self.bytes)
        self.hops = np.zeros_like(self.bytes)
        self.total_hops = 0

    def clear(self) -> None:
        for counts in (self.bytes, self.messages, self.hops):
            counts[:] = 0
        self.total_hops = 0

    def add(self, pairs: Iterable[Sequence[int]]) -> None:
        longest = 0
        for source, destination, nbytes, messages, hops in pairs:
            self.bytes[source, destination] += nbytes
            self.messages[source, destination] += messages
            self.hops[source, destination] = max(self.hops[source, destination], hops)
            longest = max(longest, hops)
        self.total_hops += longest


class Emulation:
    """Work stays queued until the host waits, so that GPUs drift apart.

    Each rank of a world stands for a process, which knows only what it has waited for itself. With
    `one_host`, one process drives all GPUs.
    """

    def __init__(
        self, gpus: int, seed: int, timeout: float, *, one_host: bool = False, patience: float = 0.0
    ) -> None:
        self.gpus, self.seed, self.timeout, self.one_host = gpus, seed, timeout, one_host
        self.unit = "GPU" if one_host else "rank"
        self.streams = [Stream(gpu, gpu, 0 if one_host else gpu) for gpu in range(gpus)]
        self.threads: dict[int, Entry] = {}  # by stream
        self.regions, self.traffic = Regions(), Traffic(gpus)
        self.lock = threading.RLock()
        self.failures: int | None = None  # the address of a world's failure records
        self.tracker: native.Tracker | None = None
        self.tracked: list[Queued] = []  # as the tracker numbers them
        self.ll128 = False  # see wb.check
        self.fault: WorkbenchError | None = None
        self.waits = ""  # who waited for what, when nothing could move
        self.unwritten = ""  # the first read of shared memory that nothing wrote, with a tracker
        self.summary: Any = None
        self._patience, self._runs, self._frees = patience, 0, 0
        self._tickets, self._stream_numbers = count(1), count(MAX_RANKS)
        self._known: list[Point] = [{} for _ in range(gpus)]  # to have finished, by process
        self._variables: dict[tuple[Module, int], Tensor] = {}
        self._queue: list[Entry] = []
        self._running: list[Entry] = []
        self._machine: native.Machine | None = None
        self._held: list[object] = []

    def new_stream(self, gpu: int, process: int, blocking: bool = False) -> Stream:
        self.streams.append(Stream(next(self._stream_numbers), gpu, process, blocking))
        return self.streams[-1]

    def variables(self, module: Module, gpu: int, entry: str) -> Tensor:
        if (module, gpu) not in self._variables:
            self._variables[module, gpu] = module.program(entry).new_variables()
        return self._variables[module, gpu]

    def end_of(self, stream: Stream, process: int) -> Point:
        """All that what is queued on it next comes after."""
        return latest(stream.last, self._awaited_by(stream, process))

    def submit(self, entry: Entry, stream: Stream, process: int) -> None:
        launch, after = entry.launch, list(self._awaited_by(stream, process).values())
        launch.after, launch.after_count = (ctypes.c_uint64 * len(after))(*after), len(after)
        launch.rank, launch.stream, launch.ticket = stream.gpu, stream.number, next(self._tickets)
        launch.pdl &= stream.ends_in_kernel
        stream.last, stream.ends_in_kernel = (
            {stream.number: launch.ticket},
            launch.kind == native.KERNEL,
        )
        self._queue.append(entry)

    def launch(
        self,
        queued: QueuedForeign,
        shape: Shape,
        parameters: bytes,
        stream: Stream,
        process: int,
        staged: Sequence[tuple[int, int]] = (),
        held: object = None,
        **fields: int,
    ) -> None:
        """`staged` are the addresses and sizes of the host's ordinary memory that it may reach."""
        ranges = tensor_ranges([*queued.tensors.values(), queued.variables])
        ranges += [range_of(*each, native.UNWATCHED) for each in staged]
        grid_workspace = (ctypes.c_uint64 * 1)()  # where cooperative groups count their arrivals
        if shape.cooperative:
            fields["grid_workspace"] = ctypes.addressof(grid_workspace)
            ranges.append(range_of(fields["grid_workspace"], 8, native.TENSOR))
        launch = native.launch(
            queued.program.handle,
            parameters,
            ranges,
            grid=shape.grid,
            block=shape.block,
            cluster=shape.cluster,
            shared_bytes=shape.shared_bytes,
            pdl=shape.pdl,
            variables=queued.variables.data_ptr(),
            call=queued.number or 0,
            **fields,
        )
        held = held, grid_workspace, self.regions.live()[1]
        self.submit(Entry(queued, launch, held=held), stream, process)

    def start_thread(self, entry: Entry) -> int:
        entry.launch.stream = next(self._stream_numbers)
        self.threads[entry.launch.stream] = entry
        return int(entry.launch.stream)

    def stop_thread(self, stream: int) -> None:
        with self.lock:
            if self._machine is not None:
                self.finish(with_queue=False)
            del self.threads[stream]

    def go_on(self, goal: Point, process: int, *, patient: bool) -> bool:
        """Run for a while. True once `goal` is reached, or something has failed."""
        with self.lock:
            if (
                goal
                and self.fault is None
                and not self._turn(self._take_queue(), [*goal.values()], patient)
            ):
                return False
            self._known[process] = latest(self._known[process], goal)
            return True

    def finish(self, with_queue: bool = True) -> None:
        """Run everything to its end. Without the queue, that is the host threads."""
        with self.lock:
            queue = self._take_queue() if with_queue else []
            if queue or self._machine or (self.threads and self.fault is None):
                while not self._turn(queue, [], False):
                    queue = []
                self._close()
            for stream in self.streams if with_queue else ():
                self._known[stream.process] |= stream.last

    def move(self, *, patient: bool) -> None:
        """Run everything for a while, without the host learning of it."""
        with self.lock:
            if self.fault is None and (self._queue or self._machine):
                self._turn(self._take_queue(), [], patient)

    def reset(self) -> None:
        with self.lock:
            self._queue.clear()
            self._close()
            self.waits = ""

    def _awaited_by(self, stream: Stream, process: int) -> Point:
        default = self.streams[stream.gpu]
        others = [default] if stream.blocking else []
        if stream is default:
            others = [
                each
                for each in self.streams[self.gpus :]
                if each.blocking and each.gpu == stream.gpu
            ]
        implicit = [point for each in others for point in (each.last, each.awaited)]
        return latest(stream.awaited, self._known[process], *implicit)

    def _take_queue(self) -> list[Entry]:
        queue, self._queue = self._queue, []
        return queue

    def _turn(self, queue: list[Entry], goals: Sequence[int], patient: bool) -> bool:
        if self.fault is None:
            running = {each.launch.stream for each in self._running} if self.threads else ()
            queue = queue + [each for number, each in self.threads.items() if number not in running]
        machine = self._machine = self._machine or self._open(queue)
        if queue or self._frees != self.regions.frees:
            self._frees = self.regions.frees
            self._running += queue
            ranges, held = self.regions.live()
            ranges += [window for each in self._running for window in each.windows]
            if self.failures:
                ranges.append(range_of(self.failures, Failures.NBYTES, native.UNWATCHED))
            machine.set_ranges(list({each.begin: each for each in ranges}.values()))
            self._held.append(held)
            if self.tracker is not None:
                self.tracked += [each.queued for each in queue]
        try:
            self.summary = summary = machine.go_on([each.launch for each in queue], goals, patient)
        except KeyboardInterrupt:
            self.fault = KernelFault("A call was interrupted. Call world.reset() to go on.")
            self._close()
            raise
        if summary["waits"] or summary["unwritten"] or summary["fault"] or summary["hung"]:
            self._note_trouble(summary)
        return bool(summary["done"] or summary["fault"])

    def _note_trouble(self, summary: Any) -> None:
        launches = [each.queued for each in self._running]
        if summary["waits"] and summary["done"]:
            self.waits = faults.waits(summary["waits"], launches, self.tracked, self.seed)
        if summary["unwritten"]:
            self.unwritten = self.unwritten or faults.fault(summary["unwritten"], launches)
        if summary["fault"] or summary["hung"]:
            advice = (
                ""
                if self.one_host
                else f"seed={self.seed} repeats this. Call world.reset() to go on."
            )
            self.fault = faults.error(summary, launches, self.waits, advice)
            self._close()

    def _open(self, queue: list[Entry]) -> native.Machine:
        self._runs += 1
        has_threads = threading.active_count() > 1 and not self.one_host
        return native.Machine(
            seed=(self.seed * 0x2545F4914F6CDD1D + (self._runs << 40)) % 2**64,
            tracker=self.tracker,
            timeout=self.timeout,
            delays=[each.delay for each in queue],
            failures=self.failures,
            first_step=self.summary["step"] % 2**62 if self.summary else 0,
            ll128=self.ll128,
            one_host=self.one_host,
            patience=self._patience,
            host_patience=self.timeout if has_threads else 0.0,
        )

    def _close(self) -> None:
        if self._machine is not None:
            self._machine.close()
            self.traffic.add(self.summary.pop("traffic", ()) if self.summary else ())
        self._machine, self._running = None, []
        if self.tracker is None:  # with one, a new region must not inherit an old one's history
            self._held.clear()
