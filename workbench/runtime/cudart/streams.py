"""Streams and events. The emulation keeps their order, with the default stream's rules."""

import ctypes
import math
from itertools import count

from workbench.runtime.cpu.emulation import Point, Stream, latest
from workbench.runtime.cudart.process import Int, Process, Refusal, put

_DEFAULT, _LEGACY, _PER_THREAD = range(3)
_NON_BLOCKING = 1
_NOT_READY = 600  # an answer, which is not kept as an error


class Streams:
    def __init__(self, process: Process) -> None:
        self._process, self._emulation = process, process.emulation
        self._streams: dict[int, Stream] = {}
        self._events: dict[int, Point] = {}
        self._handles = count(0x1000, 0x10)

    def find(self, handle: int) -> Stream:
        thread = self._process.thread
        if handle in (_DEFAULT, _LEGACY):
            return self._emulation.streams[thread.device]
        if handle == _PER_THREAD:
            if thread.device not in thread.streams:
                thread.streams[thread.device] = self._new(blocking=True)
            return thread.streams[thread.device]
        if handle not in self._streams:
            raise Refusal("cudaErrorInvalidResourceHandle", "there is no such stream")
        return self._streams[handle]

    def end_of(self, handle: int) -> Point:
        return self._emulation.end_of(self.find(handle), self._process.number)

    def end_of_device(self, device: int) -> Point:
        emulation, number = self._emulation, self._process.number
        own = (each for each in emulation.streams if (each.gpu, each.process) == (device, number))
        return latest(*(emulation.end_of(each, number) for each in own))

    def order_after(self, stream: Stream, point: Point) -> None:
        stream.awaited = latest(stream.awaited, point)

    def cudaStreamCreate(self, handle: int) -> None:
        self.cudaStreamCreateWithFlags(handle, Int(0))

    def cudaStreamCreateWithFlags(self, handle: int, flags: Int) -> None:
        put(handle, number := next(self._handles), ctypes.c_uint64)
        self._streams[number] = self._new(blocking=not flags & _NON_BLOCKING)

    cudaStreamCreateWithPriority = cudaStreamCreateWithFlags

    def cudaDeviceGetStreamPriorityRange(self, least: int, greatest: int) -> None:
        for address, priority in ((least, 0), (greatest, -5)):
            if address:
                put(address, priority)

    def cudaStreamDestroy(self, handle: int) -> None:
        self.find(handle)
        self._streams.pop(handle, None)

    def cudaStreamIsCapturing(self, handle: int, status: int) -> None:
        put(status, 0)

    def cudaStreamSynchronize(self, handle: int) -> None:
        self._process.wait(self.end_of(handle))

    def cudaStreamQuery(self, handle: int) -> int:
        return 0 if self._process.reached(self.end_of(handle), patient=True) else _NOT_READY

    def cudaDeviceSynchronize(self) -> None:
        self._process.wait(self.end_of_device(self._process.thread.device))

    cudaDeviceReset = cudaDeviceSynchronize

    def cudaEventCreate(self, handle: int) -> None:
        put(handle, number := next(self._handles), ctypes.c_uint64)
        self._events[number] = {}

    cudaEventCreateWithFlags = cudaEventCreate

    def cudaEventDestroy(self, event: int) -> None:
        self._event(event)
        del self._events[event]

    def cudaEventRecord(self, event: int, stream: int) -> None:
        self._event(event)
        self._events[event] = self.end_of(stream)

    cudaEventRecordWithFlags = cudaEventRecord

    def cudaStreamWaitEvent(self, handle: int, event: int) -> None:
        self.order_after(self.find(handle), self._event(event))

    def cudaEventSynchronize(self, event: int) -> None:
        self._process.wait(self._event(event))

    def cudaEventQuery(self, event: int) -> int:
        return 0 if self._process.reached(self._event(event), patient=True) else _NOT_READY

    def cudaEventElapsedTime(self, milliseconds: int) -> None:
        put(milliseconds, math.nan, ctypes.c_float)  # the emulator times nothing

    cudaEventElapsedTime_v2 = cudaEventElapsedTime

    def _new(self, blocking: bool) -> Stream:
        process = self._process
        return self._emulation.new_stream(process.thread.device, process.number, blocking)

    def _event(self, handle: int) -> Point:
        if handle not in self._events:
            raise Refusal("cudaErrorInvalidResourceHandle", "there is no such event")
        return self._events[handle]
