"""Helix parallelism: ranks attend over their own shards of the KV cache, then trade and merge.

`partial_o` is `[..., ranks, dim]`, and its leading dimensions flatten into entries. Rows may be
padded, in inputs and outputs alike. `rank_dim` names the rank axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from workbench.collectives.helix import config
from workbench.collectives.helix import fields as fields
from workbench.collectives.helix.config import Problem
from workbench.collectives.helix.fields import Field, Layout
from workbench.collectives.movement.api import all_to_all
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.groups.registered import find_registration
from workbench.runtime.launch.kernel import Kernel, edited
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import Config, Plan, plan_of, planned, share_of
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, like_input, output, require_choice, require_integer

__all__ = ["helix_all_to_all", "helix_merge", "helix_reduce", "max_channels", "workspace_bytes"]


class Exchanged(NamedTuple):
    o: Tensors
    stats: Tensors


class Merged(NamedTuple):
    o: Tensors
    lse: Tensors


def max_channels(group: Group) -> int:
    """The most `channels` that a rank's share of its device can hold."""
    return config.max_channels(share_of(require_group(group)))


def workspace_bytes(group: Group) -> int:
    """The workspace that the Helix calls need on each rank, for any number of entries."""
    share = share_of(require_group(group))
    return sum(config.workspace_size(share, name) for name in config.WORKSPACES)


@operation
def helix_all_to_all(
    group: Group,
    partial_o: Tensors,
    softmax_stats: Tensors,
    *,
    channels: int = 0,
    rank_dim: int = -2,
    out: tuple[Tensors, Tensors] | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """Move the bits of both fields, so that `out[r][e, p] == in[p][e, r]`. Gives `(o, stats)`.

    `softmax_stats` is float32 `[..., ranks, n]` with an even n, or `[..., ranks]`. A channel is a
    lane between two ranks, and takes a block on each; 0 chooses how many. If the `o` of `out`
    is from `group.empty`, peers write large calls straight into it.
    """
    layout, o = fields.partial_outputs(group, "partial_o", partial_o, rank_dim, group.size)
    stats = fields.statistics(group, "softmax_stats", softmax_stats, layout, None)
    pairs = zip(("out.o", "out.stats"), _pair(out, "o, stats"), (o[0], stats[0]), strict=True)
    writes = {
        name: output(group, name, given, like.shape, like.dtype, strided=True)
        for name, given, like in pairs
    }
    result = Exchanged(*[like_input(each, partial_o) for each in writes.values()])
    return Work(
        _exchange,
        {"partial_o": o, "softmax_stats": stats},
        writes,
        result,
        in_place=None,
        async_op=async_op,
        axis=len(layout.outer),
        channels=channels,
        kernel=kernel,
    )


@operation
def helix_merge(
    group: Group,
    o: Tensors,
    stats: Tensors,
    *,
    stats_kind: str = "max_sum",
    return_lse: bool = False,
    rank_dim: int = -2,
    out: Tensors | None = None,
) -> Work:
    """Merge along the rank axis, which may have any size, into `[..., dim]`. Nothing is sent.

    `stats_kind` is `max_sum` for the row maximum and the sum of exponentials, or `lse` or `lse2`
    for a log-sum-exp `[..., ranks]` in base e or 2. A shard without keys is skipped. With
    `return_lse` the result, and `out`, is `(o, lse)`, in base 2 for `lse2` and otherwise in base e.
    """
    layout, partials = fields.partial_outputs(group, "o", o, rank_dim, None)
    require_choice("stats_kind", stats_kind, config.STATS_KINDS)
    reads = {"o": partials, "stats": fields.statistics(group, "stats", stats, layout, stats_kind)}
    writes, result = _merge_outputs(group, layout, partials[0].dtype, o, out, return_lse)
    return Work(
        _merge, reads, writes, result, in_place=None, axis=len(layout.outer), kind=stats_kind
    )


@operation
def helix_reduce(
    group: Group,
    partial_o: Tensors,
    softmax_stats: Tensors,
    *,
    stats_kind: str = "max_sum",
    return_lse: bool = False,
    rank_dim: int = -2,
    out: Tensors | None = None,
    async_op: bool = False,
    kernel: Kernel | None = None,
) -> Work:
    """`helix_all_to_all` and `helix_merge` in one kernel, with the same results."""
    layout, o = fields.partial_outputs(group, "partial_o", partial_o, rank_dim, group.size)
    require_choice("stats_kind", stats_kind, config.STATS_KINDS)
    stats = fields.statistics(group, "softmax_stats", softmax_stats, layout, stats_kind)
    writes, result = _merge_outputs(group, layout, o[0].dtype, partial_o, out, return_lse)
    return Work(
        _reduce,
        {"partial_o": o, "softmax_stats": stats},
        writes,
        result,
        in_place=None,
        async_op=async_op,
        axis=len(layout.outer),
        kind=stats_kind,
        kernel=kernel,
    )


def _pair(out: Any, names: str) -> tuple[Any, Any]:
    if out is None:
        return None, None
    if isinstance(out, list) and out and all(type(own) is tuple and len(own) == 2 for own in out):
        return [own[0] for own in out], [own[1] for own in out]
    if not isinstance(out, tuple) or len(out) != 2:
        raise InvalidArgument(f"out must be a tuple ({names}), as the call returns it.")
    return out[0], out[1]


def _merge_outputs(
    group: Group,
    layout: Layout,
    dtype: torch.dtype,
    given: Tensors,
    out: Tensors | None,
    return_lse: bool,
) -> tuple[Named, Any]:
    """What a merge writes, and what the caller gets."""
    of_o, of_lse = _pair(out, "o, lse") if return_lse else (out, None)
    shape = (*layout.outer, *layout.inner)
    merged = output(group, "out", of_o, (*shape, layout.dim), dtype, strided=True)
    if not return_lse:
        return {"out": merged}, like_input(merged, given)
    lse = output(group, "out.lse", of_lse, shape, torch.float32)
    result = Merged(like_input(merged, given), like_input(lse, given))
    return {"out": merged, "out.lse": lse}, result


def _fields(named: Named, axis: int, merges: bool) -> tuple[Layout, list[Field]]:
    """The two inputs, and then the outputs."""
    layout = fields.layout_of(next(iter(named.values()))[0], axis)
    found = [
        layout.field(name, tensors, has_ranks=place < 2 or not merges)
        for place, (name, tensors) in enumerate(named.items())
    ]
    fields.require_apart(found[2:], found[:2])
    return layout, found


def _exchange(group: Group, named: Named, axis: int, channels: int, kernel: Kernel | None) -> None:
    layout, (o, stats, o_out, stats_out) = _fields(named, axis, merges=False)
    channels = require_integer("channels", channels, 0, max_channels(group))
    if not group.world.maps_memory:  # so `all_to_all` goes through torch.distributed
        own = [each[0].movedim(axis, 0) for each in named.values()]
        arrived = all_to_all(group, (own[0].contiguous(), own[1].contiguous()))
        for target, got in zip(own[2:], arrived, strict=True):
            target.copy_(got)
        return
    found = find_registration(group.world, o_out.tensors) if len(set(o_out.strides)) == 1 else None
    place = found and config.Place(found.number, found.offset, o_out.strides[0])
    asked = edited(kernel, config.EXCHANGE_KERNELS)
    problem = Problem(layout, o.tensors[0].dtype, stats.row_bytes // 4, channels, place, asked)
    plan = _plan(group, config.choose_exchange, problem, kernel, "helix_all_to_all")
    plan.launch(
        o=o.tensors,
        stats=stats.tensors,
        o_out=o_out.tensors,
        stats_out=stats_out.tensors,
        strides=fields.packed_strides([o, stats, o_out, stats_out]),
        registered=found.window if found and "o_offset" in plan.numbers else None,
    )


def _merge(group: Group, named: Named, axis: int, kind: str) -> None:
    layout, found = _fields(named, axis, merges=True)
    problem = Problem(layout, found[0].tensors[0].dtype, kind)
    _launch_merge(planned(group, config.choose_merge, problem), found)


def _reduce(group: Group, named: Named, axis: int, kind: str, kernel: Kernel | None) -> None:
    layout, found = _fields(named, axis, merges=True)
    if not group.world.maps_memory:
        o, stats = helix_all_to_all(group, found[0].tensors, found[1].tensors, rank_dim=axis)
        return _merge(group, {**named, "partial_o": o, "softmax_stats": stats}, axis, kind)
    asked = edited(kernel, ["helix_reduce"])
    problem = Problem(layout, found[0].tensors[0].dtype, kind, kernel=asked)
    _launch_merge(_plan(group, config.choose_reduce, problem, kernel, "helix_reduce"), found)


def _plan(
    group: Group, choose: Callable[..., Config], problem: Problem, kernel: Kernel | None, name: str
) -> Plan:
    def plan() -> Plan:
        share = share_of(group, kernel)
        chosen = choose(share, problem)
        for each in config.WORKSPACES:  # both now, so that a call of any size can be captured next
            group.workspace(each, config.workspace_size(share, each))
        return plan_of(group, chosen, kernel, name)

    return group.planned((name, problem, kernel), plan)


def _launch_merge(plan: Plan, found: list[Field]) -> None:
    o, stats, out, *lse = (field.tensors for field in found)
    strides = fields.packed_strides(found[:3])
    plan.launch(o=o, stats=stats, out=out, lse=lse[0] if lse else None, strides=strides)
