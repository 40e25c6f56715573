"""FlashInfer's MoE all-to-all and its fused routing, in every setting that cannot hang."""

from functools import partial

import torch
from torch import Tensor

from workbench.experiments.peers import libraries
from workbench.experiments.record import Setting, Trial, Unavailable

_TIMEOUT_SECONDS = 10


def _exchange(sentinel: bool, trial: Trial) -> list[Setting]:
    """Experts work in place in its workspace, which is its fastest way.

    The fence protocol is spared the further kernel that would set the ids of unused rows to -1.
    """
    import tvm_ffi

    world, point, x = trial.world, trial.point, trial.inputs["x"]
    ranks, (tokens, hidden), top_k = world.size, x[0].shape, point["top_k"]
    libraries.require_one_gpu(world)
    if (point["layout"], point["wire"]) != ("by_rank", "native") or point["experts"] % ranks:
        raise Unavailable("It has the by_rank layout only, and does not quantise.")
    if tokens == 0 or (sentinel and (x[0].dtype != torch.bfloat16 or hidden % 8)):
        raise Unavailable("It needs tokens, and its sentinel protocol whole packs of bfloat16.")
    outputs = trial.fresh_outputs()
    named = {**trial.inputs, **outputs}
    views = [{k: tvm_ffi.from_dlpack(v[rank]) for k, v in named.items()} for rank in range(ranks)]
    module, share = libraries.load("moe")
    names, numbers = module.moe_a2a_get_metainfo_index_pairs()
    known = {str(k).removeprefix("MOE_A2A_"): int(v) for k, v in zip(names, numbers, strict=True)}
    layout, rows = torch.empty(known["NUM_METAINFO_FIELDS"], dtype=torch.int64), ranks * x[0].nbytes
    padding = known["MAX_PAYLOADS"] * known["WORKSPACE_ALIGNMENT"]
    nbytes = rows + 8 * ranks * tokens * top_k + padding
    offsets = tvm_ffi.from_dlpack(layout)
    module.moe_a2a_get_workspace_layout(ranks, tokens, top_k, nbytes, rows, 0, 0, False, offsets)
    if sentinel:
        bfloat16 = known["SENTINEL_FORMAT_BF16"]
        module.moe_a2a_sentinel_extend_workspace_layout(offsets, tokens, bfloat16, hidden)
    nbytes = int(layout[known["WORKSPACE_SIZE_INDEX"]])
    memory = x[0].new_empty((ranks, nbytes + -nbytes % 4096), dtype=torch.uint8)
    workspace = tvm_ffi.from_dlpack(memory)
    for rank in range(ranks):
        module.moe_a2a_initialize(workspace, offsets, rank, ranks)
    region = "SENTINEL_RECV" if sentinel else "DISPATCH_PAYLOAD"
    start = int(layout[known[f"{region}_OFFSET_INDEX"]])
    layout[known["COMBINE_INPUT_OFFSET_INDEX"]] = start  # the combine reads what has arrived
    arrived = memory[:, start : start + rows].view(x[0].dtype).unflatten(1, (ranks, tokens, hidden))
    payloads = list(map(tvm_ffi.from_dlpack, arrived))

    def launch(pdl: bool, rank: int) -> None:
        own, shared = views[rank], (workspace, offsets, tokens, rank, ranks, top_k)
        with libraries.on_rank(world, rank):
            module.moe_a2a_dispatch(
                *(own["ids"], [own["x"], own["ids"], own["weights"]], *shared, point["experts"]),
                *(None, False, 1 if sentinel else -1, -1, sentinel, False, None),
                *(_TIMEOUT_SECONDS, pdl),
            )
            module.moe_a2a_combine(
                *(payloads[rank], tokens, *shared, start, not sentinel, False, False, False),
                *(None, own["out"], _TIMEOUT_SECONDS, pdl, sentinel),
            )

    def run(pdl: bool) -> tuple[list[Tensor]]:
        with world.rank_streams():
            for rank in range(ranks):
                launch(pdl, rank)
        return (outputs["out"],)

    # Its grids grow with the tokens, and all their blocks wait.
    fitting = [
        pdl for pdl in (True, False) if share.grid_of(partial(launch, pdl, 0), ranks * (1 + pdl))
    ]
    if not fitting:
        raise Unavailable("It refuses this shape, or its ranks' blocks cannot all be resident.")
    return [Setting(partial(run, pdl), {"pdl": pdl}) for pdl in fitting]


def _gate(trial: Trial) -> list[Setting]:
    import tvm_ffi

    world, point = trial.world, trial.point
    if (point["scoring"], point["dtype"]) != ("sigmoid", "float32") or point["tokens"] == 0:
        raise Unavailable("It scores with the sigmoid, and gives float32 weights for such logits.")
    outputs = trial.fresh_outputs()
    named = {**trial.inputs, **outputs}
    views = [{k: tvm_ffi.from_dlpack(v[r]) for k, v in named.items()} for r in range(world.size)]
    module, share = libraries.load("gate")
    options = [point[name] for name in ("groups", "top_groups", "top_k")]
    scale = trial.experiment.options(point, world.local_ranks)["scale"]

    def run(pdl: bool) -> tuple[list[Tensor], ...]:
        with world.rank_streams():
            for rank, own in enumerate(views):
                with libraries.on_rank(world, rank):
                    results = own["weights"], own["ids"]
                    module.NoAuxTc(own["logits"], own["bias"], *options, scale, *results, pdl, None)
        return tuple(outputs.values())

    if not share.grid_of(partial(run, False), 0):  # it does not wait, so any grid will do
        raise Unavailable("It refuses this shape.")
    return [Setting(partial(run, pdl), {"pdl": pdl}) for pdl in (True, False)]


EXCHANGE = (
    libraries.peer("flashinfer", "moe", partial(_exchange, False)),
    libraries.peer("flashinfer/sentinel", "moe", partial(_exchange, True)),
)
GATE = libraries.peer("flashinfer", "gate", _gate)
