"""FlashInfer's `trtllm_allreduce_fusion` as a contender, in every setting that cannot hang."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from workbench.experiments.peers import libraries
from workbench.experiments.record import Setting, Trial, Unavailable

_RANKS = (2, 4, 8)  # it also takes 16, which cannot have a stream each on one GPU
_PDL = ("off", "trigger at end", "trigger early")
_BARRIER_FLAGS = 256
_MAX_ONESHOT_BYTES = 2**31 - 2**21


def _workspace_tables(trial: Trial, oneshot: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Each rank's table of pointers, as its launcher expects it, and the memory behind them."""
    x = trial.inputs["x"]
    ranks, elements = len(x), x[0].numel()
    staging = [each.new_zeros(8 if oneshot else 2 * elements) for each in x]
    flags = [each.new_zeros(ranks * _BARRIER_FLAGS, dtype=torch.int32) for each in x]
    lamport = [each.new_full((3 * ranks * elements if oneshot else 8,), -0.0) for each in x]
    buffer_bytes = ranks * x[0].nbytes if oneshot else 0
    states = [each.new_tensor([0, 0, 0, buffer_bytes, 0], dtype=torch.int32) for each in x]
    shared = [*staging, *flags, *lamport]
    tables = [
        state.new_tensor([each.data_ptr() for each in (*shared, state)], dtype=torch.int64)
        for state in states
    ]
    return tables, shared + states


def _shares(trial: Trial) -> list[int]:
    """How many multiprocessors to tell each rank that it has."""
    world = trial.world
    whole = torch.cuda.get_device_properties(world.devices[0]).multi_processor_count
    sharing = libraries.ranks_on_a_gpu(world)
    even = whole // 16 * 16 // sharing
    return sorted({even // 2, even, whole // sharing, min(2 * even, whole), whole})


def _settings(oneshot: bool, trial: Trial) -> list[Setting]:
    import tvm_ffi

    world, x = trial.world, trial.inputs["x"]
    tokens, hidden = x[0].shape
    if world.size not in _RANKS or len(x) != world.size or trial.point.get("op", "sum") != "sum":
        raise Unavailable("It sums over 2, 4 or 8 ranks of one process.")
    if tokens == 0 or hidden * x[0].element_size() % 16 or x[0].element_size() > 4:
        raise Unavailable("It needs tokens, in rows of a multiple of 16 bytes.")
    if not x[0].is_floating_point():
        raise Unavailable("It takes only floats.")
    if not oneshot and tokens <= world.size:
        raise Unavailable("Its two-shot needs more tokens than ranks.")
    if oneshot and world.size * x[0].nbytes > _MAX_ONESHOT_BYTES:
        raise Unavailable("The message is too large for its one-shot.")

    tables, memory = _workspace_tables(trial, oneshot)
    outputs = trial.fresh_outputs()
    fused = "weight" in trial.inputs
    named = {**trial.inputs, **outputs, "table": tables}
    views = [{k: tvm_ffi.from_dlpack(v[r]) for k, v in named.items()} for r in range(world.size)]

    def launch(function: Any, rank: int, pdl: str, in_float32: bool) -> None:
        own = views[rank]
        plain, normed = (None, own["out"]) if fused else (own["out"], None)
        with libraries.on_rank(world, rank):
            function(
                *(own["x"], world.size, rank, tokens, hidden, own["table"]),
                *(pdl != "off", oneshot, pdl != "trigger early", in_float32, int(fused)),
                *(plain, own.get("residual"), own.get("residual_out"), normed, None, None),
                *(own.get("weight"), 1e-6, None, None, None, None),
            )

    def run(function: Any, pdl: str, in_float32: bool, keep_alive: object = memory) -> Any:
        with world.rank_streams():
            for rank in range(world.size):
                launch(function, rank, pdl, in_float32)
        return tuple(outputs.values())

    sharing = libraries.ranks_on_a_gpu(world)
    settings: dict[object, Setting] = {}
    for count, pdl, in_float32 in product(_shares(trial), _PDL[: 2 + oneshot], (True, False)):
        module, share = libraries.load("all_reduce", count)
        function = module.trtllm_allreduce_fusion
        # All ranks' blocks must be resident, and with an early trigger their successors' too.
        launches = sharing * (2 if pdl == "trigger early" and sharing > 1 else 1)
        if grid := share.grid_of(partial(launch, function, 0, pdl, in_float32), launches):
            configuration = {"multiprocessors": count, **grid, "pdl": pdl, "fp32_acc": in_float32}
            setting = Setting(partial(run, function, pdl, in_float32), configuration)
            settings.setdefault((*grid.values(), pdl, in_float32), setting)
    if not settings:
        raise Unavailable("It refuses this shape, or its ranks' blocks cannot all be resident.")
    return list(settings.values())


ALL_REDUCE = tuple(
    libraries.peer(f"flashinfer/{name}", "all_reduce", partial(_settings, name == "oneshot"))
    for name in ("oneshot", "twoshot")
)
