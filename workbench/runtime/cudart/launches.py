"""Kernel launches, the attributes of kernels, and occupancy."""

import ctypes
import math

from workbench.runtime.cpu import limits
from workbench.runtime.cpu.limits import Shape
from workbench.runtime.cpu.names import function_name
from workbench.runtime.cpu.program import Program
from workbench.runtime.cudart.modules import Modules
from workbench.runtime.cudart.process import Int, Process, Refusal, put
from workbench.runtime.cudart.streams import Streams
from workbench.runtime.errors import Unimplemented

_DYNAMIC_SHARED, _CARVEOUT, _NON_PORTABLE_CLUSTER, _CLUSTER_POLICY = 8, 9, 14, 15
_WITHOUT_OPTING_IN = 48 << 10
_PORTABLE_CLUSTER = 8


class _Launch(ctypes.Structure):
    """kernels/cudart/stand_in.cpp."""

    _fields_ = (
        *((name, ctypes.c_uint32 * 3) for name in ("grid", "block", "cluster")),
        *((name, ctypes.c_uint32) for name in ("pdl", "cooperative", "lacking_attribute")),
        *((name, ctypes.c_uint64) for name in ("shared_bytes", "stream")),
    )

    def shape(self, program: Program) -> Shape:
        if self.lacking_attribute:
            raise Unimplemented(
                f"the launch attribute {self.lacking_attribute} of cudaLaunchAttributeID"
            )
        grid, block, cluster = ((*each,) for each in (self.grid, self.block, self.cluster))
        if not any(cluster):
            cluster = program.bounds.cluster or (1, 1, 1)
        pdl, cooperative = bool(self.pdl), bool(self.cooperative)
        return Shape(grid, block, cluster, self.shared_bytes, pdl, cooperative)


class Launches:
    def __init__(self, process: Process, streams: Streams, modules: Modules) -> None:
        self._process, self._streams, self._modules = process, streams, modules
        self._attributes: dict[tuple[int, int, int], int] = {}  # by device, kernel and attribute

    def cudaLaunchKernelExC(self, config: int, kernel: int, arguments: int) -> None:
        process, emulation = self._process, self._process.emulation
        wanted, program = _Launch.from_address(config), self._modules.kernel(kernel)
        name, gpu = function_name(program.entry), process.thread.device
        shape = wanted.shape(program)
        stream = self._streams.find(wanted.stream)
        if problem := self._problem(kernel, shape, stream.gpu):
            error, reason = problem
            refused = f"`{name}` was not launched at {process.thread.site.line.with_callers()}"
            process.refused_launch = Refusal(error, f"{refused}: {reason}")
            raise process.refused_launch
        parameters = bytearray()
        for index, (_, offset, nbytes) in enumerate(program.table.parameters):
            value = ctypes.c_uint64.from_address(arguments + 8 * index).value
            parameters += bytes(offset - len(parameters)) + ctypes.string_at(value, nbytes)
        queued = process.queued(name, gpu, program, self._modules.variables(program, gpu))
        process.launches[gpu] += 1
        others = (peer for peer in range(emulation.gpus) if peer != gpu and emulation.one_host)
        unreachable = sum(1 << peer for peer in others if (gpu, peer) not in process.peers)
        emulation.launch(
            queued, shape, bytes(parameters), stream, process.number, unreachable=unreachable
        )

    def cudaFuncSetAttribute(self, kernel: int, attribute: Int, value: Int) -> None:
        if attribute not in (_DYNAMIC_SHARED, _CARVEOUT, _NON_PORTABLE_CLUSTER, _CLUSTER_POLICY):
            raise Unimplemented(f"the attribute {attribute} of cudaFuncAttribute")
        if attribute == _DYNAMIC_SHARED:
            static = self._modules.kernel(kernel).static_shared_bytes
            if not 0 <= value <= limits.BLOCK_SHARED_BYTES - static:
                raise Refusal("cudaErrorInvalidValue", f"a block cannot have {value} shared bytes")
        self._attributes[self._process.thread.device, kernel, attribute] = value

    def cudaFuncSetCacheConfig(self) -> None:
        """It changes only how fast a kernel is."""

    def cudaFuncGetAttributes(self, static: int, threads: int, dynamic: int, kernel: int) -> None:
        program = self._modules.kernel(kernel)
        put(static, program.static_shared_bytes, ctypes.c_uint64)
        put(threads, program.bounds.most_threads)
        put(dynamic, self._most_dynamic_bytes(kernel))

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, count: int, kernel: int, threads: Int, shared_bytes: int
    ) -> None:
        put(count, self._stacked(kernel, threads, shared_bytes))

    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = (
        cudaOccupancyMaxActiveBlocksPerMultiprocessor
    )

    def cudaOccupancyMaxActiveClusters(self, count: int, kernel: int, config: int) -> None:
        shape = _Launch.from_address(config).shape(self._modules.kernel(kernel))
        blocks = limits.MULTIPROCESSORS * self._stacked(kernel, shape.threads, shape.shared_bytes)
        put(count, blocks // max(math.prod(shape.cluster), 1))

    def cudaOccupancyMaxPotentialClusterSize(self, size: int) -> None:
        put(size, _PORTABLE_CLUSTER)

    def _stacked(self, kernel: int, threads: int, shared_bytes: int) -> int:
        program = self._modules.kernel(kernel)
        if threads > program.bounds.most_threads or shared_bytes > self._most_dynamic_bytes(kernel):
            return 0
        return limits.stacked_blocks(threads, program.static_shared_bytes + shared_bytes)

    def _most_dynamic_bytes(self, kernel: int) -> int:
        usual = _WITHOUT_OPTING_IN - self._modules.kernel(kernel).static_shared_bytes
        return self._attributes.get((self._process.thread.device, kernel, _DYNAMIC_SHARED), usual)

    def _problem(self, kernel: int, shape: Shape, gpu_of_stream: int) -> tuple[str, str] | None:
        gpu = self._process.thread.device
        if gpu_of_stream != gpu:
            reason = f"its stream is of GPU {gpu_of_stream}, and GPU {gpu} is current"
            return "cudaErrorInvalidResourceHandle", reason
        if problem := shape.problem(self._modules.kernel(kernel).bounds):
            return "cudaErrorInvalidValue", problem
        if shape.shared_bytes > (most := self._most_dynamic_bytes(kernel)):
            return (
                "cudaErrorInvalidValue",
                f"on this GPU it may have {most} bytes of dynamic shared memory, "
                f"not {shape.shared_bytes}",
            )
        has_opted_in = self._attributes.get((gpu, kernel, _NON_PORTABLE_CLUSTER))
        if math.prod(shape.cluster) > _PORTABLE_CLUSTER and not has_opted_in:
            return "cudaErrorInvalidClusterSize", "a portable cluster has at most 8 blocks"
        resident = limits.MULTIPROCESSORS * self._stacked(kernel, shape.threads, shape.shared_bytes)
        if shape.cooperative and shape.blocks > resident:
            reason = f"{resident} blocks fit, not {shape.blocks}"
            return "cudaErrorCooperativeLaunchTooLarge", reason
        return None
