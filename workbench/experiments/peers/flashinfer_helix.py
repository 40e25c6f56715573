"""FlashInfer's decode context-parallel exchanges, in every setting that cannot hang."""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from workbench.collectives.helix.api import helix_merge
from workbench.experiments.peers import libraries
from workbench.experiments.record import Setting, Trial, Unavailable

_SIXTEENTHS = (16, 12, 8, 6, 4, 3, 2)  # of the GPU, that a rank is told it has
_LARGEST_KEPT = 4
_FIFO_SLOTS = 4
_MERGE_BLOCKS = (16, 32, 64, 128, 256, 512, 1024)
_MOST_UNSPREAD_ENTRIES = 64  # its own launcher spreads the rows from 16 on


class _Merge(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 6), ("numbers", ctypes.c_int * 6))


def _exchanges(trial: Trial) -> list[tuple[Callable[[], Any], dict[str, Any]]]:
    import tvm_ffi

    world, o, stats = trial.world, trial.inputs["partial_o"], trial.inputs["softmax_stats"]
    libraries.require_one_gpu(world)
    if len(o[0]) == 0 or trial.point.get("channels"):
        raise Unavailable("It needs entries, and its channels follow from its share of the GPU.")
    whole = torch.cuda.get_device_properties(world.devices[0]).multi_processor_count
    # A channel takes two blocks, and channels beyond the entries would be idle.
    shares = sorted({min(whole * each // 32 * 2, 2 * len(o[0])) for each in _SIXTEENTHS})
    workspaces: dict[int, Tensor] = {}

    outputs = [torch.empty_like(own) for own in o], [torch.empty_like(own) for own in stats]
    views = [list(map(tvm_ffi.from_dlpack, own)) for own in zip(o, stats, *outputs, strict=True)]

    def launch(module: Any, workspace: Tensor, pdl: bool, rank: int) -> None:
        with libraries.on_rank(world, rank):
            memory = tvm_ffi.from_dlpack(workspace)
            module.alltoall_dcp_native_into(*views[rank], memory, rank, len(o), pdl)

    def run(module: Any, workspace: Tensor, pdl: bool, left_room: bool) -> tuple[list[Tensor], ...]:
        with world.rank_streams():
            for rank in range(world.size):
                launch(module, workspace, pdl, rank)
        world.backend.note_foreign_launches(left_room)
        return outputs

    found: list[tuple[Callable[[], Any], dict[str, Any]]] = []
    for pdl in (True, False):
        kept = 0
        for count in reversed(shares):
            module, share = libraries.load("helix", count)
            dry = partial(launch, module, o[0].new_empty((len(o), 1), dtype=torch.int64), pdl, 0)
            # Under PDL it triggers at once, so the successors' blocks must be resident too.
            if kept == _LARGEST_KEPT or not (grid := share.grid_of(dry, len(o) * (1 + pdl))):
                continue
            if count not in workspaces:
                words = module.get_dcp_workspace_size_per_rank(len(o)) // 8
                workspaces[count] = o[0].new_empty((len(o), words), dtype=torch.int64)
                for rank in range(len(o)):
                    module.initialize_dcp_workspace(workspaces[count], rank, len(o))
                # On a shared GPU it can read a line's flag before its data. Once all its FIFO slots
                # have held these very inputs, that shows only where a call wraps around them.
                for _ in range(_FIFO_SLOTS):
                    run(module, workspaces[count], False, False)
                world.synchronize()
                for tensor in (*outputs[0], *outputs[1]):
                    tensor.zero_()  # each setting must write them itself
            kept += 1
            left_room = 2 * len(o) * share.blocks <= share.resident_blocks
            configuration = {"multiprocessors": count, **grid, "pdl": pdl}
            found.append((partial(run, module, workspaces[count], pdl, left_room), configuration))
    if not found:
        raise Unavailable("It refuses this shape, or its ranks' blocks cannot all be resident.")
    return found


def _exchange(trial: Trial) -> list[Setting]:
    return [Setting(*each) for each in _exchanges(trial)]


def _exchange_then_merge(trial: Trial) -> list[Setting]:
    out = trial.fresh_outputs()["out"]

    def run(exchange: Callable[[], Any]) -> tuple[list[Tensor]]:
        with trial.world.rank_streams():
            return (helix_merge(trial.world, *exchange(), out=out),)

    return [Setting(partial(run, exchange), chosen) for exchange, chosen in _exchanges(trial)]


def _fused_merge(trial: Trial) -> list[Setting]:
    """It takes the statistics as one logarithm, which is worked out beforehand."""
    world, o = trial.world, trial.inputs["partial_o"]
    libraries.require_one_gpu(world)
    entries, ranks, dim = o[0].shape
    if entries == 0 or o[0].dtype != torch.bfloat16:
        raise Unavailable("Here it needs entries, in bfloat16.")
    library, share = libraries.load_launcher("merge")
    lse = [own[..., 0] + own[..., 1].log() for own in trial.inputs["softmax_stats"]]
    out, nbytes = trial.fresh_outputs()["out"], 256 + 2 * (o[0].nbytes + lse[0].nbytes)
    memory = o[0].new_zeros((ranks, nbytes + -nbytes % 256), dtype=torch.uint8)

    def launch(rank: int, blocks: int, spreads: bool) -> None:
        addresses = (each.data_ptr() for each in (o[rank], out[rank], lse[rank], memory))
        words = *addresses, memory.stride(0), world.backend.stream_of(rank).cuda_stream
        call = _Merge(words, (rank, ranks, entries, dim, blocks, spreads))
        if status := library.exchange_and_merge(ctypes.byref(call)):
            raise RuntimeError(f"FlashInfer's launch gave CUDA error {status}.")

    def run(blocks: int, spreads: bool) -> tuple[list[Tensor]]:
        with world.rank_streams(), torch.cuda.device(memory.device):
            for rank in range(ranks):
                launch(rank, blocks, spreads)
        return (out,)

    counts = {min(each, most) for each in _MERGE_BLOCKS for most in (entries * ranks, entries)}
    fitting = [
        blocks
        for blocks in sorted({max(each, ranks) for each in counts})
        if share.grid_of(partial(launch, 0, blocks, True), ranks)
        and share.grid_of(partial(launch, 0, blocks, False), ranks)
    ]
    if not fitting:
        raise Unavailable("Its ranks' blocks cannot all be resident.")
    return [
        Setting(partial(run, blocks, spreads), {"blocks": blocks, "spreads_rows": spreads})
        for blocks, spreads in product(fitting[-_LARGEST_KEPT:], (True, False))
        if spreads or entries <= _MOST_UNSPREAD_ENTRIES
    ]


EXCHANGE = libraries.peer("flashinfer", "helix", _exchange)
EXCHANGE_THEN_MERGE = libraries.peer("flashinfer/then-merge", "helix", _exchange_then_merge)
FUSED_MERGE = libraries.peer("flashinfer/fused", "merge", _fused_merge)
