"""`plan`, and the same under EPLB's signature."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.balance import baselines, revision, search
from workbench.balance.loads import Floats, Integers, as_workloads, fractions
from workbench.balance.placement import Placement, require_room, require_same_shape
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import require_choice, require_integer

METHODS = ("auto", "greedy", "hierarchical")


def plan(
    loads: Any,
    ranks: int,
    slots_per_rank: int,
    *,
    method: str = "auto",
    nodes: int = 1,
    groups: int = 1,
    previous: Placement | None = None,
    max_moves: int | None = None,
) -> Placement:
    """A placement for `loads`, which is [layers, experts] or [workloads, layers, experts].

    `auto` is ours. It levels the ranks under every workload at once, and never puts two replicas
    of an expert on one rank. `greedy` is TensorRT-LLM's method and `hierarchical` is EPLB's; they
    see the mean of the workloads.

    With `nodes` and `groups`, each run of `experts / groups` experts stays within one node. With
    `previous`, experts keep their slots where they can, and at most `max_moves` slots of a layer
    change. The same arguments give the same placement.
    """
    workloads = as_workloads(loads)
    _, layers, experts = workloads.shape
    require_choice("method", method, METHODS)
    require_room(experts, ranks, slots_per_rank)
    nodes = require_layout(method, experts, ranks, slots_per_rank, nodes, groups)
    if previous is not None:
        require_same_shape(previous, layers, experts, ranks, slots_per_rank)
    if max_moves is not None:
        require_integer("max_moves", max_moves, 0)
        if previous is None or method != "auto":
            raise InvalidArgument('max_moves needs previous=, and method="auto".')
    if previous is None:
        table = _fresh(method, workloads, ranks, slots_per_rank, nodes, groups)
        return Placement(table, ranks, experts=experts)

    before = previous.slot_to_expert.numpy().reshape(layers, ranks, -1)
    if max_moves is not None and max_moves < previous.slots:
        pairs = zip(search.expert_vectors(workloads), before, strict=True)
        after = [revision.revise(vectors, old, nodes, max_moves) for vectors, old in pairs]
    else:
        fresh = _fresh(method, workloads, ranks, slots_per_rank, nodes, groups)
        after = [
            revision.align(new.reshape(ranks, -1), old, nodes) if busy else old
            for new, old, busy in zip(fresh, before, workloads.sum((0, 2)) > 0, strict=True)
        ]
    return Placement(np.reshape(after, (layers, -1)), ranks, experts=experts)


def require_layout(
    method: str, experts: int, ranks: int, slots_per_rank: int, nodes: int, groups: int
) -> int:
    """The number of nodes that the planner must keep apart."""
    nodes, groups = require_integer("nodes", nodes, 1), require_integer("groups", groups, 1)
    if ranks % nodes:
        raise InvalidArgument(f"{ranks} ranks do not divide among {nodes} nodes.")
    if experts % groups:
        raise InvalidArgument(f"{experts} experts do not divide into {groups} groups.")
    nodes = 1 if groups == 1 or method == "greedy" else nodes
    if groups % nodes:
        raise InvalidArgument(
            f"{groups} groups do not divide among {nodes} nodes, so they cannot stay within "
            "them. Leave groups out to plan across nodes."
        )
    if method == "auto" and slots_per_rank > experts // nodes:
        raise InvalidArgument(
            f"A rank's {slots_per_rank} slots cannot all hold different experts: "
            f"{'its node has' if nodes > 1 else 'there are'} only {experts // nodes}."
        )
    return nodes


def _fresh(
    method: str, workloads: Floats, ranks: int, slots_per_rank: int, nodes: int, groups: int
) -> Integers:
    if method == "auto":
        return search.fit(search.expert_vectors(workloads), ranks, slots_per_rank, nodes, groups)
    mean = workloads[0] if len(workloads) == 1 else fractions(workloads).mean(0)
    if method == "greedy":
        return baselines.greedy(mean, ranks, slots_per_rank)
    return baselines.hierarchical(mean, ranks, slots_per_rank, nodes, groups)


def rebalance_experts(
    weight: Tensor,
    num_replicas: int,
    num_groups: int,
    num_nodes: int,
    num_gpus: int,
    *,
    method: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """`plan` with the signature and results of EPLB's function of this name.

    Gives each slot's expert [layers, slots], each expert's slots [layers, experts, most replicas]
    padded with -1, and each expert's number of replicas, all int64 on the CPU. As in EPLB, groups
    that do not divide among the nodes are ignored.
    """
    ranks = require_integer("num_gpus", num_gpus, 1)
    slots_per_rank, left_over = divmod(require_integer("num_replicas", num_replicas, 1), ranks)
    if left_over:
        raise InvalidArgument(f"{num_replicas} replicas do not divide among {ranks} GPUs.")
    if require_integer("num_groups", num_groups, 1) % require_integer("num_nodes", num_nodes, 1):
        num_groups = num_nodes = 1
    if method == "auto" and slots_per_rank * num_nodes > as_workloads(weight, "weight").shape[2]:
        method = "hierarchical"  # a rank has to hold some expert twice, which EPLB allows
    placement = plan(
        weight, ranks, slots_per_rank, method=method, nodes=num_nodes, groups=num_groups
    )
    replicas = placement.replicas
    slots = torch.full((*replicas.shape, int(replicas.max())), -1)
    taken = torch.arange(slots.shape[2]) < replicas[..., None]
    slots[taken] = placement.slot_to_expert.argsort(stable=True).flatten()
    return placement.slot_to_expert, slots, replicas
