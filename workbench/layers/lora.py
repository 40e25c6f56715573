"""A linear layer, with a LoRA adapter for each request."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.layers import options
from workbench.layers.products import Operand, as_floats, checked_operand, gemm, stored
from workbench.layers.rows.activations import ACTIVATIONS
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.quantized import Quantized
from workbench.runtime.tensors import require_implemented, require_number, require_shape


class Adapter(NamedTuple):
    """Adds `scale * x @ a.T @ b.T`. As in PEFT, `a` is [rank, in] and `b` is [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Lora(NamedTuple):
    """Request i has `lengths[i]` rows, and `adapters[i]` or None. Any rows left over have none."""

    adapters: Sequence[Adapter | None]
    lengths: Sequence[int]

    def spans(self) -> Iterator[tuple[Adapter | None, int, int]]:
        """Neighbours that have the same adapter make one span of rows."""
        lengths = options.whole_numbers("lora.lengths", self.lengths, len(self.adapters))
        start = 0
        for _, same in groupby(zip(self.adapters, lengths, strict=True), lambda pair: id(pair[0])):
            adapters, counts = zip(*same, strict=True)
            yield adapters[0], start, (start := start + sum(counts))

    def of_rows(self, ranges: Iterable[range]) -> "Lora":
        """For the rows in `ranges`, one range after the other."""
        spans = [*self.spans(), (None, sum(self.lengths), 2**62)]
        parts = [
            (adapter, min(stop, rows.stop) - max(start, rows.start))
            for rows in ranges
            for adapter, start, stop in spans
            if max(start, rows.start) < min(stop, rows.stop)
        ]
        return Lora([adapter for adapter, _ in parts], [count for _, count in parts])


class Linear(NamedTuple):
    """One rank's arguments to `linear`."""

    weight: Operand
    bias: Tensor | None = None
    lora: Lora | None = None


def require_fits(layer: Linear, rows: int, columns: int) -> None:
    """Refuse a layer that cannot take an input of this shape."""
    weight = stored(checked_operand("weight", layer.weight))
    width = len(require_shape("weight", weight, "out", columns))
    if layer.bias is not None:
        require_shape("bias", layer.bias, width)
    if not isinstance(layer.lora, Lora | None):
        raise InvalidArgument(f"lora must be a Lora, not a {type(layer.lora).__name__}.")
    for adapter, _, stop in layer.lora.spans() if layer.lora else ():
        if stop > rows or not isinstance(adapter, Adapter | None):
            raise InvalidArgument(f"lora must have Adapters or None, for at most {rows} rows.")
        if adapter is not None:
            rank = len(require_shape("An adapter's a", adapter.a, "rank", columns))
            require_shape("An adapter's b", adapter.b, width, rank)
            require_number("An adapter's scale", adapter.scale)


@options.known_options
@torch.no_grad()
def linear(
    x: Operand,
    weight: Operand,
    bias: Tensor | None = None,
    lora: Lora | None = None,
    *,
    activation: str = "identity",
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias + each request's adapter)`, for `x` of [rows, in]."""
    x = checked_operand("x", x)
    require_fits(Linear(weight, bias, lora), *require_shape("x", stored(x), "rows", "in").shape)
    require_implemented("activation", activation, ACTIVATIONS)
    result = gemm(x, weight, bias, transpose_b=True, dtype=dtype, out=out)
    for adapter, start, stop in lora.spans() if lora else ():
        if adapter is not None:
            own = as_floats(rows_of(x, slice(start, stop)), result.dtype)
            a, b = (each.to(result) for each in adapter[:2])
            result[start:stop].addmm_(own @ a.T, b.T, alpha=adapter.scale)
    return result if activation == "identity" else result.copy_(ACTIVATIONS[activation](result))


def rows_of(x: Operand, rows: slice) -> Operand:
    if isinstance(x, Tensor):
        return x[rows]
    return Quantized(x.values[rows], x.scales[rows] if x.scales.dim() else x.scales, x.group_size)
