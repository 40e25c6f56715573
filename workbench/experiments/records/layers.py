"""The kernels of `wb.layers`, each in the form that a decoder uses most."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench import layers
from workbench.experiments.contenders import of_settings, ours
from workbench.experiments.peers.torch_compile import torch_contenders
from workbench.experiments.record import (
    FLOAT,
    HIDDEN,
    RANKS,
    TOKENS,
    Contender,
    Draw,
    Expected,
    Experiment,
    Parameter,
    PerRank,
    Point,
    Setting,
    Trial,
    tensor_bytes,
)
from workbench.experiments.records.all_reduce import normed_sum
from workbench.experiments.records.all_reduce_fp8 import quantized
from workbench.experiments.rounding import FLOAT32_NOISE, Bounded, norm_terms
from workbench.runtime.tensors import ceil_div
from workbench.runtime.world import World

Tensors = dict[str, Tensor]  # of one rank
_FP8 = torch.float8_e4m3fn
_SOFTMAX_HEADS, _HEAD_DIM, _PAGE, _GROUP = 8, 128, 16, 128
_SOFTMAX_SCALE = 0.5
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


def _revealing_norm_inputs(point: Point, draw: Draw) -> Tensors:
    x, residual = norm_terms(2, partial(draw, point["tokens"], point["hidden"]))
    return {"x": x, "weight": draw(point["hidden"]), "residual": residual}


def _within_an_ulp(exact: Bounded, dtype: torch.dtype) -> dict[str, Expected]:
    bounds = exact.off_by(FLOAT32_NOISE).rounded(dtype).around(exact.value, dtype)
    return {"out": Expected([exact.value], dtype, ulps=1, bounds=[bounds])}


def _activation(x: Tensor, gate_up: bool) -> tuple[Tensor, ...]:
    gate, up = x.chunk(2, -1)
    return (functional.silu(gate) * up,)


def _activation_oracle(point: Point, x: Tensor) -> dict[str, Expected]:
    gate, up = map(Bounded.exact, x.chunk(2, -1))
    sigmoid = Bounded.exact(gate.value.sigmoid()).rounded(x.dtype)
    return _within_an_ulp((gate * sigmoid).after_roundings(1, x.dtype) * up, x.dtype)


def _softmax_inputs(point: Point, draw: Draw) -> Tensors:
    tokens, keys = point["tokens"], point["hidden"]
    mask = draw(1, tokens, keys) > -1
    mask[..., 0] = True
    return {"x": draw(1, _SOFTMAX_HEADS, tokens, keys), "mask": mask}


def _softmax(x: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, ...]:
    return ((x * scale).where(mask[:, None], -math.inf).softmax(-1),)


def _softmax_oracle(point: Point, x: Tensor, mask: Tensor) -> dict[str, Expected]:
    exact = Bounded.exact(*_softmax(x.double(), mask, _SOFTMAX_SCALE))
    # An exponential may be rounded, as may all those in the sum, and the sum itself.
    return _within_an_ulp(exact.after_roundings(3, x.dtype), x.dtype)


def _group_size(point: Point) -> int:
    return math.gcd(_GROUP, point["hidden"]) if point["scales"] == "group" else int(point["hidden"])


def _scaled(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
    return (groups / scales).flatten(1), scales[..., 0]


def _quantize(x: Tensor, group_size: int) -> tuple[Tensor, ...]:
    values, scales = _scaled(x.float(), group_size)
    return values.to(_FP8), scales


def _quantize_oracle(point: Point, x: Tensor) -> dict[str, Expected]:
    groups = x.reshape(-1, _group_size(point))
    return {
        name: output.select(lambda one: [one[0].view(len(x), -1)])
        for name, output in quantized(groups.double(), Bounded.exact, Bounded.exact, groups).items()
    }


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


def _revealing_rope_inputs(point: Point, draw: Draw) -> Tensors:
    """One number of each pair that is turned is zero."""
    inputs = _rope_inputs(point, draw)
    pairs = inputs["x"].view(-1, 2, _HEAD_DIM // 2)
    first = draw(len(pairs), _HEAD_DIM // 2) > 0
    pairs *= torch.stack([first, ~first], 1)
    return inputs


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


def _rope_oracle(point: Point, x: Tensor, table: Tensor, **others: Tensor) -> dict[str, Expected]:
    def turned(x: Tensor, *table: Tensor) -> tuple[Tensor, ...]:
        caches = {name: others[name].to(x.dtype, copy=True) for name in ("keys", "values")}
        return _rope(x, table=torch.cat(table, -1), **(others | caches))

    *promised, values = turned(x, table)
    exact, (cos, sin) = turned(x.double(), table), table.abs().chunk(2, -1)
    # The two products' magnitudes add up in one half of a head, and with -sin in the other.
    halves = [turned(x.double().abs(), cos, sign * sin) for sign in (1, -1)]
    expected = {}
    for index, name in enumerate(("out", "keys")):
        products = Bounded.exact(torch.maximum(halves[0][index], halves[1][index]))
        error = products.after_roundings(3, x.dtype).error  # the table, the products and their sum
        bounds = Bounded(exact[index], error).around(promised[index], x.dtype)
        expected[name] = Expected([promised[index]], x.dtype, bounds=[bounds])
    return expected | {"values": Expected([values], x.dtype, rounded=False)}


def _our_rope(trial: Trial) -> list[Setting]:
    world, own, out = trial.world, trial.with_own_inputs().inputs, trial.fresh_outputs()["out"]
    caches = list(map(layers.KvCache, own["keys"], own["values"]))
    batches = [_prefill(trial.point["tokens"], device) for device in world.devices]

    def run() -> tuple[list[Tensor], ...]:
        queries = layers.rope_write(world, own["x"], caches, batches, _ROPE, out=out)
        return queries, own["keys"], own["values"]

    return [Setting(run)]


def _our_quantize(world: World, x: list[Tensor], **options: Any) -> tuple[Any, ...]:
    return tuple(layers.quantize(world, x, _FP8, **options)[:2])


def _experiment(
    name: str,
    summary: str,
    inputs: Callable[[Point, Draw], Tensors],
    oracle: Callable[..., Mapping[str, Expected]],
    in_torch: Callable[..., Any],
    message_bytes: Callable[[Point], int],
    moved_bytes: Callable[[Point], float],
    *,
    options: Callable[[Point], Mapping[str, Any]] = lambda point: {},
    own: Contender | None = None,
    revealing: Callable[[Point, Draw], Tensors] | None = None,
    more: tuple[Parameter, ...] = (),
    **fields: Any,
) -> Experiment:
    """`inputs`, `revealing`, `oracle` and `moved_bytes` cover one rank."""

    def all_inputs(one: Callable[[Point, Draw], Tensors], point: Point, draw: Draw) -> PerRank:
        ranks = [one(point, draw) for _ in range(point["ranks"])]
        return {key: [rank[key] for rank in ranks] for key in ranks[0]}

    def all_expected(given: PerRank, point: Point) -> dict[str, Expected]:
        ranks = [{key: each[rank] for key, each in given.items()} for rank in range(point["ranks"])]
        return Expected.joined([oracle(point, **own) for own in ranks])

    return Experiment(
        name=name,
        summary=summary,
        parameters=(*_PARAMETERS, *more),
        make_inputs=partial(all_inputs, inputs),
        revealing_inputs=partial(all_inputs, revealing) if revealing else None,
        oracle=all_expected,
        message_bytes=message_bytes,
        floor_bytes=lambda point: point["ranks"] * moved_bytes(point),
        contenders=(own or ours("workbench"), *torch_contenders(in_torch)),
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
        lambda point, x, weight, residual: normed_sum([x], weight, residual),
        _norm,
        tensor_bytes,
        lambda point: tensor_bytes(point) * (4 + 1 / point["tokens"]),
        revealing=_revealing_norm_inputs,
        operation=layers.norm,
        positional=("x", "weight"),
    ),
    _experiment(
        "activation",
        "SiLU of one half of a row, times the other half.",
        lambda point, draw: {"x": draw(point["tokens"], 2 * point["hidden"])},
        _activation_oracle,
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
        _softmax_oracle,
        _softmax,
        lambda point: _SOFTMAX_HEADS * tensor_bytes(point),
        lambda point: 2 * _SOFTMAX_HEADS * tensor_bytes(point) + _elements(point),
        options=lambda point: {"scale": _SOFTMAX_SCALE},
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
        revealing=_revealing_rope_inputs,
        own=of_settings("workbench", _our_rope),
    ),
)
