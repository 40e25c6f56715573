"""NCCL with all ranks on one GPU, which it allows from 2.30 on."""

import importlib.util
import os
from functools import cache
from typing import Any

import torch

from workbench.experiments.record import Contender, Setting, Trial, Unavailable

_OLDEST = 2, 30
_MOST_BLOCKS = 64  # its own limit


def _missing() -> str | None:
    if importlib.util.find_spec("nccl") is None or importlib.util.find_spec("nccl.core") is None:
        return 'It needs nccl4py. In the project\'s folder, run pip install ".[gin]".'
    loaded = importlib.import_module("nccl.core").get_version().libnccl
    is_new = loaded and loaded.version.release >= _OLDEST
    return None if is_new else "It needs NCCL {}.{} or later.".format(*_OLDEST)


@cache
def _communicators(gpu: int, ranks: int) -> Any:
    """NCCL reads these variables once, and a peer's process has one world."""
    from nccl.core import Communicator

    # A block fills a multiprocessor, and all ranks' blocks must be resident.
    share = torch.cuda.get_device_properties(gpu).multi_processor_count // ranks
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    os.environ["NCCL_MAX_CTAS"] = str(min(share, _MOST_BLOCKS))
    return Communicator.init_all([gpu] * ranks)


def _settings(trial: Trial) -> list[Setting]:
    from nccl import core

    world, x = trial.world, trial.inputs["x"]
    if not 1 < len(x) == world.size <= 8 or len(set(world.devices)) > 1 or not x[0].numel():
        raise Unavailable("It takes messages of 2 to 8 ranks on one GPU, in one process.")
    communicators = _communicators(world.devices[0].index, world.size)
    out, op = trial.fresh_outputs()["out"], getattr(core, trial.point["op"].upper())

    def run() -> Any:
        with world.rank_streams(), core.group():
            for rank, own in enumerate(communicators):
                stream = world.backend.stream_of(rank).cuda_stream
                own.allreduce(x[rank], out[rank], op, stream=stream)
        return (out,)

    version = str(core.get_version().libnccl.version)
    return [Setting(run, {"version": version, "most_blocks": int(os.environ["NCCL_MAX_CTAS"])})]


ALL_REDUCE = Contender(
    "nccl/shared-gpu", _settings, launches=True, peer=True, missing=_missing, by_default=False
)
