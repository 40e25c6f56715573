"""How often each expert is chosen, counted on the device."""

import torch
from torch import Tensor

from workbench.balance.ids import checked_flag, checked_ids
from workbench.balance.loads import MAX_EXPERTS
from workbench.collectives.all_reduce import all_reduce
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.group import Group, require_group
from workbench.runtime.kernel import Kernel, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import Tensors, ceil_div, require_integer
from workbench.runtime.traceable import traceable, writes

KERNEL = "count_experts"
_IDS_A_THREAD = 16  # with fewer, a second block costs more than it saves


@writes("count", "local_count", "load")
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

    @traceable
    def update(
        self,
        expert_ids: Tensors,
        *,
        first: bool = True,
        last: bool = True,
        enabled: Tensors | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        """Count a chunk of ids. Given every rank's ids, this is the gathered form."""
        ids = checked_ids(self.group, expert_ids, shared=True)
        self._launch(ids, None, enabled, self.count, self.load, first, last, kernel)

    @traceable
    def count_local(
        self, expert_ids: Tensors, *, first: bool = True, enabled: Tensors | None = None
    ) -> Tensors:
        """Count a chunk of this rank's own ids into `local_count`, and return that."""
        ids = checked_ids(self.group, expert_ids)
        self._launch(ids, None, enabled, self.local_count, None, first, False)
        return tensors.like_input(self.local_count, expert_ids)

    @traceable
    def update_from_counts(self, counts: Tensors, *, enabled: Tensors | None = None) -> None:
        """End a step whose counts, int32 [experts], are summed over the ranks already."""
        summed = tensors.per_rank(require_group(self.group), "counts", counts, shared=True)
        tensors.require_like("counts", summed, [self.experts], torch.int32)
        self._launch(None, summed, enabled, self.count, self.load, True, True)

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

    def _launch(
        self,
        ids: list[Tensor] | None,
        counted: list[Tensor] | None,
        enabled: Tensors | None,
        count: list[Tensor],
        load: list[Tensor] | None,
        first: bool,
        last: bool,
        kernel: Kernel | None = None,
    ) -> None:
        group, flags = self.group, checked_flag(self.group, enabled)
        kernel = kernel or Kernel.builtin(KERNEL)
        totals = [each.numel() for each in ids] if ids else [0] * len(count)
        dtype, budget = ids[0].dtype if ids else torch.int32, group.budget()
        wanted = ceil_div(max(totals), budget.threads * _IDS_A_THREAD)
        blocks = 1 if wanted <= 2 else min(wanted, 2 * budget.multiprocessors)

        def plan() -> Plan:
            require_edit_of(kernel, [KERNEL])
            shape = {"defines": {"T": dtype}, "constants": {"experts": self.experts}}
            variant = kernel.variant(group, budget.threads, shared_bytes=4 * self.experts, **shape)  # type: ignore[arg-type]
            return kernel.plan(group, variant, blocks, operation="expert_statistics")

        spans = [ceil_div(total, blocks) for total in totals]
        group.planned((kernel, dtype, self.experts, blocks), plan).launch(
            *(ids, counted, flags, count, load, self._partial),
            *(totals, spans, self.experts, self.decay, bool(first), bool(last)),
        )
