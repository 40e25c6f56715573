"""Linear layers next to a collective, in pieces so that one piece travels while another multiplies.

A piece is the same rows of every rank's share. Collectives run on the group's own stream.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.collectives.all_reduce.api import reduce_scatter
from workbench.collectives.movement.api import all_gather
from workbench.layers import options
from workbench.layers.lora import Linear, linear, require_fits, rows_of
from workbench.layers.products import Operand, checked_operand, stored
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.quantized import Quantized
from workbench.runtime.tensors import Tensors

# A smaller GEMM leaves a large GPU idle, which costs more than the overlap saves.
_LEAST_ROWS_IN_PIECE, _DEFAULT_PIECES, _MAX_PIECES = 1024, 4, 64


class Gathered(NamedTuple):
    out: Tensors
    x: Any  # all ranks' rows


@options.known_options
def all_gather_linear(
    group: Group,
    x: Tensors | Quantized,
    layer: Linear | list[Linear],
    *,
    pieces: int | None = None,
    dtype: torch.dtype | None = None,
    return_gathered: bool = False,
) -> Any:
    """Each rank's `layer`, applied to all ranks' rows of `x`.

    A `Quantized` x travels as 8 bits, with its scales. A LoRA's lengths count the gathered rows.
    With `return_gathered` the result is (out, all rows of x).
    """
    inputs, layers, bare = _arguments(group, x, layer, gathers=True)
    spans = _spans(group, len(stored(inputs[0])), pieces)
    ahead = len(spans) > 1
    sent = [
        all_gather(
            group,
            [_parts(rows_of(own, slice(span.start, span.stop))) for own in inputs],
            async_op=ahead,
        )
        for span in spans
    ]
    results, arrived = [], []
    for span, handle in zip(spans, sent, strict=True):
        arrived.append(handle.wait() if ahead else handle)
        piece = [_whole(parts, like) for parts, like in zip(arrived[-1], inputs, strict=True)]
        results.append(_apply(group, piece, layers, span, spans[-1].stop, dtype))
    outputs = [_in_rank_order(group, own) for own in zip(*results, strict=True)]
    out = outputs[0] if bare else outputs
    if not return_gathered:
        return out
    wholes: list[Any] = [
        _whole(tuple(_in_rank_order(group, part) for part in zip(*own, strict=True)), like)
        for own, like in zip(zip(*arrived, strict=True), inputs, strict=True)
    ]
    if bare or isinstance(wholes[0], Tensor):
        return Gathered(out, wholes[0] if bare else wholes)
    values, scales, _ = map(list, zip(*wholes, strict=True))
    return Gathered(out, Quantized(values, scales, x.group_size))


@options.known_options
def linear_reduce_scatter(
    group: Group,
    x: Tensors | Quantized,
    layer: Linear | list[Linear],
    *,
    pieces: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensors:
    """This rank's share of the rows of the sum, over ranks, of `layer` applied to `x`.

    Every rank's bias is added, so give it to one of them.
    """
    inputs, layers, bare = _arguments(group, x, layer, gathers=False)
    share, extra = divmod(len(stored(inputs[0])), group.size)
    if extra:
        raise InvalidArgument(f"x must have a multiple of {group.size} rows, one share a rank.")
    spans, handles = _spans(group, share, pieces), []
    outputs: list[Tensor] = []
    for span in spans:

        def cut(part: Tensor, span: range = span) -> Tensor:
            shares = torch.unflatten(part, 0, (group.size, share))
            return shares[:, span.start : span.stop].flatten(0, 1)

        piece = [_whole(tuple(map(cut, _parts(own))), own) for own in inputs]
        partial = _apply(group, piece, layers, span, share, dtype)
        outputs = outputs or [own.new_empty(share, own.shape[1]) for own in partial]
        rows = [own[span.start : span.stop] for own in outputs]
        handles.append(reduce_scatter(group, partial, out=rows, async_op=len(spans) > 1))
    for handle in handles if len(spans) > 1 else ():
        handle.wait()
    return outputs[0] if bare else outputs


def _arguments(
    group: Group, x: Any, layer: Any, gathers: bool
) -> tuple[list[Operand], list[Linear], bool]:
    quantized = isinstance(x, Quantized)
    values = tensors.uniform(require_group(group), "x", x.values if quantized else x)
    rows, columns = tensors.require_shape("x", values[0], "rows", "in").shape
    inputs = [checked_operand("x", own) for own in (x.by_rank() if quantized else values)]
    if gathers and quantized:  # ranks' static scales may differ, so they travel as scales of rows
        inputs = [
            own._replace(scales=own.scales.expand(rows, 1).contiguous())
            if isinstance(own, Quantized) and not own.scales.dim()
            else own
            for own in inputs
        ]
    layers = options.for_ranks(group, "layer", layer, Linear)
    for own in layers:
        require_fits(own, rows * group.size if gathers else rows, columns)
    return inputs, layers, not isinstance(x.values if quantized else x, list)


def _spans(group: Group, share: int, pieces: int | None) -> list[range]:
    if pieces is None:
        pieces = min(share * group.size // _LEAST_ROWS_IN_PIECE, _DEFAULT_PIECES) or 1
    pieces = min(tensors.require_integer("pieces", pieces, 1, _MAX_PIECES), max(share, 1))
    return [range(*ends) for ends in pairwise(share * i // pieces for i in range(pieces + 1))]


def _parts(x: Operand) -> tuple[Tensor, ...]:
    """The tensors that have a row for each of x's."""
    if isinstance(x, Tensor):
        return (x,)
    return (x.values, x.scales) if x.scales.dim() else (x.values,)


def _whole(parts: tuple[Tensor, ...], like: Operand) -> Operand:
    if isinstance(like, Tensor):
        return parts[0]
    return Quantized(parts[0], parts[1] if len(parts) > 1 else like.scales, like.group_size)


def _apply(
    group: Group,
    piece: list[Operand],
    layers: list[Linear],
    span: range,
    share: int,
    dtype: torch.dtype | None,
) -> list[Tensor]:
    rows = [
        range(rank * share + span.start, rank * share + span.stop) for rank in range(group.size)
    ]
    return [
        linear(own, weight, bias, lora and lora.of_rows(rows), dtype=dtype)
        for own, (weight, bias, lora) in zip(piece, layers, strict=True)
    ]


def _in_rank_order(group: Group, pieces: tuple[Tensor, ...]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat([each.unflatten(0, (group.size, -1)) for each in pieces], 1).flatten(0, 1)
