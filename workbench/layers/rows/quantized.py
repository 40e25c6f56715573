"""Quantisation to int8 and FP8."""

import torch

from workbench.layers import options
from workbench.layers.rows.launch import launch, row_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.quantized import Quantized, with_scales
from workbench.runtime.tensors import Tensors, ceil_div


@operation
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
) -> Work:
    """`x / smoother + shift` in int8 or FP8.

    Each row gets a scale, or each `group_size` columns do, or all use the static `scale`. Rows of
    zeros are added to a matrix up to a multiple of `pad_rows`.
    """
    inputs = options.float_rows(group, "x", x)
    tensors.require_implemented("dtype", dtype, tensors.EIGHT_BITS)
    *leading, width = inputs[0].shape
    if tensors.require_integer("pad_rows", pad_rows, 1, 1 << 20) > 1:
        tensors.require_shape("x, with pad_rows,", inputs[0], "tokens", "hidden")
        leading = [(leading[0] + pad_rows - 1) // pad_rows * pad_rows]
    if group_size is not None and scale is not None:
        raise InvalidArgument("Give a static scale or a group_size, not both.")
    size = width if group_size is None else tensors.require_integer("group_size", group_size, 1)
    groups = (width + size - 1) // size
    read = {
        "x": inputs,
        "smoother": options.vector(group, "smoother", smoother, width),
        "shift": options.vector(group, "shift", shift, width),
    }
    written = {"out": tensors.output(group, "out", out, (*leading, width), dtype)}
    scales = with_scales(group, read, written, dtype, scale, scales_out, (*leading, groups))
    result = Quantized(
        tensors.like_input(written["out"], x), tensors.like_input(scales or [], x), group_size
    )
    return Work(_launch, read, written, result, group_size=group_size, pads=pad_rows > 1)


def _launch(group: Group, arrays: Named, group_size: int | None, pads: bool) -> None:
    width = arrays["x"][0].shape[-1]
    size = min(group_size or width, width)
    groups, tokens = ceil_div(width, size), arrays["x"][0].numel() // width
    if rows := arrays["out"][0].numel() // width * groups:
        grid = row_grid(group.budget(), "groups" if groups > 1 else "quantize", rows, size)
        shape = {"width": width, "groups": groups, "group_size": size}
        constants = {**shape, "pads": pads, "finds_scale": "scales_out" in arrays}
        numbers = {"rows": rows, "tokens": tokens}
        launch(group, "quantize", grid, arrays, constants, numbers, (width, size))
