"""The nccl transport's host side: a communicator, windows and a device communicator, by nccl4py."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from workbench.onesided.transport import Parts, Switches, Transport
from workbench.runtime.cuda import nccl_device
from workbench.runtime.errors import InternalError, ResourceExhausted, Unimplemented
from workbench.runtime.groups.group import Group
from workbench.runtime.jit import nvcc
from workbench.runtime.tensors import ceil_div

OLDEST_NCCL = (2, 32)  # the headers that kernels/device/gin.cuh is compiled against in the tests
_WINDOW_ALIGNMENT = 4096
# Where the GPU drives the card, a verb takes a slot of the queue for each GiB, and another for its
# signal. Its counter takes two in a second queue of the same depth, which is counted in 16 bits.
_SLOT_BYTES, _SLOTS_AN_ENTRY, _MAX_SLOTS = 1 << 30, 2, 1 << 15
_UPGRADE = "pip install -U nvidia-nccl-cu13 (or -cu12)"


def _lacking_software() -> list[str]:
    lacking, loaded = [], None
    try:
        versions = importlib.import_module("nccl.core").get_version()
    except (ImportError, AttributeError):
        lacking.append('nccl4py 0.7 or later (in the project\'s folder, pip install ".[gin]")')
    else:
        loaded = versions.libnccl and versions.libnccl.version
        if not loaded or loaded < versions.nccl_bindings:
            lacking.append(
                f"libnccl {versions.nccl_bindings} or later, not {loaded or 'none'} ({_UPGRADE})"
            )
    headers = nccl_device.find_nccl_headers()
    version = nccl_device.nccl_version(headers) if headers else ()
    if version < OLDEST_NCCL:
        oldest = ".".join(map(str, OLDEST_NCCL))
        lacking.append(f"the headers of NCCL {oldest} or later ({_UPGRADE}, or set NCCL_HOME)")
    elif loaded and loaded.release[:2] != version[:2]:
        lacking.append(f"the headers of the loaded NCCL {loaded}, not those in {headers}")
    if nvcc.find_nvcc() is None:
        lacking.append("nvcc (install the CUDA toolkit, or set CUDA_HOME)")
    return lacking


def _lacking_ranks(group: Group) -> list[str]:
    world, lacking = group.world, []
    if world.topology != "multi-gpu":
        lacking.append(f"a GPU for each rank, not {world.topology}")
    if len(group.devices) > 1:
        lacking.append("a process for each rank (torchrun, and World.from_process_group())")
    if group.size != world.size:
        lacking.append("a group of all ranks")
    return lacking


def _require_everywhere(group: Group, lacking: list[str]) -> None:
    """All processes give up together, or the others would wait inside NCCL."""
    everywhere = group.world.rendezvous("NCCL GIN", lacking)
    if needs := list(dict.fromkeys(need for each in everywhere for need in each)):
        raise Unimplemented(
            f"NCCL GIN cannot run here. It needs {'; '.join(needs)}. "
            'The transports "direct" and "proxy" need none of these.'
        )


@contextmanager
def _typed_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ not in ("NCCLError", "NcclInvalid"):
            raise
        raise InternalError(f"NCCL failed {doing}: {error} (NCCL_DEBUG=INFO says more).") from error


class Gin(Transport):
    def __init__(self, group: Group, switches: Switches) -> None:
        self._group, self._switches, self._device = group, switches, group.devices[0]
        self._memory: list[Tensor] = []
        if switches.skip_credit_check and _SLOTS_AN_ENTRY * switches.entries > _MAX_SLOTS:
            raise ResourceExhausted(
                f"NCCL's queue holds {_MAX_SLOTS // _SLOTS_AN_ENTRY} entries, not "
                f"{switches.entries}. Use more rings, or check credits."
            )
        world = group.world
        with world.processes.starting():
            _require_everywhere(group, _lacking_ranks(group) + _lacking_software())
            self._nccl = nccl = importlib.import_module("nccl.core")
            rank = group.local_ranks[0]
            with _typed_errors("to make a communicator"):
                own = nccl.get_unique_id().as_bytes.hex() if rank == 0 else None
                first = world.rendezvous("NCCL's id", own)[0]
                name = nccl.UniqueId.from_bytes(bytes.fromhex(first))
                self._comm = nccl.Communicator.init(group.size, rank, name)
            try:
                _require_everywhere(group, self._lacking_network())
                self._dev_comm, self._copy = self._connect()
            except BaseException:
                self._comm.abort()
                raise
        words = switches.state_words(group.size)
        taken = torch.zeros(words, dtype=torch.int64, device=self._device)
        self.state, self.far = Parts([taken], [0] * world.size), [self._copy.data_ptr()]

    def allocate(self, nbytes: int, on_host: bool) -> Parts:
        if self._switches.skip_credit_check and nbytes > _SLOT_BYTES:
            raise ResourceExhausted(
                f"With skip_credit_check, a window on NCCL has at most {_SLOT_BYTES} bytes, not "
                f"{nbytes}: a larger put would take more than one entry. Check credits."
            )
        nbytes = ceil_div(max(nbytes, 1), _WINDOW_ALIGNMENT) * _WINDOW_ALIGNMENT
        world = self._group.world
        world.rendezvous(f"registering {nbytes} bytes with NCCL")
        with _typed_errors("to register a window"):
            if on_host:
                memory, registered = self._on_host(nbytes)
            else:
                memory = self._nccl.torch.empty(nbytes, dtype=torch.uint8, device=self._device)
                registered = memory
            self._memory.append(memory)
            memory.zero_()
            world.backend.synchronize()
            window = self._comm.register_window(registered, self._nccl.WindowFlag.GIN_ONLY)
        _require_everywhere(self._group, [] if window.handle else ["a driver that allows windows"])
        return Parts([memory], [window.handle] * world.size)

    @contextmanager
    def resting(self) -> Iterator[None]:
        yield
        # NCCL keeps the signals and counters, and only a new device communicator clears them.
        with _typed_errors("to close a device communicator"):
            self._dev_comm.close()
        self._dev_comm, fresh = self._connect()
        self._copy.copy_(fresh)
        self.state.local[0].zero_()

    def close(self) -> None:
        # A peer that has failed may never come to the orderly ending.
        (self._comm.abort if self._group.world.has_failed else self._comm.destroy)()
        self._memory.clear()

    def _lacking_network(self) -> list[str]:
        if not self._comm.device_api_support:
            return ["a driver and GPUs that support NCCL's device API"]
        if self._comm.gin_type == self._nccl.NcclGinType.NONE:
            return ["an RDMA card that reaches every rank, with GPUDirect RDMA or GDRCopy"]
        return []

    def _connect(self) -> tuple[Any, Tensor]:
        """A device communicator, and a copy of its struct for kernels."""
        nccl, switches = self._nccl, self._switches
        requirements = nccl.NCCLDevCommRequirements(
            gin_connection_type=nccl.NcclGinConnectionType.FULL,
            gin_context_count=switches.rings,
            gin_queue_depth=min(_SLOTS_AN_ENTRY * switches.entries, _MAX_SLOTS),
            gin_signal_count=switches.signals * self._group.size,
            gin_counter_count=switches.counters,
            gin_strong_signals_required=True,
            gin_va_signals_required=False,
        )
        with _typed_errors("to make a device communicator"):
            resource = self._comm.create_dev_comm(requirements)
        if (granted := resource.dev_comm.gin_context_count) < switches.rings:  # ours was a hint
            raise ResourceExhausted(f"NCCL gave {granted} contexts for {switches.rings} rings.")
        struct = bytearray(memoryview(resource.dev_comm))
        return resource, torch.frombuffer(struct, dtype=torch.uint8).to(self._device)

    def _on_host(self, nbytes: int) -> tuple[Tensor, Any]:
        """The memory as a CPU tensor, and as the device array that nccl4py insists on."""
        import cupy

        from workbench.runtime.cuda import driver

        gpu = self._device.index or 0
        memory = driver.host_numa_memory(nbytes, gpu)
        unowned = cupy.cuda.UnownedMemory(memory.data_ptr(), nbytes, memory, gpu)
        return memory, cupy.ndarray((nbytes,), "uint8", cupy.cuda.MemoryPointer(unowned, 0))
