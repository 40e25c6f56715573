"""The ranks of a job, and the backend that they run on."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Real
from types import TracebackType
from typing import Any

import torch

from workbench.runtime.backend.interface import Backend
from workbench.runtime.backend.processes import Job, Processes
from workbench.runtime.cpu.backend import CpuBackend
from workbench.runtime.cpu.emulation import Traffic
from workbench.runtime.cuda.compiler import require_gpu
from workbench.runtime.errors import (
    InvalidArgument,
    Unimplemented,
)
from workbench.runtime.groups.group import Group
from workbench.runtime.groups.state import WorldState
from workbench.runtime.groups.timeline import Timeline
from workbench.runtime.jit.variant import MAX_RANKS
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.mesh import Mesh
from workbench.runtime.tensors import require_choice, require_integer

BACKENDS = ("auto", "cuda", "cpu")
_BARRIER = "__global__ void barrier(wb::Comm comm) { comm.barrier(); }"


def resolve_backend(backend: str) -> str:
    require_choice("backend", backend, BACKENDS)
    if backend == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return backend


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1e6:
        raise InvalidArgument(f"{name} must be more than 0 and at most 1e6 seconds, not {value!r}.")
    return float(value)


def _parse_devices(devices: object) -> list[torch.device]:
    if not isinstance(devices, list | tuple | range) or not devices:
        raise InvalidArgument(f"devices must be a list with a device for each rank: {devices!r}.")
    try:
        parsed = [
            torch.device("cuda", item) if isinstance(item, int) else torch.device(item)
            for item in devices
        ]
    except (RuntimeError, TypeError) as error:
        raise InvalidArgument(f"devices: {error}") from error
    if {device.type for device in parsed} not in ({"cuda"}, {"cpu"}):
        raise InvalidArgument(f"devices must be all GPUs or all 'cpu', not {devices!r}.")
    return parsed


class World(Group, WorldState):
    """`size` ranks, on the GPU if there is one and otherwise on the CPU emulator.

    `devices` gives each rank its device; by default all share the current GPU. A wait for a peer
    ends after `timeout` seconds. `seed` picks the emulator's schedule, and with `multicast` it
    emulates a switch that has it.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        backend: str = "auto",
        devices: Sequence[int | str | torch.device] | None = None,
        timeout: float = 10.0,
        seed: int = 0,
        multicast: bool = False,
    ) -> None:
        kind = resolve_backend(backend)
        parsed = None if devices is None else _parse_devices(devices)
        if parsed is not None:
            if backend not in ("auto", parsed[0].type):
                raise InvalidArgument(f"backend={backend!r} cannot use devices={devices!r}.")
            kind, size = parsed[0].type, len(parsed) if size is None else size
        size = require_integer("size", size, 1, MAX_RANKS)
        if parsed is not None and len(parsed) != size:
            raise InvalidArgument(f"devices names {len(parsed)} devices for {size} ranks.")
        if multicast and kind != "cpu":
            raise Unimplemented("Multicast needs a process for each GPU: use from_process_group().")
        processes = Processes(require_seconds("timeout", timeout))
        self._start(size, list(range(size)), kind, parsed, processes, seed, multicast, True)

    @classmethod
    def from_process_group(
        cls,
        group: Any = None,
        *,
        backend: str = "auto",
        device: int | str | torch.device | None = None,
        timeout: float = 10.0,
        seed: int = 0,
        multicast: bool = True,
        map_memory: bool = True,
    ) -> World:
        """Join a `torch.distributed` job, with one rank in each of the group's processes.

        Under `torchrun` this also starts the default group if need be, and picks the GPU
        LOCAL_RANK. Where ranks cannot map each other's memory, or with `map_memory=False`, calls
        go through `torch.distributed`, and `transport` says so. `multicast=False` leaves the
        hardware's multicast unused.
        """
        kind = resolve_backend(backend)
        devices = None if device is None else _parse_devices([device])
        if devices is not None and backend == "auto":
            kind = devices[0].type
        if kind == "cuda":
            require_gpu()
            local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            devices = devices or [torch.device("cuda", local_rank % torch.cuda.device_count())]
            torch.cuda.set_device(devices[0])
        processes = Job(group, require_seconds("timeout", timeout), kind)
        size = require_integer("The number of processes", processes.size, 1, MAX_RANKS)
        world = cls.__new__(cls)
        multicast = multicast and kind == "cuda"
        world._start(size, [processes.rank], kind, devices, processes, seed, multicast, map_memory)
        return world

    def _start(
        self,
        size: int,
        ranks_here: list[int],
        kind: str,
        devices: list[torch.device] | None,
        processes: Processes,
        seed: int,
        multicast: bool,
        map_memory: bool,
    ) -> None:
        self.seed = require_integer("seed", seed, 0, 2**64 - 1)
        backend: Backend
        with processes.starting():
            if kind == "cpu":
                backend = CpuBackend(size, len(ranks_here), processes, self.seed, multicast)
            else:
                require_gpu()
                from workbench.runtime.cuda.backend import CudaBackend

                backend = CudaBackend(size, devices, processes, multicast)
            WorldState.__init__(self, backend, processes, ranks_here, map_memory)
            Group.__init__(self, self, size)

    @property
    def transport(self) -> str:
        """`symmetric-memory` where our kernels run, and otherwise `torch.distributed`."""
        return "symmetric-memory" if self.maps_memory else "torch.distributed"

    def mesh(self, **axes: int) -> Mesh:
        """Groups for the parallel modes, as in `world.mesh(dp=2, tp=4).tp`. See `Mesh`."""
        self.require_usable()
        return Mesh(self, axes)

    @property
    def traffic(self) -> Traffic:
        """What the emulator has counted for each pair of ranks."""
        if not isinstance(self.backend, CpuBackend):
            raise Unimplemented('Only the emulator counts traffic; use backend="cpu".')
        return self.backend.traffic

    def reset(self) -> None:
        """Make the world usable after a failure, in every process. Captured graphs stay valid."""
        self.backend.reset()
        self.backend.fault = None
        self.processes.start_over()
        with self.processes.starting():
            with ExitStack() as resting:
                for resetter in self.resetters:
                    resting.enter_context(resetter())
                self.rendezvous("reset")  # no rank's kernels still write to its peers
                for group in self.groups:
                    group.forget_plans()
                    for window in group.windows():
                        for memory in window.local:
                            memory.zero_()
                self.failures.clear()
            self.resets += 1
            self._reported = False
            self.backend.synchronize()
            self.rendezvous("end of reset")  # and none starts before all are clear

    def close(self) -> None:
        """Stop the host threads and free every workspace."""
        self.backend.reset()
        while self.closers:
            self.closers.pop()()
        for group in reversed(self.groups[:]):
            Group.close(group)
        # Or it outlives destroy_process_group(), and gloo's threads can abort the process at exit.
        self.processes.group = None

    def delay(self, rank: int, seconds: float) -> AbstractContextManager[None]:
        """For tests: `rank` comes `seconds` late to every call in the block."""
        return self._holding_back(rank, require_seconds("seconds", seconds))

    def withhold(self, rank: int) -> AbstractContextManager[None]:
        """For tests: `rank` never makes the calls in the block."""
        return self._holding_back(rank, math.inf)

    @contextmanager
    def timeline(self) -> Iterator[Timeline]:
        """Record when each rank passes the `wb::phase` marks of the block's launches."""
        if self.recording is not None:
            raise InvalidArgument("This world is already recording a timeline.")
        self.recording = timeline = Timeline(self.device_name, self.topology)
        try:
            self._compare_clocks(timeline)
            yield timeline
            self._compare_clocks(timeline)
        finally:
            self.recording = None
        self.synchronize()
        timeline.collect()

    def _compare_clocks(self, timeline: Timeline) -> None:
        if len(set(self.devices)) > 1:  # each GPU has a clock of its own
            Kernel(_BARRIER)(self, threads=64, workspace=0)
            timeline.note_barrier(dict(zip(self.ranks_here, self.devices, strict=True)))

    @contextmanager
    def _holding_back(self, rank: int, seconds: float) -> Iterator[None]:
        before = self.delays
        self.delays = {**before, require_integer("rank", rank, 0, self.size - 1): seconds}
        try:
            yield
        finally:
            self.delays = before

    def __enter__(self) -> World:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # A failure in the last call must not pass unseen.
            if error is None and self.groups and not self._reported:
                self.synchronize()
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<World of {self.size} ranks, {self.topology}, on {self.device_name}>"
