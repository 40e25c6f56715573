"""The MoE notebook's tables: a layer, its stages, and what FP8 does to its values."""

from dataclasses import replace

import pandas as pd
import torch

from workbench.bench.sweep import sweep
from workbench.experiments.compare import row_errors
from workbench.experiments.studies.moe_layer import BATCHES
from workbench.experiments.studies.moe_stages import narrowed
from workbench.models import ModelShape
from workbench.moe import Layer, Weights, reference
from workbench.runtime.world import World


def sweep_stages(
    model: object,
    *,
    ranks: object = 8,
    tokens: object = (1, 16, 128),
    routing: object = "uniform",
    backend: str = "auto",
    samples: int = 11,
) -> pd.DataFrame:
    """A row for each stage of a bfloat16 layer with random weights, at each point."""
    at = {"model": ModelShape.of(model), "ranks": ranks, "tokens": tokens, "routing": routing}
    at |= {"backend": backend, "mode": "in_context"}
    return sweep("moe_stages", samples=samples, calls=10, **at)  # type: ignore[arg-type]


def sweep_layer(model: object, *, ranks: object, tokens: object, backend: str) -> pd.DataFrame:
    """A row for each way to run the whole layer, beside its weight floor."""
    at = {"model": ModelShape.of(model), "ranks": ranks, "tokens": tokens, "backend": backend}
    at |= {"mode": "in_context", "contenders": ["workbench"] if backend == "cpu" else None}
    return sweep("moe_layer", samples=5, calls=BATCHES, **at)  # type: ignore[arg-type]


def fp8_errors(model: object, *, backend: str = "auto", tokens: int = 16) -> pd.DataFrame:
    """What FP8 on the wire does to tokens and to the layer's output, as shares of their length.

    The layer is narrowed, and its inputs are normal with a few outliers of each size.
    """
    shape, rows = narrowed(ModelShape.of(model).require_experts()), []
    shape = replace(shape, shared_intermediate=0, intermediate=64)
    with World(2, backend=backend) as world:
        weights = Weights.random(shape, device=world.devices[0])
        plain, fp8 = (
            Layer(world, shape, weights, max_tokens=tokens, fp8=on) for on in (False, True)
        )
        for outlier in (1, 100, 10_000, 1_000_000):
            x = torch.randn(2, tokens, shape.hidden, generator=torch.Generator().manual_seed(0))
            x[..., ::128] *= outlier
            x = x.to(world.devices[0], torch.bfloat16)
            ordinary = torch.arange(shape.hidden, device=x.device) % 128 > 0
            arrived = reference.dequantize(*reference.quantize(x.flatten(0, 1)), torch.float32)
            pairs = {
                "a token's ordinary values": (arrived[:, ordinary], x.flatten(0, 1)[:, ordinary]),
                "the layer's output": (torch.cat(fp8(list(x))), torch.cat(plain(list(x)))),
            }
            for name, (got, exact) in pairs.items():
                errors = row_errors(got, exact).tolist()
                rows += [{"outlier": outlier, "of": name, "error": each} for each in errors]
        table = pd.DataFrame(rows)
        return table.assign(device=world.device_name, topology=world.topology)
