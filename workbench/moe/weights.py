"""The weights of one MoE layer, in one arrangement for all models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.models import ModelShape
from workbench.runtime.errors import InvalidArgument, Unimplemented


@dataclass(frozen=True)
class Weights:
    """Matrices are `[..., out, in]`, as in `torch.nn.Linear`. Gate rows come before up rows."""

    router: Tensor  # [experts, hidden]
    gate_up: Tensor  # [experts, 2 x intermediate, hidden]
    down: Tensor  # [experts, hidden, intermediate]
    router_bias: Tensor | None = None  # added to the logits
    correction_bias: Tensor | None = None  # added to the scores, for choosing only
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    shared_gate_up: Tensor | None = None
    shared_down: Tensor | None = None
    shared_router: Tensor | None = None  # [1, hidden]; its sigmoid scales the shared experts

    @staticmethod
    def random(
        shape: ModelShape,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
        seed: int = 0,
    ) -> Weights:
        generator = torch.Generator(device).manual_seed(seed)
        hidden, inner, shared = shape.hidden, shape.intermediate, shape.shared_intermediate

        def matrix(*size: int) -> Tensor:
            empty = torch.empty(size, dtype=dtype, device=device)
            return empty.normal_(std=size[-1] ** -0.5, generator=generator)

        experts = shape.require_experts().experts
        return Weights(
            matrix(experts, hidden),
            matrix(experts, 2 * inner, hidden),
            matrix(experts, hidden, inner),
            shared_gate_up=matrix(2 * shared, hidden) if shared else None,
            shared_down=matrix(hidden, shared) if shared else None,
        )

    @staticmethod
    def from_transformers(block: Any, shape: ModelShape) -> Weights:
        """Those of a sparse MoE block of `transformers` 5, which has its experts in one tensor."""
        if not isinstance(block, torch.nn.Module):
            raise InvalidArgument(f"block must be a module, not a {type(block).__name__}.")
        left = dict(block.state_dict())

        def take(*names: str) -> Any:
            return next((left.pop(name) for name in names if name in left), None)

        router = take("gate.weight", "router.weight")
        gate_up, down = take("experts.gate_up_proj"), take("experts.down_proj")
        if router is None or gate_up is None or down is None:
            raise InvalidArgument(
                f"{type(block).__name__} is not an MoE block of transformers 5: it lacks "
                "gate.weight or router.weight, experts.gate_up_proj or experts.down_proj."
            )
        gate_up_bias = take("experts.gate_up_proj_bias")
        if gate_up.shape[1:] == (shape.hidden, 2 * shape.intermediate) and (
            shape.hidden != 2 * shape.intermediate or down.shape[1] != shape.hidden
        ):
            gate_up, down = gate_up.mT, down.mT
        if shape.swiglu_limit is not None and gate_up_bias is not None:  # gpt-oss interleaves them
            gate_up, gate_up_bias = (
                torch.cat([each[:, 0::2], each[:, 1::2]], 1) for each in (gate_up, gate_up_bias)
            )
        shared = [
            take(f"shared_experts.{name}_proj.weight", f"shared_expert.{name}_proj.weight")
            for name in ("gate", "up", "down")
        ]
        weights = Weights(
            router,
            gate_up,
            down,
            take("gate.bias", "router.bias"),
            take("gate.e_score_correction_bias", "e_score_correction_bias"),
            gate_up_bias,
            take("experts.down_proj_bias"),
            None if shared[0] is None else torch.cat(shared[:2]),
            shared[2],
            take("shared_expert_gate.weight"),
        )
        if left:
            raise Unimplemented(f"The layer has no use for {', '.join(left)} of this block.")
        return weights

    def require_shape(self, shape: ModelShape) -> None:
        experts, hidden, inner = shape.experts, shape.hidden, shape.intermediate
        shared = 0 if self.shared_down is None else self.shared_down.shape[-1]
        if (self.shared_gate_up is None) != (self.shared_down is None):
            raise InvalidArgument("Give both shared_gate_up and shared_down, or neither.")
        for name, wanted in {
            "router": (experts, hidden),
            "gate_up": (experts, 2 * inner, hidden),
            "down": (experts, hidden, inner),
            "router_bias": (experts,),
            "correction_bias": (experts,),
            "gate_up_bias": (experts, 2 * inner),
            "down_bias": (experts, hidden),
            "shared_gate_up": (2 * shared, hidden),
            "shared_down": (hidden, shared),
            "shared_router": (1, hidden),
        }.items():
            if (tensor := getattr(self, name)) is not None and tensor.shape != wanted:
                raise InvalidArgument(
                    f"weights.{name} has shape {list(tensor.shape)}; expected {list(wanted)}."
                )
