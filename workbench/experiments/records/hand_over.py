"""The put and the wait that `wb.layers.HandOver` is made of, round a ring of ranks."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.experiments.contenders import of_settings
from workbench.experiments.record import (
    FLOAT,
    HIDDEN,
    RANKS,
    TOKENS,
    Expected,
    Experiment,
    PerRank,
    Point,
    Setting,
    Trial,
    random_rows,
    tensor_bytes,
)
from workbench.layers.model.link import Link
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.tensors import ceil_div


def _oracle(inputs: PerRank, point: Point) -> dict[str, Expected]:
    x = inputs["x"]
    return {"out": Expected([x[-1], *x[:-1]], x[0].dtype, rounded=False)}


def _ours(trial: Trial, kernel: Kernel | None = None) -> list[Setting]:
    world, x, nbytes = trial.world, trial.inputs["x"], tensor_bytes(trial.point)
    half = ceil_div(nbytes, 256) * 256
    link = Link(world, 2 * half, kernel=kernel)
    for memory, own in zip(link.memory, x, strict=True):
        memory[:nbytes] = own.view(-1).view(torch.uint8)
    arrived = [memory[half : half + nbytes] for memory in link.memory]
    out = [each.view(x[0].dtype).view(x[0].shape) for each in arrived]
    after, before = ([(r + step) % world.size for r in world.local_ranks] for step in (1, -1))

    def run() -> list[Tensor]:
        link.put(after, 0, half, 0, nbytes)
        link.wait(before, 0, 1)
        if world.topology == "emulated":  # a reader, for a check to see what the wait orders
            Kernel.builtin("touch")(world, arrived, nbytes, 0, threads=32)
        return out

    return [Setting(run)]


EXPERIMENTS = (
    Experiment(
        name="hand_over",
        summary="Every rank puts a layer's cache of `tokens` tokens into the next rank's.",
        parameters=(RANKS, replace(TOKENS, least=1), replace(HIDDEN, default=1024), FLOAT),
        make_inputs=random_rows,
        oracle=_oracle,
        floor_bytes=lambda point: 2.0 * point["ranks"] * tensor_bytes(point),
        contenders=(of_settings("workbench", _ours),),
        kernels=("hand_over",),
        with_kernel=_ours,
        check_points=({"tokens": 3, "hidden": 264}, {"tokens": 1, "hidden": 5}),
    ),
)
