"""Which expert each slot holds, and how evenly that spreads a load."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.balance.loads import (
    MAX_EXPERTS,
    Floats,
    Integers,
    as_numbers,
    as_workloads,
    fractions,
)
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import require_integer

MAX_SLOTS = 16384
_SHARE_ROUNDS = 100
_SHARE_STEP = 1.8  # from 2 on, the shares can swing
_SAMPLED_STEPS = 32


class Placement:
    """Slot `s` of a layer holds `slot_to_expert[layer, s]`, on rank `s // slots_per_rank`.

    `replicas` is [layers, experts]. `shares` is None for even routing; after `with_shares` it is
    the part of its expert's tokens that each slot gets. A placement does not change.
    """

    def __init__(self, slot_to_expert: Any, ranks: int, *, experts: int | None = None) -> None:
        table = np.atleast_2d(as_numbers("slot_to_expert", slot_to_expert))
        if table.ndim != 2 or not table.size or table.shape[1] > MAX_SLOTS:
            raise InvalidArgument(
                f"slot_to_expert has shape {list(table.shape)}; expected [layers, slots], with 1 "
                f"to {MAX_SLOTS} slots."
            )
        self.layers, self.slots = table.shape
        self.ranks = require_integer("ranks", ranks, 1)
        if self.slots % self.ranks:
            raise InvalidArgument(f"{self.slots} slots do not divide among {self.ranks} ranks.")
        self.slots_per_rank = self.slots // self.ranks
        most = MAX_EXPERTS if experts is None else experts
        most = require_integer("experts", most, 1, MAX_EXPERTS)
        for layer, slot in np.argwhere(~np.isin(table, np.arange(most)))[:1]:
            raise InvalidArgument(
                f"Slot {slot} of layer {layer} holds {table[layer, slot]:g}, which is not an "
                f"expert from 0 to {most - 1}."
            )
        self.experts = int(table.max()) + 1 if experts is None else most
        self.slot_to_expert = torch.from_numpy(table.astype(np.int64))
        self.replicas = torch.from_numpy(self._by_expert(np.ones_like(table)).astype(np.int64))
        for layer, expert in (self.replicas == 0).nonzero().tolist()[:1]:
            raise InvalidArgument(f"Expert {expert} of layer {layer} has no slot.")
        self.shares: Tensor | None = None

    @classmethod
    def contiguous(
        cls, experts: int, *, ranks: int, slots_per_rank: int | None = None, layers: int = 1
    ) -> Placement:
        """No balancing: each rank holds a run of experts, which spare slots carry on."""
        ranks = require_integer("ranks", ranks, 1)
        experts = require_integer("experts", experts, 1, MAX_EXPERTS)
        each = -(-experts // ranks) if slots_per_rank is None else slots_per_rank
        require_room(experts, ranks, each)
        row = (np.arange(ranks)[:, None] * experts // ranks + np.arange(each)).ravel() % experts
        return cls(np.tile(row, (require_integer("layers", layers, 1), 1)), ranks, experts=experts)

    def __getitem__(self, layers: int | slice) -> Placement:
        """The placement of one layer, or of some."""
        part = Placement(self.slot_to_expert[layers], self.ranks, experts=self.experts)
        part.shares = None if self.shares is None else torch.atleast_2d(self.shares[layers])
        return part

    def rank_loads(self, loads: Any) -> Tensor:
        """[layers, ranks], after a dimension of workloads if `loads` has one."""
        return self._shaped_like(loads, self._rank_loads(self.matching(loads)))

    def imbalance(
        self, loads: Any, tokens: int | None = None, *, top_k: int = 8, seed: int = 0
    ) -> Tensor:
        """For each layer, the busiest rank's load over the mean, minus 1. An idle layer has 0.

        With `tokens` it is the mean over steps in which each rank draws that many tokens, of
        `top_k` experts each, from `loads`.
        """
        counts = self.matching(loads)
        if tokens is None:
            return self._shaped_like(loads, _imbalance(self._rank_loads(counts)))
        draws = require_integer("tokens", tokens, 1, 1 << 30) * self.ranks
        draws *= require_integer("top_k", top_k, 1, MAX_EXPERTS)
        random = np.random.default_rng(require_integer("seed", seed, 0))
        odds, busy = fractions(counts), np.sign(counts.sum(-1, keepdims=True))
        steps = (random.multinomial(draws, odds) * busy for _ in range(_SAMPLED_STEPS))
        mean = np.mean([_imbalance(self._rank_loads(step)) for step in steps], 0)
        return self._shaped_like(loads, mean)

    def with_shares(self, loads: Any) -> Placement:
        """The same slots, with each expert's tokens split to level the ranks under `loads`."""
        counts = fractions(self.matching(loads)).mean(0)
        of_slot = np.take_along_axis(counts, self._table, 1)
        shares = self._even_shares()
        # Each round shifts tokens from an expert's busier ranks to its idler ones. This tends to
        # the least maximum but, unlike a linear programme, moves no share that need not move.
        for _ in range(_SHARE_ROUNDS):
            of_rank = (shares * of_slot).reshape(self.layers, self.ranks, -1).sum(-1)
            shares /= np.repeat((of_rank + 1e-9) ** _SHARE_STEP, self.slots_per_rank, 1)
            shares /= np.take_along_axis(self._by_expert(shares), self._table, 1)
        result = copy.copy(self)
        result.shares = torch.from_numpy(np.where(of_slot > 0, shares, self._even_shares()))
        return result

    def moves_from(self, previous: Placement) -> Tensor:
        """For each layer, how many slots need other weights than they have in `previous`."""
        require_same_shape(previous, self.layers, self.experts, self.ranks, self.slots_per_rank)
        return (self.slot_to_expert != previous.slot_to_expert).sum(1)

    def __repr__(self) -> str:
        return (
            f"<Placement of {self.layers} layers x {self.experts} experts on {self.ranks} ranks of "
            f"{self.slots_per_rank} slots{'' if self.shares is None else ', with shares'}>"
        )

    @property
    def _table(self) -> Integers:
        return self.slot_to_expert.numpy()

    def _by_expert(self, of_slots: Floats) -> Floats:
        places = self._table + np.arange(self.layers)[:, None] * self.experts
        sums = np.bincount(places.ravel(), of_slots.ravel(), self.layers * self.experts)
        return sums.reshape(self.layers, -1).astype(np.float64)

    def _even_shares(self) -> Floats:
        return np.asarray(1.0 / np.take_along_axis(self.replicas.numpy(), self._table, 1))

    def _rank_loads(self, counts: Floats) -> Floats:
        shares = self._even_shares() if self.shares is None else self.shares.numpy()
        of_slots = np.take_along_axis(counts, self._table[None], 2) * shares
        return np.asarray(of_slots.reshape(*counts.shape[:2], self.ranks, -1).sum(-1))

    def matching(self, loads: Any) -> Floats:
        """`loads` as [workloads, layers, experts], if they have this placement's shape."""
        counts = as_workloads(loads)
        if counts.shape[1:] != (self.layers, self.experts):
            raise InvalidArgument(
                f"loads has {counts.shape[1]} layers of {counts.shape[2]} experts, but the "
                f"placement has {self.layers} of {self.experts}."
            )
        return counts

    @staticmethod
    def _shaped_like(loads: Any, values: Floats) -> Tensor:
        return torch.from_numpy(values if as_numbers("loads", loads).ndim == 3 else values[0])


def _imbalance(of_ranks: Floats) -> Floats:
    return np.asarray(np.maximum(fractions(of_ranks).max(-1) * of_ranks.shape[-1] - 1, 0))


def require_room(experts: int, ranks: int, slots_per_rank: int) -> None:
    ranks = require_integer("ranks", ranks, 1)
    slots = ranks * require_integer("slots_per_rank", slots_per_rank, 1)
    if slots < experts:
        raise InvalidArgument(
            f"Too few slots: {ranks} ranks of {slots_per_rank} make {slots}, for {experts} "
            f"experts. Each rank needs at least {-(-experts // ranks)}."
        )
    if slots > MAX_SLOTS:
        raise InvalidArgument(f"That is {slots} slots, and the limit is {MAX_SLOTS}.")


def require_placement(name: str, value: object) -> Placement:
    if not isinstance(value, Placement):
        raise InvalidArgument(f"{name} must be a Placement, not a {type(value).__name__}.")
    return value


def require_same_shape(previous: object, layers: int, experts: int, ranks: int, each: int) -> None:
    found = require_placement("previous", previous)
    shape = found.layers, found.experts, found.ranks, found.slots_per_rank
    if shape != (layers, experts, ranks, each):
        raise InvalidArgument(
            f"previous is a {repr(found)[1:-1]}; expected {layers} layers x {experts} experts on "
            f"{ranks} ranks of {each} slots."
        )
