"""FlashInfer's decode context-parallel all-to-all, in every setting that cannot hang."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.collectives.helix.api import helix_merge
from workbench.experiments.peers import libraries
from workbench.experiments.record import Setting, Trial, Unavailable

_SIXTEENTHS = (16, 12, 8, 6, 4, 3, 2)  # of the GPU, that a rank is told it has
_LARGEST_KEPT = 4
_FIFO_SLOTS = 4


def _exchanges(trial: Trial) -> list[tuple[Callable[[], Any], dict[str, Any]]]:
    import tvm_ffi

    world, o, stats = trial.world, trial.inputs["partial_o"], trial.inputs["softmax_stats"]
    if not 1 < world.size <= 8 or len(o) < world.size or len(set(world.devices)) > 1:
        raise Unavailable("Here it takes 2 to 8 ranks on one GPU: its workspace is one tensor.")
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


EXCHANGE = libraries.peer("flashinfer", "helix", _exchange)
EXCHANGE_THEN_MERGE = libraries.peer("flashinfer/then-merge", "helix", _exchange_then_merge)
