"""How each upstream kernel is set up, called and judged. A case takes unpacked wheels' folders."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.checks.verdict import Verdict
from workbench.experiments.peers import libraries
from workbench.experiments.peers.wheels import Wheel

HERE = Path(__file__).parent
CALLS = 5  # enough for three buffers to be used again
Call = Callable[[list[Tensor], list[Tensor]], object]  # from each rank's input to its output


@cache
def _library(wheel: Path, launcher: str) -> wb.Library:
    return wb.Library(HERE / launcher, **libraries.flashinfer_options(wheel))


def _pointers(peers: wb.Peers) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(peers.addresses))(*peers.addresses)


def _each(world: wb.World, count: int, dtype: torch.dtype, value: float = 0) -> list[Tensor]:
    return [torch.full([count], value, dtype=dtype) for _ in world.devices]


def _check_sums(
    set_up: Callable[[wb.World], Call], ranks: int, shape: Sequence[int], **options: Any
) -> Verdict:
    """Small integers add up exactly in bf16, in any order."""
    inputs = torch.randint(1, 32, (CALLS, ranks, *shape), generator=torch.manual_seed(0)).bfloat16()

    def all_reduce(world: wb.World) -> list[Tensor]:
        call, outputs = set_up(world), torch.zeros_like(inputs)
        for x, out in zip(inputs, outputs, strict=True):
            call(list(x), list(out))
        return [outputs]

    sums = inputs.double().sum(1, keepdim=True).expand_as(inputs)
    return wb.check(all_reduce, oracle=lambda: sums, ranks=ranks, progress=False, **options)


def fusion(wheel: Path, ranks: int, algorithm: str) -> Verdict:
    options = {
        "gpus": ranks,
        "arguments": [algorithm],
        "progress": False,
        **libraries.flashinfer_options(wheel),
    }
    return wb.check(HERE / "fusion.cu", **options)


def helix(wheel: Path, ranks: int) -> Verdict:
    """It is told of 4 multiprocessors, which makes 2 channels with several entries each."""
    source = wheel / "flashinfer/data/csrc/nv_internal"
    sources = [HERE / "helix.cu", source / "tensorrt_llm/kernels/helixAllToAll.cu"]
    sources += [
        source / f"cpp/common/{name}.cpp"
        for name in ("envUtils", "tllmException", "stringUtils", "logger")
    ]
    library, (entries, dim) = (
        wb.Library(sources, multiprocessors=4, **libraries.flashinfer_options(wheel)),
        (6, 128),
    )
    o = torch.randn(CALLS, ranks, entries, ranks, dim, generator=torch.manual_seed(0)).half()
    stats = torch.randn(CALLS, ranks, entries, ranks, 2)

    def all_to_all(world: wb.World) -> list[Tensor]:
        nbytes = library.workspace_bytes(world, ranks)[0]
        memory = torch.zeros(ranks * nbytes + 128, dtype=torch.uint8)  # lines must be aligned
        own = list(memory[-memory.data_ptr() % 128 :][: ranks * nbytes].view(ranks, nbytes))
        workspace = wb.Peers(world, own, name="workspace").addresses[0]
        library.initialise(world, own, ranks)
        wb.all_reduce(world, _each(world, 1, torch.float32))  # a barrier after the set-up
        outputs = [torch.zeros_like(o), torch.zeros_like(stats)]
        for tensors in zip(o, stats, *outputs, strict=True):
            library.exchange(
                world, *map(list, tensors), entries, dim, workspace, world.local_ranks, ranks
            )
        return outputs

    right = [each.transpose(1, 3) for each in (o, stats)]
    return wb.check(all_to_all, oracle=lambda: right, ranks=ranks, ll128=True, progress=False)


def mnnvl(wheel: Path, ranks: int, algorithm: str) -> Verdict:
    library, (tokens, hidden), buffer_bytes = _library(wheel, "mnnvl.cu"), (4, 2048), 1 << 17

    def set_up(world: wb.World) -> Call:
        own = [each.fill_(-0.0) for each in world.empty(3 * buffer_bytes // 4)]
        peers = wb.Peers(world, own, name="buffers")
        flags = [torch.tensor([0, 2, buffer_bytes, *[0] * 9], dtype=torch.int32) for _ in own]
        rest = peers.table, own, peers.multicast, flags, world.local_ranks, ranks
        return lambda x, out: library.all_reduce(
            world, x, out, tokens, hidden, *rest, algorithm == "oneshot"
        )

    return _check_sums(set_up, ranks, (tokens, hidden), multicast=True)


def vllm(wheel: Path, ranks: int, algorithm: str) -> Verdict:
    """It takes two stages from 512 KiB, and never at 2 ranks."""
    library, count = _library(wheel, "vllm.cu"), 8192 if algorithm == "1stage" else 1 << 18

    def set_up(world: wb.World) -> Call:
        signals = wb.Peers(world, _each(world, 4096 + 2 * count, torch.uint8), name="signals")
        registered = _each(world, count, torch.bfloat16)
        inputs = wb.Peers(world, registered, name="registered")
        rank_data = wb.Peers(world, _each(world, 64, torch.uint8), name="rank_data").tensors
        library.connect(
            world, _pointers(signals), _pointers(inputs), list(rank_data), world.local_ranks, ranks
        )
        return lambda x, out, kept=(signals, rank_data): library.all_reduce(
            world, x, registered, out, count
        )

    return _check_sums(set_up, ranks, [count])


def sentinel(wheel: Path, ranks: int) -> Verdict:
    library, (tokens, hidden, top_k, experts) = _library(wheel, "sentinel.cu"), (3, 2048, 3, 8)
    x = torch.randint(
        1, 32, (CALLS, ranks, tokens, hidden), generator=torch.manual_seed(0)
    ).bfloat16()
    ids = torch.rand(CALLS, ranks, tokens, experts).argsort()[..., :top_k].int().contiguous()

    def round_trips(world: wb.World) -> Tensor:
        part = ranks * tokens * 2 * hidden
        armed = torch.tensor([0xFF, 0xFF, 0x88, 0x88, 0xFF], dtype=torch.uint8).repeat_interleave(
            part
        )
        peers = wb.Peers(world, [armed.clone() for _ in world.devices], name="workspace")
        state = [
            _each(world, count, torch.int32)
            for count in (part // 4, ranks * tokens * top_k, tokens * top_k, 2 * tokens, 4)
        ]
        outputs, sizes = torch.zeros_like(x), (part, tokens, hidden, top_k, experts)
        for tensors in zip(x, ids, outputs, strict=True):
            library.round_trip(
                world,
                *map(list, tensors),
                *state,
                _pointers(peers),
                *sizes,
                world.local_ranks,
                ranks,
            )
        return outputs

    visited = (
        torch.nn.functional.one_hot(ids.long() // (experts // ranks)).any(-2).sum(-1, keepdim=True)
    )
    return wb.check(round_trips, oracle=lambda: x.double() * visited, ranks=ranks, progress=False)


def sglang(wheel: Path, ranks: int, algorithm: str) -> Verdict:
    ffi, (tokens, hidden) = Wheel("apache-tvm-ffi", "0.1.16").fetch() / "tvm_ffi", (4, 1024)
    library = wb.Library(
        HERE / "sglang.cu",
        include=[wheel / "sglang/kernels/jit/include", ffi / "include"],
        defines={"SGL_CUDA_ARCH": 900},
        flags=[
            "-std=c++20",
            "--expt-relaxed-constexpr",
            f"-L{ffi}/lib",
            "-ltvm_ffi",
            f"-Xlinker=-rpath={ffi}/lib",
        ],
    )

    def set_up(world: wb.World) -> Call:
        peers = wb.Peers(
            world, _each(world, 2 * ranks * tokens * hidden, torch.bfloat16), name="workspace"
        )
        rest = _each(world, 2, torch.int32), world.local_ranks, ranks
        return lambda x, out: library.all_reduce(
            world, x, out, tokens, _pointers(peers), *rest, algorithm == "oneshot"
        )

    return _check_sums(set_up, ranks, (tokens, hidden))


@cache
def _quantized_module(wheel: Path) -> ModuleType:
    """The file as it is, with empty stand-ins for the rest of its package."""
    for name in ("", ".comm", ".api_logging", ".utils", ".comm.torch_symmetric_memory"):
        module = sys.modules[f"upstream{name}"] = ModuleType(f"upstream{name}")
        module.__path__ = [str(wheel / "flashinfer" / "comm")]
        vars(module).update(
            flashinfer_api=lambda function: function,
            register_custom_op=lambda *_, **__: lambda function: function,
            _enable_symm_mem_for_group=None,
        )
    return importlib.import_module("upstream.comm.quantized_allreduce")


def quantized(wheel: Path, ranks: int, algorithm: str) -> Verdict:
    """It rounds twice to FP8, each time by up to a sixteenth."""
    module, block, group, blocks = _quantized_module(wheel), 4096, 256, 2
    count = blocks * ranks * block
    groups, data_offset, nbytes = module._compute_layout(count, group, ranks)
    kernel = wb.Kernel(module._fp8_blockscale_2shot_kernel, blocks=blocks, threads=512)

    def set_up(world: wb.World) -> Call:
        buffers = wb.Peers(world, _each(world, nbytes, torch.uint8), name="buffers")
        pads = wb.Peers(world, _each(world, blocks * ranks, torch.int32), name="signal_pads")
        layout = count, groups, data_offset, block * ranks, world.local_ranks, ranks
        tiles = block, group, block // group, module.FP8_E4M3_MAX, algorithm == "pull"
        return lambda x, out: kernel(world, buffers.table, pads.table, x, out, *layout, *tiles)

    return _check_sums(set_up, ranks, [count], rtol=0.13)
