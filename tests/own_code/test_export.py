import re
import subprocess

import pytest
import torch
from typer.testing import CliRunner

import workbench as wb
from reports import exported
from workbench.cli.main import app
from workbench.runtime.launch.plan import recording

# Small, so that each has few builds.
SIZES = {
    "all_reduce": {"hidden": 512, "max_tokens": 3, "algorithm": "twoshot", "dtype": "float32"},
    "all_reduce_rmsnorm": {"hidden": 2880, "max_tokens": 4},
    "helix_all_to_all": {"dim": 128, "max_entries": 20, "dtype": "float16"},
    "helix_reduce": {"dim": 64, "max_entries": 5},
    "moe_exchange": {"hidden": 256, "experts": 8, "top_k": 2, "max_tokens": 4},
}
PULL = """
__global__ void gather(wb::Comm comm, wb::Symmetric<T> x, const int* order, T* out, long size,
                       float gain, wb::Constant<int> step) {
  comm.wait_for_entries();
  for (int peer = 0; peer < comm.size(); ++peer)
    for (int i = threadIdx.x; i < min(size, 1000); i += step)
      out[order[peer] * size + i] = comm.load(peer, x + i) * gain;
  comm.barrier();
}"""
SAME_BITS = "The samples agree, and all bits are the package's."


def export_pull(world, folder, source=PULL, **options):
    x = world.empty(48)
    order = [torch.tensor([1, 0], dtype=torch.int32, device=at) for at in world.devices]
    out = [torch.empty(96, device=at) for at in world.devices]
    x[0].fill_(7)
    arguments = x, order, out, 48, [1.0, 2.0], 32
    files = wb.Kernel(source, threads=32).export(world, *arguments, to=folder, **options)
    assert x[0].eq(7).all()
    return files


def build(folder, *more):
    program, warnings = exported.build(folder / "example.cu", *more, arch="sm_90")
    assert warnings == ""
    return program


@pytest.mark.parametrize("operation", SIZES)
def test_an_example_passes_the_check_with_the_packages_bits(
    operation, tmp_path, with_nvcc, monkeypatch
):
    # Past a header's first branches.
    monkeypatch.setattr("workbench.exporting.example.CHECKED_SIZE", 19)
    files = wb.export(operation, tmp_path, ranks=2, backend="cpu", **SIZES[operation])
    assert not re.search(rf'#include "(?!{operation}\.cuh)', files.header.read_text())
    assert SAME_BITS in wb.check(files.example, gpus=2, schedules=1).require().output


def test_a_users_kernel_builds_in_two_translation_units_and_passes(tmp_path, with_nvcc):
    with wb.World(2, backend="cpu") as world:
        files = export_pull(world, tmp_path)
    (other := tmp_path / "other.cu").write_text(
        '#include "gather.cuh"\nint peer_of(const wb_gather::Rank& rank) '
        "{ return wb_gather::error(rank).peer; }"
    )
    build(tmp_path, other)
    assert SAME_BITS in wb.check(files.example, gpus=2, schedules=1).require().output


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("header", "* gain;", "* gain + 1;", "The results are WRONG"),
        (
            "example",
            "  on_each_rank(call);\n  finish",
            "  CHECK(cudaSetDevice(0));\n  call(0);\n  finish",
            "Rank 0 gave up on rank 1",
        ),
    ],
)
def test_the_example_notices_a_wrong_result_and_a_missing_rank(
    file, old, new, said, tmp_path, with_nvcc
):
    with wb.World(2, backend="cpu") as world:
        files = export_pull(world, tmp_path)
    path = getattr(files, file)
    path.write_text(path.read_text().replace(old, new, 1))
    verdict = wb.check(files.example, gpus=2, schedules=1)
    assert not verdict and said in verdict.output


@pytest.mark.gpu
@pytest.mark.parametrize("operation", [*SIZES, "a user's"])
def test_on_a_gpu_an_example_gives_the_packages_bits(operation, tmp_path, with_nvcc):
    with wb.World(2, backend="cuda") as world:
        if operation in SIZES:
            wb.export(operation, tmp_path, world=world, **SIZES[operation])
        else:
            export_pull(world, tmp_path)
    done = subprocess.run([build(tmp_path), "20"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and SAME_BITS in done.stdout and "us a call" in done.stdout


@pytest.mark.parametrize("operation", [*SIZES, "pull"])
def test_the_benchmark_of_the_examples_makes_each_ones_launches(operation, monkeypatch):
    monkeypatch.setattr(exported, "ROWS", 3)
    sizes = {name: each for name, each in SIZES.get(operation, {}).items() if name != "dtype"}
    monkeypatch.setattr(exported, "SIZES", {operation: sizes} if sizes else {})
    with wb.World(2, backend="cpu") as world, recording(world) as launched:
        exported.call_in_package(operation, world)()
    assert len(launched) == (2 if operation == "moe_exchange" else 1)


def test_each_size_gets_the_launch_that_the_package_would_make(tmp_path):
    sizes = {"ranks": 8, "hidden": 7168, "max_tokens": 8, "backend": "cpu"}
    text = wb.export("all_reduce_rmsnorm", tmp_path, **sizes).header.read_text()
    # One-shot holds while bytes x 7 x 6 is at most 2 MiB.
    branches = re.findall(r"tokens <= (\d+)|enqueue\(\w+::wb_all_reduce_(\w+)", text)
    assert list(map("".join, branches)) == ["0", "oneshot", "3", "oneshot", "twoshot"]
    assert "7168ll * tokens" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("all_reduce_rmsnorm --hidden 64 --quantize fp8", "cannot serve quantize"),
        ("moe_exchange --model deepseek-v3 --layout by_expert", "cannot serve layout"),
        ("all_reduce --hidden 64 --multicast true", "cannot serve multicast"),
        ("all_reduce --hidden 33", "cannot serve hidden=33"),
        ("all_reduce --hidden 64 --max-tokens 99999", "max_tokens"),
        ("all_reduce --hidden 64 --dtype int32", "dtype"),
        ("all_reduce --hidden 64 --name a/b", "identifier"),
        ("helix_reduce", "give dim"),
        ("broadcast --hidden 64", "operation"),
    ],
)
def test_what_export_cannot_serve_is_refused_by_name(words, message, tmp_path):
    done = CliRunner().invoke(app, ["export", *words.split(), "--ranks", "2", "-o", str(tmp_path)])
    assert isinstance(done.exception, wb.WorkbenchError) and message in str(done.exception)
    assert not list(tmp_path.iterdir())


def test_it_overwrites_only_what_it_wrote_and_nobody_edited(tmp_path):
    with wb.World(2, backend="cpu") as world:
        first = export_pull(world, tmp_path).header.read_text()
        files = export_pull(world, tmp_path, PULL.replace("1000", "2000"))
        assert (second := files.header.read_text()) != first
        for mine in (files.example.read_text() + "// mine\n", "int main() {}"):
            files.example.write_text(mine)
            with pytest.raises(wb.InvalidArgument, match=r"example\.cu is there already"):
                export_pull(world, tmp_path)
            assert (files.example.read_text(), files.header.read_text()) == (mine, second)
