"""Quantisation to int8 and FP8."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.layers import options
from workbench.layers.launch import launch, row_grid
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.group import Group, require_group
from workbench.runtime.tensors import Tensors, ceil_div


class Quantized(NamedTuple):
    """Stands for `values * scales`.

    `scales` is float32: one element for the whole tensor, or [..., groups] with a scale for every
    `group_size` columns. Without a `group_size`, a row is one group.
    """

    values: Tensors
    scales: Tensors
    group_size: int | None = None

    def by_rank(self) -> "list[Quantized]":
        if not isinstance(self.values, list):
            return [self]
        pairs = zip(self.values, self.scales, strict=True)
        return [Quantized(values, scales, self.group_size) for values, scales in pairs]

    def checked(self, name: str) -> "Quantized":
        """One rank's, with scales that fit its values."""
        values = tensors.as_tensor(f"{name}.values", self.values)
        scales = tensors.as_tensor(f"{name}.scales", self.scales)
        options.require_implemented(f"{name}'s dtype", values.dtype, options.EIGHT_BITS)
        if scales.numel() == 1 and self.group_size is None:
            return Quantized(values, scales.float().reshape(()))
        size = values.shape[-1] if self.group_size is None else self.group_size
        groups = ceil_div(values.shape[-1], tensors.require_integer("group_size", size, 1))
        options.require_shape(f"{name}.scales", scales, *values.shape[:-1], groups)
        return Quantized(values, scales.float(), self.group_size if groups > 1 else None)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensors:
        if isinstance(self.values, list):
            return [own.dequantize(dtype) for own in self.by_rank()]
        values, scales, group_size = self.checked("the quantised tensor")
        if group_size is not None:
            scales = scales.repeat_interleave(group_size, -1)[..., : values.shape[-1]]
        return (values.float() * scales).to(dtype)


def scales_for(
    group: Group, static: Tensors | None, out: Tensors | None, shape: tuple[int, ...]
) -> list[Tensor]:
    """The `static` scale as a tensor on each rank, or else room for the scales to be found."""
    if static is None:
        return tensors.output(group, "scales_out", out, shape, torch.float32)
    if out is not None:
        raise InvalidArgument("A static scale leaves nothing to write to scales_out.")
    if isinstance(static, Real):
        value = options.require_number("scale", static, torch.finfo(torch.float32).tiny)
        return [torch.full((), value, device=device) for device in group.devices]
    scales = tensors.uniform(group, "scale", static, shared=True)
    if scales[0].numel() != 1 or scales[0].dtype != torch.float32:
        raise InvalidArgument("scale must be a number, or a float32 tensor of one element.")
    return scales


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
