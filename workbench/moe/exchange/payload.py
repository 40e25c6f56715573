"""Checks what an exchange is given to carry, and the operands of the norm that it may end in."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.moe.exchange.slot import Format, Sizes
from workbench.moe.gating import rows_like, token_rows
from workbench.runtime import tensors
from workbench.runtime.backend.call import Window
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.work import Named
from workbench.runtime.tensors import Tensors, ceil_div


def payload(
    group: Group, sizes: Sizes, x: Tensors
) -> tuple[list[Tensor], list[Tensor] | None, Format]:
    """The values, the caller's scales if any, and what they become on the wire."""
    ranks = x if isinstance(x, list) else [x]
    if isinstance(x, tuple) and len(x) == 2:
        parts: Any = x
    elif ranks and all(isinstance(own, tuple) and len(own) == 2 for own in ranks):
        parts = [own[0] for own in ranks], [own[1] for own in ranks]
    else:
        values = token_rows(group, "x", x)
        rows_like(group, "x", values, [own.shape[0] for own in values], sizes.hidden, sizes.dtype)
        wire = Format(sizes.dtype, sizes.hidden)
        if sizes.fp8:
            wire = Format(
                torch.float8_e4m3fn, sizes.hidden, scale_width=ceil_div(sizes.hidden, 128)
            )
        return values, None, wire
    values = token_rows(group, "x's values", parts[0])
    scales = token_rows(group, "x's scales", parts[1])
    wire = Format(values[0].dtype, values[0].shape[1], scales[0].dtype, scales[0].shape[1])
    tokens = [own.shape[0] for own in values]
    rows_like(group, "x's scales", scales, tokens, wire.scale_width, wire.scale_dtype)
    nbytes = wire.width * wire.dtype.itemsize
    if nbytes % 16 or not 0 < nbytes <= sizes.most_value_bytes:
        raise InvalidArgument(
            f"x's values have {nbytes} bytes a row; they must have a multiple of 16, from 16 "
            f"to {sizes.most_value_bytes}."
        )
    if wire.scale_bytes > sizes.most_scale_bytes:
        raise InvalidArgument(
            f"x's scales have {wire.scale_bytes} bytes a row, and the exchange has room for "
            f"{sizes.most_scale_bytes}."
        )
    return values, scales, wire


def require_aligned(named: Named) -> None:
    for name, per_rank in named.items():
        for index, tensor in enumerate(per_rank or ()):
            if tensor.numel() and tensor.data_ptr() % 16:
                raise InvalidArgument(f"{name}[{index}] is not aligned to 16 bytes.")


def require_outside(windows: Sequence[Window], named: Named) -> None:
    """Peers may be writing to a slot's window."""
    for window, name in product(windows, named):
        for index, (tensor, memory) in enumerate(
            zip(named[name] or (), window.local, strict=False)
        ):
            if 0 <= tensor.data_ptr() - memory.data_ptr() < window.nbytes:
                raise InvalidArgument(f"{name}[{index}] lies in the exchange's buffer; copy it.")


class Norm(NamedTuple):
    """Without a weight there is no norm."""

    shared: Tensors | None = None
    residual: Tensors | None = None
    weight: Tensors | None = None
    residual_out: Tensors | None = None
    eps: float = 1e-6
    weight_bias: float = 0.0

    def checked(self, group: Group, hidden: int, dtype: torch.dtype, tokens: list[int]) -> "Norm":
        """The same as lists over the ranks, which have `tokens`, and with a `residual_out`."""
        eps = tensors.require_number("eps", self.eps, 0.0)
        weight_bias = tensors.require_number("weight_bias", self.weight_bias)
        if self.weight is None:
            for name, default in self._field_defaults.items():
                value = getattr(self, name)
                if value is not None if default is None else value != default:
                    raise InvalidArgument(f"{name} belongs to the norm, which needs its weight=.")
            return self
        named = {"weight": tensors.norm_weight(group, self.weight, hidden, dtype)}
        for name in ("shared", "residual", "residual_out"):
            if (value := getattr(self, name)) is not None or name == "residual_out":
                named[name] = rows_like(group, name, value, tokens, hidden, dtype)
        if not torch.compiler.is_dynamo_compiling():
            require_aligned(named)
        return Norm(**named, eps=eps, weight_bias=weight_bias)
