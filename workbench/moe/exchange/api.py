"""Sends tokens to the ranks of their experts, and brings the results home."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from workbench.moe.exchange import config, operations, traced
from workbench.moe.exchange.config import BOTH, RECEIVE, SEND
from workbench.moe.exchange.handles import Dispatched, Pending, eagerly
from workbench.moe.exchange.payload import Norm
from workbench.moe.exchange.slot import Sizes, Slot
from workbench.moe.gating import MAX_TOP_K
from workbench.runtime.errors import InvalidArgument, ResourceExhausted, Unimplemented
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.launch.kernel import Kernel, edited
from workbench.runtime.launch.plan import share_of
from workbench.runtime.tensors import FLOATS, Tensors, like_input, require_choice, require_integer

LAYOUTS = ("by_rank", "by_expert")
_COMBINES = ("moe_combine", "moe_pull")
KERNELS = ("moe_dispatch", "moe_dispatch_small", *_COMBINES)
MAX_ROWS = 1 << 18  # ranks x max_tokens: a block keeps two bits for each in shared memory


class Exchange:
    """The buffers for dispatches of up to `max_tokens` a rank. All ranks make it together.

    Experts lie on the ranks in equal runs; if they do not divide, the last ranks have fewer.
    `in_flight` dispatches may await their combine at once. With `fp8`, dispatch turns tokens into
    e4m3 with a float32 scale for every 128 values. With `in_place`, the experts write over
    `sent.x`, where a large combine reads the rows. `kernel` stands in for the one it is an edit of.
    """

    def __init__(
        self,
        group: Group,
        *,
        experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        layout: str = "by_rank",
        in_flight: int = 2,
        fp8: bool = False,
        in_place: bool = False,
        kernel: Kernel | None = None,
    ) -> None:
        self.group = require_group(group)
        require_choice("dtype", dtype, FLOATS)
        require_choice("layout", layout, LAYOUTS)
        in_flight = require_integer("in_flight", in_flight, 1, 16)
        sizes = Sizes(
            group.size,
            require_integer("experts", experts, 1, 1 << 20),
            require_integer("hidden", hidden, 1, 1 << 17),
            require_integer("top_k", top_k, 1, MAX_TOP_K),
            require_integer("max_tokens", max_tokens, 1, MAX_ROWS // group.size),
            dtype,
            layout == "by_expert",
            bool(fp8),
            bool(in_place),
        )
        if in_place and (fp8 or sizes.by_expert):
            raise InvalidArgument('in_place=True needs layout="by_rank", and no fp8.')
        fenced = config.wants_fences(share_of(group), sizes)
        self._sizes = sizes = sizes._replace(fenced=fenced)
        if sizes.most_value_bytes % 16:
            multiple = 16 if fp8 else 16 // dtype.itemsize
            raise InvalidArgument(f"hidden must be a multiple of {multiple}, not {hidden}.")
        combines = edited(kernel, KERNELS) in _COMBINES
        self._dispatch_kernel = None if combines else kernel
        self._combine_kernel = kernel if combines else None
        world = group.world
        if not world.maps_memory:
            raise Unimplemented("An exchange needs ranks that can map each other's memory.")
        for theirs in world.rendezvous("an exchange's sizes", own := repr((sizes, in_flight))):
            if theirs != own:
                raise InvalidArgument(f"The ranks' exchanges differ: {own} and {theirs}.")

        world.registrations += 1
        names = [f"exchange {world.registrations}, slot {index}" for index in range(in_flight)]
        self._release = weakref.finalize(self, _release, group, names)
        self._release.atexit = False
        self._slots = [Slot(group, sizes, name) for name in names]
        for slot in self._slots:
            slot.windows = [each.window for each in self._slots]
        # What a busy slot is waiting for: the combine of a handle, or a wait().
        self._busy: dict[Slot, Dispatched | None] = {}
        self._resets = world.resets
        world.backend.synchronize()  # the slots are zero before any stream uses them

    @property
    def max_tokens(self) -> int:
        return self._sizes.max_tokens

    @property
    def local_experts(self) -> list[range]:
        """The experts of each local rank."""
        each, experts = self._sizes.rank_experts, range(self._sizes.experts)
        return [experts[rank * each : (rank + 1) * each] for rank in self.group.local_ranks]

    @property
    def nbytes(self) -> int:
        """The memory that it holds on each rank."""
        return sum(slot.nbytes for slot in self._slots)

    def dispatch(
        self, x: Tensors, ids: Tensors, weights: Tensors, *, async_op: bool = False
    ) -> Any:
        """Send each `[tokens, hidden]` row once to every rank that has any of its experts.

        Ranks may have different token counts. An id outside the experts means no expert. A rank's
        `x` may be `(values, scales)` in any quantised format, with a row of each for a token.
        """
        if is_dynamo_compiling():
            if async_op:
                return eagerly(self.dispatch, x, ids, weights, async_op=True)
            return traced.moe_dispatch(self, self._sizes, x, ids, weights)
        self._require_usable()
        slot = next((each for each in self._slots if each not in self._busy), None)
        if slot is None:
            raise ResourceExhausted(
                f"{len(self._slots)} dispatches already await their combine. Combine one, or make "
                f"the exchange with in_flight={len(self._slots) + 1}."
            )
        on_slot = self.group, slot, self._dispatch_kernel
        sent = operations.send(*on_slot, int(SEND if async_op else BOTH), x, ids, weights)
        increment_version(slot.window.local)  # an earlier dispatch's rows are views of it
        self._busy[slot] = None

        def receive() -> Dispatched:
            wire, tokens, _ = sent
            if async_op:
                self._require_usable(slot)
                operations.receive(*on_slot, sent)
            by_expert = self._sizes.by_expert
            notes = slot.counts_here, slot.counts_sent, slot.offsets if by_expert else None
            per_rank = *slot.rows(wire, by_expert), *notes
            shown: list[Any] = [each and like_input(list(each), ids) for each in per_rank]
            self._busy[slot] = arrived = Dispatched(*shown, slot, wire, tokens)  # type: ignore[call-arg]
            return arrived

        return Pending(receive) if async_op else receive()

    def combine(
        self,
        expert_outputs: Tensors,
        sent: Dispatched,
        *,
        out: Tensors | None = None,
        apply_weights: bool = True,
        weight: Tensors | None = None,
        shared: Tensors | None = None,
        residual: Tensors | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
        residual_out: Tensors | None = None,
        async_op: bool = False,
    ) -> Any:
        """Add the ranks' parts of each token at its home, in float32 and in rank order.

        `expert_outputs` has the rows of `sent.x`, and may be that tensor. `by_rank` rows are
        already weighted. `by_expert` rows are weighted here, unless `apply_weights` is false.

        With `weight`, the same launch adds `shared` and then `residual`, rounding after each, and
        applies the norm of `all_reduce_rmsnorm`. The result is then (normed, new_residual), and
        `out` and `residual_out` may each be `shared` or `residual`.
        """
        norm = Norm(shared, residual, weight, residual_out, eps, weight_bias)
        if is_dynamo_compiling():
            if isinstance(sent, traced.Sent) and not async_op:
                return traced.moe_combine(
                    self, self._sizes, expert_outputs, sent, out, apply_weights, norm
                )
            options = {"out": out, "apply_weights": apply_weights, "async_op": async_op}
            return eagerly(self.combine, expert_outputs, sent, **options, **norm._asdict())
        self._require_usable()
        sent = traced.opened(sent.ticket.number) if isinstance(sent, traced.Sent) else sent
        if not isinstance(sent, Dispatched):
            raise InvalidArgument(
                f"sent must be what dispatch() or its wait() gave, not a {type(sent).__name__}."
            )
        slot = sent._slot
        if self._busy.get(slot) is not sent:
            raise InvalidArgument(
                "sent is not open: it was combined already, belongs to another exchange, or is "
                "from before a reset."
            )
        described = sent._wire, sent._tokens, isinstance(sent.x, list)

        def launch(halves: int, out: Tensors | None, norm: Norm) -> Any:
            self._require_usable(slot)
            result = operations.combine(
                self.group,
                slot,
                self._combine_kernel,
                int(halves),
                described,
                expert_outputs,
                norm,
                apply_weights=apply_weights,
                out=out,
            )
            self._busy[slot] = None
            if halves & RECEIVE:
                del self._busy[slot]
            return result

        if not async_op:
            return launch(BOTH, out, norm)
        made = launch(SEND, out, norm)
        out, residual_out = (made, None) if weight is None else made
        return Pending(lambda: launch(RECEIVE, out, norm._replace(residual_out=residual_out)))

    def close(self) -> None:
        """Free the buffers, as dropping it does. Graphs that captured it must not be replayed."""
        self._release()
        self._slots, self._busy = [], {}

    def _require_usable(self, busy: Slot | None = None) -> None:
        self.group.require_usable()
        if not self._slots:
            raise InvalidArgument("This exchange is closed.")
        if self._resets != self.group.world.resets:
            self._resets, self._busy = self.group.world.resets, {}
        if busy is not None and busy not in self._busy:
            raise InvalidArgument("This call was started before the world was reset.")


def _release(group: Group, names: list[str]) -> None:
    if group.world.processes.size > 1:  # torch orders the reuse of other memory by itself
        if group.world.backend.is_capturing():
            return
        group.world.backend.synchronize()
    for name in names:
        group.release_workspace(name)
