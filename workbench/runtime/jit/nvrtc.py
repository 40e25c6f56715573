"""Runs NVRTC, which compiles for both backends and needs no GPU."""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from workbench.runtime.errors import CompileError
from workbench.runtime.files import cached
from workbench.runtime.jit.source import Translation

_SECONDS = 60
INSTALL_ADVICE = (
    'In the project\'s folder, run pip install ".[cu12]" if torch is built for CUDA 12, and '
    "otherwise pip install . again. NVIDIA has no NVRTC for macOS; use a Linux container there."
)
# By NVRTC's major version: the wheel of each set of headers, and their folder in it.
_WHEELS = {
    12: {
        "cudart": ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include"),
        "cccl": ("nvidia-cuda-cccl-cu12", "nvidia/cuda_cccl/include"),
    },
    13: {
        "cudart": ("nvidia-cuda-runtime", "nvidia/cu13/include"),
        "cccl": ("nvidia-cuda-cccl", "nvidia/cu13/include/cccl"),
    },
}


@dataclass(frozen=True)
class Headers:
    folder: str
    release: str  # the wheel's version, or else the folder again


@dataclass(frozen=True)
class Toolkit:
    version: tuple[int, int]  # NVRTC's
    runtime: Headers
    cccl: Headers | None  # libcu++, which only kernels that include it need

    @property
    def headers(self) -> list[Headers]:
        return [self.runtime, *filter(None, [self.cccl])]


@cache
def toolkit() -> Toolkit:
    try:
        from cuda.bindings import nvrtc

        if metadata.version("cuda-bindings").startswith("12."):
            _load_nvrtc_12()
        _, major, minor = nvrtc.nvrtcVersion()
        runtime, cccl = (_find_headers(name, major) for name in ("cudart", "cccl"))
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise CompileError(f"NVRTC cannot be loaded ({reason}). {INSTALL_ADVICE}") from error
    if runtime is None:
        raise CompileError(f"The CUDA runtime's headers are missing. {INSTALL_ADVICE}")
    return Toolkit((major, minor), runtime, cccl)


def _load_nvrtc_12() -> None:
    """cuda-bindings takes an NVRTC that is loaded, and else the newest, even if it is itself 12."""
    for wheel in metadata.distributions(name="nvidia-cuda-nvrtc-cu12"):
        folder = Path(str(wheel.locate_file("nvidia/cuda_nvrtc/lib")))
        for library in [*folder.glob("libnvrtc-builtins.so.12*"), folder / "libnvrtc.so.12"]:
            ctypes.CDLL(str(library))
        return


def _find_headers(name: str, major: int) -> Headers | None:
    """Wheels for CUDA 12 and 13 may both be there, and pathfinder would take those for 13."""
    from cuda.pathfinder import find_nvidia_header_directory

    if major in _WHEELS:
        wheel, folder = _WHEELS[major][name]
        for found in metadata.distributions(name=wheel):
            return Headers(str(found.locate_file(folder)), found.version)
    elsewhere = find_nvidia_header_directory(name)
    return Headers(elsewhere, elsewhere) if elsewhere else None


def build(
    name: str, translation: Translation, target: str, error: Callable[[str], CompileError]
) -> Path:
    """A cubin for a `target` such as sm_90, or PTX for one such as compute_90.

    `error` is given the compiler's complaints.
    """
    is_ptx, found = target.startswith("compute_"), toolkit()

    def build_into(path: Path) -> None:
        compiled = compile_now(name, translation, target, (), error)
        path.write_bytes(_with_own_names(compiled, translation) if is_ptx else compiled)

    releases = [each.release for each in found.headers]
    headers = sorted(translation.headers.items())
    key = translation.text, headers, _options(target), found.version, releases
    return cached(f"{name}.{'ptx' if is_ptx else 'cubin'}", key, build_into)


def _options(target: str) -> list[str]:
    # Older ones have __builtin_LINE only in C++20.
    standard = 17 if toolkit().version >= (12, 9) else 20
    return [f"-arch={target}", f"-std=c++{standard}", "-default-device", "-lineinfo"]


def compile_now(
    name: str,
    translation: Translation,
    target: str,
    more_options: Sequence[str],
    error: Callable[[str], CompileError],
) -> bytes:
    """Without the cache, which does not know of users' headers."""
    found = toolkit()
    options = [*_options(target), *more_options, *(f"-I{each.folder}" for each in found.headers)]
    # NVRTC can loop forever and cannot be stopped, so it gets a thread that we can abandon.
    result: SimpleQueue[bytes | str] = SimpleQueue()
    job = translation, options, target.startswith("compute_")
    Thread(target=lambda: result.put(_compile(*job)), daemon=True).start()
    try:
        compiled = result.get(timeout=_SECONDS)
    except Empty:
        raise CompileError(
            f"NVRTC did not finish {name} in {_SECONDS} s. Version 13.0 can hang "
            "on copies of whole structs; try copying their members."
        ) from None
    if isinstance(compiled, str):
        if found.cccl is None and re.search(r'open source file "(cuda|nv|cub)/', compiled):
            raise CompileError(f"{name} needs the headers of libcu++. {INSTALL_ADVICE}")
        raise error(compiled)
    return compiled


def _with_own_names(ptx: bytes, translation: Translation) -> bytes:
    """NVRTC puts the working folder before each relative name in `.file`; this takes it off.

    So the source and our headers have the names that we gave them, and only NVIDIA's are absolute.
    """
    ours = "|".join(map(re.escape, translation.headers)).encode()
    folder = re.search(rb'\.file\s+\d+ "(.*/)(?:%b)"' % ours, ptx)
    if folder is None:
        return ptx
    nvidias = "|".join(re.escape(each.folder) for each in toolkit().headers).encode()
    return re.sub(rb'(\.file\s+\d+ ")(?!%b)%b' % (nvidias, re.escape(folder[1])), rb"\1", ptx)


def _compile(translation: Translation, options: Sequence[str], is_ptx: bool) -> bytes | str:
    """The output, or the compiler's complaints."""
    from cuda.bindings import nvrtc

    headers = translation.headers
    texts, names = ([each.encode() for each in part] for part in (headers.values(), headers))
    _, program = nvrtc.nvrtcCreateProgram(
        translation.text.encode(), b"main.cu", len(names), texts, names
    )

    def fetch(size_of: Any, copy: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        copy(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            return log.rstrip(b"\0").decode(errors="replace") or status.name
        if is_ptx:
            return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
