"""What the gate, the exchange and the experts mean, in plain torch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from workbench.models import ModelShape
from workbench.moe.experts import activate
from workbench.moe.weights import Weights
from workbench.moe.weights import dequantize as dequantize
from workbench.runtime.tensors import ceil_div


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrtsoftplus":
        return functional.softplus(logits).sqrt()
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def gate(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """In the dtype of `logits`. A stable sort gives ties to the lowest id."""
    scores = scores_of(logits, scoring)
    biased = scores if bias is None else scores + bias
    if top_groups < groups:
        grouped = biased.unflatten(1, (groups, -1))
        best = grouped.sort(descending=True).values[..., : 2 if group_score == "top2" else 1]
        places = best.sum(-1).argsort(descending=True, stable=True).argsort()
        biased = grouped.masked_fill((places >= top_groups)[..., None], -math.inf).flatten(1)
    ids = biased.argsort(descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids.int(), weights * scale


def layer(x: Tensor, weights: Weights, shape: ModelShape) -> Tensor:
    """`[tokens, hidden]` through the whole layer, in the dtype of `x`."""
    logits = _linear(x, weights.router, weights.router_bias)
    wide = torch.promote_types(x.dtype, torch.float32)
    ids, shares = gate(logits.to(wide), bias=weights.correction_bias, **shape.gate_options())
    rows = x if weights.latent_in is None else _linear(x, weights.latent_in)
    y = routed(rows, ids, shares, weights, shape)
    y = y if weights.latent_out is None else _linear(y, weights.latent_out)
    y = y + x * shares.where(ids >= shape.experts, 0).sum(1, keepdim=True).to(x.dtype)
    if weights.shared_gate_up is None or weights.shared_down is None:
        return y
    inner = activate(_linear(x, weights.matrix("shared_gate_up", x.dtype)), shape, shared=True)
    shared, router = _linear(inner, weights.matrix("shared_down", x.dtype)), weights.shared_router
    return y + (shared if router is None else shared * _linear(x, router).sigmoid())


def routed(x: Tensor, ids: Tensor, shares: Tensor, weights: Weights, shape: ModelShape) -> Tensor:
    """One row or `[rows, expert_hidden]` through its experts, in its own dtype."""
    rows, ids, shares = torch.atleast_2d(x, ids, shares.to(x.dtype))
    total = torch.zeros_like(rows)
    for expert in ids[(ids >= 0) & (ids < shape.experts)].unique().tolist():
        tokens, places = torch.where(ids == expert)
        share = shares[tokens, places, None]
        before, after = (share, 1) if shape.weights_inputs else (1, share)
        up_bias, down_bias = (
            None if bias is None else bias[expert]
            for bias in (weights.gate_up_bias, weights.down_bias)
        )
        gate_up, down = (weights.matrix(name, x.dtype, expert) for name in ("gate_up", "down"))
        inner = activate(_linear(before * rows[tokens], gate_up, up_bias), shape)
        total.index_add_(0, tokens, after * _linear(inner, down, down_bias))
    return total.view(x.shape)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))


def on_rank(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """`[tokens, top_k, ranks]`: whether a choice's expert is on a rank."""
    owners = (ids // ceil_div(experts, ranks)).where((ids >= 0) & (ids < experts), -1)
    return owners[..., None] == torch.arange(ranks, device=ids.device)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 e4m3, with a scale for every 128 values."""
    groups = functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    values = (groups * (torch.full_like(largest, 448) / largest)).flatten(1)[:, : x.shape[1]]
    return values.clamp(-448, 448).to(torch.float8_e4m3fn), largest[..., 0] * (1 / 448)
