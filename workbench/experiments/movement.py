"""The collectives that only move data."""

import torch

from workbench.experiments.record import (
    DTYPE,
    HIDDEN,
    RANKS,
    TOKENS,
    Expected,
    Experiment,
    from_function,
    tensor_bytes,
)

EXPERIMENTS = (
    Experiment(
        name="all_gather",
        summary="Every rank gets all ranks' tensors, joined in rank order.",
        parameters=(RANKS, TOKENS, HIDDEN, DTYPE),
        make_inputs=lambda point, draw: {
            "x": [draw(point["tokens"], point["hidden"]) for _ in range(point["ranks"])]
        },
        oracle=lambda inputs, point: {
            "out": Expected(
                [torch.cat(inputs["x"])] * point["ranks"], inputs["x"][0].dtype, rounded=False
            )
        },
        message_bytes=lambda point: point["ranks"] * tensor_bytes(point),
        bus_factor=lambda ranks: (ranks - 1) / ranks,
        floor_bytes=lambda point: point["ranks"] * (1 + point["ranks"]) * tensor_bytes(point),
        contenders=(from_function("torch", lambda world, x: [torch.cat(x) for _ in x]),),
        check_points=({"tokens": 3, "hidden": 256},),
    ),
)
