"""Builds the emulator and host threads, with the machine's C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from workbench.runtime.errors import CompileError
from workbench.runtime.files import KERNELS, cached
from workbench.runtime.jit.source import read_kernel_file, with_includes

INSTALL_ADVICE = "Install g++ 11 or clang++ 14, or later (apt install g++), or set CXX to one."
_SECONDS = 300

_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w"]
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
    units: Sequence[str],
    headers: Mapping[str, str],
    flags: Sequence[str],
    advice: str = "",
) -> Path:
    """A shared library of the texts `units`, which are compiled side by side."""
    compiler = find_compiler()
    files = {f"unit{number}.cpp": text for number, text in enumerate(units)}

    def build(library: Path) -> None:
        def run(*step: str) -> None:
            if (done := _run([*compiler.command, *step], folder)).returncode:
                log = done.stderr.replace("./", "")[:3000]
                raise CompileError(f"{name} does not compile:{advice}\n{log}")

        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            for file, text in (files | dict(headers)).items():
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file).write_text(text, encoding="utf-8")
            list(pool.map(partial(run, *_FLAGS, *flags, "-I.", "-c"), files))
            run(*_LINK_FLAGS, *(file.replace(".cpp", ".o") for file in files), "-o", str(library))

    key = units, sorted(headers.items()), _FLAGS, flags, compiler
    return cached(f"{Path(name).stem}.so", key, build)


def build_emulator() -> Path:
    paths = sorted((KERNELS / "emulator").rglob("*.*"))
    files = {path.relative_to(KERNELS).as_posix(): path.read_text("utf-8") for path in paths}
    # A folder's files parse the C++ library's headers once between them; compute/ needs few.
    units: dict[str, str] = defaultdict(str)
    for name in filter(lambda name: name.endswith(".cpp"), files):
        units[name if "/compute/" in name else name.rpartition("/")[0]] += f'#include "{name}"\n'
    flags = ["-O2", "-ffp-contract=off"]
    return _build("emulator", list(units.values()), files, flags, f" {INSTALL_ADVICE}")


def build_host_program(file: str, text: str) -> Path:
    """A file of kernels/host/, to run beside a GPU."""
    main = f'#define WB_HOST 1\n#line 1 "{file}"\n{text}'
    return _build(file, [main], with_includes(main, {}), ["-O2", "-fno-exceptions"])


def build_extension(file: str) -> Path:
    """A file of kernels/host/ that calls into Python."""
    return _build(file, [read_kernel_file(file)], {}, ["-O2"])
