"""The shapes of models, from their `config.json` or by name."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import read_text
from workbench.runtime.tensors import require_choice, require_integer

_MAX_FILE_BYTES = 8 << 20
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
# What makers call each size. The first that a config has counts.
_NAMES = {
    "hidden": ("hidden_size", "d_model", "n_embd", "dim"),
    "layers": ("num_hidden_layers", "n_layers", "n_layer", "num_layers"),
    "heads": ("num_attention_heads", "n_heads", "n_head"),
    "head_dim": ("kv_lora_rank", "head_dim"),
    "experts": (
        *("n_routed_experts", "num_routed_experts", "num_local_experts", "num_experts"),
        "moe_num_experts",
    ),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k"),
        *("moe_topk", "moe_k", "top_k_experts", "n_activated_experts"),
    ),
    "intermediate": (
        *("moe_intermediate_size", "expert_ffn_hidden_size", "moe_inter_dim", "intermediate_size"),
        "ffn_hidden_size",
    ),
    "shared": ("shared_expert_intermediate_size", "shared_intermediate_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "groups": ("n_group", "num_expert_group", "n_expert_groups"),
    "top_groups": ("topk_group", "n_limited_groups"),
}


@dataclass(frozen=True)
class ModelShape:
    """What the kernels need to know of a model. A dense one has 0 `experts`.

    `head_dim` is the length of a head's attention output, which under MLA is the latent's.
    `intermediate` is the width of one expert, or of a dense model's FFN, and `shared_intermediate`
    that of all shared experts together. The fields from `scoring` to `scale` are the gate's.
    """

    hidden: int
    experts: int = 0
    top_k: int = 0
    intermediate: int = 0
    shared_intermediate: int = 0
    layers: int = 0
    head_dim: int = 0
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    normalize: bool = True
    scale: float = 1.0
    activation: str = "silu"
    swiglu_limit: float | None = None  # gpt-oss's activation, which is clamped here
    swiglu_slope: float = 1.702
    weights_inputs: bool = False  # whether a weight scales the expert's input, as in Llama 4
    name: str = field(default="the model", compare=False)

    @staticmethod
    def from_config(config: str | os.PathLike[str] | Mapping[str, Any] | Any) -> ModelShape:
        """Read a `config.json`, a model's folder, a dict, or a `transformers` config."""
        name = "the model"
        if isinstance(config, str | os.PathLike):
            path = Path(config).expanduser()
            path = path / "config.json" if path.is_dir() else path
            name = path.resolve().parent.name if path.name == "config.json" else path.stem
            try:
                config = json.loads(read_text(path, _MAX_FILE_BYTES))
            except (ValueError, RecursionError) as error:
                if isinstance(error, InvalidArgument):
                    raise
                raise InvalidArgument(f"{path} is not JSON ({error}).") from None
        elif hasattr(config, "to_dict"):
            config = config.to_dict()
        if not isinstance(config, Mapping):
            raise InvalidArgument(f"A config is a JSON object, not a {type(config).__name__}.")
        return _from_fields(_flatten(config), name.removesuffix("_config"))

    @staticmethod
    def of(model: object) -> ModelShape:
        """A shape as it is, a built-in one by name, or whatever `from_config` takes."""
        if isinstance(model, ModelShape):
            return model
        if isinstance(model, str) and not os.path.exists(model):
            wanted = re.sub(r"[\s_]", "-", re.split(r"/|--", model)[-1].lower())
            found = [name for name in BUILT_IN if name in wanted or name.startswith(wanted)]
            if len(found) == 1:
                return BUILT_IN[found[0]]
            if not model.lower().endswith(".json"):
                raise InvalidArgument(
                    f"model must be a config's path or one of {', '.join(BUILT_IN)}, not {model!r}."
                )
        return ModelShape.from_config(model)

    def require_experts(self) -> ModelShape:
        if self.experts == 0:
            raise InvalidArgument(f"{self.name} is dense: it has no experts.")
        return self

    def gate_options(self) -> dict[str, Any]:
        """Keyword arguments of `wb.moe.gate`."""
        names = "top_k", "scoring", "groups", "top_groups", "group_score", "normalize", "scale"
        return {name: getattr(self.require_experts(), name) for name in names}


def _flatten(config: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """The language model's fields, which win over those of the wrapper around it."""
    fields = {str(key).lower(): value for key, value in config.items() if value is not None}
    for key in _NESTED:
        if isinstance(fields.get(key), Mapping) and depth < 4:
            fields |= _flatten(fields[key], depth + 1)
    return fields


def _from_fields(fields: Mapping[str, Any], name: str) -> ModelShape:
    def size(what: str, default: int = 0) -> int:
        key = next((key for key in _NAMES[what] if key in fields), None)
        value = fields[key] if key else default
        if isinstance(value, list) and value and all(each == value[0] for each in value):
            value = value[0]  # given for each layer
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return require_integer(f"{key} of {name}", value, 0, 1 << 24)

    def number(key: str) -> float | None:
        value = fields.get(key)
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise InvalidArgument(f"{key} of {name} must be a number, not {value!r}.")
        return value if value is None else float(value)

    hidden, experts = size("hidden"), size("experts")
    if hidden == 0:
        raise InvalidArgument(f"{name} has no hidden size: none of {', '.join(_NAMES['hidden'])}.")
    dense = ModelShape(
        hidden,
        intermediate=size("intermediate"),
        layers=size("layers"),
        head_dim=size("head_dim", hidden // size("heads") if size("heads") else 0),
        activation=str(fields.get("hidden_act", "silu")),
        name=name,
    )
    if experts == 1 or experts == size("top_k") == 0:
        return dense
    if not 0 < size("top_k") <= experts:
        raise InvalidArgument(
            f"{name} has {experts} experts ({', '.join(_NAMES['experts'])}) and takes "
            f"{size('top_k')} for a token ({', '.join(_NAMES['top_k'])})."
        )
    # DeepSeek-V2's methods go with the softmax. Its successors often leave both fields out.
    method = fields.get("topk_method")
    like_v2 = method in ("greedy", "group_limited_greedy")
    like_v3 = not like_v2 and "n_routed_experts" in fields and "routed_scaling_factor" in fields
    like_llama4 = "interleave_moe_layer_step" in fields
    named = ("scoring_func", "score_function", "score_func", "moe_router_activation_func")
    usual = "sigmoid" if like_v3 or like_llama4 else "softmax"
    scoring = next((fields[key] for key in named if key in fields), usual)
    require_choice(f"The scoring of {name}", scoring, ("softmax", "sigmoid"))
    groups = 1 if method == "greedy" else size("groups") or 1
    return replace(
        dense,
        experts=experts,
        top_k=size("top_k"),
        shared_intermediate=size(
            "shared", size("shared_experts", like_llama4 * 1) * dense.intermediate
        ),
        scoring=scoring,
        groups=groups,
        top_groups=min(size("top_groups") or groups, groups),
        group_score="max" if like_v2 else "top2",
        normalize=bool(fields.get("norm_topk_prob", not like_llama4)),
        scale=number("routed_scaling_factor") or 1.0,
        swiglu_limit=number("swiglu_limit"),
        swiglu_slope=number("swiglu_alpha") or dense.swiglu_slope,
        weights_inputs=like_llama4,
    )


_DEEPSEEK = ModelShape(7168, 256, 8, 2048, 2048, 61, 512, "sigmoid", 8, 4, scale=2.5)
BUILT_IN = {
    name: replace(shape, name=name)
    for name, shape in {
        "deepseek-v3": _DEEPSEEK,
        "kimi-k2": replace(_DEEPSEEK, experts=384, groups=1, top_groups=1, scale=2.827),
        "qwen3-30b-a3b": ModelShape(2048, 128, 8, 768, 0, 48, 128),
        "qwen3-235b-a22b": ModelShape(4096, 128, 8, 1536, 0, 94, 128),
        "mixtral-8x7b": ModelShape(4096, 8, 2, 14336, 0, 32, 128),
        "gpt-oss-120b": ModelShape(2880, 128, 4, 2880, 0, 36, 64, swiglu_limit=7.0),
        "llama-4-scout": ModelShape(
            5120, 16, 1, 8192, 8192, 48, 128, "sigmoid", normalize=False, weights_inputs=True
        ),
        "llama-3.1-70b": ModelShape(8192, 0, 0, 28672, 0, 80, 128),
    }.items()
}
