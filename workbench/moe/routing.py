"""Made-up routing, for benchmarks and tests."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from workbench.balance import read_loads
from workbench.moe.gating import Routing
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.tensors import require_integer

KINDS = ("uniform", "zipf:0.5", "zipf", "zipf:1.5", "hot")


def popularity(routing: Any, experts: int, layer: int | None = None) -> Tensor:
    """A relative load for each expert. See `draw_routing`."""
    kind, _, exponent = routing.lower().partition(":") if isinstance(routing, str) else ("", "", "")
    loads = torch.ones(experts, dtype=torch.float64)
    if kind == "zipf":
        try:
            power = float(exponent or 1)
        except ValueError:
            power = math.nan
        if not 0 <= power <= 10:
            raise InvalidArgument(f"The exponent of {routing!r} must be a number from 0 to 10.")
        # Shuffled, or the hot experts would all be on the first rank.
        places = torch.randperm(experts, generator=torch.Generator().manual_seed(0))
        return (places + loads) ** -power
    if kind in ("uniform", "hot") and not exponent:
        loads[0] = 1e9 * experts if kind == "hot" else 1
        return loads
    if isinstance(routing, str | os.PathLike):
        if not os.path.exists(routing):
            raise InvalidArgument(
                f"routing must be uniform, zipf, zipf:POWER, hot or a load file, not {routing!r}."
            )
        routing = read_loads(routing)
    loads = torch.as_tensor(routing, dtype=torch.float64, device="cpu")
    loads = loads[None] if loads.dim() == 1 else loads
    if loads.dim() != 2 or loads.shape[1] != experts:
        raise InvalidArgument(f"The loads have shape {list(loads.shape)}, for {experts} experts.")
    if not (loads.isfinite() & (loads >= 0)).all():
        raise InvalidArgument("Loads must be finite, and not negative.")
    used = loads.any(1).nonzero().flatten().tolist()
    if layer is None and used:
        layer = used[len(used) // 2]
    if layer not in used:
        raise InvalidArgument(f"The loads have no counts{f' in layer {layer}' if used else ''}.")
    return loads[layer]


def draw_routing(
    tokens: int,
    experts: int,
    top_k: int,
    routing: Any = "uniform",
    *,
    layer: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Routing:
    """One rank's `(ids, weights)`, with `top_k` different experts for each token.

    `routing` is `uniform`; `zipf` or `zipf:1.5`; `hot`, where every token takes expert 0; or the
    path of an expert-load file, or its loads. Of those, `layer` is by default the middle one.
    Experts are drawn in proportion to their load, but at most once a token.
    """
    tokens, experts = require_integer("tokens", tokens, 0), require_integer("experts", experts, 1)
    top_k = require_integer("top_k", top_k, 1, experts)
    loads = popularity(routing, experts, layer)
    chances = _inclusion_chances(loads + 1e-12 * loads.max(), top_k).to(device)
    generator = torch.Generator(device).manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=device, dtype=torch.float64)

    # Systematic sampling: lay the chances end to end in a random order, and step through by 1.
    order = uniform(tokens, experts).argsort(1)
    marks = uniform(tokens, 1) + torch.arange(top_k, device=device)
    places = torch.searchsorted(chances[order].cumsum(1), marks).clamp(max=experts - 1)
    weights = uniform(tokens, top_k) + 0.5
    return Routing(order.gather(1, places).int(), (weights / weights.sum(1, keepdim=True)).float())


def _inclusion_chances(loads: Tensor, top_k: int) -> Tensor:
    """Chances in proportion to the loads that sum to `top_k`; what exceeds 1 goes to the others."""
    certain = torch.zeros_like(loads, dtype=torch.bool)
    while True:
        chances = (loads * (top_k - certain.sum()) / loads[~certain].sum()).where(~certain, 1.0)
        if not (chances > 1).any():
            return chances
        certain |= chances > 1
