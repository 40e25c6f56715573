"""Queues launches for the emulator and runs them."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from workbench.runtime.backend import Backend, Budget, Variant, Window
from workbench.runtime.cpu import native, shared_memory
from workbench.runtime.cpu.compiler import MAX_RANKS, build_kernel
from workbench.runtime.cpu.symbols import Queued
from workbench.runtime.errors import CompileError, KernelFault, ResourceExhausted
from workbench.runtime.launch import Call
from workbench.runtime.processes import Processes
from workbench.runtime.tensors import extent
from workbench.runtime.traffic import Traffic

_MAX_FIBERS = 1 << 18
_LOADED: dict[tuple[object, ...], tuple[Path, int]] = {}


def _load(variant: Variant, timeline: bool) -> tuple[Path, int]:
    source = variant.source
    key = source.digest, source.file, source.first_line, variant.defines, timeline
    if key not in _LOADED:
        native.emulator()
        path = build_kernel(variant, timeline)
        try:
            entry = ctypes.CDLL(str(path)).wb_entry
        except OSError as error:
            raise CompileError(
                f"{source.name} uses something the emulator lacks: {error}"
            ) from None
        _LOADED[key] = path, ctypes.cast(entry, ctypes.c_void_p).value or 0
    return _LOADED[key]


def _span(tensor: torch.Tensor) -> native.Range:
    return native.Range(tensor.data_ptr(), tensor.data_ptr() + extent(tensor))


class CpuBackend(Backend):
    name = "cpu"
    topology = "emulated"
    device_name = "CPU emulator"

    def __init__(
        self, size: int, local_ranks: int, processes: Processes, seed: int, multicast: bool
    ) -> None:
        with processes.busy():
            native.emulator()
        self.devices = [torch.device("cpu")] * local_ranks
        self._size, self._processes, self._multicast = size, processes, multicast
        self.traffic = Traffic(size)
        self.tracker: native.Tracker | None = None
        self.tracked: list[Queued] = []  # as the tracker numbers them
        self._timeout, self._seed = processes.timeout, seed
        self._queue: list[tuple[Queued, native.Launch, object]] = []
        self._deferring = 0
        self.calls = self._runs = self._step = 0
        self._waits = ""

    def allocate(self, nbytes: int) -> Window:
        if self._processes.size > 1:
            return shared_memory.allocate(self._processes, nbytes)
        local = [self.host_memory(nbytes) for _ in self.devices]
        return Window(nbytes, [memory.data_ptr() for memory in local], local, int(self._multicast))

    def can_map(self) -> bool:
        return self._processes.size == 1 or shared_memory.is_possible(self._processes)

    def host_memory(self, nbytes: int) -> torch.Tensor:
        # A shared mapping, so that a kernel in a child process writes to it too.
        return torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)

    def budget(self, sharers: int) -> Budget:
        # Narrow, since every thread is a fiber; yet with several warps, blocks and clusters.
        few = self._size <= 8
        return Budget(multiprocessors=4 if few else 1, threads=64, cluster=2)

    def resident_blocks(self, variant: Variant, sharers: int) -> int:
        _load(variant, timeline=False)
        return _MAX_FIBERS // (variant.threads * len(self.devices))

    def submit(self, call: Call) -> None:
        plan, variant = call.plan, call.plan.variant
        if plan.blocks * variant.threads * len(self.devices) > _MAX_FIBERS:
            raise ResourceExhausted(
                f"{plan.operation}: the emulator runs at most {_MAX_FIBERS} threads in a launch, "
                "over all ranks. Use fewer blocks."
            )
        library, entry = _load(variant, call.marks is not None)
        for index in call.present:
            queued = Queued(call, self.calls, index, library)
            parameters = ctypes.create_string_buffer(call.pack([index], MAX_RANKS, True))
            start = ctypes.addressof(parameters)
            tensors = [*call.tensors(index).values(), *(call.marks or [])[index : index + 1]]
            delay = call.delays[index]
            launch = native.Launch(
                entry=entry,
                parameters=(start, start + len(parameters)),
                tensors=(native.Range * len(tensors))(*map(_span, tensors)),
                tensor_count=len(tensors),
                call=self.calls,
                rank=queued.rank,
                local_rank=index,
                blocks=plan.blocks,
                threads=variant.threads,
                cluster=variant.cluster,
                shared_bytes=variant.shared_bytes,
                pdl=True,
                lateness=(delay > 0) + (delay > self._timeout),
            )
            self._queue.append((queued, launch, parameters))
        self.calls += 1
        if not self._deferring:
            self.synchronize()

    def synchronize(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        launches = [queued for queued, _, _ in queue]
        if self.tracker is not None:
            self.tracked += launches
        self._runs += 1
        try:
            summary = native.run(
                [launch for _, launch, _ in queue],
                seed=(self._seed * 0x2545F4914F6CDD1D + (self._runs << 40)) % 2**64,
                first_step=self._step,
                timeout=self._timeout,
                patience=self._timeout if self._processes.size > 1 else 0.0,
                isolated=any(queued.call.plan.isolated for queued in launches),
                tracker=self.tracker,
            )
        except KernelFault as fault:
            self.fault = fault
            return
        except KeyboardInterrupt:
            self.fault = KernelFault("A call was interrupted. Call world.reset() to go on.")
            raise
        self._step = summary["step"]
        self.traffic.add(summary["traffic"])
        if summary["waits"]:
            self._waits = self._describe_waits(summary["waits"], launches)
        if summary["fault"]:
            self.fault = self._describe_fault(summary["fault"], launches)

    def explain_failure(self) -> str:
        return self._waits

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring += 1
        try:
            yield
        finally:
            self._deferring -= 1
        if not self._deferring:
            self.synchronize()

    def reset(self) -> None:
        self._queue.clear()
        self._waits = ""

    def _describe_waits(self, waits: list[Any], launches: list[Queued]) -> str:
        lines = [
            f"  rank {launches[wait['launch']].rank} waits for rank {wait['peer']} at "
            f"{wait['file'].rpartition('/')[2]}:{wait['line']}, in call "
            f"{launches[wait['launch']].number} ({wait['threads']} threads)\n"
            for wait in waits
        ]
        more = [f"  and {len(lines) - 16} more\n"] if len(lines) > 16 else []
        return "".join([f"Nothing could move (seed={self._seed}):\n", *lines[:16], *more])

    def _describe_fault(self, fault: Any, launches: list[Queued]) -> KernelFault:
        queued = launches[fault["launch"]]
        line = queued.line(fault["code"])
        where = ""
        if place := fault["address"] and queued.place(fault["address"], queued.rank):
            where = f", at byte {place[1]} of `{place[0]}`"
        return KernelFault(
            f"{queued.call.plan.operation}: rank {queued.rank} (block {fault['block']}, thread "
            f"{fault['thread']}) {fault['what']}{where}. It was last seen at {line}:\n"
            f"    {line.text}\nseed={self._seed} repeats this. Call world.reset() to go on."
        )
