"""Moves a request from the ranks that prefill it to the ranks that decode it."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from workbench.layers import options
from workbench.layers.model.decoder import Decoder
from workbench.layers.model.link import Link
from workbench.layers.paged import KvCache
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.launch.work import beside_the_current_stream
from workbench.runtime.tensors import ceil_div

_ALIGNMENT = 256
_ROLES = ("prefill", "decode")


class HandOver:
    """Joins two decoders of the same model and settings, and moves their caches into a window.

    The first half of `group` has the devices of `prefill`, and the second half those of `decode`.
    A process passes None for the one that it has no rank of.
    """

    @options.known_options
    def __init__(
        self,
        group: Group,
        prefill: Decoder | None,
        decode: Decoder | None,
        *,
        transport: str = "direct",
    ) -> None:
        self._group, self._decoders = require_group(group), (prefill, decode)
        half = ceil_div(group.size, 2)
        # For each role, its places in the group's lists.
        self._places = [
            [place for place, rank in enumerate(group.local_ranks) if rank // half == role]
            for role in (0, 1)
        ]
        layouts, problem = [], None
        for name, decoder, places in zip(_ROLES, self._decoders, self._places, strict=True):
            wanted = [(group.local_ranks[at] % half, group.devices[at]) for at in places]
            found = [] if decoder is None else _ranks(decoder, group.size)
            if found != wanted or prefill is decode:
                problem = (
                    f"{name} must be a Decoder of its own on half of the group's {group.size} "
                    "ranks, and on their devices; or None where a process has none of them."
                )
            elif decoder is not None:
                layouts.append(_layout(decoder))
        met = group.world.rendezvous("a hand-over", (problem, layouts))
        if problem := next((each for each, _ in met if each), None):
            raise InvalidArgument(problem)
        if len(set(chain(*(each for _, each in met)))) > 1:
            raise InvalidArgument("The two decoders must have the same model and settings.")

        some: Any = prefill or decode
        sizes = [ceil_div(each.nbytes, _ALIGNMENT) * _ALIGNMENT for each in _parts(some, 0)]
        self._starts = [0, *accumulate(sizes)]
        self._link = Link(group, self._starts[-1], len(some.lengths), transport)
        self._parts = [
            self._adopt(decoder, places) if decoder else []
            for decoder, places in zip(self._decoders, self._places, strict=True)
        ]
        partners = [(rank + half) % group.size for rank in group.local_ranks]
        self._peers = [
            [partner if place in places else None for place, partner in enumerate(partners)]
            for places in self._places
        ]

    def send(self, tokens: Sequence[int], request: int = 0, to_request: int | None = None) -> None:
        """Append `tokens` to a request of `prefill`, and send it to one of `decode`, which is idle.

        Each layer's blocks leave on the group's own stream while the next layer runs.
        """
        decoder, ranks = self._role(0), self._parts[0]
        requests = decoder.requests
        request = requests.index("request", request)
        target = requests.index("to_request", request if to_request is None else to_request)
        new = requests.checked([*[[]] * request, tokens])
        length = requests.lengths[request] + len(new[-1])
        pages = requests.pages(requests.max_length)
        per_layer, handles = len(decoder.caches[0][0].tensors), []

        def put(part: int, rows: int, rows_of_request: int) -> None:
            start, row = self._starts[part], ranks[0][part][0].nbytes
            to, source = (start + each * rows_of_request * row for each in (target, request))
            launch = partial(self._link.put, self._peers[0], target, to, source, rows * row)
            handles.append(beside_the_current_stream(self._group, launch))

        def put_layer(layer: int) -> None:
            for part in range(layer * per_layer, (layer + 1) * per_layer):
                put(part, requests.pages(length), pages)

        hidden = decoder.hidden_states(new, after_layer=put_layer)
        for (*_, states, lengths), own in zip(ranks, hidden, strict=True):
            states[request] = own[0]
            lengths[request].fill_(length)
        for part in range(len(ranks[0]) - 2, len(ranks[0])):
            put(part, 1, 1)
        for handle in handles:  # the request's blocks may then be written again
            handle.wait()

    def receive(self, request: int = 0) -> list[Tensor]:
        """Wait for a request of `decode`, and give its last hidden state, for `decode.logits`."""
        requests, ranks = self._role(1).requests, self._parts[1]
        request = requests.index("request", request)
        self._link.wait(self._peers[1], request, len(ranks[0]))
        length = int(ranks[0][-1][request])
        self._group.world.raise_if_failed()
        requests.lengths[request] = length
        return [parts[-2][request : request + 1].clone() for parts in ranks]

    def _role(self, role: int) -> Decoder:
        self._group.require_usable()
        if (decoder := self._decoders[role]) is None:
            raise InvalidArgument(f"This process has no {_ROLES[role]} decoder.")
        return decoder

    def _adopt(self, decoder: Decoder, places: list[int]) -> list[list[Tensor]]:
        ranks = []
        for index, place in enumerate(places):
            memory = self._link.memory[place]
            moved = [
                memory[start : start + old.nbytes].view(old.dtype).view(old.shape).copy_(old)
                for start, old in zip(self._starts, _parts(decoder, index), strict=False)
            ]
            ranks.append(moved)
        names = [name for name, part in vars(decoder.caches[0][0]).items() if part is not None]
        taken = list(map(iter, ranks))
        decoder.caches = [
            [KvCache(**{name: next(own) for name in names}) for own in taken]
            for _ in decoder.caches
        ]
        return ranks


def _ranks(decoder: object, ranks_of_both: int) -> list[tuple[int, torch.device]] | None:
    if not isinstance(decoder, Decoder) or 2 * decoder.group.size != ranks_of_both:
        return None
    return list(zip(decoder.group.local_ranks, decoder.group.devices, strict=True))


def _parts(decoder: Decoder, index: int) -> list[Tensor]:
    """A rank's caches, then room for each request's last hidden state and its length."""
    table, requests = decoder.weights.embedding[index], len(decoder.lengths)
    states = table.new_zeros(requests, table.shape[1])
    lengths = table.new_zeros(requests, dtype=torch.int64)
    return [*chain(*(layer[index].tensors for layer in decoder.caches)), states, lengths]


def _layout(decoder: Decoder) -> str:
    parts = [(each.shape, each.dtype) for each in _parts(decoder, 0)]
    return repr((decoder.requests.shards, parts))
