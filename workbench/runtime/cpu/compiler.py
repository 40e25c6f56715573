"""Builds the emulator, kernels for it and host threads, with the machine's C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from workbench.runtime.backend import MAX_RANKS, Variant
from workbench.runtime.cpu.dialect import adapt
from workbench.runtime.errors import CompileError
from workbench.runtime.files import cached
from workbench.runtime.source import read_kernel_file, with_includes

INSTALL_ADVICE = "Install g++ 11 or clang++ 14, or later (apt install g++), or set CXX to one."
_SECONDS = 300

_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w"]
# The hooks that the sanitizers insert are the emulator's own: their runtimes are never linked.
_KERNEL_FLAGS = [
    "-O1",
    "-g1",
    "-gdwarf-4",
    "-ffp-contract=off",
    "-fno-exceptions",
    "-fno-optimize-sibling-calls",
    "-fsanitize=thread,alignment",
]
_GCC_FLAGS = ["--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"]
_CLANG_FLAGS = [
    *("-mllvm", "-tsan-distinguish-volatile=1"),
    *("-mllvm", "-tsan-instrument-func-entry-exit=0"),
    *("-mllvm", "-tsan-instrument-read-before-write=1"),
    *("-mllvm", "-disable-loop-idiom-all"),  # or a loop becomes libc's memset, which is not watched
]
_LINK_FLAGS = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    target: str


def find_compiler() -> Compiler:
    return _find_compiler(os.environ.get("CXX", ""), os.environ.get("PATH", ""))


@cache
def _find_compiler(chosen: str, path: str) -> Compiler:
    for command in [shlex.split(chosen)] if chosen.strip() else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0], path=path):
            version, target = (_run([*command, flag]) for flag in ("--version", "-dumpmachine"))
            if version.returncode == 0 and version.stdout:
                return Compiler(tuple(command), version.stdout.splitlines()[0], target.stdout)
    missing = f"CXX={chosen!r} does not run" if chosen else "there is none on the PATH"
    raise CompileError(f"The CPU backend needs a C++ compiler, and {missing}. {INSTALL_ADVICE}")


def _run(command: Sequence[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            env=os.environ | {"LC_ALL": "C"},
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"{command[0]} failed: {error}") from error


def _build(
    name: str,
    files: Mapping[str, str],
    flags: Sequence[str],
    error: Callable[[str], CompileError],
) -> Path:
    compiler = find_compiler()

    def build(library: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for file, text in files.items():
                Path(folder, file).parent.mkdir(exist_ok=True)
                Path(folder, file).write_text(text, encoding="utf-8")
            for step in (
                [*_FLAGS, *flags, f"-fdebug-prefix-map={folder}=.", "-I.", "-c", "main.cpp"],
                [*_LINK_FLAGS, "main.o", "-o", str(library)],
            ):
                done = _run([*compiler.command, *step], folder)
                if done.returncode:
                    raise error(done.stderr.replace("./", ""))

    return cached(f"{name}.so", (sorted(files.items()), _FLAGS, flags, compiler), build)


def build_emulator(name: str, parts: Sequence[str]) -> Path:
    main = "".join(f'#include "emulator/{part}.cpp"\n' for part in parts)
    return _build(
        name,
        {"main.cpp": main, **with_includes(main, {})},
        ["-O2", "-U_FORTIFY_SOURCE"],  # a fortified longjmp refuses to change stacks
        lambda log: CompileError(f"The emulator does not compile. {INSTALL_ADVICE}\n{log[:3000]}"),
    )


def build_kernel(variant: Variant, timeline: bool) -> Path:
    source = variant.source
    # One build serves every rank count.
    macros = {"WB_EMULATED": 1, "WB_RANKS": MAX_RANKS, "WB_WORLD": MAX_RANKS, "WB_LOCAL_RANKS": 1}
    macros["WB_ARGUMENTS"] = 1024  # a launch brings only the words that it uses
    if timeline:
        macros["WB_TIMELINE"] = 1
    translation = source.translate(macros, variant.declared, {}, adapt)
    files = {"main.cpp": translation.text, **translation.headers}
    return _build(source.name, files, _watching_flags(), source.compile_error)


def build_host_program(file: str, text: str, emulated: bool) -> Path:
    """A file of kernels/host/: for the emulator, or to run beside a GPU."""
    main = f'#define {"WB_EMULATED" if emulated else "WB_HOST"} 1\n#line 1 "{file}"\n{text}'
    return _build(
        Path(file).stem,
        {"main.cpp": main, **with_includes(main, {})},
        _watching_flags() if emulated else ["-O2", "-fno-exceptions"],
        lambda log: CompileError(f"{file} does not compile:\n{log[:3000]}"),
    )


def build_extension(file: str) -> Path:
    """A file of kernels/host/ that calls into Python."""
    return _build(
        Path(file).stem,
        {"main.cpp": read_kernel_file(file)},
        ["-O2"],
        lambda log: CompileError(f"{file} does not compile:\n{log[:3000]}"),
    )


def _watching_flags() -> list[str]:
    return _KERNEL_FLAGS + (_CLANG_FLAGS if "clang" in find_compiler().version else _GCC_FLAGS)
