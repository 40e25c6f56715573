"""The feed-forward networks of one rank's experts: in our kernel, or on torch's GEMMs."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.models import SCORINGS, ModelShape
from workbench.moe.product import Activation, Function, Gating, can_stream, product, tiles_for
from workbench.moe.weights import FP8, Weights, dequantize, widen
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group
from workbench.runtime.tensors import require_implemented

MOST_STREAMED_ROWS = 16  # of an expert; with more, torch's GEMMs are faster
# In torch, and in the kernel.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "silu": (functional.silu, Function.SILU),
    "swish": (functional.silu, Function.SILU),
    "gelu": (functional.gelu, Function.GELU),
    "gelu_pytorch_tanh": (partial(functional.gelu, approximate="tanh"), Function.GELU_TANH),
    "relu": (functional.relu, Function.RELU),
    "relu2": (lambda x: functional.relu(x).square(), Function.RELU2),
}


def require_supported(shape: ModelShape) -> None:
    require_implemented("scoring", shape.scoring, SCORINGS)
    require_implemented("activation", shape.activation, ACTIVATIONS)
    require_implemented("swiglu_clamp", shape.swiglu_clamp, ("gpt_oss", "inputs", "activated"))
    if not shape.gated and (shape.swiglu_limit, shape.shared_swiglu_limit) != (None, None):
        raise InvalidArgument("swiglu_limit goes with gated experts.")


def activate(gate_up: Tensor, shape: ModelShape, *, shared: bool = False) -> Tensor:
    act, limit = ACTIVATIONS[shape.activation][0], shape.swiglu_limit
    if not shape.gated:
        return act(gate_up)
    if shared and shape.shared_swiglu_limit is not None:
        limit = shape.shared_swiglu_limit
    gate, up = gate_up.chunk(2, -1)
    if limit is None:
        return act(gate) * up
    up = up.clamp(-limit, limit)
    if shape.swiglu_clamp == "activated":
        return act(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if shape.swiglu_clamp == "inputs":
        return act(gate) * up
    return (up + 1) * gate * torch.sigmoid(shape.swiglu_slope * gate)


def _in_kernel(shape: ModelShape) -> Activation:
    limit = math.inf if shape.swiglu_limit is None else shape.swiglu_limit
    gating = Gating.GATED if shape.swiglu_limit is None else Gating[shape.swiglu_clamp.upper()]
    return Activation(
        int(ACTIVATIONS[shape.activation][1]),
        int(gating if shape.gated else Gating.UNGATED),
        min(limit, torch.finfo(torch.float32).max),
        shape.swiglu_slope,
    )


class Experts:
    """`tensors` has a row for each of the rank's slots, and `held` names their experts."""

    def __init__(
        self,
        weights: Weights,
        shape: ModelShape,
        held: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._shape, self.dtype, self.activation = shape, dtype, tuple(_in_kernel(shape))
        # A run is a view where it can be, since a real model's experts are many gigabytes.
        rows = slice(held.start, held.stop) if isinstance(held, range) else list(held)

        def own(name: str, dtype: torch.dtype) -> dict[str, Tensor]:
            if (whole := getattr(weights, name)) is None:
                return {}
            kept = FP8 if whole.dtype == FP8 else dtype
            return {name: whole[rows].detach().to(device, kept).contiguous()}

        tensors: dict[str, Tensor] = {}
        self.tensors = tensors
        for name in ("gate_up", "down"):
            tensors |= own(name, dtype) | own(f"{name}_bias", dtype)
            tensors |= own(f"{name}_scales", torch.float32)
        self.can_stream = all(can_stream(dtype, tensors[name]) for name in ("gate_up", "down"))
        for name in ("gate_up", "down"):
            if not self.can_stream and tensors[name].dtype == FP8:
                warn_of_widening(shape, dtype, "the kernel needs 16-bit rows of a multiple of 16")
                tensors[name] = widen(tensors[name], tensors.pop(f"{name}_scales"), dtype)
        self.has_fp8 = any(each.dtype == FP8 for each in tensors.values())

    @staticmethod
    def shared(
        weights: Weights, shape: ModelShape, dtype: torch.dtype, device: torch.device
    ) -> Experts:
        """The shared experts, as one."""
        names = ("gate_up", "down", "gate_up_scales", "down_scales")
        found = {name: getattr(weights, f"shared_{name}") for name in names}
        as_one: Any = {name: None if each is None else each[None] for name, each in found.items()}
        if shape.shared_swiglu_limit is not None:
            shape = replace(shape, swiglu_limit=shape.shared_swiglu_limit)
        return Experts(Weights(weights.router, **as_one), shape, range(1), dtype, device)

    def in_slots(self, slots: Sequence[Tensor]) -> Experts:
        """The same networks on other memory: a tensor for each of `tensors`, in their order."""
        other = copy.copy(self)
        other.tensors = dict(zip(self.tensors, slots, strict=True))
        return other

    def __call__(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Rows `offsets[e]` to `offsets[e + 1]` go through expert e. The others hold anything.

        Without `offsets` there is one expert. This is torch's way, which cannot take FP8.
        """
        if offsets is None:
            inner = activate(x @ self.tensors["gate_up"][0].mT, self._shape)
            return inner.matmul(self.tensors["down"][0].mT)
        ends = offsets[1 : len(self.tensors["down"]) + 1]
        if len(ends) == 0:
            return torch.empty_like(x)
        return self._linear(activate(self._linear(x, ends, "gate_up"), self._shape), ends, "down")

    def _linear(self, x: Tensor, ends: Tensor, name: str) -> Tensor:
        matrices, bias = self.tensors[name], self.tensors.get(f"{name}_bias")
        # torch reads the offsets on the host unless it has a grouped kernel, and needs whole packs.
        has_kernel = x.dtype == torch.bfloat16 and _has_grouped_kernel(x.device)
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        in_packs = all(size * x.element_size() % 16 == 0 for size in matrices.shape[1:])
        grouped = in_packs and (has_kernel or not capturing)
        if bias is not None or not grouped:
            rows = torch.arange(len(x), device=x.device, dtype=ends.dtype)
            owners = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)
        if grouped:
            y: Tensor = functional.grouped_mm(x, matrices.mT, offs=ends)
        else:
            y = x @ matrices[0].mT
            for expert in range(1, len(matrices)):
                y = (x @ matrices[expert].mT).where((owners == expert)[:, None], y)
        return y if bias is None else y + bias[owners]


def run_experts(
    group: Group,
    experts: Sequence[Experts],
    x: list[Tensor],
    offsets: list[Tensor] | None = None,
    *,
    rows_each: float,
    x_scales: list[Tensor] | None = None,
    row_weights: list[Tensor] | None = None,
    most_streamed: int = MOST_STREAMED_ROWS,
) -> list[Tensor]:
    """All local ranks' rows through their experts, of which each has about `rows_each`.

    With few rows that is two launches, which read each used matrix once. torch has no grouped GEMM
    for FP8 blocks, so those go this way at any size.
    """
    first = experts[0]
    fullest = rows_each if offsets is None else rows_each * 4 / 3  # routed experts' shares vary
    if not first.has_fp8 and not (first.can_stream and fullest <= most_streamed):
        outputs = []
        for index, (own, rows) in enumerate(zip(experts, x, strict=True)):
            if x_scales is not None:
                rows = dequantize(rows, x_scales[index], own.dtype)
            if row_weights is not None:
                rows = (rows * row_weights[index][:, None]).to(own.dtype)
            outputs.append(own(rows, offsets[index] if offsets else None))
        return outputs

    def through(name: str, x: list[Tensor], **more: Any) -> Any:
        matrices, scales, bias = (
            [own.tensors[each] for own in experts] if each in first.tensors else None
            for each in (name, f"{name}_scales", f"{name}_bias")
        )
        assert matrices is not None
        more |= {"offsets": offsets, "scales": scales, "bias": bias, "tiles": tiles_for(rows_each)}
        return product(group, x, matrices, first.dtype, **more)

    inner = through(
        "gate_up", x, activation=first.activation, x_scales=x_scales, row_weights=row_weights
    )
    return list(through("down", inner))


def warn_of_widening(shape: ModelShape, dtype: torch.dtype, reason: str) -> None:
    warnings.warn(
        f"FP8 weights of {shape.name} are widened to {dtype}, since {reason}. They take "
        f"{dtype.itemsize} times their memory.",
        stacklevel=2,
    )


def _has_grouped_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
