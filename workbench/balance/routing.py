"""From expert ids to slot ids, on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from workbench.balance.ids import checked_flag, checked_ids
from workbench.balance.placement import Placement, require_placement
from workbench.balance.statistics import Statistics
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.kernel import Kernel, edited
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import Config, Plan, Share, planned
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, ceil_div, require_integer

KERNEL = "route_experts"
SHARE_STEPS = 1 << 15
_WEIGHTED = 1 << 15
_MAX_BLOCKS = 32  # each reads all the ids before its own

_UPLOADED: WeakKeyDictionary[Placement, dict[torch.device, Tensor]] = WeakKeyDictionary()
# Captured graphs read these placements' tables.
_CAPTURED: WeakKeyDictionary[Group, set[Placement]] = WeakKeyDictionary()


@operation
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
) -> Work:
    """A slot for each of `expert_ids`, in their shape and dtype; `placement.slots` for a bad id.

    An expert's k-th occurrence goes to its replica `(k + offset) % replicas`, in slot order. The
    offset is the rank with `offset_by_rank`, else 0. A placement with shares follows those instead.

    The same launch can do `statistics.update(expert_ids, first=, last=, enabled=)`.
    """
    ids = checked_ids(group, expert_ids)
    read, written, options = routed_by(group, placement, layer, offset_by_rank, statistics, enabled)
    read["expert_ids"], written["out"] = ids, slots_like(group, ids, out)
    result = tensors.like_input(written["out"], expert_ids)
    return Work(_route, read, written, result, first=first, last=last, kernel=kernel, **options)


def _route(
    group: Group, named: Named, first: bool, last: bool, kernel: Kernel | None, **options: Any
) -> None:
    router = Router.of(group, named, **options)
    router.launch(named["expert_ids"], named["out"], first, last, kernel)


def slots_like(group: Group, ids: list[Tensor], out: Tensors | None) -> list[Tensor]:
    if out is None:
        return [torch.empty_like(each) for each in ids]
    outputs = tensors.per_rank(group, "out", out)
    for index, (given, like) in enumerate(zip(outputs, ids, strict=True)):
        if (given.shape, given.dtype) != (like.shape, like.dtype):
            raise InvalidArgument(f"out[{index}] must have the shape and dtype of its ids.")
    return outputs


def routed_by(
    group: Group,
    placement: Placement,
    layer: int,
    offset_by_rank: bool,
    statistics: Statistics | None,
    enabled: Tensors | None,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """What routing adds to a work's reads, writes and options, for `Router.of`."""
    placement = require_placement("placement", placement)
    layer = require_integer("layer", layer, 0, placement.layers - 1)
    read = {"enabled": checked_flag(group, enabled)}
    options = {"placement": placement, "layer": layer, "offset_by_rank": offset_by_rank}
    if statistics is None:
        return read, {}, options
    wanted = placement.experts, group.devices
    is_statistics = isinstance(statistics, Statistics)
    if not is_statistics or (statistics.experts, statistics.group.devices) != wanted:
        raise InvalidArgument(f"statistics must be a Statistics of {wanted[0]} experts, here.")
    written = {"count": statistics.count, "load": statistics.load}
    return read, written, options | {"decay": statistics.decay}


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


@dataclass(frozen=True)
class Counting:
    """The statistics that a launch keeps beside routing, by the names of its parameters."""

    enabled: list[Tensor] | None
    count: list[Tensor] | None
    load: list[Tensor] | None
    decay: float


class Table(NamedTuple):
    """What a kernel that routes is built for."""

    experts: int
    slots: int
    nbytes: int


class Router(NamedTuple):
    """Routes by tables that are on the ranks' devices already."""

    group: Group
    tables: list[Tensor]
    experts: int
    slots: int
    offset_by_rank: bool
    counting: Counting

    @staticmethod
    def of(
        group: Group,
        named: Named,
        placement: Placement,
        layer: int,
        offset_by_rank: bool,
        decay: float = 0.0,
    ) -> "Router":
        tables = [_uploaded(group, placement, device)[layer] for device in group.devices]
        counting = Counting(named["enabled"], named.get("count"), named.get("load"), decay)
        return Router(group, tables, placement.experts, placement.slots, offset_by_rank, counting)

    @property
    def table(self) -> Table:
        return Table(self.experts, self.slots, self.tables[0].nbytes)

    def arguments(self, first: bool, last: bool) -> dict[str, Any]:
        """Those that every kernel which routes has."""
        offset = list(self.group.local_ranks) if self.offset_by_rank else 0
        chunk = {"first": bool(first), "last": bool(last)}
        return {"placement": self.tables, "offset": offset, **chunk, **vars(self.counting)}

    def launch(
        self,
        ids: list[Tensor],
        out: list[Tensor],
        first: bool,
        last: bool,
        kernel: Kernel | None = None,
    ) -> None:
        totals = [each.numel() for each in ids]
        plan = self.plan(ids[0].dtype, max(totals), kernel)
        threads = plan.variant.threads
        spans = [ceil_div(total, plan.blocks * threads) * threads for total in totals]
        plan.launch(ids=ids, out=out, total=totals, span=spans, **self.arguments(first, last))

    def plan(self, dtype: torch.dtype, total: int, edit: Kernel | None = None) -> Plan:
        edited(edit, [KERNEL])
        return planned(self.group, _choose, (self.table, dtype, total), edit, "expert_route")


def _choose(share: Share, problem: tuple[Table, torch.dtype, int]) -> Config:
    (table, dtype, total), budget = problem, share.budget
    tiles = max(ceil_div(total, budget.threads), 1)
    blocks = ceil_div(tiles, ceil_div(tiles, min(budget.multiprocessors, _MAX_BLOCKS)))
    return Config(
        KERNEL,
        f"a thread for each id, in at most {_MAX_BLOCKS} blocks",
        blocks,
        budget.threads,
        defines={"T": dtype},
        constants={"experts": table.experts, "slots": table.slots, "ranks": share.ranks},
        shared_bytes=20 * table.experts + table.nbytes,
    )
