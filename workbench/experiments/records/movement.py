"""All-gather, broadcast and all-to-all."""

import random
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from workbench.collectives.movement.api import all_gather, all_to_all, broadcast
from workbench.collectives.movement.config import KERNELS
from workbench.experiments.contenders import ours, ours_in_place, plain_torch
from workbench.experiments.peers.nccl import NCCL
from workbench.experiments.record import (
    HIDDEN,
    NUMBER,
    RANKS,
    TOKENS,
    Expected,
    Experiment,
    Parameter,
    Point,
    random_rows,
    tensor_bytes,
)
from workbench.runtime.tensors import require_integer
from workbench.runtime.world import World

_ANY_DTYPE = Parameter("dtype", "bfloat16", (*map(str, NUMBER.choices), "int8", "uint8"))
_SHAPE = (RANKS, TOKENS, HIDDEN, _ANY_DTYPE)
_ROOT = Parameter("root", 0, (0, 1, 2, 3))
_SPLITS = Parameter("splits", "even", ("even", "uneven"))
_OURS = ours("workbench"), ours("workbench/registered", registered=True)
# One step and several; twice small, so that an LL buffer is used again; empty; odd bytes.
_CHECK_POINTS: tuple[Point, ...] = (
    {"tokens": 3, "hidden": 512},
    {"tokens": 7, "hidden": 4096},
    {"tokens": 1, "hidden": 64},
    {"tokens": 0, "hidden": 8},
    {"tokens": 1, "hidden": 37, "dtype": "uint8"},
    {"tokens": 2, "hidden": 40},
    {"tokens": 3, "hidden": 1111, "dtype": "uint8"},
)


def _moved(outputs: list[Tensor]) -> dict[str, Expected]:
    return {"out": Expected(outputs, outputs[0].dtype, rounded=False)}


def _root(point: Point) -> int:
    return require_integer("root", point["root"], 0, point["ranks"] - 1)


def _sent_rows(point: Point) -> list[list[int]]:
    """By sender and receiver. Uneven splits are random, and some of them empty."""
    ranks, rows = point["ranks"], point["ranks"] * point["tokens"]
    if point["splits"] == "even":
        return [[point["tokens"]] * ranks] * ranks
    choices = random.Random(rows)
    cuts = [
        sorted(choices.choices([0, 0, *range(rows + 1), rows], k=ranks - 1)) for _ in range(ranks)
    ]
    return [[end - start for start, end in pairwise([0, *each, rows])] for each in cuts]


def _split_options(point: Point, local_ranks: Sequence[int]) -> dict[str, Any]:
    sent = _sent_rows(point)
    uneven = {
        "input_splits": [sent[rank] for rank in local_ranks],
        "output_splits": [[row[rank] for row in sent] for rank in local_ranks],
    }
    return uneven if point["splits"] == "uneven" else {}


def _exchanged(x: list[Tensor], sent: list[list[int]] | None) -> list[Tensor]:
    sent = sent or [[len(x[0]) // len(x)] * len(x)] * len(x)
    parts = [own.split(rows) for own, rows in zip(x, sent, strict=True)]
    return [torch.cat([each[rank].to(own.device) for each in parts]) for rank, own in enumerate(x)]


def _torch_all_gather(world: World, x: list[Tensor]) -> list[Tensor]:
    return [torch.cat([each.to(own.device) for each in x]) for own in x]


def _torch_broadcast(world: World, x: list[Tensor], root: int) -> list[Tensor]:
    return [own if own is x[root] else own.copy_(x[root]) for own in x]


def _torch_all_to_all(
    world: World, x: list[Tensor], input_splits: Any = None, **_: Any
) -> list[Tensor]:
    return _exchanged(x, input_splits)


def all_parts_bytes(point: Point) -> int:
    return int(point["ranks"] * tensor_bytes(point))


def share_for_peers(ranks: int) -> float:
    return (ranks - 1) / ranks


_experiment = partial(Experiment, kernels=KERNELS)

EXPERIMENTS = (
    _experiment(
        name="all_gather",
        summary="Every rank gets all ranks' [tokens, hidden] tensors, joined in rank order.",
        parameters=_SHAPE,
        make_inputs=random_rows,
        oracle=lambda inputs, point: _moved([torch.cat(inputs["x"])] * point["ranks"]),
        message_bytes=all_parts_bytes,
        bus_factor=share_for_peers,
        floor_bytes=lambda point: (1 + point["ranks"]) * all_parts_bytes(point),
        operation=all_gather,
        contenders=(*_OURS, ours_in_place(), NCCL, plain_torch(_torch_all_gather)),
        check_points=_CHECK_POINTS,
    ),
    _experiment(
        name="broadcast",
        summary="Every rank gets the root's tensor, in place.",
        parameters=(*_SHAPE, _ROOT),
        make_inputs=random_rows,
        oracle=lambda inputs, point: _moved([inputs["x"][_root(point)]] * point["ranks"]),
        floor_bytes=all_parts_bytes,
        operation=broadcast,
        contenders=(*_OURS, NCCL, plain_torch(_torch_broadcast)),
        in_place=True,
        options=lambda point, local_ranks: {"root": point["root"]},
        check_points=_CHECK_POINTS,
    ),
    _experiment(
        name="all_to_all",
        summary="Every rank sends each peer its own [tokens, hidden] part; on average, if uneven.",
        parameters=(*_SHAPE, _SPLITS),
        make_inputs=lambda point, draw: random_rows(point, draw, point["ranks"]),
        oracle=lambda inputs, point: _moved(_exchanged(inputs["x"], _sent_rows(point))),
        message_bytes=all_parts_bytes,
        bus_factor=share_for_peers,
        floor_bytes=lambda point: 2 * point["ranks"] * all_parts_bytes(point),
        operation=all_to_all,
        contenders=(*_OURS, NCCL, plain_torch(_torch_all_to_all)),
        options=_split_options,
        check_points=(
            *_CHECK_POINTS,
            {"tokens": 1, "hidden": 33, "dtype": "uint8", "splits": "uneven"},
            {"tokens": 4, "hidden": 4096, "splits": "uneven"},
        ),
    ),
)
