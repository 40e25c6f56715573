"""The two halves of a transformer layer, tensor-parallel.

Each rank has some of the heads, or of the FFN's columns. With `sequence_parallel`, a rank has only
its share of the rows before and after. With `reduce=False` the result is left as partial sums, for
`wb.all_reduce_rmsnorm`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.collectives.all_reduce.api import all_reduce
from workbench.collectives.helix.api import helix_all_to_all, helix_reduce
from workbench.layers import options
from workbench.layers.lora import Linear, linear
from workbench.layers.overlapped import all_gather_linear, linear_reduce_scatter
from workbench.layers.paged import Batch, KvCache
from workbench.layers.paged_attention import Attended, attention, mla_attention
from workbench.layers.rotary import Rope
from workbench.layers.rows import activations
from workbench.layers.rows.cache_write import mla_rope_write, rope_write
from workbench.layers.rows.norms import head_norm
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.tensors import Tensors


class AttentionWeights(NamedTuple):
    """One rank's. `qkv` gives queries, keys and values; the norms are of each head, as in Qwen3."""

    qkv: Linear
    output: Linear
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    alibi_slopes: Tensor | None = None


class MlaWeights(NamedTuple):
    """One rank's. `qkv` gives the queries, the latent vector and the key that RoPE turns.

    With `q_up` the queries are compressed: they go through `q_norm`, and then through that.
    """

    qkv: Linear
    output: Linear
    kv_norm: Tensor
    kv_up: Tensor  # [heads, nope + v_dim, latent]
    q_norm: Tensor | None = None
    q_up: Linear | None = None


class _Ends(NamedTuple):
    """The linear layers that open and close a block, with their collectives."""

    group: Group
    sequence_parallel: bool
    reduce: bool
    pieces: int | None

    def enter(self, x: Tensors, layers: list[Linear]) -> list[Tensor]:
        if self.sequence_parallel and not self.reduce:
            raise InvalidArgument("A sequence-parallel block always reduces its result.")
        if not self.sequence_parallel and self.pieces is not None:
            raise InvalidArgument("pieces goes with sequence_parallel.")
        rows = options.float_rows(self.group, "x", x)
        if self.sequence_parallel:
            return list(all_gather_linear(self.group, rows, layers, pieces=self.pieces))
        return [linear(own, *layer) for own, layer in zip(rows, layers, strict=True)]

    def leave(self, x: list[Tensor], layers: list[Linear]) -> list[Tensor]:
        if self.sequence_parallel:
            return list(linear_reduce_scatter(self.group, x, layers, pieces=self.pieces))
        partial = [linear(own, *layer) for own, layer in zip(x, layers, strict=True)]
        if self.reduce and self.group.size > 1:
            all_reduce(self.group, partial, out=partial)
        return partial


@options.known_options
def ffn(
    group: Group,
    x: Tensors,
    up: Linear | list[Linear],
    down: Linear | list[Linear],
    *,
    activation: str = "silu",
    gated: bool = True,
    sequence_parallel: bool = False,
    reduce: bool = True,
    pieces: int | None = None,
) -> Tensors:
    """`down(act(up(x)))`. If `gated`, the first half of a rank's `up` is the gate."""
    tensors.require_implemented("activation", activation, activations.ACTIVATIONS)
    ends = _Ends(require_group(group), sequence_parallel, reduce, pieces)
    ups, downs = (options.for_ranks(group, *each, Linear) for each in (("up", up), ("down", down)))
    inner = activations.activation(group, ends.enter(x, ups), activation, gate_up=gated)
    return tensors.like_input(ends.leave(inner, downs), x)


@options.known_options
def attention_layer(
    group: Group,
    x: Tensors,
    weights: Any,
    cache: KvCache | list[KvCache],
    batch: Batch | list[Batch],
    rope: Rope | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    logn_length: int | None = None,
    eps: float = 1e-6,
    helix: Group | None = None,
    sequence_parallel: bool = False,
    reduce: bool = True,
    pieces: int | None = None,
) -> Tensors:
    """Projections, RoPE, the cache write and attention, for `AttentionWeights` or `MlaWeights`.

    The ranks of a `helix` group have the same heads, and each its shard of the cache. They merge
    their results, after which each has its share of those heads for `output`.
    """
    ends = _Ends(require_group(group), sequence_parallel, reduce, pieces)
    some = weights[0] if isinstance(weights, list) and weights else weights
    is_latent = isinstance(some, MlaWeights)
    kind = MlaWeights if is_latent else AttentionWeights
    ranks: list[Any] = options.for_ranks(group, "weights", weights, kind)
    caches = options.for_ranks(group, "cache", cache, KvCache)
    batches = options.for_ranks(group, "batch", batch, Batch)
    shards = None
    if helix is not None:
        shards = [(rank, helix.size) for rank in require_group(helix).local_ranks]
    if [own.shard for own in batches] != (shards or [(0, 1)] * len(batches)):
        raise InvalidArgument("Each batch's shard must be its rank in the helix group, or (0, 1).")
    if is_latent and (rope is None or not causal or logn_length is not None):
        raise Unimplemented("MLA is causal, with RoPE and without log-n scaling.")
    qkv = ends.enter(x, [own.qkv for own in ranks])
    chosen: dict[str, Any] = {"scale": scale, "return_stats": helix is not None}
    if is_latent and rope is not None:
        queries = _latent_queries(group, qkv, ranks, caches, batches, rope, eps)
        attended = [
            mla_attention(q, pages, requests, own.kv_up, **chosen)
            for q, pages, requests, own in zip(queries, caches, batches, ranks, strict=True)
        ]
    else:
        _, kv_heads, _, width = caches[0].keys.shape
        heads = qkv[0].shape[1] // width - 2 * kv_heads
        for name, count, first in (("q_norm", heads, 0), ("k_norm", kv_heads, heads)):
            if getattr(ranks[0], name) is not None:
                gains = [getattr(own, name) for own in ranks]
                head_norm(group, qkv, gains, heads=count, offset=first * width, eps=eps)
        queries = rope_write(group, qkv, caches, batches, rope, logn_length=logn_length)
        attended = [
            attention(q, pages, requests, causal=causal, alibi_slopes=own.alibi_slopes, **chosen)
            for q, pages, requests, own in zip(queries, caches, batches, ranks, strict=True)
        ]
    merged = attended if helix is None else _merge(helix, attended)
    out = ends.leave([own.flatten(1) for own in merged], [own.output for own in ranks])
    return tensors.like_input(out, x)


def _latent_queries(
    group: Group,
    qkv: list[Tensor],
    ranks: list[MlaWeights],
    caches: list[KvCache],
    batches: list[Batch],
    rope: Rope,
    eps: float,
) -> Any:
    offset = qkv[0].shape[1] - caches[0].keys.shape[3]
    head_norm(group, qkv, [own.kv_norm for own in ranks], heads=1, offset=offset, eps=eps)
    if ranks[0].q_norm is not None:
        head_norm(group, qkv, [own.q_norm for own in ranks], heads=1, eps=eps)
    queries = []
    for row, own in zip(qkv, ranks, strict=True):
        q = linear(row[:, :offset], *own.q_up) if own.q_up else row[:, :offset].contiguous()
        queries.append(_split_heads(q, len(own.kv_up)))
    return mla_rope_write(group, queries, qkv, caches, batches, rope, kv_offset=offset)


def _split_heads(x: Tensor, parts: int) -> Tensor:
    if x.shape[1] % parts:
        raise InvalidArgument(f"Dimension 1 of {list(x.shape)} does not split into {parts} parts.")
    return torch.unflatten(x, 1, (parts, -1))


def _merge(helix: Group, attended: list[Attended]) -> Any:
    out, stats = (
        [_split_heads(x, helix.size) for x in part] for part in zip(*attended, strict=True)
    )
    if out[0].dtype != torch.float32:
        return helix_reduce(helix, out, stats, rank_dim=1)
    # The fused kernel takes 16-bit floats, but the exchange moves any bits.
    arrived = helix_all_to_all(helix, [x.view(torch.float16) for x in out], stats, rank_dim=1)
    merged = []
    for bits, pairs in zip(*arrived, strict=True):
        largest, total = pairs[..., :1], pairs[..., 1:]
        weights = total * (largest - largest.amax(1, keepdim=True).nan_to_num(neginf=0.0)).exp()
        merged.append((weights * bits.view(torch.float32)).sum(1) / weights.sum(1).clamp(min=1))
    return merged
