"""Counting and routing in torch: the definitions that the kernels must equal."""

import torch
from torch import Tensor

from workbench.balance.placement import Placement
from workbench.balance.routing import SHARE_STEPS

_GOLDEN_TURN = 0x9E3779B9


def count(expert_ids: Tensor, experts: int) -> Tensor:
    """int32 [experts]."""
    ids = expert_ids.flatten().long()
    bins = torch.where((ids >= 0) & (ids < experts), ids, experts)
    counts = torch.zeros(experts + 1, dtype=torch.int32, device=ids.device)
    return counts.index_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[:experts]


class Routes:
    """One layer of a placement, on a device. Calling it gives the slots of some ids."""

    def __init__(
        self, placement: Placement, layer: int = 0, device: torch.device | str = "cpu"
    ) -> None:
        self._experts, self._weighted = placement.experts, placement.shares is not None
        replicas = placement.replicas[layer]
        # A row for each expert, and a last one for ids that name none.
        taken = torch.arange(int(replicas.max())) < replicas[:, None]
        by_expert = placement.slot_to_expert[layer].argsort(stable=True)
        slots = torch.full((self._experts + 1, taken.shape[1]), placement.slots)
        slots[:-1][taken] = by_expert
        shares = torch.zeros(slots.shape, dtype=torch.float64)
        shares[:-1][taken] = 0 if placement.shares is None else placement.shares[layer, by_expert]
        shares[-1, 0] = 1
        self._slots = slots.to(device)
        self._ends = (shares.cumsum(1) * SHARE_STEPS).round().to(device)
        self._replicas = torch.cat([replicas, torch.ones(1).long()]).to(device)

    def __call__(self, expert_ids: Tensor, offset: int = 0, ranks: int = 1) -> Tensor:
        ids = expert_ids.flatten().long()
        ids = torch.where((ids >= 0) & (ids < self._experts), ids, self._experts)
        ordered, order = ids.sort(stable=True)
        places = torch.arange(len(ids), device=ids.device) - torch.searchsorted(ordered, ordered)
        occurrence = torch.empty_like(ids).scatter_(0, order, places)
        if self._weighted:
            turn = (occurrence * _GOLDEN_TURN + offset * ((2**32 - 1) // ranks)) % 2**32
            replica = (self._ends[ids] <= (turn // (2**32 // SHARE_STEPS))[:, None]).sum(1)
        else:
            replica = (occurrence + offset) % self._replicas[ids]
        return self._slots[ids, replica].view(expert_ids.shape).to(expert_ids.dtype)
