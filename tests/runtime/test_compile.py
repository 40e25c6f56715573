import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import product

import nbformat
import pytest
import torch

import workbench as wb
from workbench.bench import floors
from workbench.experiments import all_experiments
from workbench.runtime import files
from workbench.runtime.backend import Budget, Variant
from workbench.runtime.cuda import compiler


@pytest.fixture(autouse=True)
def nvrtc(need):
    need(find_spec("cupy"), "cupy")


def variants_of_a_gpu(monkeypatch, cluster):
    """What every experiment launches when it has a GPU's budget."""
    variants = set()
    with wb.World(8, backend="cpu", multicast=cluster > 1) as world:
        monkeypatch.setattr(world.backend, "budget", lambda _: Budget(16, 512, cluster))
        monkeypatch.setattr(world.backend, "resident_blocks", lambda *_: 1 << 20)
        monkeypatch.setattr(world.backend, "submit", lambda call: variants.add(call.plan.variant))
        for record in all_experiments().values():
            for shape in ({"tokens": 1, "hidden": 8}, {"tokens": 1}, {"tokens": 40}):
                trial = record.trial(world, record.grid({"ranks": 8, **shape})[0])
                for contender in record.contenders:
                    if contender.tolerance is None:
                        contender.settings(trial)[0].run()
        floors.latency_floor(trial)()
        floors.copy_floor(trial)()
        wb.Kernel.builtin("touch")(world, None, 0, 0)
    return variants


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_kernel_compiles_without_a_gpu(architecture, monkeypatch):
    variants = variants_of_a_gpu(monkeypatch, cluster=1 if architecture == 80 else 8)
    assert {variant.source.file for variant in variants} == {
        path.relative_to(files.KERNELS).as_posix() for path in files.KERNELS.glob("*/*.cu")
    }
    assert any(("multicast", True) in each.constants for each in variants) == (architecture > 80)
    for variant in variants:
        assert compiler.build_cubin(variant, architecture, 8, 8).read_bytes().startswith(b"\x7fELF")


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


def test_the_cache_never_shows_half_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))

    def slowly(path):
        with path.open("wb", buffering=0) as file:
            for _ in range(2000):
                file.write(b"x")

    def fails(path):
        path.write_bytes(b"half")
        raise OSError

    with pytest.raises(OSError):
        files.cached("a", (1,), fails)
    with ThreadPoolExecutor(8) as pool:
        sizes = pool.map(lambda _: len(files.cached("a", (1,), slowly).read_bytes()), range(32))
    assert set(sizes) == {2000} and len(list((tmp_path / "kernels").iterdir())) == 1
