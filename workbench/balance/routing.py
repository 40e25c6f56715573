"""From expert ids to slot ids, on the device."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from workbench.balance.ids import checked_flag, checked_ids
from workbench.balance.placement import Placement, require_placement
from workbench.balance.statistics import Statistics
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel, require_edit_of
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import Tensors, ceil_div, require_integer
from workbench.runtime.traceable import traceable

KERNEL = "route_experts"
SHARE_STEPS = 1 << 15
_WEIGHTED = 1 << 15
_MAX_BLOCKS = 32  # each reads all the ids before its own

_UPLOADED: WeakKeyDictionary[Placement, dict[torch.device, Tensor]] = WeakKeyDictionary()
_CAPTURED: WeakKeyDictionary[Group, set[Placement]] = (
    WeakKeyDictionary()
)  # graphs read their tables


@traceable
def route(
    group: Group,
    expert_ids: Tensors,
    placement: Placement,
    *,
    layer: int = 0,
    offset_by_rank: bool = True,
    out: Tensors | None = None,
    statistics: Statistics | None = None,
    first: bool = True,
    last: bool = True,
    enabled: Tensors | None = None,
    kernel: Kernel | None = None,
) -> Tensors:
    """A slot for each of `expert_ids`, in their shape and dtype; `placement.slots` for a bad id.

    An expert's k-th occurrence goes to its replica `(k + offset) % replicas`, in slot order. The
    offset is the rank with `offset_by_rank`, else 0. A placement with shares follows those instead.

    The same launch can do `statistics.update(expert_ids, first=, last=, enabled=)`.
    """
    ids = checked_ids(group, expert_ids)
    router = Router.of(group, placement, layer, offset_by_rank, statistics, enabled)
    return tensors.like_input(router.launch(ids, out, first, last, kernel), expert_ids)


def routing_tables(placement: Placement) -> Tensor:
    """int32 [layers, words], as kernels/balance/table.cuh reads them."""
    replicas = placement.replicas.numpy()
    slots = placement.slot_to_expert.argsort(stable=True).numpy()
    starts, ends = replicas.cumsum(1) - replicas, np.zeros_like(slots)
    if placement.shares is not None:
        # Each expert's shares add up to 1, so its running sum starts at its own id.
        running = np.take_along_axis(placement.shares.numpy(), slots, 1).cumsum(1)
        within = running - np.sort(placement.slot_to_expert.numpy())
        ends = np.round(within * SHARE_STEPS).astype(np.int64)
        starts |= _WEIGHTED
    words = np.concatenate([replicas << 16 | starts, ends << 16 | slots], 1).astype(np.uint32)
    return torch.from_numpy(np.pad(words, [(0, 0), (0, -words.shape[1] % 4)]).view(np.int32))


def _uploaded(group: Group, placement: Placement, device: torch.device) -> Tensor:
    copies, backend = _UPLOADED.setdefault(placement, {}), group.world.backend
    if backend.is_capturing():
        if device not in copies:
            raise ResourceExhausted(
                "A placement cannot go to the device during graph capture. Route with it once "
                "before capturing."
            )
        _CAPTURED.setdefault(group, set()).add(placement)
    elif device not in copies:
        copies[device] = routing_tables(placement).to(device)
    return copies[device]


class Router:
    """Routes by tables that are on the ranks' devices already."""

    def __init__(
        self,
        group: Group,
        tables: list[Tensor],
        experts: int,
        slots: int,
        offset_by_rank: bool,
        statistics: Statistics | None,
        enabled: Tensors | None,
    ) -> None:
        if statistics is not None and not (
            isinstance(statistics, Statistics)
            and (statistics.experts, statistics.group.devices) == (experts, group.devices)
        ):
            raise InvalidArgument(f"statistics must be a Statistics of {experts} experts, here.")
        self.group, self.tables, self._statistics = group, tables, statistics
        self.shape = {"experts": experts, "slots": slots, "ranks": group.size}
        self._offsets = list(group.local_ranks) if offset_by_rank else 0
        self._enabled = checked_flag(group, enabled)

    @staticmethod
    def of(
        group: Group,
        placement: Placement,
        layer: int,
        offset_by_rank: bool,
        statistics: Statistics | None,
        enabled: Tensors | None,
    ) -> "Router":
        placement = require_placement("placement", placement)
        layer = require_integer("layer", layer, 0, placement.layers - 1)
        tables = [_uploaded(group, placement, device)[layer] for device in group.devices]
        sizes = placement.experts, placement.slots
        return Router(group, tables, *sizes, offset_by_rank, statistics, enabled)

    def arguments(self, first: bool, last: bool) -> tuple[Any, ...]:
        """The last arguments of a kernel that routes."""
        counted = self._statistics
        return (
            *(self.tables, self._enabled),
            *((counted.count, counted.load, counted.decay) if counted else (None, None, 0.0)),
            *(self.shape["slots"], self._offsets, self.group.size, bool(first), bool(last)),
        )

    def launch(
        self,
        ids: list[Tensor],
        out: Tensors | None,
        first: bool,
        last: bool,
        kernel: Kernel | None = None,
    ) -> list[Tensor]:
        outputs = self._outputs(ids, out)
        totals = [each.numel() for each in ids]
        plan = self.plan(ids[0].dtype, max(totals), kernel)
        threads = plan.variant.threads
        spans = [ceil_div(total, plan.blocks * threads) * threads for total in totals]
        experts = self.shape["experts"]
        plan.launch(ids, outputs, totals, spans, experts, *self.arguments(first, last))
        return outputs

    def _outputs(self, ids: list[Tensor], out: Tensors | None) -> list[Tensor]:
        if out is None:
            return [torch.empty_like(each) for each in ids]
        outputs = tensors.per_rank(self.group, "out", out)
        for index, (given, like) in enumerate(zip(outputs, ids, strict=True)):
            if (given.shape, given.dtype) != (like.shape, like.dtype):
                raise InvalidArgument(f"out[{index}] must have the shape and dtype of its ids.")
        tensors.require_apart({"out": outputs}, {"expert_ids": ids})
        return outputs

    def plan(self, dtype: torch.dtype, total: int, edit: Kernel | None = None) -> Plan:
        group, kernel, shape = self.group, edit or Kernel.builtin(KERNEL), self.shape
        budget = group.budget()
        tiles = max(ceil_div(total, budget.threads), 1)
        blocks = ceil_div(tiles, ceil_div(tiles, min(budget.multiprocessors, _MAX_BLOCKS)))

        def plan() -> Plan:
            require_edit_of(kernel, [KERNEL])
            nbytes = 20 * shape["experts"] + self.tables[0].nbytes
            variant = kernel.variant(group, budget.threads, 1, {"T": dtype}, shape, nbytes)
            return kernel.plan(group, variant, blocks, operation="expert_route")

        return group.planned((kernel, dtype, blocks, *shape.values()), plan)
