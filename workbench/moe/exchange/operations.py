"""Dispatch and combine on one slot. Which slot, and which halves, is for the exchange to say."""

from typing import Any

import torch
from torch import Tensor

from workbench.collectives.all_reduce.api import Normed
from workbench.moe.exchange import config
from workbench.moe.exchange.config import RECEIVE, SEND
from workbench.moe.exchange.payload import Norm, payload, require_aligned, require_outside
from workbench.moe.exchange.slot import Area, Format, Slot
from workbench.moe.gating import rows_like, token_rows
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.groups.group import Group
from workbench.runtime.launch.kernel import Kernel
from workbench.runtime.launch.operation import operation
from workbench.runtime.launch.plan import planned
from workbench.runtime.launch.work import Named, Work
from workbench.runtime.tensors import Tensors, like_input

Tokens = tuple[int, ...]  # how many each local rank has


@operation
def send(
    group: Group,
    slot: Slot,
    kernel: Kernel | None,
    halves: int,
    x: Tensors,
    ids: Tensors,
    weights: Tensors,
) -> Work:
    """A whole dispatch or its first half. It gives what `receive` needs to know of that."""
    sizes = slot.sizes
    values, scales, wire = payload(group, sizes, x)
    tokens = [len(own) for own in values]
    if max(tokens) > sizes.max_tokens:
        raise ResourceExhausted(
            f"x[{tokens.index(max(tokens))}] has {max(tokens)} tokens, and the exchange holds "
            f"{sizes.max_tokens} a rank. Make one with max_tokens={max(tokens)} or more."
        )
    choices = [
        own.clamp(-1, sizes.experts).int() if own.dtype == torch.int64 else own
        for own in token_rows(group, "ids", ids)
    ]
    choices = rows_like(group, "ids", choices, tokens, sizes.top_k, torch.int32)
    shares = [
        own.float() if own.is_floating_point() else own
        for own in token_rows(group, "weights", weights)
    ]
    shares = rows_like(group, "weights", shares, tokens, sizes.top_k, torch.float32)
    require_aligned({"x" if scales is None else "x's values": values})
    require_outside([slot.window], {"x": values, "ids": choices, "weights": shares})
    if sizes.top_k % 4 == 0:  # then they are read as packs
        choices = [own.clone() if own.data_ptr() % 16 else own for own in choices]
    read = {"x": values, "scales": scales, "ids": choices, "weights": shares}
    sent = wire, tuple(tokens), sizes.fp8 and scales is None
    return Work(
        _dispatch, read, {}, sent, in_place=None, slot=slot, kernel=kernel, halves=halves, sent=sent
    )


@operation
def receive(
    group: Group, slot: Slot, kernel: Kernel | None, sent: tuple[Format, Tokens, bool]
) -> Work:
    """The second half of a dispatch."""
    read = dict.fromkeys(("x", "scales", "ids", "weights"))
    return Work(_dispatch, read, {}, sent, slot=slot, kernel=kernel, halves=RECEIVE, sent=sent)


def _dispatch(
    group: Group,
    named: Named,
    slot: Slot,
    kernel: Kernel | None,
    halves: int,
    sent: tuple[Format, Tokens, bool],
) -> None:
    wire, tokens, quantize = sent
    asked = kernel.original if kernel else None
    problem = config.Dispatch(slot.sizes, slot.name, wire, quantize, halves, asked)
    planned(group, config.choose_dispatch, problem, kernel).launch(
        **named,
        targets=slot.targets,
        chunks_here=slot.chunks,
        counts=slot.counts,
        areas=slot.areas,
        tokens=list(tokens),
        registered=slot.window,
    )
    if halves & RECEIVE and slot.sizes.by_expert:
        _pack_by_expert(group, slot, wire)


def _pack_by_expert(group: Group, slot: Slot, wire: Format) -> None:
    sizes, arrived, packed = slot.sizes, slot.rows(wire, False), slot.rows(wire, True)
    sorting = planned(group, config.choose_sort, sizes)
    packing = planned(group, config.choose_pack, (sizes, wire))
    firsts = [rank * sizes.rank_experts for rank in group.local_ranks]
    sorting.launch(ids=arrived.ids, places=slot.places, offsets=slot.offsets, first_expert=firsts)
    names = "values", "scales", "ids", "weights", "sources"
    rows: dict[str, Any] = dict(zip(names, arrived, strict=True))
    rows |= {f"{name}_out": each for name, each in zip(names, packed, strict=True)}
    packing.launch(**rows, places=slot.places, used=[own[-1:] for own in slot.offsets])


@operation
def combine(
    group: Group,
    slot: Slot,
    kernel: Kernel | None,
    halves: int,
    sent: tuple[Format, Tokens, bool],
    expert_outputs: Tensors,
    norm: Norm,
    *,
    apply_weights: bool,
    out: Tensors | None,
) -> Work:
    """A whole combine or one half. `sent` ends in whether the caller has lists over ranks."""
    sizes, (wire, tokens, in_lists) = slot.sizes, sent
    rows = slot.rows(wire, sizes.by_expert)
    y = tensors.per_rank(group, "expert_outputs", expert_outputs)
    tensors.require_like("expert_outputs", y, (*rows.x[0].shape[:-1], sizes.hidden), sizes.dtype)
    if sizes.in_place and any(
        own.data_ptr() != row.data_ptr() for own, row in zip(y, rows.x, strict=True)
    ):
        raise InvalidArgument(
            "With in_place=True, expert_outputs must be sent.x itself. Under torch.compile that "
            "is a copy, so leave in_place out there."
        )
    given = out is not None or norm.residual_out is not None
    sums, norm, result = combined(
        group, sizes.hidden, sizes.dtype, list(tokens), out, norm, in_lists
    )
    require_aligned({"expert_outputs": y, "out": sums})
    read = {"shared": norm.shared, "residual": norm.residual, "weight": norm.weight}
    written = {"out": sums, "residual_out": norm.residual_out}
    require_outside(slot.windows, read | written if given else read)
    read["expert_outputs"] = y
    if given:
        tensors.require_apart(written, read, ("shared", "residual"))
    weights = rows.weights if sizes.by_expert and apply_weights else None
    return Work(
        _combine,
        read | {"weights": weights},
        written,
        result,
        in_place=None,
        slot=slot,
        kernel=kernel,
        halves=halves,
        eps=norm.eps,
        weight_bias=norm.weight_bias,
    )


def combined(
    group: Group,
    hidden: int,
    dtype: torch.dtype,
    tokens: list[int],
    out: Tensors | None,
    norm: Norm,
    in_lists: bool,
) -> tuple[list[Tensor], Norm, Any]:
    """A combine's `out`, its norm with a `residual_out`, and what the caller gets."""
    sums = rows_like(group, "out", out, tokens, hidden, dtype)
    norm, like = norm.checked(group, hidden, dtype, tokens), sums if in_lists else None
    if norm.residual_out is None:
        return sums, norm, like_input(sums, like)
    return sums, norm, Normed(like_input(sums, like), like_input(norm.residual_out, like))


def _combine(
    group: Group, named: Named, slot: Slot, kernel: Kernel | None, halves: int, **norm: float
) -> None:
    arguments, weight = {**named, **norm}, named["weight"]
    y = arguments.pop("expert_outputs")
    asked = kernel.original if kernel else None
    problem = config.Combine(slot.sizes, slot.name, halves, weight and weight[0].dtype, asked)
    plan = planned(group, config.choose_combine, problem, kernel)
    both: dict[str, Any] = {"targets": slot.targets, "tokens": list(map(len, named["out"]))}
    if plan.operation == "moe_pull":
        stride, first = slot.sizes.max_tokens * slot.sizes.row_bytes, slot.areas[Area.VALUES]
        values = [first + rank * stride for rank in group.local_ranks]
        return plan.launch(**both, out=named["out"], values=values, registered=slot.window)
    plan.launch(
        **both,
        **arguments,
        y=y if halves & SEND else None,
        chunks=slot.chunks,
        counts=slot.counts,
        places=slot.places,
        returns=slot.areas[Area.RETURNS],
        registered=slot.window,
    )
