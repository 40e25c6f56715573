"""Quantisation to int8 and FP8."""

import torch

from workbench.layers import options
from workbench.layers.launch import launch, row_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.group import Group, require_group
from workbench.runtime.quantized import Quantized, scales_for
from workbench.runtime.tensors import Tensors, ceil_div
from workbench.runtime.traceable import traceable


@traceable
@options.known_options
def quantize(
    group: Group,
    x: Tensors,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    scale: Tensors | None = None,
    group_size: int | None = None,
    pad_rows: int = 1,
    smoother: Tensors | None = None,
    shift: Tensors | None = None,
    out: Tensors | None = None,
    scales_out: Tensors | None = None,
) -> Quantized:
    """`x / smoother + shift` in int8 or FP8.

    Each row gets a scale, or each `group_size` columns do, or all use the static `scale`. Rows of
    zeros are added to a matrix up to a multiple of `pad_rows`.
    """
    inputs = options.float_rows(require_group(group), "x", x)
    options.require_implemented("dtype", dtype, options.EIGHT_BITS)
    *leading, width = inputs[0].shape
    tokens = padded = inputs[0].numel() // width
    if tensors.require_integer("pad_rows", pad_rows, 1, 1 << 20) > 1:
        options.require_shape("x, with pad_rows,", inputs[0], "tokens", "hidden")
        leading = [padded := ceil_div(tokens, pad_rows) * pad_rows]
    if group_size is not None and scale is not None:
        raise InvalidArgument("Give a static scale or a group_size, not both.")
    size = width if group_size is None else tensors.require_integer("group_size", group_size, 1)
    size = min(size, width)
    groups = ceil_div(width, size)
    read = {
        "x": inputs,
        "smoother": options.vector(group, "smoother", smoother, width),
        "shift": options.vector(group, "shift", shift, width),
    }
    written = {"out": tensors.output(group, "out", out, (*leading, width), dtype)}
    scales = scales_for(group, scale, scales_out, (*leading, groups))
    if scale is None:
        written["scales_out"] = scales
    else:
        read["static_scale"] = scales
    if out is not None or scales_out is not None:
        tensors.require_apart(written, read)
    if rows := padded * groups:
        shape = {"width": width, "groups": groups, "group_size": size}
        launch(
            group,
            "quantize",
            row_grid(group, "groups" if groups > 1 else "quantize", rows, size),
            {**read, **written},
            {**shape, "pads": pad_rows > 1, "finds_scale": scale is None},
            {"rows": rows, "tokens": tokens},
            (width, size),
        )
    values = tensors.like_input(written["out"], x)
    return Quantized(values, tensors.like_input(scales, x), group_size)
