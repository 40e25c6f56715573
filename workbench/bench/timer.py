"""Times calls on the GPU with events. docs/measuring.md explains the method."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import torch

from workbench.collectives.all_reduce.api import all_reduce
from workbench.runtime.cpu.limits import Shape
from workbench.runtime.errors import CompileError
from workbench.runtime.jit import nvrtc
from workbench.runtime.jit.source import Translation
from workbench.runtime.world import World

MODES = ("graph", "in_context", "cold", "eager")
_SAMPLE_US = 2000.0
_CYCLES_PER_SECOND = 2e9  # more than any GPU has, so that a spin is never too short
# In seconds. Launching a very long graph waits for the GPU, and would double it with each sample.
_MOST_HEAD_START = 0.05
_PLAIN = 'extern "C" __global__ void plain(float* x) { x[threadIdx.x] += 1; }'
# A multiprocessor sets aside 1 KiB of shared memory for each block that it could hold. A kernel of
# narrower blocks needs more than some others leave, and would wait for blocks that wait for it.
_PLAIN_THREADS = 256


@contextmanager
def _all_devices(world: World) -> Iterator[None]:
    """Fork the other devices from the first one's stream and join them again, so that its events
    span the slowest rank and its graph holds them all."""
    first, *others = dict.fromkeys(world.devices)
    origin = torch.cuda.current_stream(first)
    sides = [torch.cuda.Stream(device) for device in others]
    with ExitStack() as stack:
        for side in sides:
            side.wait_stream(origin)
            stack.enter_context(torch.cuda.stream(side))
        with torch.cuda.device(first):
            yield
    for side in sides:
        origin.wait_stream(side)


def _plain_kernels(world: World, rank_streams: bool) -> Callable[[], None]:
    """Puts a small kernel that knows nothing of PDL on each stream that the ranks launch on."""
    devices, backend = world.devices, world.backend
    indexes = range(len(devices)) if rank_streams else map(devices.index, dict.fromkeys(devices))
    targets = {index: torch.zeros(_PLAIN_THREADS, device=devices[index]) for index in indexes}

    def launch() -> None:
        for index, target in targets.items():
            with torch.cuda.device(target.device):
                stream, address = backend.stream_of(index).cuda_stream, target.data_ptr()
                _plain(target.device.index).launch(stream, address.to_bytes(8, "little"))
        backend.note_plain_launches()

    return launch


@cache
def _plain(gpu: int) -> Any:
    from workbench.runtime.cuda import driver  # which needs cupy

    target = "sm_{}{}".format(*torch.cuda.get_device_capability(gpu))
    cubin = nvrtc.build("plain", Translation("plain", _PLAIN, {}), target, CompileError)
    shape = Shape((1, 1, 1), (_PLAIN_THREADS, 1, 1))
    return driver.Launcher(driver.load_once(cubin, "plain", gpu), "plain", shape)


class Timed:
    """Calls of `run`, ready to be sampled.

    `graph` replays them back to back as a CUDA graph, and `in_context` with a plain kernel before
    each, whose time is taken off. `eager` makes them from Python, and `cold` replays a single call
    after flushing L2.
    """

    def __init__(
        self,
        world: World,
        run: Callable[[], Any],
        mode: str,
        rank_streams: bool,
        calls: int | None = None,
        warmup: int = 0,
        most_calls: int = 200,
    ) -> None:
        self._world, self._run, self._mode, self._rank_streams = world, run, mode, rank_streams
        self.samples: list[float] = []  # microseconds a call
        self.host_samples: list[float] = []
        self.result: Any = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._launch_seconds = 2e-4
        self._plain: Callable[[], None] | None = None
        if mode == "in_context":
            self._plain = plain = _plain_kernels(world, rank_streams)
            self._run, self._mode = lambda: (plain(), run())[1], "graph"
        with torch.cuda.device(world.devices[0]):
            self._calls = 1 + warmup
            self._make_calls()  # compiles, loads and sizes the workspace
            world.synchronize()
            self._prepare(1 if mode == "cold" else calls or 4)
            if mode != "cold" and calls is None:
                self._prepare(int(min(max(_SAMPLE_US / self._time()[0], 4), most_calls)))

    @cached_property
    def _context(self) -> "Timed | None":
        plain = self._plain
        return plain and Timed(self._world, plain, "graph", self._rank_streams, self._calls)

    def probe(self, samples: int) -> float:
        """A time that is good only for ranking, since any plain kernels are left in it."""
        with torch.cuda.device(self._world.devices[0]):
            return statistics.median(self._time()[0] for _ in range(samples))

    def sample(self) -> None:
        with torch.cuda.device(self._world.devices[0]):
            context = self._context
            device_us, host_us = self._time()
            device_us -= context._time()[0] if context else 0.0
        self.samples.append(device_us)
        self.host_samples.append(host_us)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def _make_calls(self) -> None:
        streams = self._world.rank_streams() if self._rank_streams else nullcontext()
        with _all_devices(self._world), streams:
            for _ in range(self._calls):
                self.result = self._run()

    def _prepare(self, calls: int) -> None:
        self._calls = calls
        if self._mode != "eager":
            # Not torch.cuda.graph(), which empties the allocator's cache each time.
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                self._graph.capture_begin(capture_error_mode="thread_local")
                collecting = gc.isenabled()
                gc.disable()  # freeing an old graph would invalidate this capture
                try:
                    self._make_calls()
                finally:
                    if collecting:
                        gc.enable()
                    self._graph.capture_end()
            self._graph.replay()  # uploads it, which must not count as the time of a launch
            self._world.synchronize()
        self._time()

    def _time(self) -> tuple[float, float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if self._graph is not None:
            # Keep the GPU busy until the host has submitted every branch of the graph.
            seconds = min(2 * self._launch_seconds + 1e-4, _MOST_HEAD_START)
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
        if self._mode == "cold":
            self._flush_l2()
        world = self._world
        if world.processes.size > 1:  # all start together, as far as the GPUs can tell
            all_reduce(world, torch.zeros(1, device=world.devices[0]))
        start.record()
        began = time.perf_counter()
        if self._graph is not None:
            self._graph.replay()
        else:
            self._make_calls()
        self._launch_seconds = time.perf_counter() - began
        end.record()
        world.synchronize()
        slowest = max(world.rendezvous("a sample", start.elapsed_time(end)))
        return slowest * 1e3 / self._calls, self._launch_seconds * 1e6 / self._calls

    def _flush_l2(self) -> None:
        with _all_devices(self._world):
            for device in set(self._world.devices):
                nbytes = 2 * torch.cuda.get_device_properties(device).L2_cache_size
                # Reading it afterwards leaves no dirty lines for the call to write back.
                torch.zeros(nbytes // 4, device=device).sum()


def interleave(all_timed: Sequence[Timed], samples: int) -> None:
    """Take turns, so that a drifting clock or a noisy neighbour affects all alike."""
    for _ in range(samples):
        for timed in all_timed:
            timed.sample()
