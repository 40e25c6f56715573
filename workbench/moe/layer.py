"""A whole expert-parallel MoE layer."""

from __future__ import annotations

import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.balance.live.balancer import Balancer
from workbench.balance.live.live_layer import BalancedLayer
from workbench.collectives.all_reduce.api import Normed
from workbench.collectives.movement.api import all_gather
from workbench.models import ModelShape
from workbench.moe import transformers_block
from workbench.moe.exchange.api import Exchange
from workbench.moe.exchange.handles import Dispatched
from workbench.moe.exchange.payload import Norm
from workbench.moe.experts import MOST_STREAMED_ROWS, Experts, require_supported, run_experts
from workbench.moe.gating import Routing, gate, valid_counts
from workbench.moe.product import can_stream, product
from workbench.moe.weights import FP8, Weights
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, ResourceExhausted, Unimplemented
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.tensors import Tensors, ceil_div, require_integer

_IN_FLOAT32 = ("router_bias", "correction_bias")
_WHOLE = ("router", *_IN_FLOAT32, "shared_router", "latent_in", "latent_out")


class Layer:
    """Gate, dispatch, experts, shared experts and combine, with no host synchronisation.

    `model` is a `ModelShape`, a built-in name or a config. Without `weights` they are random, and
    a warning says so: a model's folder gives only its config.

    Each rank has its own tokens, up to `max_tokens`. With `tp`, a group of the same world, the
    ranks of such a group have the same tokens: each dispatches its share, and they gather.

    With a `balancer` the experts live in its slots and move as it decides; `balanced` is the
    layer's part of it. The results are the same, within rounding.
    """

    def __init__(
        self,
        group: Group,
        model: Any,
        weights: Weights | None = None,
        *,
        max_tokens: int = 128,
        dtype: torch.dtype | None = None,
        fp8: bool = False,
        in_flight: int = 2,
        tp: Group | None = None,
        balancer: Balancer | None = None,
    ) -> None:
        self.group, self.shape = require_group(group), ModelShape.of(model).require_experts()
        if tp is not None and require_group(tp).world is not group.world:
            raise InvalidArgument("tp must be a group of the same world.")
        require_supported(self.shape)
        if not isinstance(weights, Weights | None):
            raise InvalidArgument(f"weights must be Weights, not a {type(weights).__name__}.")
        if balancer is not None and getattr(balancer, "group", None) is not group:
            raise InvalidArgument("balancer must be a Balancer of the layer's own group.")
        is_plain = weights is not None and weights.gate_up.dtype != FP8
        self.dtype = dtype or (weights.gate_up.dtype if weights and is_plain else torch.bfloat16)
        self._most_streamed_rows = MOST_STREAMED_ROWS
        self._tp, self.max_tokens = tp, require_integer("max_tokens", max_tokens, 1)
        self.exchange = Exchange(
            group,
            experts=group.size * balancer.slots_per_rank if balancer else self.shape.experts,
            hidden=self.shape.expert_hidden,
            top_k=self.shape.top_k,
            max_tokens=ceil_div(max_tokens, tp.size if tp else 1),
            dtype=self.dtype,
            layout="by_expert",
            in_flight=in_flight,
            fp8=fp8,
        )
        if weights is None:
            warnings.warn(
                f"This layer has random weights, not those of {self.shape.name}: no checkpoint is "
                "read. For a model's own, use Layer.from_checkpoint or Layer.from_transformers. To "
                "say that random ones will do, pass weights=Weights.random(shape).",
                stacklevel=2,
            )
            weights = Weights.random(self.shape, self.dtype, group.devices[0])
        weights.require_shape(self.shape)
        self.balanced: BalancedLayer | None = None
        if balancer is None:
            self.experts = [
                Experts(weights, self.shape, held, self.dtype, device)
                for held, device in zip(self.exchange.local_experts, group.devices, strict=True)
            ]
        else:
            held = range(self.shape.experts)
            every = Experts(weights, self.shape, held, self.dtype, weights.down.device)
            self.balanced = balancer.add_layer(list(every.tensors.values()))
            self.experts = [every.in_slots(own) for own in self.balanced.weights]
        # What every rank holds. The router is never rounded, so that it makes the model's choices.
        exact = weights.router.dtype == self.dtype
        in_float32 = _IN_FLOAT32 if exact else ("router", *_IN_FLOAT32)
        on_device = {
            device: {
                name: whole.detach()
                .to(device, torch.float32 if name in in_float32 else self.dtype)
                .contiguous()
                for name in _WHOLE
                if (whole := getattr(weights, name)) is not None
            }
            for device in set(group.devices)
        }
        self._whole = [on_device[device] for device in group.devices]
        self._shared: list[Experts] = []
        if weights.shared_down is not None:
            shared = {at: Experts.shared(weights, self.shape, self.dtype, at) for at in on_device}
            self._shared = [shared[device] for device in group.devices]

    @classmethod
    def from_transformers(cls, group: Group, block: Any, config: Any, **options: Any) -> Layer:
        """The layer that computes what a model's MoE block does. `options` are the class's.

        It is refused unless the two agree on a few rows.
        """
        shape = transformers_block.shape_of(block, config)
        return cls(group, shape, Weights.from_transformers(block, shape), **options)

    @classmethod
    def from_checkpoint(
        cls, group: Group, folder: str | os.PathLike[str], *, layer: int, **options: Any
    ) -> Layer:
        """The MoE block of one `layer` of a model's folder. `options` are the class's.

        A process reads only its own ranks' experts, or all of them for a balancer.
        """
        from workbench.moe import checkpoint

        dtype = options.get("dtype")
        tensors.require_choice("dtype", dtype, (None, *tensors.FLOATS))
        shape, weights = checkpoint.read_layer(folder, layer, dtype)
        return cls(group, shape, weights, **options)

    def __call__(
        self,
        x: Tensors,
        *,
        valid_tokens: Tensors | None = None,
        weight: Tensors | None = None,
        residual: Tensors | None = None,
        eps: float = 1e-6,
        weight_bias: float = 0.0,
    ) -> Tensors:
        """From `[..., hidden]` to the same. Rows from `valid_tokens` on are not sent.

        With `weight`, the combine also adds `residual` and applies the RMS norm that follows the
        layer. The result is then (normed, new_residual).
        """
        if weight is not None and self.shape.latent:
            raise Unimplemented(
                "The combine cannot end in the norm, since its latent rows are projected first. "
                "Leave weight= out, and follow the layer with wb.layers.norm."
            )
        given = self._checked(x)
        rows, valid = self._share(given, valid_tokens)
        if residual is not None:
            residual = self._checked(residual, "residual")
            if [own.shape for own in residual] != [own.shape for own in given]:
                raise InvalidArgument("residual must have the shape of x on every rank.")
            residual = self._share(residual, None)[0]
        norm = Norm(residual=residual, weight=weight, eps=eps, weight_bias=weight_bias)
        # Now, since an error in the combine would leave its dispatch open.
        norm = norm.checked(self.group, self.shape.hidden, self.dtype, list(map(len, rows)))
        logits = self.logits(rows)
        with self._step():
            chosen, to = self._destinations(logits, valid_tokens=valid)
            sent = self.exchange.dispatch(self._project(rows, "latent_in"), to, chosen.weights)
            outputs = self.routed_experts(sent)
        if weight is None:
            y = self._project(self._combine(outputs, sent), "latent_out")
            return self._finish(y, self._at_home(rows, chosen), given, x)
        norm = norm._replace(shared=self._at_home(rows, chosen))
        both = self._combine(outputs, sent, **norm._asdict())
        return Normed(*(self._finish(each, None, given, x) for each in both))

    def overlapped(self, first: Tensors, second: Tensors) -> tuple[Tensors, Tensors]:
        """Two micro-batches, so that one's tokens travel while the other's experts run."""
        given = [self._checked(x) for x in (first, second)]
        rows = [self._share(each, None)[0] for each in given]
        routings, sending, returning = [], [], []
        with self._step():
            for number, x in enumerate(rows):
                chosen, to = self._destinations(self.logits(x), first=number == 0, last=number == 1)
                leaving = self._project(x, "latent_in")
                sending.append(self.exchange.dispatch(leaving, to, chosen.weights, async_op=True))
                routings.append(chosen)
            for sent in (each.wait() for each in sending):
                returning.append(self._combine(self.routed_experts(sent), sent, async_op=True))
        at_home = list(map(self._at_home, rows, routings))
        y = (self._project(each.wait(), "latent_out") for each in returning)
        return (
            self._finish(next(y), at_home[0], given[0], first),
            self._finish(next(y), at_home[1], given[1], second),
        )

    def route(self, rows: list[Tensor], valid_tokens: Tensors | None = None) -> Routing:
        routing: Routing = self.gate(self.logits(rows), valid_tokens=valid_tokens)
        return routing

    def logits(self, rows: list[Tensor]) -> list[Tensor]:
        """The router, summed in float32 so that rounding does not change its choices."""
        routers = [own["router"] for own in self._whole]
        biases = [own.get("router_bias") for own in self._whole]
        router, tokens = routers[0], max(own.shape[0] for own in rows)
        usual = all(own.dtype == self.dtype and own.dim() == 2 for own in rows)
        if usual and can_stream(self.dtype, router) and tokens <= 8 * self._most_streamed_rows:
            options: Any = {"bias": None if biases[0] is None else biases}
            rows = [own.contiguous() for own in rows]
            return list(product(self.group, rows, routers, torch.float32, **options))
        return list(map(_linear_in_float32, rows, routers, biases))

    def gate(self, logits: list[Tensor], **options: Any) -> Any:
        """The model's gate, with any other `options` of that call."""
        bias = [own["correction_bias"] for own in self._whole if "correction_bias" in own]
        return gate(self.group, logits, bias=bias or None, **self.shape.gate_options(), **options)

    def routed_experts(self, sent: Dispatched) -> list[Tensor]:
        # The other ranks are taken to have as many tokens as the fullest here.
        choices = max(sent._tokens) * self.group.size * self.shape.top_k
        return run_experts(
            self.group,
            self.experts,
            sent.x,
            sent.offsets,
            rows_each=choices / self.shape.experts,
            x_scales=sent.scales,
            row_weights=sent.weights if self.shape.weights_inputs else None,
            most_streamed=self._most_streamed_rows,
        )

    def shared_experts(self, rows: list[Tensor]) -> list[Tensor] | None:
        if not self._shared:
            return None
        rows, tokens = [own.contiguous() for own in rows], max(own.shape[0] for own in rows)
        y = run_experts(
            self.group, self._shared, rows, rows_each=tokens, most_streamed=self._most_streamed_rows
        )
        if "shared_router" not in self._whole[0]:
            return y
        ranks = zip(y, rows, self._whole, strict=True)
        return [each * (x @ own["shared_router"].mT).sigmoid() for each, x, own in ranks]

    def _at_home(self, rows: list[Tensor], chosen: Routing) -> list[Tensor] | None:
        """What needs no exchange: the shared experts and the identity experts."""
        shared = self.shared_experts(rows)
        if not self.shape.identity_experts:
            return shared
        kept = [
            (x * weights.where(ids >= self.shape.experts, 0).sum(1, keepdim=True)).to(self.dtype)
            for x, ids, weights in zip(rows, *chosen, strict=True)
        ]
        return kept if shared is None else list(map(torch.add, shared, kept))

    def _project(self, rows: list[Tensor], name: str) -> list[Tensor]:
        if not self.shape.latent:
            return rows
        return [x @ own[name].mT for x, own in zip(rows, self._whole, strict=True)]

    def _step(self) -> AbstractContextManager[None]:
        return self.balanced.step() if self.balanced else nullcontext()

    def _destinations(
        self, logits: list[Tensor], valid_tokens: Tensors | None = None, **chunk: bool
    ) -> tuple[Routing, Tensors]:
        """The gate's choices, and where they go: to their experts, or a balancer's slots.

        An identity expert's id lies past the others, and so means no destination.
        """
        if self.balanced and not self.shape.identity_experts:
            options = {"placement": self.balanced, "valid_tokens": valid_tokens, **chunk}
            ids, weights, slots = self.gate(logits, **options)
            return Routing(ids, weights), slots
        chosen = self.gate(logits, valid_tokens=valid_tokens)
        if self.balanced:  # the gate routes only where the balancer places all its choices
            return chosen, self.balanced.route(chosen.ids, out=None, **chunk)
        return chosen, chosen.ids

    def _combine(self, outputs: list[Tensor], sent: Dispatched, **options: Any) -> Any:
        weighted = not self.shape.weights_inputs
        return self.exchange.combine(outputs, sent, apply_weights=weighted, **options)

    def _checked(self, x: Tensors, name: str = "x") -> list[Tensor]:
        given, hidden = tensors.per_rank(self.group, name, x), self.shape.hidden
        for index, own in enumerate(given):
            if (own.shape[-1:], own.dtype) != ((hidden,), self.dtype):
                raise InvalidArgument(
                    f"{name}[{index}] is {own.dtype} {list(own.shape)}; expected {self.dtype} "
                    f"[..., {hidden}]."
                )
            if (tokens := own.numel() // hidden) > self.max_tokens:
                raise ResourceExhausted(
                    f"{name}[{index}] has {tokens} tokens, and the layer holds {self.max_tokens} "
                    f"a rank. Make one with max_tokens={tokens} or more."
                )
        return [own.detach() for own in given]

    def _share(
        self, given: list[Tensor], valid_tokens: Tensors | None
    ) -> tuple[list[Tensor], list[Tensor] | None]:
        """The rows that each rank dispatches, and how many of them are valid."""
        rows = [own.view(-1, self.shape.hidden) for own in given]
        valid = None if valid_tokens is None else valid_counts(self.group, valid_tokens)
        if self._tp is None:
            return rows, valid
        share = ceil_div(max(map(len, rows)), self._tp.size)
        starts = [rank * share for rank in self._tp.local_ranks]
        return (
            [own[start : start + share] for own, start in zip(rows, starts, strict=True)],
            valid and [own - start for own, start in zip(valid, starts, strict=True)],
        )

    def _finish(
        self, y: list[Tensor], shared: list[Tensor] | None, given: list[Tensor], x: Tensors
    ) -> Tensors:
        if shared is not None:
            y = [routed.add_(own) for routed, own in zip(y, shared, strict=True)]
        tokens = [own.numel() // self.shape.hidden for own in given]
        if self._tp is not None:
            share = ceil_div(max(tokens), self._tp.size)
            padded = [functional.pad(own, (0, 0, 0, share - len(own))) for own in y]
            y = all_gather(self._tp, padded)
        whole = zip(y, tokens, given, strict=True)
        return tensors.like_input([own[:count].view(like.shape) for own, count, like in whole], x)


def _linear_in_float32(x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
    if not x.is_cuda or x.dtype != matrix.dtype or x.element_size() != 2 or x.dim() != 2:
        return functional.linear(x.float(), matrix.float(), bias)
    logits = torch.mm(x, matrix.mT, out_dtype=torch.float32)  # which only a GPU offers
    return logits if bias is None else logits.add_(bias)
