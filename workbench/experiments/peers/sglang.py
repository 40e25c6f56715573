"""SGLang's push all-reduce as a contender, in every setting that cannot hang."""

import ctypes
from functools import partial
from itertools import product
from typing import Any

import torch

from workbench.experiments.peers import libraries
from workbench.experiments.record import Setting, Trial, Unavailable

# As sglang.cu builds them: the forms in the order of its enum, and each width's clusters.
_FORMS = ("one-shot", "one-shot, one wave", "one-shot, trigger early", "two-shot")
_CLUSTERS = {4096: (1, 2, 4, 8), 7168: (1, 2, 4, 7)}
_TENSORS = ("x", "residual", "weight", "out", "residual_out")


class _Call(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.c_void_p * len(_TENSORS)),
        ("workspaces", ctypes.c_void_p * 8),
        ("counter", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("numbers", ctypes.c_int * 6),
    )


def _settings(trial: Trial) -> list[Setting]:
    world, x = trial.world, trial.inputs["x"]
    tokens, hidden = x[0].shape
    libraries.require_bfloat16_sum(trial)
    if hidden not in _CLUSTERS:
        raise Unavailable(f"It is built for the hidden sizes {' and '.join(map(str, _CLUSTERS))}.")
    if torch.cuda.get_device_capability(world.devices[0])[0] < 9:
        raise Unavailable("Its clusters need Hopper or later.")
    library, share = libraries.load_launcher("sglang")
    outputs = trial.fresh_outputs()
    named = {**trial.inputs, **outputs}
    workspaces = [own.new_zeros(2 * world.size * own.numel()) for own in x]
    counters = [own.new_zeros(1, dtype=torch.int64) for own in x]

    def launch(rank: int, cluster: int, form: int) -> None:
        call = _Call(
            tuple(named[name][rank].data_ptr() if name in named else 0 for name in _TENSORS),
            tuple(each.data_ptr() for each in workspaces),
            counters[rank].data_ptr(),
            world.backend.stream_of(rank).cuda_stream,
            (rank, world.size, tokens, hidden, cluster, form),
        )
        with torch.cuda.device(world.devices[rank]):
            if status := library.all_reduce(ctypes.byref(call)):
                raise RuntimeError(f"SGLang's launch gave CUDA error {status}.")

    def run(cluster: int, form: int) -> Any:
        with world.rank_streams():
            for rank in range(world.size):
                launch(rank, cluster, form)
        return tuple(outputs.values())

    sharing, settings = libraries.ranks_on_a_gpu(world), []
    for cluster, (form, name) in product(_CLUSTERS[hidden], enumerate(_FORMS)):
        # All ranks' blocks must be resident, and with an early trigger their successors' too.
        launches = sharing * (2 if "early" in name and sharing > 1 else 1)
        if grid := share.grid_of(partial(launch, 0, cluster, form), launches):
            settings.append(Setting(partial(run, cluster, form), {"form": name, **grid}))
    if not settings:
        raise Unavailable("It has a cluster for each token, and they cannot all be resident.")
    return settings


ALL_REDUCE = libraries.peer("sglang", "sglang", _settings)
