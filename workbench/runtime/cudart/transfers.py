"""Copies and fills. Each is a launch in its stream, so the tracker sees its accesses.

They wait as little as NVIDIA's "API synchronization behavior" allows.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache

from workbench.runtime.cpu import native
from workbench.runtime.cpu.limits import Shape
from workbench.runtime.cpu.lines import SourceFiles
from workbench.runtime.cpu.program import Module, Program
from workbench.runtime.cudart.memory import Memory
from workbench.runtime.cudart.modules import Modules
from workbench.runtime.cudart.process import Int, Process, Refusal
from workbench.runtime.cudart.streams import Streams

_TO_DEVICE, _FROM_DEVICE, _DEFAULT = 1, 2, 4  # cudaMemcpyKind, whose first two are bits
_Rows = tuple[int, int]  # an address, and the bytes from one row to the next


@cache
def _program() -> Program:
    ptx = ".entry transfer() { call wb_transfer; }"
    return Module(ptx, SourceFiles(), transient=True).program("transfer")


class Transfers:
    def __init__(
        self, process: Process, streams: Streams, memory: Memory, modules: Modules
    ) -> None:
        self._process, self._streams = process, streams
        self._memory, self._modules = memory, modules

    def cudaMemcpy(self, to: int, source: int, nbytes: int, kind: Int) -> None:
        self._copy((to, 0), (source, 0), nbytes, 1, kind, None)

    def cudaMemcpyAsync(self, to: int, source: int, nbytes: int, kind: Int, stream: int) -> None:
        self._copy((to, 0), (source, 0), nbytes, 1, kind, stream)

    def cudaMemcpy2D(
        self, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: Int
    ) -> None:
        self._copy((to, to_pitch), (source, pitch), width, height, kind, None)

    def cudaMemcpy2DAsync(
        self,
        to: int,
        to_pitch: int,
        source: int,
        pitch: int,
        width: int,
        height: int,
        kind: Int,
        stream: int,
    ) -> None:
        self._copy((to, to_pitch), (source, pitch), width, height, kind, stream)

    def cudaMemcpyPeer(self, to: int, to_gpu: Int, source: int, gpu: Int, nbytes: int) -> None:
        """It comes between all earlier and all later work of the three GPUs."""
        process = self._process
        gpus = {process.device(to_gpu), process.device(gpu), process.thread.device}
        for each in gpus:
            self._streams.order_after(self._streams.find(0), self._streams.end_of_device(each))
        self.cudaMemcpyPeerAsync(to, to_gpu, source, gpu, nbytes, 0)
        for stream in process.emulation.streams:
            if stream.gpu in gpus:
                self._streams.order_after(stream, self._streams.end_of(0))

    def cudaMemcpyPeerAsync(
        self, to: int, to_gpu: Int, source: int, gpu: Int, nbytes: int, stream: int
    ) -> None:
        self._copy((to, 0), (source, 0), nbytes, 1, _TO_DEVICE | _FROM_DEVICE, stream)

    def cudaMemcpyToSymbol(self, symbol: int, source: int, nbytes: int, offset: int) -> None:
        self._copy(self._within(symbol, nbytes, offset), (source, 0), nbytes, 1, _DEFAULT, None)

    def cudaMemcpyToSymbolAsync(
        self, symbol: int, source: int, nbytes: int, offset: int, kind: Int, stream: int
    ) -> None:
        self._copy(self._within(symbol, nbytes, offset), (source, 0), nbytes, 1, _DEFAULT, stream)

    def cudaMemcpyFromSymbol(self, to: int, symbol: int, nbytes: int, offset: int) -> None:
        self._copy((to, 0), self._within(symbol, nbytes, offset), nbytes, 1, _DEFAULT, None)

    def cudaMemcpyFromSymbolAsync(
        self, to: int, symbol: int, nbytes: int, offset: int, kind: Int, stream: int
    ) -> None:
        self._copy((to, 0), self._within(symbol, nbytes, offset), nbytes, 1, _DEFAULT, stream)

    def cudaMemset(self, to: int, value: Int, nbytes: int) -> None:
        self.cudaMemsetAsync(to, value, nbytes, 0)
        if self._memory.owner_of(to) == native.HOST:
            self._streams.cudaStreamSynchronize(0)

    def cudaMemsetAsync(self, to: int, value: Int, nbytes: int, stream: int) -> None:
        self.cudaMemset2DAsync(to, 0, value, nbytes, 1, stream)

    def cudaMemset2D(self, to: int, pitch: int, value: Int, width: int, height: int) -> None:
        self.cudaMemset2DAsync(to, pitch, value, width, height, 0)

    def cudaMemset2DAsync(
        self, to: int, pitch: int, value: Int, width: int, height: int, stream: int
    ) -> None:
        self._queue((to, pitch), (0, 0), width, height, value & 0xFF, stream)

    def _within(self, symbol: int, nbytes: int, offset: int) -> _Rows:
        address, size = self._modules.variable(symbol)
        if offset + nbytes > size:
            raise Refusal("cudaErrorInvalidValue", f"the variable has {size} bytes")
        return address + offset, 0

    def _copy(
        self, to: _Rows, source: _Rows, width: int, height: int, kind: int, stream: int | None
    ) -> None:
        """Without a `stream`, it is the kind that may wait."""
        if not width * height:
            return
        if not to[0] or not source[0] or not 0 <= kind <= _DEFAULT:
            raise Refusal("cudaErrorInvalidValue")
        owners = [self._memory.owner_of(address) for address, _ in (to, source)]
        # What should be on a GPU is left to the bounds check, whose report says most.
        is_ordinary = [
            owner is None and not kind & bit
            for owner, bit in zip(owners, (_TO_DEVICE, _FROM_DEVICE), strict=True)
        ]
        staged, held = [], None
        if is_ordinary[0]:
            staged.append((to[0], to[1] * (height - 1) + width))
        if is_ordinary[1]:  # it is staged before the call returns, and arrives later
            if stream is None:
                self._streams.cudaStreamSynchronize(0)
            data = ctypes.string_at(source[0], source[1] * (height - 1) + width)
            held = ctypes.create_string_buffer(data)
            source = ctypes.addressof(held), source[1]
            staged.append((source[0], len(held)))
        self._queue(to, source, width, height, 0, stream or 0, staged, held)
        if is_ordinary[0] or (stream is None and native.HOST in owners):
            self._streams.cudaStreamSynchronize(stream or 0)

    def _queue(
        self,
        to: _Rows,
        source: _Rows,
        width: int,
        height: int,
        value: int,
        handle: int,
        staged: Sequence[tuple[int, int]] = (),
        held: object = None,
    ) -> None:
        if not width * height:
            return
        process, emulation = self._process, self._process.emulation
        stream, site, program = self._streams.find(handle), process.thread.site, _program()
        variables = emulation.variables(program.module, stream.gpu, program.entry)
        queued = process.queued(site.function, stream.gpu, program, variables, site)
        parameters = struct.pack("7Q", *to, *source, width, height, value)
        shape = Shape(grid=(1, 1, 1), block=(1, 1, 1))
        emulation.launch(
            queued, shape, parameters, stream, process.number, staged, held, kind=native.TRANSFER
        )
