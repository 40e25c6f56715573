"""Helix parallelism: ranks attend over their own shards of the KV cache, then trade and merge.

`partial_o` is `[..., ranks, dim]`, and its leading dimensions flatten into entries. Rows may be
padded, in inputs and outputs alike. `rank_dim` names the rank axis.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.collectives import helix_fields as fields
from workbench.collectives import helix_plan
from workbench.collectives.helix_fields import Field, Layout
from workbench.collectives.movement import all_to_all
from workbench.runtime import overlap
from workbench.runtime.backend import Window
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.group import Group, require_group
from workbench.runtime.kernel import Kernel
from workbench.runtime.registered import find_registration
from workbench.runtime.repeat import repeatable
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
    return helix_plan.max_channels(require_group(group))


def workspace_bytes(group: Group) -> int:
    """The workspace that the Helix calls need on each rank, for any number of entries."""
    return helix_plan.workspace_bytes(require_group(group))


@repeatable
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
) -> Any:
    """Move the bits of both fields, so that `out[r][e, p] == in[p][e, r]`. Gives `(o, stats)`.

    `softmax_stats` is float32 `[..., ranks, n]` with an even n, or `[..., ranks]`. A channel is a
    lane between two ranks, and takes a block on each; 0 chooses how many. If the `o` of `out`
    is from `group.empty`, peers write large calls straight into it.
    """
    layout, o = fields.partial_outputs(
        require_group(group), "partial_o", partial_o, rank_dim, group.size
    )
    stats = fields.statistics(group, "softmax_stats", softmax_stats, layout, None)
    channels = require_integer("channels", channels, 0, helix_plan.max_channels(group))
    targets = []
    for name, given, like in zip(
        Exchanged._fields, _pair(out, "o, stats"), (o, stats), strict=True
    ):
        name, first = f"out.{name}", like.tensors[0]
        tensors = fields.output_tensors(group, name, given, first.shape, first.dtype)
        targets.append(layout.field(name, tensors))
    if out is not None:
        fields.require_apart(targets, (o, stats))

    all_fields = o, stats, *targets
    if group.world.maps_memory:
        alike = len(set(targets[0].strides)) == 1
        found = find_registration(group.world, targets[0].tensors) if alike else None
        place = found and helix_plan.Place(found.number, found.offset, targets[0].strides[0])
        problem = layout, o.tensors[0].dtype, stats.row_bytes // 4, channels, place, kernel
        planned = group.planned(
            ("helix_all_to_all", problem), lambda: helix_plan.plan_exchange(group, *problem)
        )
        window = found.window if found and planned.direct else None
        launch = partial(_launch, planned, all_fields, registered=window)
    else:
        launch = partial(_exchange_unmapped, group, layout, all_fields)
    result = Exchanged(*(like_input(field.tensors, partial_o) for field in targets))
    return overlap.run(group, async_op, launch, result, *(field.tensors for field in all_fields))


@repeatable
def helix_merge(
    group: Group,
    o: Tensors,
    stats: Tensors,
    *,
    stats_kind: str = "max_sum",
    return_lse: bool = False,
    rank_dim: int = -2,
    out: Tensors | None = None,
) -> Any:
    """Merge along the rank axis, which may have any size, into `[..., dim]`. Nothing is sent.

    `stats_kind` is `max_sum` for the row maximum and the sum of exponentials, or `lse` or `lse2`
    for a log-sum-exp `[..., ranks]` in base e or 2. A shard without keys is skipped. With
    `return_lse` the result, and `out`, is `(o, lse)`, in base 2 for `lse2` and otherwise in base e.
    """
    layout, partials = fields.partial_outputs(require_group(group), "o", o, rank_dim, None)
    require_choice("stats_kind", stats_kind, helix_plan.STATS_KINDS)
    inputs = partials, fields.statistics(group, "stats", stats, layout, stats_kind)
    merged, lse, result = _merge_outputs(group, layout, inputs, o, out, return_lse)
    problem = layout, partials.tensors[0].dtype, stats_kind
    planned = group.planned(
        ("helix_merge", problem), lambda: helix_plan.plan_merge(group, *problem)
    )
    _launch(planned, (*inputs, merged), lse)
    return result


@repeatable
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
) -> Any:
    """`helix_all_to_all` and `helix_merge` in one kernel, with the same results."""
    layout, o = fields.partial_outputs(
        require_group(group), "partial_o", partial_o, rank_dim, group.size
    )
    require_choice("stats_kind", stats_kind, helix_plan.STATS_KINDS)
    inputs = o, fields.statistics(group, "softmax_stats", softmax_stats, layout, stats_kind)
    merged, lse, result = _merge_outputs(group, layout, inputs, partial_o, out, return_lse)

    def in_two_calls() -> None:
        got = helix_all_to_all(group, o.tensors, inputs[1].tensors, rank_dim=rank_dim)
        options = {"stats_kind": stats_kind, "return_lse": return_lse, "rank_dim": rank_dim}
        helix_merge(group, *got, out=result, **options)  # type: ignore[arg-type]

    launch = in_two_calls
    if group.world.maps_memory:
        problem = layout, o.tensors[0].dtype, stats_kind, kernel
        planned = group.planned(
            ("helix_reduce", problem), lambda: helix_plan.plan_reduce(group, *problem)
        )
        launch = partial(_launch, planned, (*inputs, merged), lse)
    buffers = (field.tensors for field in (*inputs, merged))
    return overlap.run(group, async_op, launch, result, *buffers, lse)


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
    inputs: tuple[Field, Field],
    given: Tensors,
    out: Tensors | None,
    return_lse: bool,
) -> tuple[Field, list[Tensor] | None, Any]:
    """The merged field, the log-sum-exps if wanted, and what the caller gets."""
    of_o, of_lse = _pair(out, "o, lse") if return_lse else (out, None)
    shape, dtype = (*layout.outer, *layout.inner), inputs[0].tensors[0].dtype
    tensors = fields.output_tensors(group, "out", of_o, (*shape, layout.dim), dtype)
    targets = [layout.field("out", tensors, has_ranks=False)]
    result, lse = like_input(tensors, given), None
    if return_lse:
        lse = output(group, "out.lse", of_lse, shape, torch.float32)
        targets.append(layout.field("out.lse", lse, has_ranks=False))
        result = Merged(result, like_input(lse, given))
    if out is not None:
        fields.require_apart(targets, inputs)
    return targets[0], lse, result


def _launch(
    planned: helix_plan.Planned,
    all_fields: tuple[Field, ...],
    *more: Any,
    registered: Window | None = None,
) -> None:
    tensors, strides = (field.tensors for field in all_fields), fields.packed_strides(all_fields)
    planned.plan.launch(*tensors, *more, strides, *planned.arguments, registered=registered)


def _exchange_unmapped(group: Group, layout: Layout, all_fields: tuple[Field, ...]) -> None:
    """Where ranks cannot map each other's memory, `all_to_all` goes through torch.distributed."""
    o, stats, *targets = (field.tensors[0].movedim(len(layout.outer), 0) for field in all_fields)
    for target, got in zip(
        targets, all_to_all(group, (o.contiguous(), stats.contiguous())), strict=True
    ):
        target.copy_(got)
