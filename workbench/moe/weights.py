"""The weights of one MoE layer, in one arrangement for all models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.models import ModelShape
from workbench.moe.product import SCALE_BLOCK
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import ceil_div

FP8 = torch.float8_e4m3fn
MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")  # those that may be FP8
_NARROWED_AT_ONCE = 1 << 25  # elements


def blocks_of(shape: Any) -> tuple[int, ...]:
    """The shape of the scales of FP8 matrices."""
    return *shape[:-2], *(ceil_div(size, SCALE_BLOCK) for size in shape[-2:])


def widen(values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Matrices in `dtype`. FP8 goes one at a time, since float32 would take four times the room."""
    if scales is None:
        return values.to(dtype)
    if values.dim() > 2:
        wide = torch.empty_like(values, dtype=dtype)
        for target, *own in zip(wide, values, scales, strict=True):
            target.copy_(widen(*own, dtype))  # type: ignore[call-arg]
        return wide
    for dim, size in enumerate(values.shape):
        scales = scales.float().repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, size)
    return (values.float() * scales).to(dtype)


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 rows, which have a scale for every 128 values."""
    return (values.float() * scales.repeat_interleave(128, -1)[..., : values.shape[-1]]).to(dtype)


def narrow(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and their blocks' scales."""
    values = matrices.new_empty(matrices.shape, dtype=FP8)
    scales = matrices.new_empty(blocks_of(matrices.shape), dtype=torch.float32)
    rows, columns = matrices.shape[-2:]
    flat = (each.reshape(-1, *each.shape[-2:]) for each in (matrices, values, scales))
    step = max(_NARROWED_AT_ONCE // (rows * columns), 1)
    for some, own_values, own_scales in zip(*(each.split(step) for each in flat), strict=True):
        padded = functional.pad(some.float(), (0, -columns % SCALE_BLOCK, 0, -rows % SCALE_BLOCK))
        blocks = padded.unflatten(2, (-1, SCALE_BLOCK)).unflatten(1, (-1, SCALE_BLOCK))
        own_scales.copy_(blocks.abs().amax((2, 4)).clamp(min=2.0**-100) / torch.finfo(FP8).max)
        scaled = blocks / own_scales[:, :, None, :, None]
        own_values.copy_(scaled.view_as(padded)[:, :rows, :columns])
    return values, scales


def _sizes(shape: ModelShape, shared: int) -> dict[str, tuple[int, ...]]:
    """The shape of each of the `Weights` but the scales, with shared experts of this width."""
    experts, hidden, inner = shape.experts, shape.hidden, shape.intermediate
    row, halves = shape.expert_hidden, 1 + shape.gated
    return {
        "router": (shape.gate_width, hidden),
        "gate_up": (experts, halves * inner, row),
        "down": (experts, row, inner),
        "router_bias": (shape.gate_width,),
        "correction_bias": (shape.gate_width,),
        "gate_up_bias": (experts, halves * inner),
        "down_bias": (experts, row),
        "shared_gate_up": (halves * shared, hidden),
        "shared_down": (hidden, shared),
        "shared_router": (1, hidden),
        "latent_in": (row, hidden),
        "latent_out": (hidden, row),
    }


@dataclass(frozen=True)
class Weights:
    """Matrices are `[..., out, in]`, as in `torch.nn.Linear`. Gate rows come before up rows.

    Experts that are not gated have only the up rows. With a latent, the routed experts have its
    length in place of `hidden`. The router and its biases also cover any identity experts.

    The experts' matrices may be FP8 e4m3. Each then has `scales`, with one for each block of
    128 x 128, by which its values are multiplied.
    """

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
    latent_in: Tensor | None = None  # [latent, hidden], before the dispatch
    latent_out: Tensor | None = None  # [hidden, latent], after the combine
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    shared_gate_up_scales: Tensor | None = None
    shared_down_scales: Tensor | None = None

    def in_fp8(self) -> Weights:
        """With the experts' matrices rounded to FP8."""
        changes: dict[str, Any] = {}
        for name in MATRICES:
            if (matrices := getattr(self, name)) is not None and matrices.dtype != FP8:
                changes[name], changes[f"{name}_scales"] = narrow(matrices.detach())
        return replace(self, **changes)

    def matrix(self, name: str, dtype: torch.dtype, *expert: int) -> Tensor:
        """One of `MATRICES`, or one expert's, with any scales applied."""
        scales = getattr(self, f"{name}_scales")
        return widen(getattr(self, name)[expert], None if scales is None else scales[expert], dtype)

    @staticmethod
    def random(
        shape: ModelShape,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
        seed: int = 0,
    ) -> Weights:
        generator = torch.Generator(device).manual_seed(seed)
        sizes = _sizes(shape.require_experts(), shape.shared_intermediate)
        names = ["router", "gate_up", "down"]
        names += ["shared_gate_up", "shared_down"] if shape.shared_intermediate else []
        names += ["latent_in", "latent_out"] if shape.latent else []

        def matrix(size: tuple[int, ...]) -> Tensor:
            empty = torch.empty(size, dtype=dtype, device=device)
            return empty.normal_(std=size[-1] ** -0.5, generator=generator)

        return Weights(**{name: matrix(sizes[name]) for name in names})

    @staticmethod
    def from_transformers(block: Any, shape: ModelShape) -> Weights:
        """Those of a sparse MoE block of `transformers` 5, which has its experts in one tensor.

        It is refused unless, on a few rows, it gives what they give by the rule of `shape`.
        """
        from workbench.moe import transformers_block

        weights = transformers_block.weights_of(block, shape)
        transformers_block.require_same_result(block, weights, shape)
        return weights

    def require_shape(self, shape: ModelShape) -> None:
        shared = 0 if self.shared_down is None else self.shared_down.shape[-1]
        if (self.shared_gate_up is None) != (self.shared_down is None):
            raise InvalidArgument("Give both shared_gate_up and shared_down, or neither.")
        if any((each is None) == bool(shape.latent) for each in (self.latent_in, self.latent_out)):
            raise InvalidArgument(
                f"latent_in and latent_out go with a latent, and {shape.name} has "
                f"{f'one of {shape.latent}' if shape.latent else 'none'}."
            )
        for name, wanted in _sizes(shape, shared).items():
            if (tensor := getattr(self, name)) is not None and tensor.shape != wanted:
                raise InvalidArgument(
                    f"weights.{name} has shape {list(tensor.shape)}; expected {list(wanted)}."
                )
        for name in MATRICES:
            matrices, scales = getattr(self, name), getattr(self, f"{name}_scales")
            if (matrices is not None and matrices.dtype == FP8) != (scales is not None):
                raise InvalidArgument(f"weights.{name}_scales goes with {name} in {FP8}.")
            if scales is not None and scales.shape != blocks_of(matrices.shape):
                raise InvalidArgument(
                    f"weights.{name}_scales has shape {list(scales.shape)}; a scale for each "
                    f"{SCALE_BLOCK} x {SCALE_BLOCK} block makes {list(blocks_of(matrices.shape))}."
                )
