import re
from contextlib import suppress
from itertools import product

import nbformat
import pytest
import torch

import workbench as wb
from workbench.bench import floors
from workbench.experiments import all_experiments
from workbench.experiments.record import Unavailable
from workbench.runtime import files
from workbench.runtime.cuda import compiler
from workbench.runtime.jit.variant import Variant

# Their algorithm follows from the message size, and their checks only use small ones.
LARGE_ON_A_GPU = {
    "helix_all_to_all": [{"entries": 300, "dim": 64}],
    "moe_exchange": [{"tokens": 129, "hidden": 1024, "experts": 16, "top_k": 2}],
}
SHAPED_BY_TOKENS = {
    *("all_reduce", "all_reduce_rmsnorm", "reduce_scatter"),
    *("all_gather", "all_to_all", "broadcast"),
}


@pytest.mark.parametrize("name", all_experiments())
def test_every_experiment_compiles_without_a_gpu(name, compile_for_gpus):
    record = all_experiments()[name]
    known = {parameter.name for parameter in record.parameters}
    shapes = [{"tokens": 1, "hidden": 8}, {"tokens": 1}, {"tokens": 40}]
    if record.check_points != ({},) and name not in SHAPED_BY_TOKENS:
        shapes = record.check_points

    def launch_all(world):
        for shape in [*shapes, *LARGE_ON_A_GPU.get(name, ())]:
            given = {key: value for key, value in {**shape, "ranks": 8}.items() if key in known}
            trial = record.trial(world, record.grid(given)[0])
            for contender in record.contenders:
                if contender.tolerance is None:
                    with suppress(Unavailable):
                        contender.settings(trial)[0].run()

    # These serve only other operators than the sum, and reduce_scatter launches them too.
    others = {"reduce_ll"} if name == "all_reduce" else set()
    assert compile_for_gpus(launch_all) >= set(record.kernels) - others


def test_the_floors_compile_without_a_gpu(compile_for_gpus):
    def launch_all(world):
        record = all_experiments()["all_reduce"]
        trial = record.trial(world, record.grid({"ranks": 8})[0])
        floors.latency_floor(trial)()
        floors.copy_floor(trial)()
        wb.Kernel.builtin("touch")(world, None, 0, 0)

    assert compile_for_gpus(launch_all) == {"latency", "copy", "touch"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.uint8])
def test_the_kernels_that_we_teach_compile_for_the_gpu(dtype):
    texts = re.findall(
        r"```cuda\n(.*?)```", (files.NOTEBOOKS.parent / "README.md").read_text(), re.S
    )
    for path in files.NOTEBOOKS.glob("*.ipynb"):
        texts += [cell.source for cell in nbformat.read(path, 4).cells]
    sources = [text.partition("\n")[2] for text in texts if text.startswith("%%kernel")]
    assert len(sources) >= 2
    sources.append(sources[-1].replace("T>() + first", "T>() + step * count + first"))
    with wb.World(4, backend="cpu") as world:
        for source, timeline in product(sources, (False, True)):
            made = wb.Kernel(source).variant(world, 256, defines={"T": dtype})
            assert compiler.build_cubin(made, 90, 4, 4, timeline).stat().st_size > 0


def variant(kernel):
    return Variant(kernel.parsed, (("T", torch.float32),), (), 2, 32, 1, 0)


def test_phase_marks_cost_nothing_when_off():
    source = "__global__ void k(T* x) {{ {} x[0] = 1; }}"

    def machine_code(marks, timeline):
        cubin = compiler.build_cubin(variant(wb.Kernel(source.format(marks))), 90, 2, 2, timeline)
        return text_section(cubin.read_bytes())

    assert machine_code('wb::phase("a");', False) == machine_code("", False)
    assert machine_code('wb::phase("a");', True) != machine_code("", True)


def text_section(elf):
    def number(offset, size):
        return int.from_bytes(elf[offset : offset + size], "little")

    headers = [number(40, 8) + 64 * index for index in range(number(60, 2))]
    (executable,) = (header for header in headers if number(header + 8, 8) & 4)
    return elf[number(executable + 24, 8) :][: number(executable + 32, 8)]


def test_nvrtc_errors_point_at_the_line():
    kernel = wb.Kernel("__global__ void k(T* x) {\n  x[0] = oops;\n}", file="cell", first_line=2)
    with pytest.raises(wb.CompileError, match=r"^cell:3: .*oops.*\n    x\[0\] = oops;"):
        compiler.build_cubin(variant(kernel), 90, 2, 2)


def test_the_cache_is_keyed_on_headers_and_architecture():
    kernel = wb.Kernel.builtin("latency")
    edited = kernel.replace("polls % 256", "polls % 128", file="device/clock.cuh")
    builds = [(kernel, 90), (kernel, 90), (kernel, 80), (edited, 90)]
    paths = [
        compiler.build_cubin(variant(each), architecture, 2, 2) for each, architecture in builds
    ]
    assert paths[0] == paths[1] and len(set(paths)) == 3
