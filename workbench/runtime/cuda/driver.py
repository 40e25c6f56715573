"""The few driver calls that cupy does not offer: cluster and PDL launches, and occupancy."""

import ctypes
import struct
import weakref
from collections.abc import Hashable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from cupy.cuda import Device, function
from torch import Tensor

from workbench.runtime.cuda.crowding import Footprint
from workbench.runtime.errors import InternalError, InvalidArgument
from workbench.runtime.jit.variant import Variant
from workbench.runtime.tensors import ceil_div

_ATTRIBUTE = driver.CUlaunchAttributeID
_FUNCTION = driver.CUfunction_attribute
_SUCCESS = driver.CUresult.CUDA_SUCCESS


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise InternalError(f"The CUDA driver said {result[0].name}.")
    return result[-1]


@cache
def load_function(cubin: Path, entry: str, device: int, owner: Hashable) -> tuple[Any, object]:
    """Each `owner` gets a module of its own, and so its own __device__ variables."""
    with Device(device):
        module = function.Module()
        module.load(cubin.read_bytes())
        handle = driver.CUfunction(module.get_function(entry).ptr)
        # A lazy load, at the first launch, could wait for a kernel that waits for this one.
        checked(driver.cuFuncLoad(handle))
    return handle, module


@cache
def _launch_kernel() -> int:
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx, ctypes.c_void_p).value or 0


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid_block_and_shared_bytes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Launcher:
    """A kernel loaded on the current device, with all of a launch but its stream and arguments."""

    def __init__(
        self,
        cubin: Path,
        variant: Variant,
        device: int,
        grid: tuple[int, int],
        hopper: bool,
        owner: Hashable = None,
    ) -> None:
        self._function = load_function(cubin, f"wb_{variant.source.name}", device, owner)[0]
        self._variant, self._cubin, self._device, self._blocks = variant, cubin, device, grid[0]
        most = self._attribute(_FUNCTION.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        if variant.threads > most:
            raise InvalidArgument(
                f"{variant.source.name} allows {most} threads in a block, not {variant.threads}."
            )
        dynamic = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if variant.shared_bytes > self._attribute(dynamic):
            status = driver.cuFuncSetAttribute(self._function, dynamic, variant.shared_bytes)[0]
            if status != _SUCCESS:
                raise InvalidArgument(f"A block cannot have {variant.shared_bytes} shared bytes.")

        attributes = []
        if variant.cluster > 1:
            cluster = driver.CUlaunchAttribute()
            cluster.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = cluster.value.clusterDim
            shape.x, shape.y, shape.z = variant.cluster, 1, 1
            attributes.append(cluster)
        self._attributes_without_pdl = len(attributes)
        if hopper:
            pdl = driver.CUlaunchAttribute()
            pdl.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            pdl.value.programmaticStreamSerializationAllowed = 1
            attributes.append(pdl)
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid[0], 1, grid[1]
        config.blockDimX, config.blockDimY, config.blockDimZ = variant.threads, 1, 1
        config.sharedMemBytes = variant.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        self._stream = -1
        self._pointers = (ctypes.c_char_p * 1)()

    @cached_property
    def footprint(self) -> Footprint:
        variant, sharing = self._variant, _FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        stacked = checked(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                self._function, variant.threads, variant.shared_bytes
            )
        )
        resident = stacked * torch.cuda.get_device_properties(self._device).multi_processor_count
        if variant.cluster > 1:
            clusters = checked(driver.cuOccupancyMaxActiveClusters(self._function, self._config))
            resident = clusters * variant.cluster
        shared_bytes = self._attribute(sharing) + variant.shared_bytes
        build = self._cubin, variant.threads
        return Footprint(build, self._blocks, int(stacked), int(resident), shared_bytes)

    def launch(self, stream: int, parameters: bytes) -> None:
        if stream != self._stream:
            self._stream, self._config.hStream = stream, driver.CUstream(stream)
        self._pointers[0] = parameters
        address = ctypes.addressof(self._pointers)
        checked(driver.cuLaunchKernelEx(self._config, self._function, address, 0))

    def prepared(self, stream: int, parameters: bytes) -> tuple[bytes, tuple[object, ...]]:
        """The launch as a `Shortcut` has it, and what that points to."""
        config = _LaunchConfig.from_buffer_copy(_LaunchConfig.from_address(self._config.getPtr()))
        config.stream = stream
        pointers = (ctypes.c_char_p * 1)(parameters)
        words = ctypes.addressof(config), int(self._function), ctypes.addressof(pointers), 0
        return struct.pack("5Q", _launch_kernel(), *words), (self, config, pointers)

    def launch_late(self, stream: int, parameters: bytes) -> None:
        """Without PDL: no block starts before the stream's earlier work has ended."""
        count, self._config.numAttrs = self._config.numAttrs, self._attributes_without_pdl
        try:
            self.launch(stream, parameters)
        finally:
            self._config.numAttrs = count

    def _attribute(self, which: Any) -> int:
        return int(checked(driver.cuFuncGetAttribute(which, self._function)))


def capture_of(stream: int) -> int:
    """Which graph `stream` is capturing, or 0."""
    result = driver.cuStreamGetCaptureInfo(stream)
    checked(result)
    active = result[1] == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return int(result[2]) if active else 0


def order_after(stream: int, earlier: int) -> None:
    """Make `stream` wait for what `earlier` holds now.

    No event can cross the edge of a graph. There the kernels themselves refuse to overlap.
    """
    if capture_of(stream) != capture_of(earlier):
        return
    event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(driver.cuEventRecord(event, earlier))
    checked(driver.cuStreamWaitEvent(stream, event, 0))
    checked(driver.cuEventDestroy(event))


def pin(memory: Tensor) -> None:
    """Let every GPU reach a CPU tensor at its own address, for as long as it lives."""
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    checked(driver.cuMemHostRegister(memory.data_ptr(), memory.nbytes, flags))
    weakref.finalize(memory.untyped_storage(), driver.cuMemHostUnregister, memory.data_ptr())


def host_numa_memory(nbytes: int, device: int) -> Tensor:
    """Host bytes beside a GPU, from the virtual memory calls: NCCL registers no other kind."""
    kinds = driver.CUmemLocationType
    numa_id = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
    node = max(checked(driver.cuDeviceGetAttribute(numa_id, device)), 0)
    wanted = driver.CUmemAllocationProp()
    wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type, wanted.location.id = kinds.CU_MEM_LOCATION_TYPE_HOST_NUMA, node
    wanted.requestedHandleTypes = (
        driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    )
    finest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    unit = checked(driver.cuMemGetAllocationGranularity(wanted, finest))
    size = ceil_div(nbytes, unit) * unit
    handle = checked(driver.cuMemCreate(size, wanted, 0))
    address = int(checked(driver.cuMemAddressReserve(size, unit, 0, 0)))
    checked(driver.cuMemMap(address, size, 0, handle, 0))
    checked(driver.cuMemRelease(handle))  # the mapping holds it now
    for kind, index in ((kinds.CU_MEM_LOCATION_TYPE_DEVICE, device), (wanted.location.type, node)):
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = kind, index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(driver.cuMemSetAccess(address, size, [access], 1))
    raw = (ctypes.c_uint8 * nbytes).from_address(address)
    weakref.finalize(raw, _unmap, address, size)
    return torch.frombuffer(raw, dtype=torch.uint8)


def _unmap(address: int, size: int) -> None:
    driver.cuMemUnmap(address, size)
    driver.cuMemAddressFree(address, size)
