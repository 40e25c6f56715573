"""Attention over the paged cache, on torch's kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from workbench.layers import options
from workbench.layers.paged import Batch, KvCache, Run
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import FLOATS, require_implemented, require_number, require_shape

FORMS = ("auto", "expanded", "absorbed")


class Attended(NamedTuple):
    out: Tensor
    stats: Tensor  # [rows, heads, 2] in float32: the largest score, and the sum of exponentials


class _Scoring(NamedTuple):
    scale: float
    causal: bool
    slopes: Tensor | None
    with_stats: bool


@options.known_options
@torch.no_grad()
def attention(
    q: Tensor,
    cache: KvCache,
    batch: Batch,
    *,
    scale: float | None = None,
    causal: bool = True,
    alibi_slopes: Tensor | None = None,
    return_stats: bool = False,
) -> Any:
    """[rows, heads, head_dim] for queries of that shape, whose keys are in the cache already.

    Neighbouring query heads share a head of the cache. With `return_stats` the result is (out,
    stats), as `wb.helix_merge` takes them; a query that sees no key has stats of (-inf, 0).
    """
    q = _queries(q, cache, batch)
    _, kv_heads, _, width = cache.keys.shape
    if cache.values is None or q.shape[1] % kv_heads or q.shape[2] != width:
        raise InvalidArgument(
            f"Queries of {list(q.shape[1:])} need a cache with values, and heads that are as wide "
            f"and divide theirs; this has {kv_heads} of {width}."
        )
    if alibi_slopes is not None:
        alibi_slopes = require_shape("alibi_slopes", alibi_slopes, q.shape[1])
    scoring = _Scoring(_scale(scale, width), causal, alibi_slopes, return_stats)
    parts = []
    for run in batch.runs:
        keys, values = cache.read(run, q.dtype)
        parts.append(_attend(q[run.rows], keys, values, batch, run, scoring))
    return _joined(parts, batch)


@options.known_options
@torch.no_grad()
def mla_attention(
    q: Tensor,
    cache: KvCache,
    batch: Batch,
    kv_up: Tensor,
    *,
    scale: float | None = None,
    form: str = "auto",
    return_stats: bool = False,
) -> Any:
    """Multi-head latent attention: [rows, heads, v_dim] for `q` of [rows, heads, nope + rope].

    `kv_up` is [heads, nope + v_dim, latent], and makes keys and values of a latent vector. The
    `expanded` form applies it to the cache, and the `absorbed` form to the queries and results.
    `auto` absorbs for requests with one new token.
    """
    q = _queries(q, cache, batch)
    require_implemented("form", form, FORMS)
    kv_up = require_shape("kv_up", kv_up, q.shape[1], "nope + v_dim", "latent")
    latent = kv_up.shape[2]
    nope = q.shape[2] - (cache.keys.shape[3] - latent)
    is_compressed = cache.values is None and cache.keys.shape[1] == 1
    widths_fit = 0 <= nope < min(q.shape[2], kv_up.shape[1])
    if not is_compressed or not widths_fit or kv_up.dtype != q.dtype:
        raise InvalidArgument(
            f"q ({q.dtype} {list(q.shape)}), kv_up ({kv_up.dtype} {list(kv_up.shape)}) and a cache "
            f"of {list(cache.keys.shape)} do not fit. MLA's cache has one head and no values."
        )
    scoring = _Scoring(_scale(scale, q.shape[2]), True, None, return_stats)
    parts = []
    for run in batch.runs:
        (stored,), own = cache.read(run, q.dtype), q[run.rows]
        if form == "absorbed" or (form == "auto" and run.new_tokens == 1):
            absorbed = torch.einsum("thn,hnl->thl", own[..., :nope], kv_up[:, :nope])
            own = torch.cat([absorbed, own[..., nope:]], -1)
            out, stats = _attend(own, stored, stored[..., :latent], batch, run, scoring)
            parts.append((torch.einsum("thl,hvl->thv", out, kv_up[:, nope:]), stats))
        else:
            expanded = torch.einsum("rkl,hdl->rhkd", stored[:, 0, :, :latent], kv_up)
            turned = stored[..., latent:].expand(-1, q.shape[1], -1, -1)
            keys = torch.cat([expanded[..., :nope], turned], -1)
            parts.append(_attend(own, keys, expanded[..., nope:], batch, run, scoring))
    return _joined(parts, batch)


def _queries(q: Tensor, cache: KvCache, batch: Batch) -> Tensor:
    if not isinstance(cache, KvCache) or not isinstance(batch, Batch):
        raise InvalidArgument("This call is for one rank, and takes its KvCache and its Batch.")
    batch.require_fits(cache)
    q = require_shape("q", q, batch.rows, "heads", "head_dim")
    require_implemented("q's dtype", q.dtype, FLOATS)
    if q.device != cache.keys.device:
        raise InvalidArgument(f"q is on {q.device}, and the cache on {cache.keys.device}.")
    return q


def _scale(scale: float | None, width: int) -> float:
    return width**-0.5 if scale is None else require_number("scale", scale)


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, batch: Batch, run: Run, scoring: _Scoring
) -> tuple[Tensor, Tensor | None]:
    (requests, kv_heads, _, _), (rows, heads, _) = keys.shape, q.shape
    q = q.unflatten(0, (requests, -1)).transpose(1, 2)
    if run.is_square and scoring.slopes is None and not scoring.with_stats:
        keys, values = (each.repeat_interleave(heads // kv_heads, 1) for each in (keys, values))
        out = _fused_attention(q, keys, values, is_causal=scoring.causal, scale=scoring.scale)
        return out.transpose(1, 2).flatten(0, 1), None

    # The heads that share keys become more queries of one head, so the keys are read once.
    def folded(tensor: Tensor) -> Tensor:
        if tensor.shape[1:3] == (1, 1):
            return tensor
        own = kv_heads if tensor.shape[1] > 1 else 1
        whole = tensor.expand(-1, own * heads // kv_heads, run.new_tokens, -1)
        return whole.reshape(requests, own, -1, tensor.shape[-1])

    q, mask = folded(q), folded(_mask(batch, run, scoring))
    stats = None
    if scoring.with_stats:
        scores = q.float() @ keys.float().mT * scoring.scale
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        largest = scores.amax(-1, keepdim=True)
        weights = (scores - largest.nan_to_num(neginf=0.0)).exp()
        total = weights.sum(-1, keepdim=True)
        out = (weights @ values.float() / total).where(total != 0, 0.0).to(q.dtype)
        stats = torch.cat([largest, total], -1).view(requests, heads, -1, 2)
        stats = stats.transpose(1, 2).reshape(rows, heads, 2)
    else:
        mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
        out = _fused_attention(q, keys, values, mask, scale=scoring.scale)
    out = out.reshape(requests, heads, run.new_tokens, -1)
    return out.transpose(1, 2).flatten(0, 1), stats


def _fused_attention(*tensors: Any, **chosen: Any) -> Tensor:
    # Not cuDNN's, which builds a plan for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(*tensors, **chosen)


def _mask(batch: Batch, run: Run, scoring: _Scoring) -> Tensor:
    """What a query sees, or ALiBi's bias; it broadcasts to [requests, heads, queries, keys]."""
    seen, looks_back = run.present[:, None, None], scoring.causal and run.new_tokens > 1
    if not looks_back and scoring.slopes is None:
        return seen
    positions = batch.positions[run.rows].view(len(seen), 1, -1, 1)
    distance = run.key_positions[:, None, None] - positions
    if looks_back:
        seen = seen & (distance <= 0)
    if scoring.slopes is None:
        return seen
    return (-scoring.slopes.float()[:, None, None] * distance.abs()).where(seen, -math.inf)


def _joined(parts: list[tuple[Tensor, Tensor | None]], batch: Batch) -> Any:
    def join(pieces: list[Any]) -> Tensor:
        whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        idle = batch.rows - batch.tokens
        return pad(whole, (0, 0, 0, 0, 0, idle)) if idle else whole.contiguous()

    out, stats = (list(column) for column in zip(*parts, strict=True))
    if stats[0] is None:
        return join(out)
    attended = Attended(join(out), join(stats))
    if batch.rows > batch.tokens:
        attended.stats[batch.tokens :, :, 0] = -math.inf
    return attended
