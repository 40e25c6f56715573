"""Rotary position embeddings: their settings, and their table of cosines and sines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from workbench.runtime.backend.shortcut import Operand
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.tensors import require_implemented, require_integer, require_number

KINDS = ("default", "linear", "llama3", "yarn")
MAX_POSITIONS = 1 << 24  # float32 counts no further


@dataclass(frozen=True)
class Rope(Operand):
    """Turns the first `dim` elements of a head: `i` with `i + dim / 2`, or neighbours.

    The other fields are those of `rope_parameters` in transformers.
    """

    dim: int
    rope_theta: float = 10000.0
    rope_type: str = "default"
    interleaved: bool = False
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        require_implemented("rope_type", self.rope_type, KINDS)
        if require_integer("dim", self.dim, 2) % 2:
            raise InvalidArgument(f"RoPE turns pairs, so dim must be even, not {self.dim}.")
        used = _USED[self.rope_type]
        for each in fields(self)[4:]:
            value = getattr(self, each.name)
            if each.name not in used and value != each.default:
                raise Unimplemented(f"{self.rope_type} RoPE has no option {each.name!r}.")
            if value != each.default and each.name != "truncate":
                require_number(each.name, value, 1e-30)
        require_number("rope_theta", self.rope_theta, 1.000001)
        if "original_max_position_embeddings" in used:
            name = "original_max_position_embeddings"
            require_integer(name, self.original_max_position_embeddings, 1)
        if self.high_freq_factor <= self.low_freq_factor:
            raise InvalidArgument("high_freq_factor must be more than low_freq_factor.")

    @staticmethod
    def from_parameters(
        dim: int, parameters: Mapping[str, Any], interleaved: bool = False
    ) -> "Rope":
        """From a transformers config's `rope_parameters`, for heads of `dim`."""
        if not isinstance(parameters, Mapping):
            raise InvalidArgument(f"parameters must be a dict, not {parameters!r}.")
        given = {name: value for name, value in parameters.items() if value is not None}
        given.setdefault("rope_type", given.pop("type", "default"))
        share = given.pop("partial_rotary_factor", 1.0)
        share = require_number("partial_rotary_factor", share, 0)
        dim = int(require_integer("dim", dim, 2) * share)
        require_implemented("rope_type", given["rope_type"], KINDS)
        if given["rope_type"] != "default" and "factor" not in given:
            raise InvalidArgument(f"{given['rope_type']} RoPE needs a factor.")
        for name in given:
            require_implemented("A RoPE option", name, [f.name for f in fields(Rope)])
        return Rope(dim, interleaved=interleaved, **given)

    def frequencies(self) -> Tensor:
        """In float32, as models were trained with them."""
        plain = 1 / self.rope_theta ** (torch.arange(0, self.dim, 2).float() / self.dim)
        trained = self.original_max_position_embeddings or 0
        # How much of its own frequency each pair keeps; the rest is slowed by `factor`.
        kept = torch.zeros(())
        if self.rope_type == "llama3":
            turns = trained * plain / math.tau
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            low, high = (
                self.dim / 2 * math.log(trained / (turns * math.tau), self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, self.dim - 1)
            kept = 1 - (torch.arange(self.dim // 2) - low) / (high - low or 1e-3)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))

    def _yarn_gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        """What YaRN multiplies the cosines and sines by."""
        if self.rope_type != "yarn" or self.attention_factor is not None:
            return self.attention_factor or 1.0
        if self.mscale and self.mscale_all_dim:
            return self._yarn_gain(self.mscale) / self._yarn_gain(self.mscale_all_dim)
        return self._yarn_gain(1)

    @cached_property
    def _tables(self) -> dict[tuple[int, torch.device], Tensor]:
        return {}  # none is dropped, since a graph may read it

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.interleaved, *self._tables.values()

    def table(self, positions: int, device: torch.device) -> Tensor:
        """[at least `positions`, dim] in float32: a position's cosines, then its sines."""
        positions = require_integer("positions", positions, 1, MAX_POSITIONS)
        rows = 1 << (max(positions, 256) - 1).bit_length()
        if (rows, device) not in self._tables:
            steps = torch.arange(rows, device=device).float()
            angles = torch.outer(steps, self.frequencies().to(device))
            self._tables[rows, device] = torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude
        return self._tables[rows, device]


_USED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
}
