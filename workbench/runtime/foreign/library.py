"""Users' CUDA files with their own launchers, on either backend."""

import ctypes
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from workbench.runtime.cpu.backend import CpuBackend
from workbench.runtime.cpu.names import function_name
from workbench.runtime.errors import CompileError, InvalidArgument, KernelFault
from workbench.runtime.files import read_text
from workbench.runtime.foreign import arguments
from workbench.runtime.foreign.declarations import Declared, Definition, definitions
from workbench.runtime.foreign.linking import Build, Paths, symbols
from workbench.runtime.foreign.share import Share, require_room
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.groups.state import WorldState
from workbench.runtime.tensors import require_integer

_MOST_BYTES_BY_VALUE = 1024  # kernels/cudart/guard.cpp hands on twice that
_NUMBERS = {
    r"float": ctypes.c_float,
    r"double": ctypes.c_double,
    r"bool": ctypes.c_bool,
    r"(unsigned )?long( long)?( int)?|u?int(64|ptr)_t|s?size_t|ptrdiff_t": ctypes.c_int64,
    r"unsigned|(unsigned )?(int|short|char)|u?int\d+_t|cudaError_t": ctypes.c_int32,
}


class Library:
    """CUDA files with host code, which nvcc builds for the backend that they are called on.

    `library.name(world, *arguments)` calls the function `name` once for each local rank, and
    returns what each call returned. A `cudaStream_t` parameter gets the rank's stream, and is left
    out. A list has a value for each rank, and a tensor stands for its address. A struct is a ctypes
    value.

    Each rank loads a copy of its own, as a process would. With `multiprocessors`, it is told that a
    GPU has that many. Where ranks share a GPU, a grid that cannot be resident beside its peers' is
    refused, unless `waits` is False.
    """

    def __init__(
        self,
        sources: Paths,
        *,
        include: Paths = (),
        defines: Mapping[str, Any] | None = None,
        flags: Sequence[str] = (),
        multiprocessors: int | None = None,
        waits: bool = True,
    ) -> None:
        self._build = Build.of(sources, include, defines, flags)
        self._texts = [read_text(each, 16 << 20) for each in self._build.sources]
        self._multiprocessors = 0
        if multiprocessors is not None:
            self._multiprocessors = require_integer("multiprocessors", multiprocessors, 1)
        self._waits = waits
        self._built = cache(self._build.library)
        self._copies: WeakKeyDictionary[WorldState, list[ctypes.CDLL]] = WeakKeyDictionary()

    def __getattr__(self, name: str) -> "Launcher":
        found = [] if name.startswith("_") else definitions(self._texts, name)
        found = [each for each in found if not re.search("__global__|__device__", each.head)]
        if not found:
            raise AttributeError(f"The sources of {self} define no host function `{name}`.")
        if len(found) > 1 or re.search(r"\b(template|static|inline)\b", found[0].head):
            raise InvalidArgument(
                f"`{name}` is a template, static, inline or overloaded, so it has no one symbol. "
                "Add a plain function that calls it."
            )
        return vars(self).setdefault(name, Launcher(self, name, found[0]))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<Library {', '.join(each.name for each in self._build.sources)}>"


def is_compiled(library: Library, architecture: int) -> bool:
    return library._build.is_compiled(architecture)


def build(library: Library, architecture: int | None) -> Path:
    return library._built(architecture)


@contextmanager
def private_copy(built: Path) -> Iterator[str]:
    """A file that can be loaded beside others like it, with static variables of its own."""
    with tempfile.TemporaryDirectory() as folder:
        yield str(shutil.copy(built, folder))


def load_on_gpu(file: str, multiprocessors: int) -> tuple[ctypes.CDLL, Share]:
    try:
        loaded = ctypes.CDLL(file)
    except OSError as error:
        raise CompileError(f"The library does not load: {error}") from None
    share = Share.in_dll(loaded, "wb_share")
    share.multiprocessors = multiprocessors
    return loaded, share


def architecture_of(device: torch.device) -> int | None:
    if device.type == "cpu":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@dataclass(frozen=True, repr=False, eq=False)
class Launcher:
    """A host function of a library."""

    library: Library
    name: str
    definition: Definition

    @property
    def parameters(self) -> list[Declared]:
        return [each for each in self.definition.parameters if not _is_stream(each)]

    def __call__(self, group: Group, /, *positional: Any, **named: Any) -> list[Any]:
        world = require_group(group).world
        rows = arguments.by_rank(group, self.name, self.parameters, positional, named)
        values = [
            {each.name: _c_value(each, row[each.name]) for each in self.parameters} for row in rows
        ]
        if sum(ctypes.sizeof(each) for each in values[0].values()) > _MOST_BYTES_BY_VALUE:
            raise InvalidArgument(
                f"{self.name} takes over {_MOST_BYTES_BY_VALUE} bytes by value; use a reference."
            )
        copies, symbol = self._loaded(world), self._symbol(world)
        calls = [partial(self._call, symbol, *each) for each in zip(copies, values, strict=True)]
        if not isinstance(world.backend, CpuBackend):
            return self._on_gpus(world, calls)
        with world.deferred():
            results = []
            for rank, call, row in zip(world.ranks_here, calls, rows, strict=True):
                runtime = _runtime_of(world.backend, rank)
                share, tensors = self.library._multiprocessors, arguments.tensors_in(row)
                with runtime.calling(world.backend.calls, tensors, share):
                    results.append(call(rank, 0))
            world.backend.calls += 1
        return results

    def _on_gpus(self, world: WorldState, calls: Sequence[Callable[[int, int], Any]]) -> list[Any]:
        sharers = max(map(world.devices.count, world.devices)) if self.library._waits else 0
        results = []
        with world.rank_streams():
            for index, (call, copy) in enumerate(zip(calls, self._loaded(world), strict=True)):
                share = Share.in_dll(copy, "wb_share")
                share.sharers, share.blocks = sharers, 0
                stream = world.backend.stream_of(index).cuda_stream
                with torch.cuda.device(world.devices[index]):
                    results.append(call(world.ranks_here[index], stream))
                require_room(self.name, share.blocks, sharers, share.resident_blocks)
        world.backend.note_foreign_launches(False)
        return results

    def _loaded(self, world: WorldState) -> list[ctypes.CDLL]:
        library = self.library
        if world not in library._copies:
            copies = []
            for rank, device in zip(world.ranks_here, world.devices, strict=True):
                with world.processes.busy():
                    built = build(library, architecture_of(device))
                with private_copy(built) as file:
                    if isinstance(world.backend, CpuBackend):
                        copies.append(_runtime_of(world.backend, rank).load(file, built))
                        continue
                    copies.append(load_on_gpu(file, library._multiprocessors)[0])
                with torch.cuda.device(device):
                    copies[-1].wb_load_kernels()
            library._copies[world] = copies
        return library._copies[world]

    def _symbol(self, world: WorldState) -> str:
        found = _functions(build(self.library, architecture_of(world.devices[0]))).get(self.name)
        if found is None:
            raise InvalidArgument(
                f"{self.library} was built without `{self.name}`. Is it in an anonymous namespace "
                "or a class, or left out by a macro?"
            )
        return found

    def _call(
        self, symbol: str, copy: ctypes.CDLL, values: dict[str, Any], rank: int, stream: int
    ) -> Any:
        ordered = [
            ctypes.c_void_p(stream) if _is_stream(each) else values[each.name]
            for each in self.definition.parameters
        ]
        returned = Declared("", self.definition.head.removeprefix("extern").strip())
        result_type = ctypes.c_uint64 if returned.depth else _number_type(returned.type)
        if returned.type != "void" and result_type in (None, ctypes.c_float, ctypes.c_double):
            raise InvalidArgument(
                f"{self.name} returns `{returned}`; we take void, an integer or a pointer."
            )
        address = ctypes.cast(copy[symbol], ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(copy, "wb_launcher").value = address
        guard = ctypes.c_void_p.in_dll(copy, "wb_guard").value or 0
        result = ctypes.CFUNCTYPE(result_type, *map(type, ordered))(guard)(*ordered)
        if complaint := ctypes.c_char_p.in_dll(copy, "wb_complaint").value:
            raise KernelFault(f"{self.name} on rank {rank} {complaint.decode(errors='replace')}")
        if returned.type == "cudaError_t" and result:
            from workbench.runtime.cudart.devices import error_name

            raise KernelFault(f"{self.name} on rank {rank} returned {error_name(result)}.")
        return result

    def __repr__(self) -> str:
        return f"<Launcher {self.name}({', '.join(map(str, self.parameters))})>"


@cache
def _functions(built: Path) -> dict[str, str]:
    """The symbol of each exported function, by its plain name."""
    exported = symbols("--dynamic", "--defined-only", built)
    return {function_name(name): name for name, kind in exported if kind == "T"}


def _runtime_of(backend: CpuBackend, rank: int) -> Any:
    from workbench.runtime.cudart.runtime import Runtime  # it loads cuda-bindings

    if rank not in backend.cuda_runtimes:
        backend.cuda_runtimes[rank] = Runtime(backend.emulation, rank)
    return backend.cuda_runtimes[rank]


def _is_stream(parameter: Declared) -> bool:
    return parameter.type in ("cudaStream_t", "CUstream") and not parameter.depth


def _number_type(name: str) -> Any:
    return next((kind for names, kind in _NUMBERS.items() if re.fullmatch(names, name)), None)


def _c_value(parameter: Declared, value: Any) -> Any:
    if isinstance(value, np.void | np.ndarray) and parameter.depth:
        value = (ctypes.c_char * value.nbytes).from_buffer_copy(value.tobytes())
    if isinstance(value, arguments.C_VALUES):
        is_pointer = isinstance(value, ctypes.c_void_p | ctypes.c_char_p)
        return ctypes.pointer(value) if parameter.depth and not is_pointer else value
    is_address = value is None or isinstance(value, Tensor | int)
    kind = ctypes.c_void_p if parameter.depth and is_address else _number_type(parameter.type)
    if kind is None or (parameter.depth and (not is_address or "&" in parameter.text)):
        raise InvalidArgument(
            f"`{parameter}` cannot take {arguments.shown(value)}. Pass a ctypes value of its type."
        )
    letter = "f" if kind in (ctypes.c_float, ctypes.c_double) else "u"
    return kind.from_buffer_copy(arguments.packed(parameter, letter, ctypes.sizeof(kind), value))
