"""Reads an MoE block of `transformers`, and checks that it was understood."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.models import ModelShape
from workbench.moe import reference
from workbench.moe.experts import require_supported
from workbench.moe.weights import FP8, Weights, widen
from workbench.runtime.errors import InvalidArgument, Unimplemented

_ROUTERS = ("gate", "router", "router.gate", "router.classifier", "gate.wg")
_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
_CORRECTION_BIASES = (
    *("gate.e_score_correction_bias", "router.e_score_correction_bias", "e_score_correction_bias"),
    *("gate.moe_statics.e_score_correction_bias", "expert_bias"),
)
_CANDIDATES, _ROWS = 256, 8  # of each size
_NUDGES = 16
_CLAMPED_SIZE = 12.0  # of the large rows' products with an expert; limits are 4 to 16


def shape_of(block: Any, config: Any) -> ModelShape:
    """The config's shape, with what only the block can tell.

    Limits may differ between layers, and some versions fix gpt-oss's whatever the config says.
    Granite keeps its shared expert outside the block.
    """
    shape = ModelShape.of(config).require_experts()
    experts = getattr(block, "experts", None)
    shared = next((found for name in _SHARED if (found := getattr(block, name, None))), None)
    if hasattr(experts, "limit"):
        limit, shared_limit = (getattr(each, "limit", None) for each in (experts, shared))
        shape = replace(shape, swiglu_limit=None if limit == math.inf else limit)
        if hasattr(shared, "limit"):
            shape = replace(shape, shared_swiglu_limit=shared_limit or math.inf)
    slope = getattr(experts, "alpha", shape.swiglu_slope)
    width = 0 if shared is None else shape.shared_intermediate
    return replace(shape, swiglu_slope=slope, shared_intermediate=width)


def weights_of(block: Any, shape: ModelShape) -> Weights:
    if not isinstance(block, torch.nn.Module):
        raise InvalidArgument(f"block must be a module, not a {type(block).__name__}.")
    left = dict(block.state_dict())

    def take(*names: str) -> Any:
        return next((left.pop(name) for name in names if name in left), None)

    def take_shared(*names: str, part: str = "weight") -> Any:
        found = (take(*(f"{module}.{name}_proj.{part}" for module in _SHARED)) for name in names)
        parts = [each for each in found if each is not None]
        return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)

    router = take(*(f"{name}.weight" for name in _ROUTERS))
    gate_up, down = take("experts.gate_up_proj", "experts.up_proj"), take("experts.down_proj")
    if router is None or gate_up is None or down is None:
        raise InvalidArgument(
            f"{type(block).__name__} is not an MoE block that the layer can read: it lacks "
            "gate.weight or router.weight, experts.gate_up_proj or experts.down_proj."
        )
    if router.is_meta or gate_up.is_meta:
        raise InvalidArgument(f"{type(block).__name__} has no data: it is on the meta device.")
    row, inner = shape.expert_hidden, shape.intermediate
    if gate_up.shape[1:] == (row, 2 * inner) and down.shape[1:] == (inner, row):
        gate_up, down = gate_up.mT, down.mT
    if len(gate_up) == shape.gate_width:  # some versions keep unused rows for identity experts
        gate_up = gate_up[: shape.experts]
    gate_up_bias = take("experts.gate_up_proj_bias")
    if gate_up_bias is not None and not getattr(block.experts, "is_concatenated", False):
        gate_up, gate_up_bias = (  # gpt-oss interleaves them
            torch.cat([each[:, 0::2], each[:, 1::2]], 1) for each in (gate_up, gate_up_bias)
        )
    correction_bias = take(*_CORRECTION_BIASES)
    weights = Weights(
        router,
        gate_up,
        down,
        take("gate.bias", "router.bias"),
        None if correction_bias is None else correction_bias.flatten(),
        gate_up_bias,
        take("experts.down_proj_bias"),
        take_shared("gate_up", "gate", "up"),
        take_shared("down"),
        take("shared_expert_gate.weight"),
        take("fc1_latent_proj.weight"),
        take("fc2_latent_proj.weight"),
        take("experts.gate_up_proj_scale_inv", "experts.up_proj_scale_inv"),
        take("experts.down_proj_scale_inv"),
        take_shared("gate_up", "gate", "up", part="weight_scale_inv"),
        take_shared("down", part="weight_scale_inv"),
    )
    if left:
        raise Unimplemented(f"The layer has no use for {', '.join(left)} of this block.")
    weights.require_shape(shape)
    return weights


@torch.no_grad()
def require_same_result(block: Any, weights: Weights, shape: ModelShape) -> None:
    """Compares with the layer's definition in torch, so it launches nothing and needs no peer."""
    require_supported(shape)
    x, name = _probe_rows(weights, shape), type(block).__name__
    wide = torch.float32 if x.element_size() < 4 else torch.float64
    theirs, exact = _run(block, x).to(wide), reference.layer(x.to(wide), weights, shape)
    rounding = (reference.layer(x, weights, shape) - exact).norm(dim=1)
    if not (finite := rounding.isfinite()).any():
        raise InvalidArgument(f"{name} gives no finite result. Are its weights loaded?")
    errors, sizes = (theirs - exact).norm(dim=1), exact.norm(dim=1)
    allowed = 2 * rounding + max(2 * torch.finfo(x.dtype).eps, 1e-4) * sizes
    if (wrong := finite & ~(errors <= allowed)).any():
        raise Unimplemented(
            f"The layer would differ from this {name} by up to {(errors / sizes)[wrong].max():.2%}"
            f", on {int(wrong.sum())} of {len(x)} rows. Either the config is not the block's, or "
            f"the block has a rule that the layer lacks. The config was read as {shape}."
        )


def _probe_rows(weights: Weights, shape: ModelShape) -> Tensor:
    """Usual rows, and rows large enough to be clamped. Rounding does not change their experts."""
    dtype = weights.gate_up.dtype
    if dtype == FP8:  # the model's own dtype shows only in what is not quantised
        dtype = weights.router.dtype
    first, generator = weights.matrix("gate_up", dtype, 0), torch.Generator().manual_seed(0)
    device, nudge = first.device, 2 * max(torch.finfo(first.dtype).eps, 2**-10)  # or TF32's

    def signs(like: Tensor) -> Tensor:
        return (2 * torch.randint(2, like.shape, generator=generator, device="cpu") - 1).to(device)

    x = torch.randn(2 * _CANDIDATES, shape.hidden, generator=generator, device="cpu").to(device)
    rows = x if weights.latent_in is None else x @ weights.latent_in.float().mT
    if (size := (rows[:_ROWS] @ first.float().mT).std()) > 0:
        x[_CANDIDATES:] *= _CLAMPED_SIZE / size
    x = x.to(first.dtype)
    logits = x.float() @ weights.router.float().mT
    logits += 0 if weights.router_bias is None else weights.router_bias
    bias = torch.zeros_like(logits[0])
    bias += 0 if weights.correction_bias is None else weights.correction_bias
    biased = reference.scores_of(logits, shape.scoring) + bias

    def chosen(by: float) -> Tensor:
        nudged = logits * (1 + by * signs(logits))
        options = {"bias": bias + by * signs(logits) * biased, **shape.gate_options()}
        return reference.gate(nudged, **options)[0].sort().values

    ids = chosen(0)
    # Where few rows withstand the block's rounding, take those that at least withstand float32's.
    changes = torch.stack(
        [(chosen(by) != ids).any(1) / by for by in (nudge, 2**-18) for _ in range(_NUDGES)]
    ).sum(0)
    steady = changes <= changes.kthvalue(_ROWS).values
    halves = zip(x.chunk(2), steady.chunk(2), strict=True)
    return torch.cat([own[keep][:_ROWS] for own, keep in halves])


def _widened(block: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Its FP8 matrices, whose own kernels would round the activations and need a GPU."""
    state = block.state_dict()
    scaled = (name for name in state if f"{name}_scale_inv" in state)
    return {name: widen(state[name], state[f"{name}_scale_inv"], dtype) for name in scaled}


def _run(block: Any, x: Tensor) -> Tensor:
    modes = [(module, module.training) for module in block.modules()]
    if (config := getattr(block.experts, "config", None)) is not None:
        # The faster implementations take only some dtypes and sizes.
        block.experts.config = copy.copy(config)
        block.experts.config._experts_implementation = "eager"
    try:
        block.eval()  # in training, some add noise
        y = torch.func.functional_call(block, _widened(block, x.dtype), x[None].clone())
        return torch.reshape(y[0] if isinstance(y, tuple) else y, x.shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Unimplemented(
            f"The layer cannot be compared with this {type(block).__name__}, which fails on "
            f"{len(x)} rows of {x.dtype}: {error}"
        ) from error
    finally:
        if config is not None:
            block.experts.config = config
        for module, training in modes:
            module.training = training
