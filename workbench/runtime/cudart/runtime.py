"""Takes the calls of libraries that are linked against kernels/cudart/, and hands them on."""

import atexit
import ctypes
import inspect
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from workbench.runtime.cpu import limits, native
from workbench.runtime.cpu.emulation import Emulation
from workbench.runtime.cudart.devices import Devices
from workbench.runtime.cudart.launches import Launches
from workbench.runtime.cudart.memory import Memory
from workbench.runtime.cudart.modules import Modules
from workbench.runtime.cudart.process import Int, Process, Refusal, Site, count_threads
from workbench.runtime.cudart.streams import Streams
from workbench.runtime.cudart.transfers import Transfers
from workbench.runtime.errors import CompileError, KernelFault, Unimplemented

_UNLOADING, _NOT_SUPPORTED = 4, 801
_CALLERS = 8
_QUIET_SECONDS = 0.05  # a host that has made no call for so long may be polling
_QUERIES = ("cudaStreamQuery", "cudaEventQuery")
_RUNTIMES: WeakValueDictionary[int, "Runtime"] = WeakValueDictionary()
_NUMBERS, _LOADING = count(1), threading.Lock()
_Words = ctypes.POINTER(ctypes.c_uint64)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p, _Words, _Words)  # type: ignore[untyped-decorator]
def _handle(number: int, name: bytes, words: Any, callers: Any) -> int:
    if (runtime := _RUNTIMES.get(number)) is None:
        return _UNLOADING
    return runtime.handle(name.decode(), words, callers[:_CALLERS])


@cache
def _install_handler() -> None:
    handler = ctypes.c_void_p.in_dll(native.emulator(), "wb_cuda_handler")
    handler.value = ctypes.cast(_handle, ctypes.c_void_p).value
    atexit.register(setattr, handler, "value", None)  # destructors call when Python is gone


@cache
def _narrow_parameters(function: Callable[..., Any]) -> list[bool]:
    return [each.annotation is Int for each in inspect.signature(function).parameters.values()][1:]


class Runtime:
    """The CUDA runtime of one process. `error` is what ended it: a call that we lack, say."""

    def __init__(self, emulation: Emulation, number: int) -> None:
        self.process = process = Process(emulation, number)
        self.error: BaseException | None = None
        self.last_site: Site | None = None
        self.after_call: Callable[[], None] = lambda: None
        streams, modules = Streams(process), Modules(process)
        self._memory = memory = Memory(process, streams)
        parts = [Devices(process), streams, modules, memory, Launches(process, streams, modules)]
        parts.append(Transfers(process, streams, memory, modules))
        self._functions = {
            name: getattr(part, name)
            for part in parts
            for name in dir(part)
            if name.startswith("cuda")
        }
        self._files: dict[str, str] = {}
        self._number = next(_NUMBERS)
        _RUNTIMES[self._number] = self

    def load(self, file: str, built: Path) -> ctypes.CDLL:
        """`file` is a copy of `built`, or itself."""
        _install_handler()
        self._files[file] = str(built)
        with _LOADING:
            ctypes.c_int64.in_dll(native.emulator(), "wb_loading_process").value = self._number
            try:
                loaded = ctypes.CDLL(file)
            except OSError as error:
                cause = str(error).removeprefix(f"{file}: ")
                raise CompileError(f"It does not link: {cause}") from None
        self._raise_error()
        return loaded

    def handle(self, name: str, words: Any, callers: list[int]) -> int:
        process = self.process
        self.last_site = process.thread.site = site = Site(name, tuple(callers), self._files)
        if name not in _QUERIES:
            process.last_submission = time.monotonic()
        try:
            if (function := self._functions.get(name.lstrip("_"))) is None:
                raise Unimplemented(f"`{name}`")
            values = [
                ctypes.c_int32(words[index]).value if is_narrow else words[index]
                for index, is_narrow in enumerate(_narrow_parameters(function.__func__))
            ]
            with process.emulation.lock:
                return function(*values) or 0
        except Refusal as refusal:
            process.thread.last_error = refusal
            return refusal.code
        except Unimplemented as lacking:
            line = site.line
            self.error = self.error or Unimplemented(
                f"{line.with_callers()}: the stand-in CUDA runtime lacks {lacking}.\n"
                f"    {line.text}"
            )
        except BaseException as error:  # it cannot pass through the library's frames
            self.error = self.error or error
        finally:
            self.after_call()
        return _NOT_SUPPORTED

    @contextmanager
    def calling(
        self, call: int, tensors: Mapping[str, Tensor], multiprocessors: int
    ) -> Iterator[None]:
        """Around one rank's call of a launcher."""
        process = self.process
        process.call, process.multiprocessors = call, multiprocessors or limits.MULTIPROCESSORS
        process.thread.device, process.refused_launch = process.number, None
        for name, tensor in tensors.items():
            process.tensors.pop((name, id(tensor)), None)
            process.tensors[name, id(tensor)] = tensor
        try:
            with self.watching():
                yield
        finally:  # these say more than the launcher's complaint about them
            self._raise_error()
            if process.emulation.fault:
                raise process.emulation.fault
        if process.refused_launch:
            raise KernelFault(str(process.refused_launch))

    @contextmanager
    def watching(self, when_overdue: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Moves the GPUs while the host is quiet, since it may be polling pinned memory."""
        process, emulation, over = self.process, self.process.emulation, threading.Event()

        def watch() -> None:
            while not over.wait(1e-3 if self._memory.has_host_memory else _QUIET_SECONDS):
                is_quiet = time.monotonic() - process.last_submission > _QUIET_SECONDS
                if not (process.is_overdue or (is_quiet and self._memory.has_host_memory)):
                    continue
                with emulation.lock:
                    before = emulation.summary and emulation.summary["progress"]
                    emulation.move(patient=not process.is_overdue)
                    process.note_progress(before)
                    self.after_call()
                    if process.is_overdue:
                        when_overdue()

        watcher = threading.Thread(target=watch, daemon=True)
        process.last_submission = time.monotonic()
        watcher.start()
        process.own_threads = count_threads()
        try:
            yield
        finally:
            over.set()
            watcher.join()

    def _raise_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error
