"""NCCL and torch's symmetric-memory kernels as contenders, where ranks have a GPU each."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workbench.experiments.record import Contender, Setting, Trial, Unavailable
from workbench.runtime.world import World

_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN", "avg": "AVG"}
_NCCL_OPS = ("sum", "prod", "max", "min", "avg")  # in the order of ncclRedOp_t


@cache
def _nccl_group(group: Any) -> Any:
    if "nccl" in dist.get_backend(group):
        return group
    ranks = dist.get_process_group_ranks(group)
    return dist.new_group(ranks, backend="nccl", use_local_synchronization=True)


def through_process_group(trial: Trial, group: Any) -> Setting:
    """The experiment's operation as torch.distributed does it, on any backend."""
    own = trial.with_own_inputs().inputs
    x, out, point = own["x"][0], trial.fresh_outputs()["out"][0], trial.point
    op = getattr(dist.ReduceOp, _OPS[point.get("op", "sum")])
    options = trial.experiment.options(point, trial.world.local_ranks)
    got, sent = (options.get(name, [None])[0] for name in ("output_splits", "input_splits"))
    calls: dict[str, tuple[Callable[[], object], Tensor]] = {
        "all_reduce": (partial(dist.all_reduce, x, op, group), x),  # in place: it has no other form
        "broadcast": (partial(dist.broadcast, x, group=group, group_src=point.get("root")), x),
        "all_gather": (partial(dist.all_gather_into_tensor, out, x, group), out),
        "reduce_scatter": (partial(dist.reduce_scatter_tensor, out, x, op, group), out),
        "all_to_all": (partial(dist.all_to_all_single, out, x, got, sent, group), out),
    }
    call, result = calls[trial.experiment.name]

    def run() -> list[Tensor]:
        call()
        return [result]

    return Setting(run, own_inputs=own)


def _in_one_process(trial: Trial) -> Setting:
    from torch.cuda import nccl

    own, name = trial.with_own_inputs().inputs, trial.experiment.name
    x, out = own["x"], trial.fresh_outputs()["out"]
    op = _NCCL_OPS.index(trial.point.get("op", "sum"))
    if name == "all_to_all":
        raise Unavailable("torch has no all-to-all for several GPUs in one process; use torchrun.")
    root = trial.point.get("root", 0)
    call = {
        "all_reduce": partial(nccl.all_reduce, x, out, op),
        # Older versions of torch ignore `root`, and always send the first tensor.
        "broadcast": partial(nccl.broadcast, x[root:] + x[:root]),
        "all_gather": partial(nccl.all_gather, x, out),
        "reduce_scatter": partial(nccl.reduce_scatter, x, out, op),
    }[name]

    def run() -> list[Tensor]:
        call()
        return x if name == "broadcast" else out

    return Setting(run, own_inputs=own)


def _has_one_thread(world: World) -> bool:
    return world.topology == "multi-gpu" and world.processes.group is None


def _nccl(trial: Trial) -> list[Setting]:
    world, group = trial.world, trial.world.processes.group
    set_up_by_user = group is not None and "nccl" in dist.get_backend(group)
    if world.topology != "multi-gpu" and not set_up_by_user:
        raise Unavailable("It needs a GPU for each rank.")
    if not dist.is_nccl_available():
        raise Unavailable("This build of torch has no NCCL.")
    if group is None:
        return [_in_one_process(trial)]
    return [through_process_group(trial, _nccl_group(group))]


def _symmetric_memory(trial: Trial) -> list[Setting]:
    import torch.distributed._symmetric_memory as symmetric_memory

    world, x = trial.world, trial.inputs["x"][0]
    if world.backend.name != "cuda" or world.processes.size == 1 or not world.maps_memory:
        raise Unavailable("It needs a process and a GPU for each rank, on NVLink.")
    fits = x.dtype in (torch.bfloat16, torch.float32) and x.nbytes and x.nbytes % 16 == 0
    if trial.point["op"] != "sum" or not fits or world.size not in (2, 4, 8):
        raise Unavailable("It sums whole packs of bfloat16 or float32 over 2, 4 or 8 ranks.")
    # Its input has to be in symmetric memory, so it gets it there for free.
    staged = symmetric_memory.empty(x.numel(), dtype=x.dtype, device=x.device)
    symmetric_memory.rendezvous(staged, world.processes.group)
    staged.copy_(x.flatten())
    out, name = trial.fresh_outputs()["out"], world.processes.group.group_name

    def run() -> list[Tensor]:
        torch.ops.symm_mem.one_shot_all_reduce_out(staged, "sum", name, out[0].view(-1))
        return out

    def in_place(operation: Any, needs_multicast: bool = False) -> list[Setting]:
        own = symmetric_memory.empty(x.numel(), dtype=x.dtype, device=x.device)
        handle = symmetric_memory.rendezvous(own, world.processes.group)
        # Each allocation gets a multicast address of its own, or none.
        if needs_multicast and not all(world.rendezvous("multicast", bool(handle.multicast_ptr))):
            return []
        view = own.copy_(x.flatten()).view_as(x)
        configuration = {"algorithm": operation.__name__}

        def run_in_place() -> list[Tensor]:
            return [operation(own, "sum", name).view_as(x)]

        return [Setting(run_in_place, configuration, own_inputs={"x": [view]})]

    settings = [Setting(run, {"algorithm": "one_shot_all_reduce"})]
    settings += in_place(torch.ops.symm_mem.two_shot_all_reduce_)
    if world.header.multicast:  # or the user has turned it off
        settings += in_place(torch.ops.symm_mem.multimem_all_reduce_, needs_multicast=True)
    return settings


NCCL = Contender("nccl", _nccl, drives_all_gpus=_has_one_thread)
SYMMETRIC_MEMORY = Contender("torch-symmetric-memory", _symmetric_memory)
