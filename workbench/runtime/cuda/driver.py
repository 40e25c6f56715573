"""The few driver calls that cupy does not offer: cluster and PDL launches, and occupancy."""

import ctypes
import math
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

from workbench.runtime.cpu.limits import Shape
from workbench.runtime.cuda.crowding import Footprint
from workbench.runtime.errors import CompileError, InternalError, InvalidArgument
from workbench.runtime.tensors import ceil_div

_ATTRIBUTE = driver.CUlaunchAttributeID
_FUNCTION = driver.CUfunction_attribute
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_REFUSALS = ("INVALID_VALUE", "OUT_OF_RESOURCES", "TOO_LARGE", "INVALID_CLUSTER_SIZE")
_MODULES: list[object] = []  # never unloaded, since that waits for the device


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise InternalError(f"The CUDA driver said {result[0].name}.")
    return result[-1]


def load(image: bytes, entry: str, device: int) -> Any:
    """A kernel of a cubin or of PTX, in a new module, and so with its own __device__ variables."""
    with Device(device):
        _MODULES.append(module := function.Module())
        try:
            module.load(image)
        except RuntimeError as error:
            raise CompileError(f"The driver does not load {entry}: {error}.") from None
        handle = driver.CUfunction(module.get_function(entry).ptr)
        # A lazy load, at the first launch, could wait for a kernel that waits for this one.
        checked(driver.cuFuncLoad(handle))
    return handle


@cache
def load_once(cubin: Path, entry: str, device: int, owner: Hashable = None) -> Any:
    """Each `owner` gets a module of its own."""
    return load(cubin.read_bytes(), entry, device)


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
    """A loaded kernel with all of a launch but its stream and its `arguments` values.

    Its device must be the current one whenever it is used.
    """

    def __init__(self, kernel: Any, name: str, shape: Shape, arguments: int = 1) -> None:
        self._function, self._name, self._shape = kernel, name, shape
        most = self._attribute(_FUNCTION.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        if shape.threads > most:
            raise InvalidArgument(f"{name} allows {most} threads in a block, not {shape.threads}.")
        dynamic = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shape.shared_bytes > self._attribute(dynamic):
            status = driver.cuFuncSetAttribute(kernel, dynamic, shape.shared_bytes)[0]
            if status != _SUCCESS:
                raise InvalidArgument(f"A block cannot have {shape.shared_bytes} shared bytes.")
        self._cluster = math.prod(shape.cluster)
        if self._cluster > 8:
            allowed = _FUNCTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            self._accepted(driver.cuFuncSetAttribute(kernel, allowed, 1))

        cooperative, cluster, pdl = (driver.CUlaunchAttribute() for _ in range(3))
        cooperative.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cluster.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        pdl.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        cooperative.value.cooperative = pdl.value.programmaticStreamSerializationAllowed = 1
        size = cluster.value.clusterDim
        size.x, size.y, size.z = shape.cluster
        attributes = [cooperative] * shape.cooperative + [cluster] * (self._cluster > 1)
        attributes += [pdl] * shape.pdl  # last, for launch_late to leave out
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = shape.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = shape.block
        config.sharedMemBytes = shape.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        self._stream = -1
        self._pointers = (ctypes.c_char_p * arguments)()

    @cached_property
    def footprint(self) -> Footprint:
        kernel, shape = self._function, self._shape
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        stacked = self._accepted(occupancy(kernel, shape.threads, shape.shared_bytes))
        resident = stacked * torch.cuda.get_device_properties(None).multi_processor_count
        if self._cluster > 1:
            clusters = self._accepted(driver.cuOccupancyMaxActiveClusters(kernel, self._config))
            resident = clusters * self._cluster
        static = self._attribute(_FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        build = int(kernel), shape.threads
        return Footprint(build, shape.grid[0], stacked, resident, static + shape.shared_bytes)

    def launch(self, stream: int, *values: bytes) -> None:
        if stream != self._stream:
            self._stream, self._config.hStream = stream, driver.CUstream(stream)
        self._pointers[:] = list(values)
        address = ctypes.addressof(self._pointers)
        self._accepted(driver.cuLaunchKernelEx(self._config, self._function, address, 0))

    def prepared(self, stream: int, parameters: bytes) -> tuple[bytes, tuple[object, ...]]:
        """The launch as a `Shortcut` has it, and what that points to."""
        config = _LaunchConfig.from_buffer_copy(_LaunchConfig.from_address(self._config.getPtr()))
        config.stream = stream
        pointers = (ctypes.c_char_p * 1)(parameters)
        words = ctypes.addressof(config), int(self._function), ctypes.addressof(pointers), 0
        return struct.pack("5Q", _launch_kernel(), *words), (self, config, pointers)

    def launch_late(self, stream: int, parameters: bytes) -> None:
        """Without PDL: no block starts before the stream's earlier work has ended."""
        count = self._config.numAttrs
        self._config.numAttrs = count - self._shape.pdl
        try:
            self.launch(stream, parameters)
        finally:
            self._config.numAttrs = count

    def _accepted(self, result: tuple[Any, ...]) -> Any:
        if result[0] != _SUCCESS and result[0].name.endswith(_REFUSALS):
            raise InvalidArgument(f"The GPU refuses this launch of {self._name}: {result[0].name}.")
        return checked(result)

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
