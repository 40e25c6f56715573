"""`workbench doctor`."""

from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import Annotated

import torch
import typer

from workbench.collectives.all_reduce.api import all_reduce
from workbench.runtime.backend import shortcut
from workbench.runtime.errors import InternalError, Unimplemented, WorkbenchError
from workbench.runtime.files import CACHE_ADVICE, cache_directory, cached, chosen_cache
from workbench.runtime.jit import nvcc, nvrtc
from workbench.runtime.jit.host_compiler import find_compiler
from workbench.runtime.world import World


class _Fallback(WorkbenchError):
    """Things work, but in a slower way."""


def _backend(name: str) -> str:
    with World(2, backend=name) as world:
        sums = all_reduce(world, [torch.ones(8, device=device) for device in world.devices])
        if not all(bool((each == 2).all()) for each in sums):
            raise InternalError("A small all-reduce gave a wrong result.")
        count = f"{torch.cuda.device_count()} x " if name == "cuda" else ""
        return f"{count}{world.device_name}; a small all-reduce is right"


def _repeated_call() -> str:
    if reason := shortcut.load():
        raise _Fallback(reason)
    with World(2) as world:
        x = [torch.zeros(8, device=device) for device in world.devices]
        for _ in range(3):
            all_reduce(world, x, out=x)
        if world.backend.name == "cuda":
            if not world.shortcuts:
                raise _Fallback("It is launched from Python, and not straight through the driver.")
            return "goes straight to the driver"
        if shortcut.fingerprint(all_reduce, (world, x), {}) is None:
            raise _Fallback("It is checked in full, as DLPack does not describe its tensors.")
        return "skips its checks"


def _cache() -> str:
    if cache_directory() != chosen_cache().resolve():
        raise _Fallback(
            f"{chosen_cache()} cannot be written, so each run compiles again. {CACHE_ADVICE}"
        )
    cached("probe", (), lambda path: path.write_bytes(bytes(1 << 16))).unlink(missing_ok=True)
    return str(cache_directory())


def _libcuxx() -> str:
    if headers := nvrtc.toolkit().cccl:
        return headers.folder
    raise Unimplemented(f"Kernels cannot include it or cooperative groups. {nvrtc.INSTALL_ADVICE}")


def _nvcc() -> str:
    path = nvcc.require_nvcc()
    return f"version {nvcc.version(path)}, at {path}"


def _triton() -> str:
    if find_spec("triton") is None:
        raise Unimplemented("Run pip install triton.")
    return f"version {metadata.version('triton')}"


def _peer(name: str) -> str:
    from workbench.experiments.peers import libraries, wheels

    wheel = getattr(wheels, name.upper())
    own = [each for each in libraries.LIBRARIES if libraries.wheel_of(each) == wheel]
    if missing := libraries.missing(*own):
        raise Unimplemented(missing)
    return f"version {wheel.version}, built"


def _nccl() -> str:
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        return "version " + ".".join(map(str, torch.cuda.nccl.version()))
    raise Unimplemented("Install a CUDA build of torch.")


def _jupyter() -> str:
    wanted = ("jupyterlab", "papermill", "nbconvert", "ipykernel", "ipywidgets")
    if missing := [name for name in wanted if find_spec(name) is None]:
        raise Unimplemented(f"Run pip install {' '.join(missing)}.")
    return ", ".join(wanted)


def doctor(
    build_peers: Annotated[
        bool, typer.Option("--build-peers", help="Download and compile the peers first.")
    ] = False,
) -> None:
    """List the backends, compilers and peers that are here, any fallback, and what to install."""
    if build_peers:
        from workbench.experiments.peers import libraries

        print("Building FlashInfer and SGLang, which takes about ten minutes ...", flush=True)
        for name in libraries.LIBRARIES:
            libraries.build(name)
    probes: dict[str, Callable[[], str]] = {
        "CPU backend": lambda: _backend("cpu"),
        "GPU backend": lambda: _backend("cuda"),
        "repeated call": _repeated_call,
        "C++ compiler": lambda: find_compiler().version,
        "NVRTC": lambda: "version {}.{}".format(*nvrtc.toolkit().version),
        "libcu++": _libcuxx,
        "nvcc": _nvcc,
        "Triton": _triton,
        "FlashInfer": lambda: _peer("FlashInfer"),
        "SGLang": lambda: _peer("SGLang"),
        "NCCL": _nccl,
        "Jupyter": _jupyter,
        "cache": _cache,
    }
    working = set()
    for name, probe in probes.items():
        try:
            print(f"ok       {name:13} {probe()}", flush=True)
            working.add(name)
        except WorkbenchError as error:
            status = "fallback" if isinstance(error, _Fallback) else "missing"
            print(f"{status:8} {name:13} {error}", flush=True)
    raise typer.Exit(0 if working & {"CPU backend", "GPU backend"} else 1)
