"""Softmax of attention scores, and the masks that it takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.layers import options
from workbench.layers.allocation import allocating, require_device
from workbench.layers.rotary import MAX_POSITIONS
from workbench.layers.rows.launch import launch, row_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors


@operation
@options.known_options
def softmax(
    group: Group,
    x: Tensors,
    *,
    scale: float = 1.0,
    mask: Tensors | None = None,
    bias: Tensors | None = None,
    alibi_slopes: Tensors | None = None,
    dtype: torch.dtype | None = None,
    out: Tensors | None = None,
) -> Work:
    """Softmax of `scale * x + bias + slope * (key - query)` over the keys that `mask` keeps.

    `x` is [batch, heads, queries, keys], or has fewer leading dimensions. `bias` and `mask`
    broadcast against it, but a mask of three dimensions for an `x` of four is [batch, queries,
    keys]. A mask keeps where it is true or not zero; a row with nothing kept gives zeros.
    `out` may be `x`.
    """
    inputs = options.float_rows(group, "x", x)
    first = inputs[0]
    if first.dim() > 4:
        raise InvalidArgument(f"x has shape {list(first.shape)}; expected at most 4 dimensions.")
    shape = (1,) * (4 - first.dim()) + tuple(first.shape)
    dtype = first.dtype if dtype is None else dtype
    tensors.require_implemented("dtype", dtype, tensors.FLOATS)
    scale = tensors.require_number("scale", scale)
    read: dict[str, list[Tensor]] = {"x": inputs}
    for name, value, dtypes in (("mask", mask, (torch.bool,)), ("bias", bias, ())):
        if value is not None:
            read[name] = own = tensors.uniform(group, name, value, shared=True)
            tensors.require_implemented(f"{name}'s dtype", own[0].dtype, (*tensors.FLOATS, *dtypes))
    if alibi_slopes is not None:
        read["slopes"] = tensors.per_rank(group, "alibi_slopes", alibi_slopes, shared=True)
        tensors.require_like("alibi_slopes", read["slopes"], shape[1:2], torch.float32)
    outputs = tensors.output(group, "out", out, first.shape, dtype)
    result = tensors.like_input(outputs, x)
    return Work(_launch, read, {"out": outputs}, result, in_place=("x",), scale=scale)


def _launch(group: Group, arrays: Named, scale: float) -> None:
    first = arrays["x"][0]
    shape, width = (1,) * (4 - first.dim()) + tuple(first.shape), first.shape[-1]
    numbers = {"scale": scale, "width": width, "queries": shape[2]}
    for name in ("mask", "bias"):
        own = arrays.get(name, [None])[0]
        has_no_heads = own is not None and (name, own.dim(), first.dim()) == ("mask", 3, 4)
        numbers |= _strides(name, own[:, None] if has_no_heads else own, shape)
    if rows := first.numel() // width:
        grid = row_grid(group.budget(), "softmax", rows, width)
        constants = {"has_slopes": "slopes" in arrays, "heads": shape[1]}
        launch(group, "softmax", grid, arrays, constants, {**numbers, "rows": rows}, (width,))


def _strides(name: str, tensor: Tensor | None, shape: Sequence[int]) -> dict[str, int]:
    names = (f"{name}_{axis}" for axis in ("batch", "head", "query"))
    if tensor is None:
        return dict.fromkeys(names, 0)
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    fits = 0 < tensor.dim() <= 4 and all(own in (1, wanted) for own, wanted in sizes)
    if not fits or tensor.shape[-1] != shape[-1]:
        raise InvalidArgument(
            f"{name} has shape {list(tensor.shape)}; it must have every key, and broadcast to "
            f"{list(shape)}."
        )
    return dict(zip(names, tensor.expand(*shape).stride(), strict=False))


@options.known_options
def attention_mask(
    lengths: Sequence[int] | Tensor,
    prefix_lengths: Sequence[int] | Tensor | None = None,
    *,
    causal: bool = True,
    dtype: torch.dtype = torch.bool,
    device: torch.device | str | None = None,
) -> Tensor:
    """[batch, queries, keys], true where a query sees a key. A request's prefix comes first."""
    tensors.require_implemented("dtype", dtype, (torch.bool, *tensors.FLOATS))
    new = options.whole_numbers("lengths", lengths)
    old = [0] * len(new)
    if prefix_lengths is not None:
        old = options.whole_numbers("prefix_lengths", prefix_lengths, len(new))
    if device is None and isinstance(lengths, Tensor):
        device = lengths.device
    require_device(device)
    longest = max(map(sum, zip(new, old, strict=True)), default=0)
    tensors.require_integer("The longest request", longest, 0, MAX_POSITIONS)
    with allocating(f"a mask of {[len(new), max(new, default=0), longest]}"):
        queries = torch.arange(max(new, default=0), device=device)[:, None]
        keys = torch.arange(longest, device=device)
        length, prefix = (torch.tensor(each, device=device).view(-1, 1, 1) for each in (new, old))
        seen = (queries < length) & (keys < prefix + (queries + 1 if causal else length))
        return seen.to(dtype)
