"""What each collective means, in plain torch. These are oracles, never a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor


def all_reduce(x: Sequence[Tensor]) -> Tensor:
    """The inputs added in float32 in rank order, and rounded once."""
    total = x[0].float()
    for term in x[1:]:
        total = total + term.to(total.device).float()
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
