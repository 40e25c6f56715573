"""What each model type's code in `transformers` does with its config.

A config does not hold the whole rule: MiniMax-M2's has Mixtral's fields, and another gate.
tests/moe/test_model_types.py holds this table to the installed `transformers`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "relu", "relu2")

# Mixtral's layer, of which every other is told as a change.
_PLAIN: Mapping[str, Any] = {
    "scoring": "softmax",
    "normalize": True,
    "scale": 1.0,
    "method": "noaux_tc",
    "groups": 1,
    "top_groups": 1,
    "shared_experts": 0,
    "shared_mix": "sum",
    "activation": "silu",
    "gated": True,
    "swiglu_limit": None,
    "shared_swiglu_limit": None,
    "swiglu_slope": 1.702,
    "swiglu_clamp": "gpt_oss",
    "weights_inputs": False,
    "latent": 0,
    "identity_experts": 0,
    "softmax_after_top_k": False,
    "always_moe": True,
}


@dataclass(frozen=True)
class Rule:
    """The code takes the settings in `reads` from the config, and fixes the others at `values`.

    For the `optional` ones, `values` also has the default. `beyond` says what the code does that a
    `ModelShape` cannot describe.
    """

    reads: frozenset[str] = frozenset({"activation"})
    values: Mapping[str, Any] = field(default_factory=lambda: _PLAIN)
    optional: frozenset[str] = frozenset({"activation"})
    beyond: str = ""

    def reading(self, *settings: str, **defaults: Any) -> Rule:
        reads, optional = self.reads | {*settings, *defaults}, self.optional | set(defaults)
        return replace(self, reads=reads, values={**self.values, **defaults}, optional=optional)

    def fixing(self, **values: Any) -> Rule:
        return replace(self, reads=self.reads - set(values), values={**self.values, **values})

    def but(self, beyond: str) -> Rule:
        return replace(self, beyond=beyond)


_MIXTRAL = Rule()
_SOFTMAX = _MIXTRAL.reading("expert_width")
_SIGMOID = _SOFTMAX.fixing(scoring="sigmoid")
_QWEN3 = _SOFTMAX.reading("normalize")
_QWEN2 = _QWEN3.reading("shared_width")
_GROUPED = _SIGMOID.reading("normalize", "scale", "groups", "top_groups")
_DEEPSEEK_V3 = _GROUPED.reading("shared_experts")
_DEEPSEEK_V2 = _DEEPSEEK_V3.reading("method").fixing(scoring="softmax", normalize=False)
_CLAMPED_V3 = _DEEPSEEK_V3.reading("swiglu_limit").fixing(swiglu_clamp="inputs")
_GPT_OSS = _MIXTRAL.fixing(activation="silu").reading(swiglu_limit=7.0, swiglu_slope=1.702)
_NO_LIMITS = {"swiglu_limit": None, "shared_swiglu_limit": None}

_TYPES: Mapping[str, Rule] = {
    "mixtral minimax granitemoe dbrx jetmoe": _MIXTRAL,
    "granitemoeshared granitemoehybrid granitemoe_swa": _MIXTRAL.reading("shared_width"),
    "olmoe flex_olmo": _MIXTRAL.reading("normalize"),
    "jamba": _MIXTRAL.fixing(normalize=False),
    "aria": _MIXTRAL.reading("shared_experts").fixing(activation="silu"),
    "hunyuan_v1_moe": _MIXTRAL.fixing(shared_experts=1),
    "minimax_m2": _MIXTRAL.fixing(scoring="sigmoid"),
    "cohere2_moe": _MIXTRAL.fixing(softmax_after_top_k=True).reading(
        "scoring", "normalize", "shared_experts", shared_mix="average"
    ),
    "llama4": _MIXTRAL.fixing(
        scoring="sigmoid", normalize=False, weights_inputs=True, shared_experts=1
    ),
    "gpt_oss openai_privacy_filter": _GPT_OSS,
    "minimax_m3_vl": _GPT_OSS.fixing(scoring="sigmoid").reading("scale", "shared_width"),
    "qwen3_vl_moe": _SOFTMAX,
    "qwen3_5_moe": _SOFTMAX.reading("shared_width"),
    "qwen3_moe qwen3_omni_moe mellum": _QWEN3,
    "qwen2_moe qwen3_next qwen4_exp qwen4_moe qwen3_omni_moe_talker lara_mini": _QWEN2,
    "ernie4_5_moe": _SOFTMAX.reading("shared_experts"),
    "longcat_flash": _SOFTMAX.reading("scale", "identity_experts").fixing(normalize=False),
    "afmoe hy_v3": _SIGMOID.reading("scale", "shared_experts"),
    "flint": _SIGMOID.reading("normalize", "shared_width"),
    "laguna": _SIGMOID.reading("scale", "shared_width"),
    "lfm2_moe": _SIGMOID.reading("normalize", "scale").fixing(activation="silu"),
    "dots3_note_vision_encoder": _SIGMOID.reading("scale"),
    "step3p5 step3p7": _SIGMOID.reading("scale", "shared_width", **_NO_LIMITS).fixing(
        activation="silu", swiglu_clamp="activated"
    ),
    "beam mimo_v2_flash": _GROUPED,
    "nemotron_h": _GROUPED.fixing(gated=False, always_moe=False).reading(
        "shared_width", activation="relu2", latent=0
    ),
    "deepseek_v2 deepseek_ocr2 unlimited_ocr": _DEEPSEEK_V2,
    "deepseek_v3 deepseek_v32 kimi_k2 kimi_linear axk2 dots1 exaone_moe": _DEEPSEEK_V3,
    "glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa minicpm5_moe solar_open": _DEEPSEEK_V3,
    "dots3_note": _DEEPSEEK_V3.reading("shared_width"),
    "mistral4": _DEEPSEEK_V3.fixing(scoring="softmax"),
    "mistral_large4": _DEEPSEEK_V3.fixing(scoring="softmax", normalize=True),
    "bailing_hybrid": _DEEPSEEK_V3.reading(**_NO_LIMITS).fixing(swiglu_clamp="activated"),
    "glm5_next": _CLAMPED_V3.fixing(activation="silu"),
    "hy_v4 hy_v4_vl": _CLAMPED_V3.fixing(activation="silu", shared_swiglu_limit=float("inf")),
    "deepseek_v4": _SOFTMAX.fixing(shared_experts=1, swiglu_clamp="inputs").reading(
        "scale", "swiglu_limit", scoring="sqrtsoftplus"
    ),
    "axk1": _DEEPSEEK_V3.but("ends its block in a norm"),
    "phimoe": _MIXTRAL.fixing(scoring="sparsemixer").but("weighs its experts by SparseMixer"),
    "kolibri1 kolibri1_1": _QWEN2.fixing(scoring="sigmoid").but(
        "adds its choosing bias to the logits"
    ),
    "ergo": _SIGMOID.reading("scale", "shared_width")
    .fixing(activation="relu2", gated=False)
    .but("norms each expert's output"),
    "muse_spark": _SIGMOID.reading("scale", "latent").but("norms each expert's input and output"),
    "inkling": _SIGMOID.reading("scale", "shared_experts").but(
        "gates its shared experts with the others"
    ),
    "inkling2 inkling2_loop": _SOFTMAX.reading("scoring", "scale").but("soft-caps its SwiGLU"),
    "gemma4 diffusion_gemma": _SOFTMAX.fixing(always_moe=False).but(
        "norms its router's input, and scales each expert"
    ),
    "ernie4_5_vl_moe": _SOFTMAX.reading("shared_experts").but(
        "has other experts for images than for text"
    ),
    "zaya": _SOFTMAX.fixing(normalize=False).but("routes by an MLP that spans layers"),
}
RULES = {name: rule for names, rule in _TYPES.items() for name in names.split()}
_BY_CLASS = {name.replace("_", ""): name for name in RULES}


def known_type(types: Sequence[str], architectures: Sequence[str]) -> str | None:
    """The first of `types` that has a rule, or else the type whose class the config names."""
    names = [name.removesuffix("_text") for name in types]
    names += [_BY_CLASS.get(name.partition("For")[0].lower(), "") for name in architectures]
    return next((name for name in names if name in RULES), None)
