"""vLLM's custom all-reduce, as FlashInfer ships it, in every setting that cannot hang."""

import ctypes
from functools import partial
from itertools import product
from typing import Any

import torch

from workbench.experiments.peers import libraries
from workbench.experiments.record import Setting, Trial, Unavailable

_THREADS = 512  # vllm.cu


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", ctypes.c_void_p),
        ("signals", ctypes.c_void_p * 8),
        ("out", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("numbers", ctypes.c_int * 5),
    )


def _settings(trial: Trial) -> list[Setting]:
    """It reads its peers' inputs in place, so it is spared the copy to a registered buffer."""
    world, x = trial.world, trial.inputs["x"]
    libraries.require_bfloat16_sum(trial)
    library, share = libraries.load_launcher("vllm")
    out, packs = trial.fresh_outputs()["out"], x[0].nbytes // 16
    addresses = [own.data_ptr() for own in x] + [0] * (8 - len(x))
    tables = [own.new_tensor(addresses, dtype=torch.int64) for own in x]
    # The second stage's sums lie behind the flags.
    signals = [own.new_zeros(library.signal_bytes() + own.nbytes, dtype=torch.uint8) for own in x]

    def launch(rank: int, blocks: int, stages: int) -> None:
        call = _Call(
            tables[rank].data_ptr(),
            tuple(each.data_ptr() for each in signals),
            out[rank].data_ptr(),
            world.backend.stream_of(rank).cuda_stream,
            (rank, world.size, packs, blocks, stages),
        )
        with torch.cuda.device(world.devices[rank]):
            if status := library.all_reduce(ctypes.byref(call)):
                raise RuntimeError(f"vLLM's launch gave CUDA error {status}.")

    def run(blocks: int, stages: int) -> Any:
        with world.rank_streams():
            for rank in range(world.size):
                launch(rank, blocks, stages)
        return (out,)

    counts = {min(most, -(-packs // _THREADS)) for most in (8, 16, 32, library.most_blocks())}
    settings = [
        Setting(partial(run, blocks, stages), {"blocks": blocks, "stages": stages})
        for blocks, stages in product(sorted(counts), (1, 2))
        if share.grid_of(partial(launch, 0, blocks, stages), libraries.ranks_on_a_gpu(world))
    ]
    if not settings:
        raise Unavailable("Its ranks' blocks cannot all be resident.")
    return settings


ALL_REDUCE = libraries.peer("flashinfer/vllm", "vllm", _settings)
