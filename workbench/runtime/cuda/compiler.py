"""Compiles kernels with NVRTC, which needs no GPU."""

from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import torch

from workbench.runtime.backend import Variant
from workbench.runtime.cuda import nvcc
from workbench.runtime.errors import CompileError, Unimplemented
from workbench.runtime.files import cached

_SECONDS = 60
INSTALL_ADVICE = (
    'In the project\'s folder, run pip install ".[cu13]", or ".[cu12]" if torch is built for '
    "CUDA 12."
)


def import_nvrtc() -> Any:
    try:
        from cupy.cuda import nvrtc
    except ImportError as error:
        raise Unimplemented(
            f'The GPU backend needs cupy ({error}). {INSTALL_ADVICE} Or use backend="cpu".'
        ) from error
    return nvrtc


def require_gpu() -> None:
    import_nvrtc()
    try:
        import cuda.bindings.driver  # noqa: F401
    except ImportError as error:
        raise Unimplemented(f"The GPU backend needs cuda-bindings. {INSTALL_ADVICE}") from error
    if not torch.cuda.is_available():
        raise Unimplemented(
            "torch sees no GPU. Install NVIDIA's driver and a CUDA build of torch "
            '(pytorch.org/get-started), or use backend="cpu".'
        )


@cache
def toolkit() -> tuple[tuple[int, int], str]:
    """NVRTC's version, and the folder of cuda_fp16.h."""
    nvrtc = import_nvrtc()
    try:
        from cuda.pathfinder import find_nvidia_header_directory

        version, headers = nvrtc.getVersion(), find_nvidia_header_directory("cudart")
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC cannot be loaded ({error}). {INSTALL_ADVICE}") from error
    if headers is None:
        raise CompileError(f"The CUDA runtime's headers are missing. {INSTALL_ADVICE}")
    return version, headers


def build_cubin(
    variant: Variant, architecture: int, world_size: int, local_ranks: int, timeline: bool = False
) -> Path:
    """The kernel for `sm_<architecture>`, for launches that host `local_ranks` ranks."""
    macros: dict[str, int | str] = {
        "WB_RANKS": variant.ranks,
        "WB_WORLD": world_size,
        "WB_LOCAL_RANKS": local_ranks,
        "WB_CLUSTER": variant.cluster,
        "WB_ARGUMENTS": variant.argument_words,
    }
    if timeline:
        macros["WB_TIMELINE"] = 1
    macros |= {name: value for name, value in variant.switches.items() if isinstance(value, int)}
    source = variant.source
    translation = source.translate(macros, variant.declared, dict(variant.constants))
    headers = {name: text for name, text in translation.headers.items() if "emulator/" not in name}
    if "WB_NCCL" in macros:
        # nvcc expands no macro in `#pragma unroll`, so there this is a constant.
        text = f"constexpr int WB_RANKS = {variant.ranks};\n{translation.text}"
        return nvcc.build_cubin(source, text, headers, architecture)
    options = [f"-arch=sm_{architecture}", "-std=c++17", "-default-device", "-lineinfo"]
    version, includes = toolkit()

    def build(cubin: Path) -> None:
        # NVRTC can loop forever and cannot be stopped, so it gets a thread that we can abandon.
        result: SimpleQueue[bytes | str] = SimpleQueue()
        job = translation.text, headers, [*options, f"-I{includes}"]
        Thread(target=lambda: result.put(_compile(*job)), daemon=True).start()
        try:
            compiled = result.get(timeout=_SECONDS)
        except Empty:
            raise CompileError(
                f"NVRTC did not finish {source.name} in {_SECONDS} s. Version 13.0 can hang "
                "on copies of whole structs; try copying their members."
            ) from None
        if isinstance(compiled, str):
            raise source.compile_error(compiled)
        cubin.write_bytes(compiled)

    key = translation.text, sorted(headers.items()), options, version
    return cached(f"{source.name}.cubin", key, build)


def _compile(text: str, headers: dict[str, str], options: list[str]) -> bytes | str:
    """The cubin, or the compiler's complaints."""
    nvrtc = import_nvrtc()
    texts, names = ([each.encode() for each in part] for part in (headers.values(), headers))
    program = nvrtc.createProgram(text, "main.cu", texts, names)
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # cupy drops the last byte
    except nvrtc.NVRTCError:
        return str(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
