"""Compiles the kernels that use NCCL's device API, whose headers NVRTC cannot read."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from workbench.runtime.errors import CompileError
from workbench.runtime.files import cached
from workbench.runtime.source import Source

_SECONDS = 300


def find_nvcc() -> str | None:
    homes = os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"
    found = (shutil.which("nvcc", path=f"{home}/bin") for home in homes if home)
    return shutil.which("nvcc") or next(filter(None, found), None)


def find_nccl_headers() -> Path | None:
    """The folder of nccl_device.h: under NCCL_HOME, in NVIDIA's wheel, or the system's."""
    folders = [Path(home, "include") for home in [os.environ.get("NCCL_HOME")] if home]
    for name in ("nvidia-nccl-cu13", "nvidia-nccl-cu12"):
        wheels = metadata.distributions(name=name)
        folders += [Path(str(wheel.locate_file("nvidia/nccl/include"))) for wheel in wheels]
    folders += [Path("/usr/local/include"), Path("/usr/include")]
    return next((folder for folder in folders if (folder / "nccl_device.h").is_file()), None)


def nccl_version(headers: Path) -> tuple[int, ...]:
    text = (headers / "nccl.h").read_text(encoding="utf-8", errors="replace")
    return tuple(map(int, re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", text)))


def _run(*command: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"nvcc failed: {error}") from error


@cache
def _version(nvcc: str) -> str:
    return _run(nvcc, "--version").stdout


def build_cubin(source: Source, text: str, headers: Mapping[str, str], architecture: int) -> Path:
    nvcc, nccl = find_nvcc(), find_nccl_headers()
    if nvcc is None or nccl is None:
        raise CompileError(f"{source.name} needs nvcc and NCCL's nccl_device.h.")
    options = ["-cubin", f"-arch=sm_{architecture}", "-std=c++17", "--expt-relaxed-constexpr", "-w"]

    def build(cubin: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for file, content in {"main.cu": text, **headers}.items():
                Path(folder, file).parent.mkdir(exist_ok=True)
                Path(folder, file).write_text(content, encoding="utf-8")
            done = _run(nvcc, *options, "-I.", f"-I{nccl}", "main.cu", f"-o={cubin}", folder=folder)
        if done.returncode:
            raise source.compile_error((done.stdout + done.stderr).replace("./", ""))

    more = [os.environ.get(f"NVCC_{where}_FLAGS") for where in ("PREPEND", "APPEND")]
    key = text, sorted(headers.items()), options, more, _version(nvcc), nccl_version(nccl)
    return cached(f"{source.name}.cubin", key, build)
