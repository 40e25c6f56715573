"""An exchange under `torch.compile`, where only tensors can pass from a dispatch to its combine.

Which slot is free shows only when the graph runs, so each op makes the exchange's eager call.
"""

import itertools
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from workbench.moe.exchange.handles import Dispatched
from workbench.moe.exchange.operations import combined
from workbench.moe.exchange.payload import Norm, payload
from workbench.moe.exchange.slot import Sizes, row_shapes
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, like_input, per_rank

_OPEN: WeakValueDictionary[int, Dispatched] = WeakValueDictionary()  # their exchanges hold them
_NUMBERS = itertools.count()


class Ticket(NamedTuple):
    number: Tensor  # on the host
    tokens: list[Tensor]  # [tokens, 0], since a size can be a symbol


class Sent(NamedTuple):
    """A `Dispatched` from a compiled function. Its tensors are copies."""

    x: Tensors
    scales: Tensors | None
    ids: Tensors
    weights: Tensors
    source: Tensors
    counts: Tensors
    send_counts: Tensors
    offsets: Tensors | None
    ticket: Ticket

    @property
    def _tokens(self) -> tuple[int, ...]:
        return tuple(own.shape[0] for own in self.ticket.tokens)


def opened(number: Tensor) -> Dispatched:
    if (sent := _OPEN.get(int(number))) is None:
        raise InvalidArgument(
            "sent is not open: it was combined already, or is from before a reset."
        )
    return sent


@operation
def moe_dispatch(exchange: Any, sizes: Sizes, x: Tensors, ids: Tensors, weights: Tensors) -> Work:
    group = exchange.group
    values, scales, wire = payload(group, sizes, x)
    read = {"values": values, "value scales": scales, "choices": per_rank(group, "ids", ids)}
    read["shares"] = per_rank(group, "weights", weights)
    counts, offsets = ((sizes.ranks,), torch.int32), ((sizes.rank_experts + 1,), torch.int32)
    shapes = [*row_shapes(sizes, wire, sizes.by_expert), counts, counts]
    shapes.append(offsets if sizes.by_expert else None)
    copies = {
        name: each and [torch.empty(each[0], dtype=each[1], device=d) for d in group.devices]
        for name, each in zip(Sent._fields[:-1], shapes, strict=True)
    }
    tokens = [torch.empty(own.shape[0], 0, device="cpu") for own in values]
    ticket = Ticket(torch.empty((), dtype=torch.int64, device="cpu"), tokens)
    fields: list[Any] = [each and like_input(each, ids) for each in copies.values()]
    written, sent = copies | {"number": [ticket.number]}, Sent(*[*fields, ticket])
    in_lists = isinstance(ids, list)
    return Work(_dispatch, read, written, sent, in_place=None, exchange=exchange, in_lists=in_lists)


def _dispatch(group: Group, named: Named, exchange: Any, in_lists: bool) -> None:
    values, scales, ids = named["values"], named["value scales"], named["choices"]
    x = values if scales is None else (values, scales)
    sent = exchange.dispatch(x, ids if in_lists else ids[0], named["shares"])
    for name in filter(named.get, Sent._fields[:-1]):
        for copy, own in zip(named[name], per_rank(group, name, getattr(sent, name)), strict=True):
            copy.copy_(own)
    _OPEN[number := next(_NUMBERS)] = sent
    named["number"][0].fill_(number)


@operation
def moe_combine(
    exchange: Any,
    sizes: Sizes,
    y: Tensors,
    sent: Sent,
    out: Tensors | None,
    apply_weights: bool,
    norm: Norm,
) -> Work:
    group, tokens = exchange.group, [own.shape[0] for own in sent.ticket.tokens]
    sums, norm, result = combined(
        group, sizes.hidden, sizes.dtype, tokens, out, norm, isinstance(sent.x, list)
    )
    read = {"shared": norm.shared, "residual": norm.residual, "weight": norm.weight}
    read |= {"expert_outputs": per_rank(group, "expert_outputs", y), "number": [sent.ticket.number]}
    written = {"out": sums, "residual_out": norm.residual_out}
    options: dict[str, Any] = {
        "apply_weights": apply_weights,
        "eps": norm.eps,
        "weight_bias": norm.weight_bias,
    }
    return Work(_combine, read, written, result, in_place=None, exchange=exchange, **options)


def _combine(group: Group, named: Named, exchange: Any, **options: Any) -> None:
    arguments = dict(named)
    exchange.combine(sent=opened(arguments.pop("number")[0]), **arguments, **options)
