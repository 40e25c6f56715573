"""A foreign kernel as PTX, with its parameters; and how each kind of text becomes that."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from workbench.runtime.cpu.limits import Bounds
from workbench.runtime.cpu.lines import SourceFiles
from workbench.runtime.cpu.names import function_name
from workbench.runtime.cpu.program import Module
from workbench.runtime.cpu.ptx import syntax
from workbench.runtime.cpu.ptx.functions import laid_out
from workbench.runtime.errors import CompileError, InvalidArgument
from workbench.runtime.foreign.declarations import Declared, definitions
from workbench.runtime.foreign.linking import gpu_target
from workbench.runtime.jit import nvcc, nvrtc
from workbench.runtime.jit.source import Translation

EMULATED = 90
_CHOSEN = re.compile(r"^.*\bwb_chosen\b[^=\n]*=\s*(?:generic\()?([\w$]+)\)?;", re.MULTILINE)
_POLLS = re.compile(r"\b(ld[\w.:]*\.(volatile|acquire|relaxed)|atom\.|multimem\.ld)")
# NVRTC has what these declare, or libcu++ has it.
_INTEGERS = "#include <cuda/std/cstdint>\n#include <cuda/std/cstddef>\n"
_STAND_INS = {
    **dict.fromkeys(("cstdint", "stdint.h", "cstddef", "stddef.h"), _INTEGERS),
    **dict.fromkeys(("cstdio", "stdio.h", "cassert", "assert.h", "cmath", "math.h"), ""),
    **dict.fromkeys(("cuda.h", "cuda_runtime.h"), ""),
}
_IMPLIED = {
    r"\b(__)?half": "cuda_fp16.h",
    "nv_bfloat16": "cuda_bf16.h",
    "__nv_fp8": "cuda_fp8.h",
    r"\bu?int\d+_t": "stdint.h",
}


@dataclass(frozen=True, eq=False)
class Compiled:
    module: Module
    entry: str
    image: Callable[[], bytes]  # what the driver loads
    shared_bytes: int = 0  # that the compiler wants at launch

    @cached_property
    def variables(self) -> list[syntax.Variable]:
        """The kernel's parameters."""
        parts = self.module.outline.functions[self.entry].parameters.split(",")
        return [syntax.variables_of(part)[0] for part in parts if part.strip()]

    @cached_property
    def offsets(self) -> list[int]:
        return [offset for _, offset, _ in laid_out(self.variables)]

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds.of(self.module.outline.functions[self.entry])

    @cached_property
    def may_wait(self) -> bool:
        return bool(_POLLS.search(self.module.ptx))

    @cached_property
    def parameters(self) -> list[Declared]:
        """With their names in the source, where that can be found."""
        sources = self.module.sources
        files = (
            Path(each) for each in self.module.outline.files.values() if each not in sources.texts
        )
        own = (each for each in files if each.is_file() and not nvcc.is_system_folder(each.parent))
        texts = [*sources.texts.values(), *(each.read_text("utf-8", "replace") for each in own)]
        found = definitions(texts, function_name(self.entry))
        found = [
            each
            for each in found
            if len(each.parameters) == len(self.variables) and "__global__" in each.head
        ]
        return (
            list(found[0].parameters)
            if len(found) == 1
            else [Declared(each.name, "") for each in self.variables]
        )


def from_ptx(text: str, name: str | None, file: str, first_line: int) -> Compiled:
    ptx = text
    if not re.search(r"^\s*\.loc\s", text, re.MULTILINE):  # then findings name its own lines
        numbered = (
            f".loc 1 {number} 0\n{line}"
            if re.match(r"\s*([\w$]+:\s*)?[@a-z][^/]*;", line)
            else line
            for number, line in enumerate(text.split("\n"), first_line)
        )
        ptx = "\n".join([*numbered, f'.file 1 "{file}"\n'])
    module = Module(ptx, SourceFiles({file: text}, {file: first_line}, foreign=True))
    return Compiled(module, _entry(module, name, file), text.encode)


def from_cuda(
    text: str,
    name: str | None,
    file: str,
    first_line: int,
    options: Sequence[str],
    architecture: int,
) -> Compiled:
    implied = [
        f"#include <{header}>"
        for word, header in _IMPLIED.items()
        if re.search(word, f"{text} {name} {options}")
    ]
    main = "\n".join([*implied, f'#line {first_line} "{file}"', text, '#line 1 "name="'])
    chosen = f'\nextern "C" {{ __device__ auto wb_chosen = {name}; }}\n' if name else "\n"
    target = gpu_target(architecture)
    compile_for = _with_nvrtc
    try:
        built = compile_for(main + chosen, file, options, f"compute_{target}")
    except CompileError as error:
        if nvcc.find_nvcc() is None:
            raise CompileError(
                f"{error}\nIf it has host code or includes the C++ library, it needs nvcc. "
                f"{nvcc.INSTALL_ADVICE}"
            ) from None
        compile_for = _with_nvcc
        built = compile_for(main + chosen, file, options, f"compute_{target}")
    ptx = built.decode(errors="replace")
    symbol = _CHOSEN.search(ptx)
    ptx = re.sub(rf'(\.file\s+\d+ ")[^"]*/({re.escape(file)}")', r"\1\2", _CHOSEN.sub("", ptx))
    module = Module(ptx, SourceFiles({file: text}, {file: first_line}, foreign=True))
    image = cache(lambda: compile_for(main + chosen, file, options, f"sm_{target}"))
    return Compiled(module, _entry(module, symbol[1] if symbol else name, file), image)


def _entry(module: Module, name: str | None, file: str) -> str:
    try:
        kernels = [
            each.name for each in module.outline.functions.values() if each.is_kernel and each.name
        ]
    except syntax.Unsupported as error:
        raise CompileError(f"{file} has {error}, which we cannot read.") from None
    found = [each for each in kernels if name in (None, each)]
    found = found or [each for each in kernels if function_name(each) == name]
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(sorted({function_name(each) for each in found}))
        raise InvalidArgument(f"{file} has several kernels ({names}); choose one with name=.")
    advice = "" if name else ' Choose a template\'s arguments, as in name="reduce<half, 8>".'
    raise CompileError(f"{file} has no kernel{f' {name}' if name else ''}.{advice}")


def _with_nvrtc(main: str, file: str, options: Sequence[str], target: str) -> bytes:
    translation = Translation("", main, _STAND_INS)
    return nvrtc.compile_now(
        file, translation, target, options, lambda log: nvcc.compile_error(file, log)
    )


def _with_nvcc(main: str, file: str, options: Sequence[str], target: str) -> bytes:
    kind = "-ptx" if target.startswith("compute_") else "-cubin"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.cu").write_text(main, encoding="utf-8")
        ours = f"-arch={target}", "-std=c++20", "--expt-relaxed-constexpr", "-lineinfo", "-w"
        status, log = nvcc.tool(
            nvcc.require_nvcc(), kind, *ours, *options, "main.cu", "-o=built", folder=folder
        )
        if status:
            raise nvcc.compile_error(file, log)
        return Path(folder, "built").read_bytes()
