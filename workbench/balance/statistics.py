"""How often each expert is chosen, counted on the device."""

from typing import Any

import torch
from torch import Tensor

from workbench.balance.ids import checked_flag, checked_ids
from workbench.balance.loads import MAX_EXPERTS
from workbench.collectives.all_reduce.api import all_reduce
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.launch.kernel import Kernel, edited
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import Config, Share, planned
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, ceil_div, require_integer

KERNEL = "count_experts"
_IDS_A_THREAD = 16  # with fewer, a second block costs more than it saves


class Statistics:
    """On each rank, `count` (int32) of the current step and `load` (float32), both [experts].

    A step may come in chunks. The `first` starts a fresh count, and the `last` sets
    `load = decay * load + count`. Ids that name no expert are not counted. `enabled` is an int32
    on the device, such as `Signal.enabled`: with 0 there, nothing changes.
    """

    def __init__(self, group: Group, experts: int, *, decay: float = 0.95) -> None:
        self.group = require_group(group)
        self.experts = require_integer("experts", experts, 1, MAX_EXPERTS)
        if isinstance(decay, bool) or not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise InvalidArgument(f"decay must be a number from 0 to 1, not {decay!r}.")
        self.decay = float(decay)
        self.count, self.local_count, self._sum = (self._zeros(self.experts) for _ in range(3))
        self.load = self._zeros(self.experts, torch.float32)
        self._partial = self._zeros(self.experts + 1)

    @operation
    def update(
        self,
        expert_ids: Tensors,
        *,
        first: bool = True,
        last: bool = True,
        enabled: Tensors | None = None,
        kernel: Kernel | None = None,
    ) -> Work:
        """Count a chunk of ids. Given every rank's ids, this is the gathered form."""
        ids = checked_ids(self.group, expert_ids, shared=True)
        return self._work({"ids": ids}, enabled, None, first=first, last=last, kernel=kernel)

    @operation
    def count_local(
        self, expert_ids: Tensors, *, first: bool = True, enabled: Tensors | None = None
    ) -> Work:
        """Count a chunk of this rank's own ids into `local_count`, and return that."""
        ids = checked_ids(self.group, expert_ids)
        local = tensors.like_input(self.local_count, expert_ids)
        return self._work({"ids": ids}, enabled, local, first=first, last=False)

    @operation
    def update_from_counts(self, counts: Tensors, *, enabled: Tensors | None = None) -> Work:
        """End a step whose counts, int32 [experts], are summed over the ranks already."""
        summed = tensors.per_rank(self.group, "counts", counts, shared=True)
        tensors.require_like("counts", summed, [self.experts], torch.int32)
        return self._work({"counted": summed}, enabled, None, first=True, last=True)

    def update_hierarchical(
        self,
        expert_ids: Tensors,
        *,
        first: bool = True,
        last: bool = True,
        enabled: Tensors | None = None,
    ) -> None:
        """`update` on all ranks' ids, from each rank's own: only their counts travel."""
        self.count_local(expert_ids, first=first, enabled=enabled)
        if last:
            all_reduce(self.group, self.local_count, out=self._sum)
            self.update_from_counts(self._sum, enabled=enabled)

    def _zeros(self, length: int, dtype: torch.dtype = torch.int32) -> list[Tensor]:
        return [torch.zeros(length, dtype=dtype, device=device) for device in self.group.devices]

    def _work(
        self, given: Named, enabled: Tensors | None, local: Tensors | None, **options: Any
    ) -> Work:
        """With `local`, which is then the result, it counts into `local_count` alone."""
        read = {"ids": None, "counted": None, **given, "enabled": checked_flag(self.group, enabled)}
        count, load = (self.count, self.load) if local is None else (self.local_count, None)
        written = {"count": count, "load": load, "partial": self._partial}
        return Work(_count, read, written, local, in_place=None, decay=self.decay, **options)


def _count(
    group: Group, named: Named, decay: float, first: bool, last: bool, kernel: Kernel | None = None
) -> None:
    edited(kernel, [KERNEL])
    ids, experts = named["ids"], len(named["count"][0])
    totals = [each.numel() for each in ids] if ids else [0] * len(group.devices)
    problem = experts, ids[0].dtype if ids else torch.int32, max(totals)
    plan = planned(group, _choose, problem, kernel, "expert_statistics")
    spans = [ceil_div(total, plan.blocks) for total in totals]
    plan.launch(**named, total=totals, span=spans, decay=decay, first=bool(first), last=bool(last))


def _choose(share: Share, problem: tuple[int, torch.dtype, int]) -> Config:
    (experts, dtype, total), budget = problem, share.budget
    wanted = ceil_div(total, budget.threads * _IDS_A_THREAD)
    blocks = 1 if wanted <= 2 else min(wanted, 2 * budget.multiprocessors)
    rule, built_for = f"about {_IDS_A_THREAD} ids for a thread", {"experts": experts}
    return Config(
        KERNEL, rule, blocks, budget.threads, 1, {"T": dtype}, built_for, shared_bytes=4 * experts
    )
