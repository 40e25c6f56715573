"""Launches on GPUs: one launch for all the ranks of a device, or one stream for each rank."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, permutations
from operator import attrgetter

import torch

from workbench.runtime.backend import shared_memory
from workbench.runtime.backend.call import Call, Window
from workbench.runtime.backend.interface import MAX_RANK_STREAMS, Backend, Budget, HostWork
from workbench.runtime.backend.processes import Processes
from workbench.runtime.backend.shortcut import Condition, Shortcut
from workbench.runtime.cpu.limits import Shape
from workbench.runtime.cuda import crowding, driver, host_thread, symmetric
from workbench.runtime.cuda.compiler import build_cubin
from workbench.runtime.errors import CompileError, InvalidArgument, ResourceExhausted, Unimplemented
from workbench.runtime.jit.variant import Variant

_MAX_PARAMETER_BYTES = 32764
_streams = attrgetter("last_streams", "world.backend._forked")


def _enable_peer_access(gpu: int, peer: int) -> None:
    """Let `gpu` reach all that torch allocates on `peer`.

    cudaDeviceEnablePeerAccess covers only cudaMalloc. Expandable segments and cudaMallocAsync need
    a grant from torch's allocator, which gives it at the first copy between two GPUs.
    """
    if not torch.cuda.can_device_access_peer(gpu, peer):
        raise Unimplemented(f"GPU {gpu} cannot map the memory of GPU {peer}.")
    source, target = (torch.empty(1, device=torch.device("cuda", each)) for each in (gpu, peer))
    target.copy_(source)


def _is_captured(gpu: int) -> bool:
    """Whether the current stream of `gpu` is being captured. Stream 0 never is."""
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    return bool(stream and driver.capture_of(stream))


class CudaBackend(Backend):
    name = "cuda"

    def __init__(
        self,
        size: int,
        devices: Sequence[torch.device] | None,
        processes: Processes,
        multicast: bool,
    ) -> None:
        self._processes, self._multicast = processes, multicast
        current = torch.cuda.current_device()
        wanted = [d.index for d in devices] if devices else [None] * size
        indexes = [current if index is None else index for index in wanted]
        if max(indexes) >= torch.cuda.device_count():
            raise InvalidArgument(
                f"There is no GPU {max(indexes)}: torch sees {torch.cuda.device_count()}."
            )
        self.devices = [torch.device("cuda", index) for index in indexes]
        self._indexes, self._world_size = indexes, size
        self._gpus = {gpu: torch.cuda.get_device_properties(gpu) for gpu in indexes}
        self._sees_other_gpus = torch.cuda.device_count() > 1
        self._ranks_per_gpu = max(map(indexes.count, self._gpus))
        own = [(str(gpu.uuid), gpu.multi_processor_count, gpu.major) for gpu in self._gpus.values()]
        uuids, counts, majors = zip(*chain(*processes.rendezvous("GPUs", own)), strict=True)
        self._multiprocessors, self._oldest = min(counts), min(majors)  # all ranks plan alike
        self._processes_share = len(set(uuids)) < len(uuids)
        if self._oldest < 8:
            raise Unimplemented('The GPU backend needs Ampere (sm_80) or later; use backend="cpu".')
        for gpu, peer in permutations(self._gpus, 2):
            _enable_peer_access(gpu, peer)
        self.device_name = self._gpus[indexes[0]].name
        self.topology = "multi-gpu" if len(set(uuids)) == size > 1 else "shared-gpu"
        self._rank_streams: list[torch.cuda.Stream] = []
        self._forked = False
        self._foreign: dict[Hashable, tuple[object, dict[Shape, driver.Launcher]]] = {}
        self._identity = object()  # a new world starts with new __device__ variables
        # Of ranks whose stream's last launch triggers early: that launch, or for another library's
        # whether it left room.
        self._triggers: dict[int, driver.Launcher | bool] = {}

    def can_map(self) -> bool:
        processes = self._processes
        return processes.size == 1 or symmetric.is_possible(
            processes, self.devices[0], self._processes_share
        )

    def allocate(self, nbytes: int) -> Window:
        if self._processes.size > 1:
            multicast = self._multicast and self._oldest >= 9
            return symmetric.allocate(self._processes, self.devices[0], nbytes, multicast)
        local = [torch.zeros(nbytes, dtype=torch.uint8, device=device) for device in self.devices]
        # It is zero before any stream uses it, and the window that it replaces is idle.
        self.synchronize()
        return Window(nbytes, [memory.data_ptr() for memory in local], local)

    def allocate_on_host(self, nbytes: int) -> Window:
        if self._processes.size == 1:
            local = [self.host_memory(nbytes) for _ in self.devices]
            return Window(nbytes, [memory.data_ptr() for memory in local], local)
        if not shared_memory.is_possible(self._processes):
            raise Unimplemented("A window on the host needs all processes on one Linux machine.")
        window = shared_memory.allocate(self._processes, nbytes)
        for memory in window.mappings():
            driver.pin(memory)
        return window

    def host_memory(self, nbytes: int) -> torch.Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, pin_memory=True)

    def start_thread(self, work: HostWork) -> Callable[[], None]:
        return host_thread.start(work, self.devices[work.index])

    def budget(self, sharers: int) -> Budget:
        return Budget.of_gpu(
            self._multiprocessors, self._ranks_per_gpu * sharers, self._oldest >= 9
        )

    def resident_blocks(self, variant: Variant, sharers: int) -> int:
        if variant.cluster > 1 and self._oldest < 9:
            raise Unimplemented(f"Clusters need Hopper (sm_90) or later, not {self.device_name}.")
        hosted = 1 if self._forked else self._ranks_per_gpu
        resident = []
        for gpu in self._gpus:
            with torch.cuda.device(gpu):
                launcher = self._launcher(variant, gpu, variant.cluster, hosted, timeline=False)
                resident.append(launcher.footprint.resident)
        each = min(resident) // (self._ranks_per_gpu * sharers)
        return each - each % variant.cluster

    def compile_ahead(self, variants: Sequence[Variant]) -> None:
        hosted = 1 if self._forked else self._ranks_per_gpu

        def build(variant: Variant) -> None:
            for gpu in self._gpus.values():
                with suppress(CompileError):  # its first use will say so
                    build_cubin(variant, 10 * gpu.major + gpu.minor, self._world_size, hosted)

        # A block's size is not compiled in.
        builds = {(v.source.digest, v.defines, v.constants, v.cluster): v for v in variants}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(build, builds.values()))

    def submit(self, call: Call) -> None:
        plan = call.plan
        if self._ranks_per_gpu > 1 and not self._forked and plan.variant.source.has_variables:
            # Each rank needs its own module, so its own launch, and those must run side by side.
            if self._ranks_per_gpu <= MAX_RANK_STREAMS:
                with self.rank_streams():
                    return self.submit(call)
            warnings.warn(
                f"{plan.operation}: with more than {MAX_RANK_STREAMS} ranks on a GPU, they share "
                "the kernel's __device__ variables.",
                stacklevel=2,
            )
        key = self._forked, call.marks is None, *call.present
        launches = plan.prepared.get(key)
        if launches is None:
            launches = plan.prepared[key] = self._prepare(call)
        last_streams = plan.group.last_streams
        before = selected = torch.cuda.current_device()
        if len(self._gpus) > 1 or before not in self._gpus:
            self._require_all_captured_or_none(before)
        try:
            # A group's calls are ordered, whichever streams they come from. All of that comes
            # first: an earlier stream may be about to get a rank that waits for the others.
            for _, gpu, indexes, _ in launches:
                if gpu != selected:
                    torch.cuda.set_device(selected := gpu)
                stream = torch._C._cuda_getCurrentRawStream(gpu)
                if self._forked:
                    stream = self._rank_streams[indexes[0]].cuda_stream
                for index in indexes:
                    earlier = last_streams.get(index, stream)
                    last_streams[index] = stream
                    if earlier != stream:
                        driver.order_after(stream, earlier)
            for launcher, gpu, indexes, has_room in launches:
                if gpu != selected:
                    torch.cuda.set_device(selected := gpu)
                launch = launcher.launch
                if self._forked:
                    # A launch that starts early without room would crowd out other ranks' blocks.
                    earlier_launch = self._triggers.pop(indexes[0], None)
                    if earlier_launch is not None and not (
                        has_room and self._fit_together(earlier_launch, launcher)
                    ):
                        launch = launcher.launch_late
                    if has_room:
                        self._triggers[indexes[0]] = launcher
                launch(last_streams[indexes[0]], call.pack(indexes, self._world_size, has_room))
        finally:
            if selected != before:
                torch.cuda.set_device(before)

    def shortcut(self, call: Call) -> Shortcut | None:
        if self._forked or len(self._gpus) > 1 or call.plan.variant.source.has_variables:
            return None
        ((launcher, gpu, indexes, has_room),) = call.plan.prepared[False, True, *call.present]
        last_streams = call.plan.group.last_streams
        stream = last_streams[indexes[0]]
        conditions = [
            Condition(_streams, (call.plan.group,), (dict(last_streams), False)),
            Condition(torch._C._cuda_getDevice, (), gpu),
            Condition(torch._C._cuda_getCurrentRawStream, (gpu,), stream),
        ]
        if stream and call.workspace:  # a capture has to mark it; stream 0 cannot be captured
            conditions.append(Condition(torch._C._cuda_isCurrentStreamCapturing, (), False))
        launch, kept = launcher.prepared(stream, call.pack(indexes, self._world_size, has_room))
        return Shortcut(tuple(conditions), launch, (), kept)

    def synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    def is_capturing(self) -> bool:
        if torch.cuda.is_current_stream_capturing():
            return True
        others = self._gpus.keys() - {torch.cuda.current_device()} if self._sees_other_gpus else ()
        return any(map(_is_captured, others))

    def reset(self) -> None:
        self.synchronize()

    def foreign_launcher(
        self, index: int, image: Callable[[], bytes], entry: str, shape: Shape, arguments: int
    ) -> driver.Launcher:
        """Each rank has a module of its own, and so its own __device__ variables."""
        known = self._foreign
        if (image, index) not in known:
            known[image, index] = driver.load(image(), entry, self._indexes[index]), {}
        kernel, launchers = known[image, index]
        if shape not in launchers:
            launchers[shape] = driver.Launcher(kernel, entry, shape, arguments)
        return launchers[shape]

    def note_foreign_launches(self, left_room: bool) -> None:
        self._triggers = dict.fromkeys(range(len(self.devices)), left_room)

    def note_plain_launches(self) -> None:
        self._triggers = {}

    def stream_of(self, index: int) -> torch.cuda.Stream:
        return self._rank_streams[index] if self._forked else super().stream_of(index)

    @contextmanager
    def rank_streams(self) -> Iterator[None]:
        if self._forked:
            yield
            return
        if self._ranks_per_gpu > MAX_RANK_STREAMS:
            raise InvalidArgument(
                f"At most {MAX_RANK_STREAMS} ranks on a GPU can have a stream each; more would "
                "share its hardware queues and wait behind one another."
            )
        self._rank_streams = self._rank_streams or [torch.cuda.Stream(d) for d in self.devices]
        for stream in self._rank_streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        self._forked = True
        try:
            yield
        finally:
            self._forked = False
            for stream in self._rank_streams:
                torch.cuda.current_stream(stream.device).wait_stream(stream)

    def _require_all_captured_or_none(self, current: int) -> None:
        """Ranks outside a capture would run at once, and wait in vain for those inside it."""
        captured = [gpu for gpu in dict.fromkeys((current, *self._gpus)) if _is_captured(gpu)]
        if captured and (left_out := [gpu for gpu in self._gpus if gpu not in captured]):
            raise InvalidArgument(
                f"A CUDA graph is being captured on GPU {captured[0]}, but not on GPU "
                f"{left_out[0]}, whose ranks would run now and not in the replays. "
                "torch.cuda.graph() captures one GPU. Make every GPU's current stream one that "
                "has joined the capture (docs/real-node.md), or give each GPU a process."
            )

    def _fit_together(self, earlier: driver.Launcher | bool, later: driver.Launcher) -> bool:
        if isinstance(earlier, bool):
            return earlier
        return crowding.fit_together(
            earlier.footprint, later.footprint, self._ranks_per_gpu, self._multiprocessors
        )

    def _prepare(self, call: Call) -> list[tuple[driver.Launcher, int, list[int], bool]]:
        plan = call.plan
        batches: dict[object, list[int]] = {}
        for index in call.present:
            batches.setdefault(index if self._forked else self._indexes[index], []).append(index)
        sharers = plan.sharers
        # A successor that starts early must not take the place of a block that is being waited
        # for. It cannot if this launch holds all such blocks: they have started by then.
        alone = sharers == 1 and (not self._forked or self._ranks_per_gpu == 1)
        has_room = alone or 2 * plan.blocks <= self.resident_blocks(plan.variant, sharers)
        launches: list[tuple[driver.Launcher, int, list[int], bool]] = []
        for indexes in batches.values():
            gpu = self._indexes[indexes[0]]
            with torch.cuda.device(gpu):
                timeline = call.marks is not None
                owner = (self._identity, indexes[0]) if plan.variant.source.has_variables else None
                launcher = self._launcher(
                    plan.variant, gpu, plan.blocks, len(indexes), timeline, owner
                )
            launches.append((launcher, gpu, indexes, has_room))
        return launches

    def _launcher(
        self,
        variant: Variant,
        gpu: int,
        blocks: int,
        hosted: int,
        timeline: bool,
        owner: Hashable = None,
    ) -> driver.Launcher:
        nbytes = 8 * (13 + 3 * self._world_size + hosted * (6 + variant.argument_words))
        if nbytes > _MAX_PARAMETER_BYTES:
            raise ResourceExhausted(
                f"{variant.source.name}: the arguments of {hosted} ranks on one GPU take {nbytes} "
                f"bytes, and a launch holds {_MAX_PARAMETER_BYTES}. Use fewer ranks or tensors."
            )
        properties = self._gpus[gpu]
        architecture = 10 * properties.major + properties.minor
        cubin = build_cubin(variant, architecture, self._world_size, hosted, timeline)
        name, sizes = variant.source.name, ((variant.threads, 1, 1), (variant.cluster, 1, 1))
        shape = Shape((blocks, 1, hosted), *sizes, variant.shared_bytes, pdl=architecture >= 90)
        return driver.Launcher(driver.load_once(cubin, f"wb_{name}", gpu, owner), name, shape)
