"""Times each exported example beside the package's own calls, on a GPU."""

import re
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import workbench as wb
from workbench.bench.environment import measured_table
from workbench.bench.timer import Timed
from workbench.exporting import recipes
from workbench.exporting.example import CHECKED_SIZE
from workbench.runtime.jit import nvcc
from workbench.runtime.jit.code_hash import code_hashes
from workbench.runtime.launch.plan import recording

RANKS, ROWS, CALLS = 2, 16, 200
ADDRESSES = 16  # of the workspace, as in kernels/export/example.cu.j2
SIZES: dict[str, dict[str, Any]] = {
    "all_reduce": {"hidden": 7168, "max_tokens": ROWS},
    "all_reduce_rmsnorm": {"hidden": 7168, "max_tokens": ROWS},
    "helix_all_to_all": {"dim": 512, "max_entries": ROWS},
    "helix_reduce": {"dim": 512, "max_entries": ROWS},
    "moe_exchange": {"hidden": 7168, "experts": 256, "top_k": 8, "max_tokens": ROWS},
}
PULL = """
__global__ void pull(wb::Comm comm, wb::Symmetric<float> x, float* out) {
  comm.wait_for_entries();
  for (int peer = 0; peer < comm.size(); ++peer)
    out[peer * blockDim.x + threadIdx.x] = comm.load(peer, x + threadIdx.x);
  comm.barrier();  // the peers have read x before a later launch overwrites it
}"""


def _pull(world: wb.World) -> tuple[wb.Kernel, list[Any]]:
    out = [torch.empty(RANKS * 128, device=device) for device in world.devices]
    return wb.Kernel(PULL, threads=128), [world.empty(128), out]


def _export(name: str, world: wb.World, folder: Path) -> Path:
    if name in SIZES:
        return wb.export(name, folder, world=world, **SIZES[name]).example
    kernel, arguments = _pull(world)
    return Path(kernel.export(world, *arguments, to=folder).example)


def call_in_package(name: str, world: wb.World) -> Callable[[], object]:
    """With the example's arguments."""
    if name not in SIZES:
        kernel, arguments = _pull(world)
        return partial(kernel, world, *arguments)
    recipe = recipes.BUILT_IN[name](world, torch.bfloat16, None, **SIZES[name])
    named = recipe.at(ROWS)
    for tensor in (own for each in named.values() for own in each):
        if tensor.is_floating_point():
            tensor.uniform_(1, 2)
        else:  # the example lists the ids of a few tokens, and repeats them
            tensor.copy_(tensor[torch.arange(ROWS) % CHECKED_SIZE])
    return partial(recipe.run, named)


def _in_package(name: str) -> dict[str, Any]:
    times, earlier = [], []
    for _ in range(ADDRESSES):
        with wb.World(RANKS, backend="cuda") as world:
            call = call_in_package(name, world)
            with recording(world) as launched:
                call()
            times.append(Timed(world, call, "graph", rank_streams=True, calls=CALLS).probe(3))
            earlier += [call, *world.windows()]  # so that the next world's memory lies elsewhere
    kernels = code_hashes(each.plan.variant.source for each in launched)
    spread = {"least_us": min(times), "most_us": max(times)}
    return {"latency_us": statistics.mean(times), **spread, "kernels": kernels}


def _tool(*command: str | Path) -> str:
    status, printed = nvcc.tool(*command)
    if status:
        raise wb.InternalError(f"{command[0]} failed:\n{printed}")
    return printed


def build(example: Path, *sources: Path, arch: str = "native") -> tuple[Path, str]:
    """The program, and what nvcc printed."""
    compiler, program = Path(nvcc.require_nvcc()), example.with_suffix("")
    libraries = f"-L{compiler.parents[1] / 'lib'}"  # where NVIDIA's wheel keeps the runtime
    flags = "-std=c++17", f"-arch={arch}", libraries
    return program, _tool(compiler, *flags, example, *sources, "-o", program)


def _in_example(program: Path) -> dict[str, float]:
    printed = _tool(program, str(CALLS), str(ROWS))
    ((mean, least, most),) = re.findall(r"(\S+) us a call, from (\S+) to (\S+)", printed)
    return {"latency_us": float(mean), "least_us": float(least), "most_us": float(most)}


def measure() -> pd.DataFrame:
    """Both times are means over workspace addresses, since the address can move one by a tenth."""
    names, rows = [*SIZES, "pull"], []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        programs = []
        for name in names:
            with wb.World(RANKS, backend="cuda") as world:
                programs.append(pool.submit(build, _export(name, world, Path(folder, name))))
        where = {"ranks": RANKS, "device": world.device_name, "topology": world.topology}
        for name, (program, _) in zip(names, [each.result() for each in programs], strict=True):
            same_bits = "all bits are the package's" in _tool(program)
            row = {"experiment": name, "correct": same_bits, "algbw": None, "busbw": None, **where}
            rows.append({**row, "contender": "example", **_in_example(program), "mode": "graph"})
            rows.append({**row, "contender": "workbench", **_in_package(name), "mode": "graph"})
    return measured_table(rows)
