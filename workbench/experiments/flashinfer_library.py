"""Builds FlashInfer's all-reduce so that several ranks can share a GPU, and loads it."""

import ctypes
import dataclasses
import importlib.util
import os
import shutil
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from workbench.runtime.errors import CompileError, Unimplemented
from workbench.runtime.files import KERNELS, cache_directory, digest, replacing

_SHIM = KERNELS / "peers" / "sm_share.cpp"
_INSTALL = 'In the project\'s folder, run pip install ".[peers]"'


class Share(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            "multiprocessors",
            "dry_run",
            "blocks",
            "threads",
            "cluster",
            "resident_blocks",
        )
    )


def _folder() -> Path:
    return cache_directory() / "peers" / digest(_SHIM.read_text())


def _architecture() -> str:
    """That of the GPU; without one, of FLASHINFER_CUDA_ARCH_LIST, to build for another machine."""
    if torch.cuda.is_available():
        return "{}{}".format(*torch.cuda.get_device_capability())
    listed = os.environ.get("FLASHINFER_CUDA_ARCH_LIST", "9.0")
    return "".join(filter(str.isdigit, listed.split()[0]))


def find() -> Path | None:
    built = _folder().glob(f"flashinfer-*-sm{_architecture()}.so")
    return max(built, key=os.path.getmtime, default=None)


def built_version() -> str | None:
    library = find()
    return library.name.split("-")[1] if library else None


def missing() -> str | None:
    if importlib.util.find_spec("tvm_ffi") is None:
        return f"FlashInfer is not installed. {_INSTALL}, then workbench doctor --build-peers."
    if find() is None:
        return "FlashInfer is not built yet. Run workbench doctor --build-peers (5 minutes)."
    return None


def build() -> Path:
    """Compile FlashInfer's own source with its own flags; only the link differs. Needs nvcc."""
    try:
        from flashinfer.jit.comm import gen_trtllm_comm_module
    except ImportError as error:
        raise Unimplemented(f"FlashInfer does not import ({error}). {_INSTALL}.") from error
    try:
        whole = gen_trtllm_comm_module()
        sources = [each for each in whole.sources if each.name == "trtllm_allreduce_fusion.cu"]
        module = dataclasses.replace(
            whole,
            name="workbench_allreduce",
            sources=[*sources, _SHIM],
            extra_ldflags=["-Wl,--wrap=cudaDeviceGetAttribute", "-Wl,--wrap=cudaLaunchKernelExC"],
        )
        module.build()
    except RuntimeError as error:
        raise CompileError(f"FlashInfer did not build; it needs nvcc.\n{error}") from error
    library = _folder() / f"flashinfer-{version('flashinfer-python')}-sm{_architecture()}.so"
    with replacing(library) as draft:
        shutil.copyfile(module.jit_library_path, draft)
    return library


@cache
def load(multiprocessors: int) -> tuple[Any, Share]:
    """Its `trtllm_allreduce_fusion`, believing that the GPU has this many multiprocessors."""
    import tvm_ffi

    library = find()
    assert library is not None
    # It asks only once, so each share needs its own copy of the library.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(library, Path(folder, f"flashinfer_{multiprocessors}.so"))
        function = tvm_ffi.load_module(str(copy)).trtllm_allreduce_fusion
        share = Share.in_dll(ctypes.CDLL(str(copy)), "workbench_share")
    share.multiprocessors = multiprocessors
    return function, share
