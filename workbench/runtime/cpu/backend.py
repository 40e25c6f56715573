"""Queues launches for the emulator and runs them."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path

import torch

from workbench.runtime.backend import shared_memory
from workbench.runtime.backend.call import Call, Window
from workbench.runtime.backend.interface import Backend, Budget, HostWork
from workbench.runtime.backend.processes import Processes
from workbench.runtime.cpu import limits, native
from workbench.runtime.cpu.emulation import Emulation, Entry, tensor_ranges
from workbench.runtime.cpu.lines import SourceFiles
from workbench.runtime.cpu.program import Module, Program
from workbench.runtime.cpu.regions import range_of, ranges_of
from workbench.runtime.cpu.symbols import QueuedCall, QueuedThread
from workbench.runtime.errors import CompileError, ResourceExhausted, WorkbenchError
from workbench.runtime.jit import nvrtc
from workbench.runtime.jit.source import Translation, with_includes, without_needless_includes
from workbench.runtime.jit.variant import EMULATED_TARGET, GENERIC_ARGUMENTS, MAX_RANKS, Variant

_MULTICAST_ADDRESSES = count(4 << 56, 1 << 41)  # where no memory is
_LOADED: dict[tuple[object, ...], Program] = {}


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
        patience = processes.timeout if processes.size > 1 else 0.0
        self.emulation = Emulation(size, seed, processes.timeout, patience=patience)
        self.traffic = self.emulation.traffic
        self.cuda_runtimes: dict[int, object] = {}  # of users' libraries, by rank
        self.full_grid = False  # see wb.check
        self.ranks_on_an_h100 = 0  # for wb.export: plan only grids that surely fit on a real one
        self.substitute: Callable[[Program], Program] = lambda program: program  # for mutants
        self._submitter = threading.get_ident()
        self._deferring = self.calls = 0

    @property
    def fault(self) -> WorkbenchError | None:
        return self.emulation.fault

    @fault.setter
    def fault(self, error: WorkbenchError | None) -> None:
        self.emulation.fault = error

    def allocate(self, nbytes: int) -> Window:
        if self._processes.size > 1:
            return shared_memory.allocate(self._processes, nbytes)
        local = [self.host_memory(nbytes) for _ in self.devices]
        multicast = next(_MULTICAST_ADDRESSES) if self._multicast else 0
        return Window(nbytes, [memory.data_ptr() for memory in local], local, multicast)

    def allocate_on_host(self, nbytes: int) -> Window:
        return self.allocate(nbytes)

    def can_map(self) -> bool:
        return self._processes.size == 1 or shared_memory.is_possible(self._processes)

    def host_memory(self, nbytes: int) -> torch.Tensor:
        # A mapping, so that pages which nothing touches are free.
        return torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)

    def declare(self, name: str, memory: torch.Tensor, owner: int | None) -> None:
        self.emulation.regions.add(name, memory, owner)

    def start_thread(self, work: HostWork) -> Callable[[], None]:
        """It becomes a launch in every run, so the seed schedules it and the tracker sees it."""
        emulation = self.emulation
        queued = QueuedThread(work, host_program(work.file, work.text), emulation.regions)
        words = (ctypes.c_uint64 * len(work.words))(*work.words)
        launch = native.launch(
            queued.program.handle,
            ctypes.addressof(words).to_bytes(8, "little"),
            [
                *tensor_ranges([*work.tensors, queued.variables]),
                range_of(ctypes.addressof(words), ctypes.sizeof(words), native.UNWATCHED),
            ],
            variables=queued.variables.data_ptr(),
            call=self.calls,
            rank=work.rank,
            kind=native.HOST_THREAD,
        )
        emulation.failures = self.failures
        return partial(
            emulation.stop_thread, emulation.start_thread(Entry(queued, launch, held=words))
        )

    def advance(self) -> None:
        if threading.get_ident() == self._submitter:
            self.synchronize()
        elif self.emulation.lock.acquire(blocking=False):  # or else they are running already
            try:
                self.emulation.finish(with_queue=False)
            finally:
                self.emulation.lock.release()

    def budget(self, sharers: int) -> Budget:
        if self.full_grid or self.ranks_on_an_h100:
            sharers *= max(self.ranks_on_an_h100, 1)
            return Budget.of_gpu(limits.MULTIPROCESSORS, sharers, has_clusters=True)
        # Narrow, to be quick; yet with several warps, blocks and clusters.
        return Budget(multiprocessors=4 if self._size <= 8 else 1, threads=64, cluster=2)

    def resident_blocks(self, variant: Variant, sharers: int) -> int:
        program = self._program(variant, False)
        shared_bytes = program.static_shared_bytes + variant.shared_bytes
        stacked = limits.stacked_blocks(variant.threads, shared_bytes)
        blocks = limits.MULTIPROCESSORS * stacked
        if not blocks:
            raise ResourceExhausted(
                f"{variant.source.name} needs {shared_bytes} bytes of shared memory, and a block "
                f"can have {limits.BLOCK_SHARED_BYTES}."
            )
        if self.ranks_on_an_h100:
            blocks = program.bounds.surely_resident(variant.threads, variant.cluster, stacked)
            blocks //= self.ranks_on_an_h100 * sharers
        return blocks - blocks % variant.cluster

    def submit(self, call: Call) -> None:
        variant, emulation = call.plan.variant, self.emulation
        program = self._program(variant, call.marks is not None)
        used = filter(None, (call.header, call.workspace, call.registered))
        windows = [each for window in used for each in ranges_of(window)]
        emulation.failures = self.failures
        for index in call.present:
            rank = call.plan.group.ranks_here[index]
            variables = emulation.variables(program.module, rank, program.entry)
            queued = QueuedCall(call, self.calls, index, program, variables, emulation.regions)
            ranges = tensor_ranges([*call.tensors(index).values(), variables])
            if call.marks is not None:
                marks = call.marks[index]
                ranges.append(range_of(marks.data_ptr(), marks.nbytes, native.UNWATCHED))
            if emulation.tracker is None:
                parameters = call.pack([index], MAX_RANKS, True, GENERIC_ARGUMENTS)
            else:
                parameters = call.pack([index], self._size, True)
            launch = native.launch(
                program.handle,
                parameters,
                ranges,
                grid=(call.plan.blocks, 1, 1),
                block=(variant.threads, 1, 1),
                cluster=(variant.cluster, 1, 1),
                shared_bytes=variant.shared_bytes,
                variables=variables.data_ptr(),
                call=self.calls,
                pdl=True,
                must_wait=True,
            )
            entry = Entry(queued, launch, windows, call.delays[index])
            emulation.submit(entry, emulation.streams[rank], rank)
            windows = []
        self.calls += 1
        self._submitter = threading.get_ident()
        if not self._deferring:
            self.synchronize()

    def synchronize(self) -> None:
        self.emulation.finish()

    def _program(self, variant: Variant, timeline: bool) -> Program:
        specialised = self.emulation.tracker is not None  # a check runs what a GPU would get
        source = variant.source
        key: tuple[object, ...] = source.digest, source.file, source.first_line, timeline
        key += variant.defines, variant.cluster
        if specialised:
            key += variant.constants, variant.ranks, variant.argument_words, self._size
        if key not in _LOADED:
            path = variant.ptx(self._size, specialised=specialised, timeline=timeline)
            files = SourceFiles(source.files, {source.file: source.first_line})
            _LOADED[key] = Module(path.read_text("utf-8"), files).program(f"wb_{source.name}")
        return self.substitute(_LOADED[key])

    def explain_failure(self) -> str:
        return self.emulation.waits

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
        self.emulation.reset()


@cache
def host_program(file: str, text: str) -> Program:
    """A program of host/thread.h, as a kernel of one thread."""
    macros = f"#define WB_ASSERTIONS 1\n#define WB_WORLD {MAX_RANKS}\n"
    main, entry = f'{macros}#line 1 "{file}"\n{without_needless_includes(text)}', "wb_host_thread"
    path = nvrtc.build(
        Path(file).stem,
        Translation(entry, main, headers := with_includes(main, {})),
        EMULATED_TARGET,
        lambda log: CompileError(f"{file} does not compile:\n{log[:3000]}"),
    )
    return Module(path.read_text("utf-8"), SourceFiles({file: text, **headers}, {})).program(entry)
