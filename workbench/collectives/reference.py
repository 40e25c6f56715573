"""What each collective means, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_COMBINE = {"prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def all_reduce(x: Sequence[Tensor], op: str = "sum") -> Tensor:
    """The inputs combined in rank order, 16-bit floats in float32, and rounded once."""
    wide = torch.float32 if x[0].element_size() == 2 else x[0].dtype
    total = x[0].to(wide)
    for term in x[1:]:
        total = _COMBINE.get(op, torch.add)(total, term.to(total.device, wide))
    if op == "avg":  # by a tensor, since torch multiplies by a number's reciprocal on a GPU
        rounding = None if wide.is_floating_point else "trunc"
        total = total.div(torch.full_like(total, len(x)), rounding_mode=rounding)
    return total.to(x[0].dtype)


def all_reduce_rmsnorm(
    x: Sequence[Tensor],
    weight: Tensor,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """One rank's norm in float64, and its new residual."""
    z = all_reduce(x).to(weight.device)
    if residual is not None:
        z = (z.float() + residual.float()).to(z.dtype)
    exact = z.double()
    scale = torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    return exact * scale * (weight.double() + weight_bias), z


def row_scales(x: Tensor) -> Tensor:
    """What takes each row's largest magnitude to that of FP8. A row of zeros gets a tiny one."""
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / FP8_MAX


def helix_all_to_all(field: Sequence[Tensor], rank_dim: int) -> list[Tensor]:
    """Rank r gets slice r of every rank's field."""
    device = field[0].device
    return [
        torch.stack([own.select(rank_dim, rank).to(device) for own in field], rank_dim)
        for rank in range(len(field))
    ]


def helix_merge(o: Tensor, most: Tensor, total: Tensor) -> Tensor:
    """`o` is [..., ranks, dim]; the row maxima and sums of exponentials are [..., ranks]."""
    weights = (total * (most - most.amax(-1, keepdim=True)).exp()).where(total > 0, 0.0)
    weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num(0.0).unsqueeze(-1)
    return (weights * o).where(weights > 0, 0.0).sum(-2)
