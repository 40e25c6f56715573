"""An exchange under `torch.compile`, where only tensors can pass from a dispatch to its combine."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from workbench.moe.handles import Dispatched
from workbench.moe.slot import Format
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.tensors import Tensors, like_input
from workbench.runtime.traceable import REHEARSING, traceable

Method = TypeVar("Method", bound=Callable[..., Any])
_OPEN: WeakValueDictionary[int, Dispatched] = WeakValueDictionary()  # their exchanges hold them
_NUMBERS = itertools.count()


class Ticket(NamedTuple):
    number: Tensor  # on the host
    tokens: Tensors  # [tokens, 0], since a size can be a symbol
    wire: Format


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


def dispatch(method: Method) -> Method:
    @traceable
    def moe_dispatch(exchange: Any, *arguments: Any, **options: Any) -> Any:
        sent = method(_idle(exchange) if REHEARSING.get() else exchange, *arguments, **options)
        if not isinstance(sent, Dispatched):  # async_op, after a graph break
            return sent
        _OPEN[number := next(_NUMBERS)] = sent
        tokens = like_input([torch.empty(count, 0, device="cpu") for count in sent._tokens], sent.x)
        ticket = Ticket(torch.tensor(number, device="cpu"), tokens, sent._wire)
        return Sent._make([*(getattr(sent, name) for name in Sent._fields[:-1]), ticket])

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        return (moe_dispatch if is_dynamo_compiling() else method)(*arguments, **options)

    return cast(Method, call)


def combine(method: Method) -> Method:
    @traceable
    def moe_combine(exchange: Any, outputs: Tensors, ticket: Ticket | None, **options: Any) -> Any:
        if ticket is None:
            raise Unimplemented("Its dispatch must be in a compiled function too.")
        sent: Dispatched | None
        if REHEARSING.get():
            exchange = _idle(exchange)
            tokens = ticket.tokens if isinstance(ticket.tokens, list) else [ticket.tokens]
            fields: list[Any] = [ticket.tokens] * len(Sent._fields[:-1])  # lists, or bare tensors
            fields += exchange._slots[0], ticket.wire, list(map(len, tokens))
            sent = exchange._busy[exchange._slots[0]] = Dispatched(*fields)
        elif (sent := _OPEN.get(int(ticket.number))) is None:
            raise InvalidArgument(
                "sent is not open: it was combined already, or is from before a reset."
            )
        return method(exchange, outputs, sent, **options)

    @functools.wraps(method)
    def call(self: Any, expert_outputs: Tensors, sent: Any, **options: Any) -> Any:
        if isinstance(sent, Sent):
            return moe_combine(self, expert_outputs, sent.ticket, **options)
        if is_dynamo_compiling():
            return moe_combine(self, expert_outputs, None, **options)
        return method(self, expert_outputs, sent, **options)

    return cast(Method, call)


def _idle(exchange: Any) -> Any:
    """A rehearsal neither takes a slot nor depends on which are taken."""
    exchange._require_usable()
    idle = copy.copy(exchange)
    idle._busy = {}
    return idle
