"""The traffic between nodes, and made-up loads for whoever has none."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.balance.loads import MAX_EXPERTS, Floats, Integers, fractions
from workbench.balance.placement import Placement, require_placement
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import require_integer

_TOPICS = 4
_SAMPLED_TOKENS = 256


def synthetic_loads(workloads: int, layers: int, experts: int, *, seed: int = 0) -> Tensor:
    """[workloads, layers, experts], with a long tail of hot experts. They stand for no model.

    Each workload is its own mixture of a few topics, with a little that no other workload has.
    """
    random = np.random.default_rng(seed)
    shape = layers, require_integer("experts", experts, 1, MAX_EXPERTS)
    common = random.lognormal(0, 0.6, shape)
    topics = fractions(common * random.lognormal(0, 0.5, (_TOPICS, *shape)))
    mixed = np.tensordot(random.dirichlet([0.5] * _TOPICS, workloads), topics, 1)
    counts = fractions(mixed * random.lognormal(0, 0.03, mixed.shape)) * experts * 1e5
    return torch.from_numpy(counts.round())


def _draw(odds: Floats, count: int, random: np.random.Generator) -> Integers:
    """`count` different columns of each row, by systematic sampling in a random order. Drawing one
    after the other would give the hottest less than their share."""
    odds = fractions(fractions(odds) + 1e-12)
    chances = odds * count
    while (chances > 1).any():  # nothing is chosen twice; the excess goes to the rest
        full = chances >= 1
        chances = np.where(full, 1, fractions(odds * ~full) * (count - full.sum(1, keepdims=True)))
    order = random.permuted(np.tile(np.arange(odds.shape[1]), (len(odds), 1)), axis=1)
    ends = np.take_along_axis(chances, order, 1).cumsum(1)
    points = random.uniform(1e-6, 1 - 1e-6, (len(odds), 1)) + np.arange(count)
    return np.take_along_axis(order, (ends[:, None] <= points[..., None]).sum(2), 1)


def node_traffic(
    placement: Placement,
    loads: Any,
    *,
    nodes: int,
    groups: int = 1,
    top_groups: int | None = None,
    top_k: int = 8,
) -> Tensor:
    """For each layer, an estimate of how many other nodes a token is sent to.

    Loads do not say which experts go together. So a token draws `top_groups` groups (by default
    half) by their loads, and `top_k` experts within them; it starts on any node.
    """
    placement = require_placement("placement", placement)
    counts = fractions(placement.matching(loads)).mean(0)
    groups = require_integer("groups", groups, 1)
    if placement.ranks % require_integer("nodes", nodes, 1) or placement.experts % groups:
        raise InvalidArgument(
            f"{placement} does not divide into {nodes} nodes and {groups} groups."
        )
    wanted = -(-groups // 2) if top_groups is None else top_groups
    top_groups, size = require_integer("top_groups", wanted, 1, groups), placement.experts // groups
    top_k = require_integer("top_k", top_k, 1, top_groups * size)
    random, traffic = np.random.default_rng(0), np.zeros(placement.layers)
    for layer in np.flatnonzero(counts.any(1)):
        by_group = counts[layer].reshape(groups, size)
        chosen = _draw(np.tile(by_group.sum(1), (_SAMPLED_TOKENS, 1)), top_groups, random)
        members = (chosen[..., None] * size + np.arange(size)).reshape(_SAMPLED_TOKENS, -1)
        odds = fractions(by_group)[chosen].reshape(members.shape)
        ids = np.take_along_axis(members, _draw(odds, top_k, random), 1)
        replicas = placement.replicas[layer].numpy()
        by_expert = placement.slot_to_expert[layer].argsort(stable=True).numpy()
        slots = by_expert[(replicas.cumsum() - replicas)[ids] + random.integers(replicas[ids])]
        reached = np.sort(slots // (placement.slots // nodes))
        traffic[layer] = (1 + (np.diff(reached) != 0).sum(1)).mean() * (1 - 1 / nodes)
    return torch.from_numpy(traffic)
