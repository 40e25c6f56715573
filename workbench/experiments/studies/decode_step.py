"""One decode step of a model in each parallel mode, against transformers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.experiments.compare import compare_rows, row_errors
from workbench.experiments.record import (
    RANKS,
    Beside,
    Parameter,
    Point,
    Setting,
    Unavailable,
    study,
)
from workbench.layers import Decoder
from workbench.layers.model.decoder import MODES
from workbench.layers.model.random_models import MODELS, random_model
from workbench.runtime.launch.plan import recording, replay
from workbench.runtime.world import World

MODEL, MODE = Parameter("model", MODELS[0], MODELS), Parameter("parallel", MODES[0], MODES)
SIZE = Parameter("size", "small", ("small", "large"))
REQUESTS = Parameter("requests", 4, (1, 4, 16, 64, 256), least=1, most=256)
LENGTH = Parameter("length", 8, (8, 64, 512, 4096), least=2, most=1 << 14)
UNFUSED = "workbench/tensor-unfused"


class _Step(NamedTuple):
    world: World
    network: Any
    tokens: Tensor
    exact: Tensor  # the last logits, in float32
    own_error: float  # that of transformers in bfloat16


def _last_logits(network: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = network(tokens.to(network.device), logits_to_keep=1, use_cache=False).logits
    return logits[:, 0].float()


@contextmanager
def _prepare(world: World, point: Point) -> Iterator[_Step]:
    network = random_model(point["model"], point["size"], device=world.backend.name)
    shape, seeded = (point["requests"], point["length"]), torch.Generator().manual_seed(0)
    tokens = torch.randint(network.config.vocab_size, shape, generator=seeded)
    exact = _last_logits(copy.deepcopy(network).float(), tokens)
    own_error = float(row_errors(_last_logits(network, tokens), exact).median())
    yield _Step(world, network, tokens, exact, own_error)


def _decoding(mode: str, fused: bool, step: _Step) -> Setting:
    world, network, tokens = step[:3]
    if mode == "expert" and network.config.model_type == "llama":
        raise Unavailable("llama has no experts.")
    if not fused and world.size == 1:
        raise Unavailable("One rank has no all-reduce to fuse.")
    # An exchange works on buffers of its full size, so it is sized for decoding.
    most = max(len(tokens), 64) if mode == "expert" else 1024
    sizes = {"max_requests": len(tokens), "max_length": tokens.shape[1], "max_tokens": most}
    decoder = Decoder(world, network, parallel=mode, **sizes)  # type: ignore[arg-type]
    decoder.hidden_states(tokens[:, :-1])
    decoder.fused, inputs = fused, decoder.requests.step(tokens[:, -1:].tolist(), static=True)

    def run() -> Tensor:
        return decoder.logits(decoder.run(inputs))

    def communication() -> Beside:
        """The step's collectives alone, with the kernels that pack what they carry."""
        with recording(world) as launched:
            run()
        compute = "layers/", "moe/moe_gate", "moe/moe_product"
        calls = [each for each in launched if not each.plan.variant.source.file.startswith(compute)]
        count = sum(each.plan.variant.source.context != "alone" for each in calls)
        return Beside(
            partial(replay, world, calls) if calls else run,
            lambda whole, alone: {
                "collectives": count,
                "communication_us": float(np.median(alone)) if calls else 0.0,
            },
        )

    # By the median, since rounding can send any one token to other experts.
    allowed = 2 * step.own_error
    judge = partial(compare_rows, right=step.exact, allowed=allowed, over_rows=torch.median)
    columns = {"layers": network.config.num_hidden_layers, "own_error": step.own_error}
    return Setting(run, judge=judge, columns=columns, beside=communication)


EXPERIMENTS = (
    study(
        "decode_step",
        "One token for each of `requests` requests that then have `length`, in bfloat16.",
        (RANKS, MODEL, SIZE, REQUESTS, LENGTH),
        _prepare,
        {
            **{f"workbench/{mode}": partial(_decoding, mode, True) for mode in MODES},
            UNFUSED: partial(_decoding, "tensor", False),
        },
    ),
)
