"""The peers' kernels as libraries, built from the sources in their wheels with their own flags."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from ctypes import CDLL
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from workbench.experiments.peers.wheels import FLASHINFER, SGLANG, Wheel
from workbench.experiments.record import Contender, Setting, Trial, Unavailable
from workbench.runtime.errors import Unimplemented
from workbench.runtime.foreign import library
from workbench.runtime.foreign.share import Share
from workbench.runtime.jit import nvcc
from workbench.runtime.world import World

_HERE = Path(__file__).parent
_KERNELS, _COMMON = "nv_internal/tensorrt_llm/kernels", "nv_internal/cpp/common"
_ERRORS = [
    f"{_COMMON}/{name}.cpp" for name in ("envUtils", "tllmException", "logger", "stringUtils")
]
# A relative path is below FlashInfer's csrc/.
LIBRARIES: dict[str, list[Any]] = {
    "all_reduce": ["trtllm_allreduce_fusion.cu"],
    "helix": ["trtllm_dcp_alltoall.cu", f"{_KERNELS}/helixAllToAll.cu", *_ERRORS],
    "merge": [_HERE / "flashinfer_merge.cu"],
    "moe": [
        f"{_KERNELS}/moe/communication/moeAlltoAllKernels.cu",
        _HERE / "flashinfer_sentinel.cu",
        "nvlink_one_sided_alltoall.cu",
        *_ERRORS,
    ],
    "gate": ["fused_moe/noAuxTcKernels.cu", *_ERRORS],
    "vllm": [_HERE / "vllm.cu"],
    "sglang": [_HERE / "sglang.cu"],
}
_FOLDERS = [
    *(
        f"csrc/nv_internal{each}"
        for each in ("", "/include", "/tensorrt_llm/cutlass_extensions/include")
    ),
    *(f"cccl/{each}" for each in ("cub", "libcudacxx/include", "thrust")),
    *("include", "csrc", "cutlass/include", "cutlass/tools/util/include", "spdlog/include"),
]
_TYPES = ("F16", "BF16", "FP8_E4M3", "FP8_E5M2", "FP8_E8M0", "FP4_E2M1")
_FLAGS = ["-std=c++17", "-O3", "-use_fast_math", "--expt-relaxed-constexpr", "-DNDEBUG"]
_ADVICE = "Run workbench doctor --build-peers (ten minutes)."


def flashinfer_options(wheel: Path) -> dict[str, Any]:
    """Its headers include cuBLAS's, which a small toolkit lacks and torch brings."""
    folders = (wheel / "flashinfer/data" / each for each in _FOLDERS)
    cublas = metadata.distributions(name="nvidia-cublas")
    system = [f"-isystem={each.locate_file('nvidia/cu13/include')}" for each in cublas]
    return {"include": list(filter(Path.is_dir, folders)), "flags": _FLAGS + system[:1]}


def sglang_options(wheel: Path, architecture: int) -> dict[str, Any]:
    return {
        "include": [wheel / "sglang/kernels/jit/include", *_tvm_folders()],
        "defines": {"SGL_CUDA_ARCH": 10 * architecture},
        "flags": ["-std=c++20", "-O3", "--expt-relaxed-constexpr"],
    }


def _tvm_folders() -> list[str]:
    from tvm_ffi import libinfo

    return [libinfo.find_include_path(), libinfo.find_dlpack_include_path()]


def wheel_of(name: str) -> Wheel:
    return SGLANG if name == "sglang" else FLASHINFER


@cache
def _library(name: str) -> library.Library:
    wheel = wheel_of(name).folder
    if name == "sglang":
        return library.Library(LIBRARIES[name], **sglang_options(wheel, _architecture()))
    options = flashinfer_options(wheel)
    defines = dict.fromkeys(f"FLASHINFER_ENABLE_{each}" for each in _TYPES)
    return library.Library(
        [wheel / "flashinfer/data/csrc" / each for each in LIBRARIES[name]],
        include=[*options["include"], *_tvm_folders(), *[_HERE] * (name == "merge")],
        defines=defines | ({"ENABLE_BF16": None} if name == "moe" else {}),
        flags=options["flags"],
    )


def _architecture() -> int:
    """That of the GPU; without one, of FLASHINFER_CUDA_ARCH_LIST, to build for another machine."""
    if torch.cuda.is_available():
        return int("{}{}".format(*torch.cuda.get_device_capability()))
    listed = os.environ.get("FLASHINFER_CUDA_ARCH_LIST", "9.0")
    return int("".join(filter(str.isdigit, listed.split()[0])))


def _missing_tools() -> str | None:
    if importlib.util.find_spec("tvm_ffi") is None:
        return f'In the project\'s folder, run pip install ".[peers]". {_ADVICE}'
    return None if nvcc.find_nvcc() else f"The peers need nvcc. {nvcc.INSTALL_ADVICE}"


def missing(*names: str) -> str | None:
    """What to do before the libraries `names`, by default all, can be loaded."""
    if reason := _missing_tools():
        return reason
    for name in names or LIBRARIES:
        wheel = wheel_of(name)
        if not wheel.folder.is_dir() or not library.is_compiled(_library(name), _architecture()):
            return f"{wheel} is not built yet. {_ADVICE}"
    return None


def build(name: str) -> Path:
    if reason := _missing_tools():
        raise Unimplemented(reason)
    wheel_of(name).fetch()
    return library.build(_library(name), _architecture())


@cache
def load(name: str, multiprocessors: int = 0) -> tuple[Any, Share]:
    """A library that believes that the GPU has this many multiprocessors; with 0, the truth.

    It reads that only once, so each count needs its own copy. Its launchers take tensors in TVM's
    convention.
    """
    import tvm_ffi

    with library.private_copy(build(name)) as file:
        return tvm_ffi.load_module(file), library.load_on_gpu(file, multiprocessors)[1]


@cache
def load_launcher(name: str) -> tuple[CDLL, Share]:
    """One whose launcher is ours, and takes addresses."""
    import tvm_ffi  # noqa: F401  SGLang's headers call into its library

    return library.load_on_gpu(str(build(name)), 0)


def on_rank(world: World, rank: int) -> Any:
    """A context in which its calls go to the rank's device and stream."""
    import tvm_ffi

    device = tvm_ffi.device("cuda", world.devices[rank].index)
    return tvm_ffi.use_raw_stream(device, world.backend.stream_of(rank).cuda_stream)


def ranks_on_a_gpu(world: World) -> int:
    return max(map(world.devices.count, world.devices))


def require_one_gpu(world: World) -> None:
    if not 1 < world.size <= 8 or ranks_on_a_gpu(world) < world.size:
        raise Unavailable("Here it takes 2 to 8 ranks on one GPU: its workspace is one tensor.")


def require_bfloat16_sum(trial: Trial) -> None:
    """All that our launchers of SGLang and vLLM are built for."""
    x = trial.inputs["x"]
    if len(x) not in (2, 4, 8) or len(x) != trial.world.size:
        raise Unavailable("It takes 2, 4 or 8 ranks of one process.")
    is_sum = trial.point.get("op", "sum") == "sum"
    if not is_sum or x[0].dtype != torch.bfloat16 or not x[0].nbytes or x[0].nbytes % 16:
        raise Unavailable("Here it sums whole packs of bfloat16.")


def peer(name: str, built_as: str, settings: Callable[[Trial], Sequence[Setting]]) -> Contender:
    return Contender(name, settings, launches=True, peer=True, missing=partial(missing, built_as))
