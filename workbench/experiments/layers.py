"""The kernels of `wb.layers`, each in the form that a decoder uses most."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench import layers
from workbench.experiments.contenders import ours
from workbench.experiments.record import (
    FLOAT,
    HIDDEN,
    RANKS,
    TOKENS,
    Contender,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
    tensor_bytes,
)
from workbench.experiments.torch_compile import torch_contenders
from workbench.runtime.tensors import ceil_div
from workbench.runtime.world import World

Draw = Callable[..., Tensor]
Tensors = dict[str, Tensor]  # of one rank
_FP8 = torch.float8_e4m3fn
_SOFTMAX_HEADS, _HEAD_DIM, _PAGE, _GROUP = 8, 128, 16, 128
_ROPE = layers.Rope(_HEAD_DIM, 500000.0)
_PARAMETERS = (
    replace(RANKS, default=1),
    replace(TOKENS, least=1),
    replace(HIDDEN, default=4096),
    FLOAT,
)
_SCALES = Parameter("scales", "token", ("token", "group"))


def _norm(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
    z = x + residual
    return torch.rms_norm(z, weight.shape, weight, 1e-6), z


def _norm_oracle(point: Point, x: Tensor, weight: Tensor, residual: Tensor) -> dict[str, Any]:
    z = x + residual
    normed = torch.rms_norm(z.double(), weight.shape, weight.double(), 1e-6)
    return {"out": (normed, x.dtype, 1), "residual_out": (z, x.dtype, 0)}


def _activation(x: Tensor, gate_up: bool) -> tuple[Tensor, ...]:
    gate, up = x.chunk(2, -1)
    return (functional.silu(gate) * up,)


def _softmax_inputs(point: Point, draw: Draw) -> Tensors:
    tokens, keys = point["tokens"], point["hidden"]
    mask = draw(1, tokens, keys) > -1
    mask[..., 0] = True
    return {"x": draw(1, _SOFTMAX_HEADS, tokens, keys), "mask": mask}


def _softmax(x: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, ...]:
    return ((x * scale).where(mask[:, None], -math.inf).softmax(-1),)


def _group_size(point: Point) -> int:
    return math.gcd(_GROUP, point["hidden"]) if point["scales"] == "group" else int(point["hidden"])


def _scaled(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
    return (groups / scales).flatten(1), scales[..., 0]


def _quantize(x: Tensor, group_size: int) -> tuple[Tensor, ...]:
    values, scales = _scaled(x.float(), group_size)
    return values.to(_FP8), scales


def _quantize_oracle(point: Point, x: Tensor) -> dict[str, Any]:
    values, scales = _scaled(x.double(), _group_size(point))
    return {"out": (values, _FP8, 1), "scales_out": (scales, torch.float32, 1)}


def _heads(point: Point) -> tuple[int, int]:
    heads = ceil_div(point["hidden"], _HEAD_DIM)
    return heads, ceil_div(heads, 4)


def _qkv_bytes(point: Point) -> int:
    heads, kv_heads = _heads(point)
    return tensor_bytes({**point, "hidden": (heads + 2 * kv_heads) * _HEAD_DIM})


@lru_cache(maxsize=64)
def _prefill(tokens: int, device: torch.device) -> layers.Batch:
    blocks = range(ceil_div(tokens, _PAGE))[::-1]
    return layers.Batch([tokens], [0], [blocks], page_size=_PAGE, device=device)


def _rope_inputs(point: Point, draw: Draw) -> Tensors:
    (heads, kv_heads), tokens = _heads(point), point["tokens"]
    x = draw(tokens, (heads + 2 * kv_heads) * _HEAD_DIM)
    batch = _prefill(tokens, x.device)
    keys = x.new_zeros(batch.blocks_needed, kv_heads, _PAGE, _HEAD_DIM)
    places = {"positions": batch.positions, "slots": batch.slots}
    return {
        "x": x,
        "keys": keys,
        "values": keys.clone(),
        **places,
        "table": _ROPE.table(tokens, x.device),
    }


def _rope(
    x: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor, table: Tensor
) -> tuple[Tensor, ...]:
    heads, kv_heads = x.unflatten(1, (-1, _HEAD_DIM)), keys.shape[1]
    cos, sin = table[positions, None].chunk(2, -1)

    def turn(part: Tensor) -> Tensor:
        a, b = part.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    keys[slots // _PAGE, :, slots % _PAGE] = turn(heads[:, -2 * kv_heads : -kv_heads])
    values[slots // _PAGE, :, slots % _PAGE] = heads[:, -kv_heads:]
    return turn(heads[:, : -2 * kv_heads]), keys, values


def _rope_oracle(point: Point, **inputs: Tensor) -> dict[str, Any]:
    results = _rope(**{name: tensor.clone() for name, tensor in inputs.items()})
    names = ("out", "keys", "values")
    return {name: (each, each.dtype, 0) for name, each in zip(names, results, strict=True)}


def _our_rope(trial: Trial) -> list[Setting]:
    world, own, out = trial.world, trial.with_own_inputs().inputs, trial.fresh_outputs()["out"]
    caches = list(map(layers.KvCache, own["keys"], own["values"]))
    batches = [_prefill(trial.point["tokens"], device) for device in world.devices]

    def run() -> tuple[list[Tensor], ...]:
        queries = layers.rope_write(world, own["x"], caches, batches, _ROPE, out=out)
        return queries, own["keys"], own["values"]

    return [Setting(run)]


def _our_quantize(world: World, x: list[Tensor], **options: Any) -> tuple[Any, ...]:
    return layers.quantize(world, x, _FP8, **options)[:2]


def _experiment(
    name: str,
    summary: str,
    inputs: Callable[[Point, Draw], Tensors],
    oracle: Callable[..., Mapping[str, Any]],
    in_torch: Callable[..., Any],
    message_bytes: Callable[[Point], int],
    moved_bytes: Callable[[Point], float],
    *,
    options: Callable[[Point], Mapping[str, Any]] = lambda point: {},
    own: Contender | None = None,
    tolerance: float = 8.0,
    more: tuple[Parameter, ...] = (),
    **fields: Any,
) -> Experiment:
    """`inputs`, `oracle` and `moved_bytes` cover one rank. An oracle has (values, dtype, ulps)."""

    def all_inputs(point: Point, draw: Draw) -> PerRank:
        ranks = [inputs(point, draw) for _ in range(point["ranks"])]
        return {key: [rank[key] for rank in ranks] for key in ranks[0]}

    def all_expected(given: PerRank, point: Point) -> dict[str, Expected]:
        ranks = [
            oracle(point, **{key: tensors[rank] for key, tensors in given.items()})
            for rank in range(point["ranks"])
        ]
        return {
            key: Expected([rank[key][0] for rank in ranks], *ranks[0][key][1:]) for key in ranks[0]
        }

    return Experiment(
        name=name,
        summary=summary,
        parameters=(*_PARAMETERS, *more),
        make_inputs=all_inputs,
        oracle=all_expected,
        message_bytes=message_bytes,
        bus_factor=lambda ranks: 1.0,
        floor_bytes=lambda point: point["ranks"] * moved_bytes(point),
        contenders=(own or ours("workbench"), *torch_contenders(in_torch, tolerance)),
        options=lambda point, ranks: options(point),
        check_points=({"tokens": 2, "hidden": 520},),
        **fields,
    )


def _elements(point: Point) -> int:
    return int(point["tokens"] * point["hidden"])


EXPERIMENTS = (
    _experiment(
        "norm",
        "A residual add and an RMS norm.",
        lambda point, draw: {
            "x": draw(point["tokens"], point["hidden"]),
            "weight": draw(point["hidden"]),
            "residual": draw(point["tokens"], point["hidden"]),
        },
        _norm_oracle,
        _norm,
        tensor_bytes,
        lambda point: tensor_bytes(point) * (4 + 1 / point["tokens"]),
        operation=layers.norm,
        positional=("x", "weight"),
    ),
    _experiment(
        "activation",
        "SiLU of one half of a row, times the other half.",
        lambda point, draw: {"x": draw(point["tokens"], 2 * point["hidden"])},
        lambda point, x: {"out": (*_activation(x.double(), True), x.dtype, 1)},
        _activation,
        lambda point: 2 * tensor_bytes(point),
        lambda point: 3 * tensor_bytes(point),
        options=lambda point: {"gate_up": True},
        operation=layers.activation,
    ),
    _experiment(
        "softmax",
        f"Scaled and masked softmax of {_SOFTMAX_HEADS} heads' scores, over `hidden` keys.",
        _softmax_inputs,
        lambda point, x, mask: {"out": (*_softmax(x.double(), mask, 0.5), x.dtype, 1)},
        _softmax,
        lambda point: _SOFTMAX_HEADS * tensor_bytes(point),
        lambda point: 2 * _SOFTMAX_HEADS * tensor_bytes(point) + _elements(point),
        options=lambda point: {"scale": 0.5},
        operation=layers.softmax,
    ),
    _experiment(
        "quantize",
        f"To FP8, with a scale for each token or for each group of {_GROUP}.",
        lambda point, draw: {"x": draw(point["tokens"], point["hidden"])},
        _quantize_oracle,
        _quantize,
        tensor_bytes,
        lambda point: tensor_bytes(point) + _elements(point) * (1 + 4 / _group_size(point)),
        options=lambda point: {"group_size": _group_size(point)},
        tolerance=2.0,  # FP8's epsilon is an eighth
        more=(_SCALES,),
        operation=_our_quantize,
    ),
    _experiment(
        "rope_write",
        f"RoPE and the write to a paged cache, for heads of {_HEAD_DIM} in groups of four.",
        _rope_inputs,
        _rope_oracle,
        _rope,
        _qkv_bytes,
        lambda point: 2 * _qkv_bytes(point) + 4 * _HEAD_DIM * point["tokens"],
        own=Contender("workbench", _our_rope, tolerance=None, launches=True),
    ),
)
