"""RoPE, fused with the write to the paged cache."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from workbench.layers import options
from workbench.layers.paged import Batch, KvCache
from workbench.layers.rotary import Rope
from workbench.layers.rows.launch import CHUNK, items_for, launch, team_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, ceil_div

MAX_HEAD_DIM = 2048
_CACHE_PARTS = ("keys", "values", "key_scales", "value_scales")


@operation
@options.known_options
def rope_write(
    group: Group,
    qkv: Tensors,
    cache: KvCache | list[KvCache],
    batch: Batch | list[Batch],
    rope: Rope | None = None,
    *,
    bias: Tensors | None = None,
    logn_length: int | None = None,
    out: Tensors | None = None,
) -> Work:
    """Write the keys and values of `qkv + bias` to the cache, and give the queries.

    A row of `qkv` has the query heads, the key heads and the value heads; the cache says how wide
    and how many the last two are. The result is [rows, heads, head_dim]. Past `logn_length` tokens,
    a query is multiplied by log(position + 1) / log(logn_length), as in Qwen.
    """
    inputs = options.float_rows(group, "qkv", qkv)
    first = inputs[0]
    read, written, length = _destination(group, cache, batch, rope, "qkv", first, has_values=True)
    (_, kv_heads, _, width), stride = written["keys"][0].shape, first.shape[1]
    heads = stride // width - 2 * kv_heads
    if stride % width or heads < 1:
        raise InvalidArgument(
            f"qkv has {stride} columns, which is not queries and 2 x {kv_heads} heads of {width}."
        )
    read |= {"x": inputs, "bias": options.vector(group, "bias", bias, stride)}
    written["out"] = tensors.output(group, "out", out, (len(first), heads, width), first.dtype)
    logn = 0 if logn_length is None else tensors.require_integer("logn_length", logn_length, 2)
    result = tensors.like_input(written["out"], qkv)
    return Work(_write, read, written, result, in_place=None, rope=rope, length=length, logn=logn)


@operation
@options.known_options
def mla_rope_write(
    group: Group,
    q: Tensors,
    kv: Tensors,
    cache: KvCache | list[KvCache],
    batch: Batch | list[Batch],
    rope: Rope,
    *,
    kv_offset: int = 0,
    out: Tensors | None = None,
) -> Work:
    """Write each token's latent vector and its turned key to the cache, and give `q` turned.

    `q` is [rows, heads, nope + rope.dim]. From column `kv_offset` on, `kv` has the latent vector
    and then the key's `rope.dim` elements, as a row of the cache does.
    """
    queries = options.float_rows(group, "q", q)
    latents = options.float_rows(group, "kv", kv)
    if not isinstance(rope, Rope):
        raise InvalidArgument(f"rope must be a Rope, not a {type(rope).__name__}.")
    read, written, length = _destination(
        group, cache, batch, rope, "kv", latents[0], has_values=False
    )
    _, heads, width = tensors.require_shape("q", queries[0], len(latents[0]), "heads", "dim").shape
    _, kv_heads, _, kv_width = written["keys"][0].shape
    kv_offset = tensors.require_integer("kv_offset", kv_offset, 0)
    if kv_heads != 1 or kv_offset + kv_width > latents[0].shape[1] or not heads:
        raise InvalidArgument(
            f"MLA's cache has one head, which fits in the {latents[0].shape[1]} columns of kv from "
            f"{kv_offset} on; this one has {kv_heads} of {kv_width}."
        )
    _require_head_dim(width, rope)
    read |= {"q": queries, "kv": latents}
    written["out"] = tensors.output(group, "out", out, queries[0].shape, queries[0].dtype)
    result = tensors.like_input(written["out"], q)
    chosen: dict[str, Any] = {"rope": rope, "length": length, "offset": kv_offset}
    return Work(_write_latents, read, written, result, in_place=None, **chosen)


def _write(group: Group, arrays: Named, rope: Rope | None, length: int, logn: int) -> None:
    _require_apart(arrays)
    (_, heads, width), kv_heads = arrays["out"][0].shape, arrays["keys"][0].shape[1]
    layout = {"heads": heads, "key_heads": kv_heads, "value_heads": kv_heads, "logn_length": logn}
    _launch(group, arrays, rope, length, width, layout)


def _write_latents(group: Group, arrays: Named, rope: Rope, length: int, offset: int) -> None:
    _require_apart(arrays)
    of_cache = {name: each for name, each in arrays.items() if name not in ("q", "kv", "out")}
    layout = {"key_heads": 1, "offset": offset, "turns_last": 1}
    _launch(group, of_cache | {"x": arrays["kv"]}, rope, length, arrays["keys"][0].shape[3], layout)
    turned = {name: arrays[name] for name in ("positions", "out")}
    turned["x"], (_, heads, width) = [each.flatten(1) for each in arrays["q"]], arrays["q"][0].shape
    _launch(group, turned, rope, length, width, {"heads": heads, "turns_last": 1})


def _require_head_dim(width: int, rope: Rope | None) -> None:
    if width > MAX_HEAD_DIM:
        raise ResourceExhausted(f"A head has at most {MAX_HEAD_DIM} elements, not {width}.")
    if rope is not None and rope.dim > width:
        raise InvalidArgument(f"RoPE cannot turn {rope.dim} elements of a head of {width}.")


def _require_apart(arrays: Mapping[str, Any]) -> None:
    tensors.require_apart(
        {name: each for name, each in arrays.items() if name in ("out", *_CACHE_PARTS)},
        {name: each for name, each in arrays.items() if name in ("x", "q", "kv", "bias")},
    )


def _destination(
    group: Group, cache: Any, batch: Any, rope: Rope | None, name: str, x: Tensor, has_values: bool
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """What is read of the batch and written of the cache, and the most tokens of a request."""
    caches = options.for_ranks(group, "cache", cache, KvCache)
    batches = options.for_ranks(group, "batch", batch, Batch)
    if not isinstance(rope, Rope | None):
        raise InvalidArgument(f"rope must be a Rope or None, not a {type(rope).__name__}.")
    for own, requests in zip(caches, batches, strict=True):
        requests.require_fits(own)
        tensors.require_shape(name, x, requests.rows, "columns")
        if (own.values is not None) != has_values:
            raise InvalidArgument(
                f"This call takes a cache {'with' if has_values else 'without'} values."
            )
    arrays = {
        part: tensors.uniform(group, f"The cache's {part}", [getattr(own, part) for own in caches])
        for part in _CACHE_PARTS
        if getattr(caches[0], part) is not None
    }
    _require_head_dim(caches[0].keys.shape[3], rope)
    read = {part: [getattr(own, part) for own in batches] for part in ("positions", "slots")}
    return read, arrays, max([own.max_length for own in batches])


def _launch(
    group: Group,
    arrays: Named,
    rope: Rope | None,
    length: int,
    width: int,
    given: Mapping[str, int],
) -> None:
    if rope is not None:
        arrays = {**arrays, "table": [rope.table(length, device) for device in group.devices]}
        length = len(arrays["table"][0])
    blocks, _, page_size, _ = arrays["keys"][0].shape if "keys" in arrays else (0, 0, 1, 0)
    (tokens, stride), turned = arrays["x"][0].shape, rope.dim if rope else 0
    layout = dict.fromkeys(("heads", "key_heads", "value_heads", "offset", "turns_last"), 0)
    layout |= {"logn_length": 0, **given, "width": width, "turned": turned, "stride": stride}
    layout["interleaved"] = interleaved = bool(rope and rope.interleaved)
    layout["page_size"] = page_size
    heads = layout["heads"] + layout["key_heads"] + layout["value_heads"]
    items = min(items_for(group.budget(), "rope", tokens * heads * width // CHUNK), heads)
    rows = tokens * ceil_div(heads, items)
    team = ceil_div(turned, 2 * CHUNK) + ceil_div(width - turned, 2 * CHUNK)
    lengths = width, stride, layout["offset"], turned if interleaved else turned // 2
    grid = team_grid(group.budget(), rows, team, items)
    numbers = {"rows": rows, "table_rows": length, "capacity": blocks * page_size}
    launch(group, "rope", grid, arrays, layout, numbers, lengths)
