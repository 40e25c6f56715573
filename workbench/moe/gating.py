"""Chooses each token's experts and their weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.balance.live.live_layer import BalancedLayer
from workbench.balance.placement import Placement
from workbench.balance.routing import Router, routed_by
from workbench.balance.statistics import Statistics
from workbench.models import SCORINGS
from workbench.moe.gate_config import KERNELS, Problem, Rule, choose
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.kernel import Kernel, edited
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import planned
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import FLOATS, Tensors, require_choice, require_integer

MAX_TOP_K = 32  # a lane for each choice
_DTYPES = {"ids": torch.int32, "weights": torch.float32, "slots": torch.int32}


class Routing(NamedTuple):
    ids: Tensors
    weights: Tensors


class SlotRouting(NamedTuple):
    ids: Tensors
    weights: Tensors
    slots: Tensors


def token_rows(group: Group, name: str, value: Tensors) -> list[Tensor]:
    """A `[tokens, width]` tensor for each rank. Only their token counts may differ."""
    rows = tensors.per_rank(group, name, value)
    for index, own in enumerate(rows):
        if own.dim() != 2:
            raise InvalidArgument(f"{name}[{index}] has shape {list(own.shape)}; it must be 2-D.")
        if (own.shape[1], own.dtype) != (rows[0].shape[1], rows[0].dtype):
            raise InvalidArgument(f"The rows of {name}[{index}] differ from those of {name}[0].")
    return rows


def rows_like(
    group: Group,
    name: str,
    value: Tensors | None,
    counts: list[int],
    width: int,
    dtype: torch.dtype,
) -> list[Tensor]:
    """`value` if it has `counts` rows on the ranks, or new tensors if it is None."""
    if value is None:
        sized = zip(counts, group.devices, strict=True)
        return [torch.empty(count, width, dtype=dtype, device=device) for count, device in sized]
    rows = tensors.per_rank(group, name, value)
    for index, (own, count) in enumerate(zip(rows, counts, strict=True)):
        if (own.shape, own.dtype) != ((count, width), dtype):
            raise InvalidArgument(
                f"{name}[{index}] is {own.dtype} {list(own.shape)}; expected {dtype} "
                f"{[count, width]}."
            )
    return rows


@operation
def gate(
    group: Group,
    logits: Tensors,
    *,
    top_k: int,
    scoring: str = "softmax",
    bias: Tensors | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    valid_tokens: Tensors | None = None,
    placement: Placement | BalancedLayer | None = None,
    layer: int = 0,
    offset_by_rank: bool = True,
    statistics: Statistics | None = None,
    first: bool = True,
    last: bool = True,
    enabled: Tensors | None = None,
    out: tuple[Tensors, ...] | None = None,
    kernel: Kernel | None = None,
) -> Work:
    """From `[tokens, experts]` logits to int32 ids and float32 weights, best first.

    `scoring` is `softmax`, `sigmoid` or `sqrtsoftplus`, and `bias` counts for choosing only. Of
    `groups` equal runs of experts only the best `top_groups` are chosen from, by their two best
    scores (`top2`) or their best (`max`). Ties go to the lowest id.
    Rows from `valid_tokens` on, an int32 on the device, get the id -1 and the weight 0.

    With `placement` and the options after it, the result is (ids, weights, slots), as if
    `balance.route` had followed; for a decode batch it is one launch. A live balancer's layer may
    be the placement, inside its step. `kernel` stands in for the one it is an edit of.
    """
    rows = token_rows(group, "logits", logits)
    experts, dtype, counts = rows[0].shape[1], rows[0].dtype, [own.shape[0] for own in rows]
    require_choice("The dtype of logits", dtype, FLOATS)
    require_choice("scoring", scoring, SCORINGS)
    require_choice("group_score", group_score, ("top2", "max"))
    groups = require_integer("groups", groups, 1, 32)
    top_groups = require_integer(
        "top_groups", groups if top_groups is None else top_groups, 1, groups
    )
    if experts == 0 or experts % groups:
        raise InvalidArgument(f"{experts} experts do not make {groups} equal groups.")
    top_k = require_integer("top_k", top_k, 1, min(experts // groups * top_groups, MAX_TOP_K))
    scale = tensors.require_number("scale", scale)
    biases = None
    if bias is not None:
        biases = [own.float() for own in tensors.per_rank(group, "bias", bias, shared=True)]
        tensors.require_like("bias", biases, [experts], torch.float32)
    valid = None if valid_tokens is None else valid_counts(group, valid_tokens)
    read, written, options = _routed_by(
        group, placement, layer, offset_by_rank, statistics, enabled
    )
    if placement is None and not (first and last):
        raise InvalidArgument("first and last go with placement=.")
    result: Any = Routing if placement is None else SlotRouting
    names = result._fields
    if out is not None and not (isinstance(out, tuple) and len(out) == len(names)):
        raise InvalidArgument(f"out must be a tuple ({', '.join(names)}), as the call returns it.")
    outputs = {
        name: rows_like(group, f"out.{name}", out and out[index], counts, top_k, _DTYPES[name])
        for index, name in enumerate(names)
    }
    return Work(
        _gate,
        read | {"logits": rows, "bias": biases, "valid_tokens": valid},
        written | outputs,
        result(*[tensors.like_input(each, logits) for each in outputs.values()]),
        rule=(top_k, scoring, groups, top_groups, group_score, bool(normalize)),
        scale=scale,
        first=first,
        last=last,
        kernel=kernel,
        **options,
    )


def _gate(
    group: Group,
    named: Named,
    rule: tuple[Any, ...],
    scale: float,
    first: bool,
    last: bool,
    kernel: Kernel | None,
    **routing: Any,
) -> None:
    edited(kernel, KERNELS)
    rows, biases, router = named["logits"], named["bias"], _router(group, named, **routing)
    counts, experts = [len(own) for own in rows], rows[0].shape[1]
    if router and router.group is not group:
        raise InvalidArgument("placement is a live layer of another group.")
    if router and router.experts != experts:
        raise InvalidArgument(f"placement has {router.experts} experts, and logits has {experts}.")
    if router and group.world.processes.size > 1:
        router.plan(torch.int32, 0)  # all compile it, although only some may launch it
    aligned = not any(each.data_ptr() % 16 for each in (*rows, *(biases or ())))
    table = router.table if router else None
    problem = Problem(
        Rule(*rule), max(counts), experts, rows[0].dtype, bool(biases), aligned, table
    )
    plan = planned(group, choose, problem, kernel)
    arguments = {name: named[name] for name in ("logits", "bias", "valid_tokens", "ids", "weights")}
    arguments |= {"tokens": counts, "scale": scale}
    if router and plan.operation == "moe_gate_route":
        plan.launch(**arguments, slot_ids=named["slots"], **router.arguments(first, last))
    else:
        plan.launch(**arguments)
        if router:
            router.launch(named["ids"], named["slots"], first, last)


def valid_counts(group: Group, valid_tokens: Tensors) -> list[Tensor]:
    valid = tensors.per_rank(group, "valid_tokens", valid_tokens, shared=True)
    if any((own.numel(), own.dtype) != (1, torch.int32) for own in valid):
        raise InvalidArgument("valid_tokens must be one int32 on each rank's device.")
    return valid


def _routed_by(
    group: Group,
    placement: Placement | BalancedLayer | None,
    layer: int,
    offset_by_rank: bool,
    statistics: Statistics | None,
    enabled: Tensors | None,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    if placement is not None and not isinstance(placement, BalancedLayer):
        return routed_by(group, placement, layer, offset_by_rank, statistics, enabled)
    if layer != 0 or not offset_by_rank or statistics is not None or enabled is not None:
        raise InvalidArgument(
            "layer, offset_by_rank, statistics and enabled go with a Placement as placement=; a "
            "live layer has its own."
        )
    return {}, {}, {"placement": placement}


def _router(group: Group, named: Named, placement: Any, **options: Any) -> Router | None:
    if isinstance(placement, BalancedLayer):
        return placement.router()
    return None if placement is None else Router.of(group, named, placement, **options)
