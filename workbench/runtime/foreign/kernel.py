"""A kernel that knows nothing of `wb::Comm`. Each rank gets a launch of its own."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.runtime.cpu import limits
from workbench.runtime.cpu.backend import CpuBackend
from workbench.runtime.cpu.limits import Dimensions, Shape
from workbench.runtime.cpu.symbols import QueuedForeign
from workbench.runtime.errors import CompileError, InvalidArgument, ResourceExhausted
from workbench.runtime.foreign import arguments, compiled, triton
from workbench.runtime.foreign.compiled import EMULATED, Compiled
from workbench.runtime.foreign.declarations import Declared
from workbench.runtime.foreign.library import architecture_of
from workbench.runtime.foreign.linking import macro_options, paths_of
from workbench.runtime.foreign.share import require_room
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.groups.state import WorldState
from workbench.runtime.jit.source import Source, is_ptx, only_code, plain_text
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import require_integer

_OPTIONS = {
    "blocks": 1,
    "threads": None,
    "cluster": None,
    "shared_bytes": 0,
    "workspace": None,
    "defines": None,
    "pdl": False,
    "cooperative": False,
    "waits": True,
}


class _Launch(NamedTuple):
    kernel: Compiled
    shape: Shape
    values: list[bytes]
    tensors: dict[str, Tensor]


class ForeignKernel(Kernel):
    """What `Kernel` gives for plain CUDA, PTX and Triton."""

    def __init__(
        self,
        source: Any,
        *,
        name: str | None = None,
        include: Any = (),
        file: str = "kernel.cu",
        first_line: int = 1,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - _OPTIONS.keys():
            raise TypeError(f"Kernel has no option {min(unknown)!r}.")
        self._options = _OPTIONS | options
        self._function = source if triton.is_triton(source) else None
        if self._function:
            triton.require_jit_function(source)
            source, name = source.src, source.__name__
        self._text, self._chosen, self._first_line = plain_text(source), name, first_line
        self._file = re.sub(
            r'["\\\s:/]', "_", "kernel.ptx" if file == "kernel.cu" and is_ptx(source) else file
        )
        self._folders = [f"-I{each}" for each in paths_of("include", include, folders=True)]
        self._builds: dict[object, Compiled] = {}

    @property
    def name(self) -> str:
        found = re.search(
            r"\.entry\s+([\w$]+)|__global__[^;{]*?\b(?!__\w+__)(\w+)\s*\(", only_code(self._text)
        )
        written = self._chosen or (found and (found[1] or found[2])) or "kernel"
        return written.partition("<")[0].rpartition(":")[2].strip()

    @property
    def source(self) -> str:
        return self._text

    @property
    def original(self) -> None:
        return None

    @property
    def parsed(self) -> Source:  # type: ignore[override]
        raise InvalidArgument(
            f"{self.name} is not written in the workbench's verbs, as this needs."
        )

    @property
    def parameters(self) -> Sequence[Declared]:  # type: ignore[override]
        """Those that a call has to pass."""
        if not self._function:
            return self._compiled(self._options["defines"], EMULATED).parameters
        given = triton.defaults(self._function) | dict(self._options["defines"] or {})
        return [Declared(name, "") for name in self._function.arg_names if name not in given]

    def replace(self, old: str, new: str, *, file: str | None = None) -> Kernel:
        if self._function or file not in (None, self._file):
            raise InvalidArgument(f"Only the CUDA or PTX text of {self.name} itself can be edited.")
        if (count := self._text.count(old)) != 1:
            raise InvalidArgument(f"{old!r} must occur once in {self._file}, not {count} times.")
        result = copy.copy(self)
        result._text, result._builds = self._text.replace(old, new), {}
        return result

    def compile(self) -> None:
        """Triton compiles at the first launch, when it knows the arguments' types."""
        if not self._function:
            self._compiled(self._options["defines"], EMULATED)

    def __call__(self, group: Group, /, *positional: Any, **named: Any) -> None:
        world = require_group(group).world
        options = self._options | {name: named.pop(name) for name in _OPTIONS if name in named}
        macro_options(None if self._function else options["defines"])
        defines = {**(self._options["defines"] or {}), **(options["defines"] or {})}
        architecture = architecture_of(world.devices[0]) or EMULATED
        with world.processes.busy():
            if self._function:
                parameters = [Declared(name, "") for name in self._function.arg_names]
                left = {each.name for each in parameters[len(positional) :]}
                defaults = {k: v for k, v in triton.defaults(self._function).items() if k in left}
                rows = arguments.by_rank(
                    group, self.name, parameters, positional, defaults | defines | named
                )
                launches = [self._triton_launch(row, options, architecture) for row in rows]
            else:
                kernel = self._compiled(defines, architecture)
                rows = arguments.by_rank(group, self.name, kernel.parameters, positional, named)
                launches = [
                    self._launch(
                        kernel, [(each, row[each.name]) for each in kernel.parameters], row, options
                    )
                    for row in rows
                ]
        if isinstance(world.backend, CpuBackend):
            self._emulate(world, world.backend, launches)
        else:
            self._run_on_gpus(world, launches, options["waits"])

    def _compiled(self, defines: Any, architecture: int) -> Compiled:
        options = (*self._folders, *macro_options(defines))
        if (key := (options, architecture)) not in self._builds:
            about = self._text, self._chosen, self._file, self._first_line
            self._builds[key] = (
                compiled.from_ptx(*about)
                if is_ptx(self._text)
                else compiled.from_cuda(*about, options, architecture)
            )
        return self._builds[key]

    def _triton_launch(
        self, row: dict[str, Any], options: dict[str, Any], architecture: int
    ) -> _Launch:
        threads = options["threads"] or 128
        if threads not in (32, 64, 128, 256, 512, 1024):
            raise InvalidArgument(f"threads must be 32 times Triton's num_warps, not {threads!r}.")
        kernel, passed = triton.specialise(self._function, row, threads // 32, architecture)
        passed += [(Declared("scratch", ""), None)] * (len(kernel.variables) - len(passed))
        return self._launch(kernel, passed, row, options)

    def _launch(
        self,
        kernel: Compiled,
        passed: list[tuple[Declared, Any]],
        row: dict[str, Any],
        options: dict[str, Any],
    ) -> _Launch:
        shape = Shape(
            _dimensions("blocks", options["blocks"]),
            _dimensions("threads", options["threads"], kernel.bounds.block or (128, 1, 1)),
            _dimensions("cluster", options["cluster"], kernel.bounds.cluster or (1, 1, 1)),
            require_integer("shared_bytes", options["shared_bytes"], 0, limits.BLOCK_SHARED_BYTES),
            bool(options["pdl"]),
            bool(options["cooperative"]),
        )
        if problem := shape.problem(kernel.bounds):
            raise InvalidArgument(f"{self.name} cannot be launched: {problem}.")
        values = [
            arguments.packed(parameter, variable.type[0], variable.nbytes, value)
            for (parameter, value), variable in zip(passed, kernel.variables, strict=True)
        ]
        shape = replace(shape, shared_bytes=shape.shared_bytes + kernel.shared_bytes)
        return _Launch(kernel, shape, values, arguments.tensors_in(row))

    def _emulate(self, world: WorldState, backend: CpuBackend, launches: list[_Launch]) -> None:
        emulation = backend.emulation
        programs = [each.kernel.module.program(each.kernel.entry) for each in launches]
        for program, (_, shape, _, _) in zip(programs, launches, strict=True):
            stacked = limits.stacked_blocks(
                shape.threads, program.static_shared_bytes + shape.shared_bytes
            )
            held = stacked * limits.MULTIPROCESSORS
            if held < (shape.blocks if shape.cooperative else 1):
                raise ResourceExhausted(f"{self.name}: an H100 holds {held} such blocks at once.")
        with world.deferred():
            for rank, program, launch in zip(world.ranks_here, programs, launches, strict=True):
                parameters = bytearray()
                for offset, value in zip(launch.kernel.offsets, launch.values, strict=True):
                    parameters += bytes(offset - len(parameters)) + value
                reached = (
                    emulation.variables(program.module, rank, program.entry),
                    emulation.regions,
                    launch.tensors,
                )
                queued = QueuedForeign(self.name, rank, backend.calls, program, *reached)
                emulation.launch(
                    queued, launch.shape, bytes(parameters), emulation.streams[rank], rank
                )
            backend.calls += 1

    def _run_on_gpus(self, world: WorldState, launches: list[_Launch], waits: bool) -> None:
        backend: Any = world.backend
        sharers = max(map(world.devices.count, world.devices))
        ready = []  # all are loaded before any runs, and waits
        for index, (kernel, shape, values, _) in enumerate(launches):
            with torch.cuda.device(world.devices[index]):
                loaded = kernel.image, kernel.entry, shape, len(values)
                ready.append(launcher := backend.foreign_launcher(index, *loaded))
                resident = launcher.footprint.resident
            if waits and kernel.may_wait:
                successors = 2 if shape.pdl and sharers > 1 else 1
                require_room(self.name, shape.blocks, sharers * successors, resident)
        with world.rank_streams():
            for index, (launcher, launch) in enumerate(zip(ready, launches, strict=True)):
                with torch.cuda.device(world.devices[index]):
                    launcher.launch(backend.stream_of(index).cuda_stream, *launch.values)
        backend.note_foreign_launches(False)

    def __repr__(self) -> str:
        try:
            return f"<Kernel {self.name}({', '.join(map(str, self.parameters))})>"
        except (CompileError, InvalidArgument):
            return f"<Kernel {self.name}>"


def _dimensions(name: str, given: Any, default: Dimensions = (1, 1, 1)) -> Dimensions:
    if given is None:
        return default
    sizes = given if isinstance(given, tuple) else (given,)
    if not 1 <= len(sizes) <= 3:
        raise InvalidArgument(f"{name} must be a number or a tuple of up to three, not {given!r}.")
    x, y, z, *_ = *(require_integer(name, each, 1, 2**31 - 1) for each in sizes), 1, 1
    return x, y, z


Kernel.foreign = ForeignKernel
