"""A tensor-parallel mixture of experts: every rank has a slice of every expert."""

import torch
from torch import Tensor
from torch.nn import functional

from workbench.layers.lora import Linear
from workbench.layers.model.blocks import ffn
from workbench.layers.model.slicing import Slicer
from workbench.models import ModelShape
from workbench.moe import Weights, gate
from workbench.moe.experts import Experts
from workbench.runtime.errors import Unimplemented


class SlicedExperts:
    """All ranks have the same tokens, and get partial sums. Nothing is sent."""

    def __init__(
        self, slicer: Slicer, shape: ModelShape, weights: Weights, activation: str
    ) -> None:
        for name in ("router_bias", "gate_up_bias", "down_bias", "shared_router"):
            if getattr(weights, name) is not None:
                raise Unimplemented(f"Sliced experts have no {name}; use parallel='expert'.")
        self._group, self._shape, self._activation = slicer.group, shape, activation
        self._routers = slicer.whole(weights.router, torch.float32)
        self._bias = None
        if weights.correction_bias is not None:
            self._bias = slicer.whole(weights.correction_bias, torch.float32)
        slices = zip(*slicer.gated(weights.gate_up, weights.down), strict=True)
        every = range(shape.experts)
        self._experts = [
            Experts(Weights(weights.router, up, down), shape, every, up.dtype, up.device)
            for up, down in slices
        ]
        self._shared = None
        if weights.shared_gate_up is not None and weights.shared_down is not None:
            both = slicer.gated(weights.shared_gate_up, weights.shared_down)
            self._shared = [list(map(Linear, each)) for each in both]

    def __call__(self, x: list[Tensor]) -> list[Tensor]:
        logits = list(map(functional.linear, (own.float() for own in x), self._routers))
        routing = gate(self._group, logits, bias=self._bias, **self._shape.gate_options())
        partial = list(map(self._routed, x, *routing, self._experts))
        if self._shared is not None:
            shared = ffn(self._group, x, *self._shared, activation=self._activation, reduce=False)
            partial = list(map(torch.add, partial, shared))
        return [own.to(x[0].dtype) for own in partial]

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        ordered, order = ids.flatten().sort()
        every = torch.arange(self._shape.experts + 1, dtype=ids.dtype, device=x.device)
        rows = x[order // ids.shape[1]]
        outputs = experts(rows, torch.searchsorted(ordered, every, out_int32=True))
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*ids.shape, -1)
        return (by_token * weights[..., None]).sum(1)
