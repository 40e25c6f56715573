"""Reads a transformers model into the ranks' weights."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench import moe
from workbench.layers import options
from workbench.layers.lora import Linear
from workbench.layers.model.blocks import AttentionWeights, MlaWeights
from workbench.layers.model.sliced_experts import SlicedExperts
from workbench.layers.model.slicing import Heads, Slicer, deal_heads, joined
from workbench.layers.rotary import Rope
from workbench.models import ModelShape
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.tensors import require_implemented

# By name, since other models have the same modules and do something else with them.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")
_ACTIVATIONS = {name: name for name in ("silu", "gelu", "relu")}
_ACTIVATIONS |= {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
# Of a layer's parameters. Those of an MoE block are checked as it is read.
_READ = re.compile(
    r"(input|post_attention)_layernorm\.weight|self_attn\.([qk]_norm|(q|kv)_a_layernorm|kv_b_proj)"
    r"\.weight|(self_attn\.([qkvo]_proj|q_[ab]_proj|kv_a_proj_with_mqa)|mlp\.(gate|up|down)_proj)"
    r"\.(weight|bias)"
)

Cut = Callable[[Tensor], list[Tensor]]


@dataclass(frozen=True)
class LayerWeights:
    """Lists run over the local ranks."""

    first_norm: list[Tensor]
    attention: list[Any]
    second_norm: list[Tensor]
    ffn: tuple[list[Linear], list[Linear]] | SlicedExperts | moe.Layer


def require_supported(model: Any) -> Any:
    """The config of a model that the decoder can run."""
    config = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or config is None or not hasattr(model, "lm_head"):
        raise InvalidArgument(
            f"model must be a causal LM of transformers, not a {type(model).__name__}."
        )
    require_implemented("model_type", config.model_type, MODEL_TYPES)
    require_implemented("hidden_act", config.hidden_act, _ACTIVATIONS)
    if not getattr(config, "is_causal", True):
        raise Unimplemented("The decoder is causal, and this model is not.")
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise InvalidArgument(f"{name} has no data: it is on the meta device.")
        require_implemented(f"The dtype of {name}", weight.dtype, options.TORCH_FLOATS)
    for name, module in model.named_modules():
        if name.endswith(("_proj", "_mqa", "lm_head")) and type(module) is not torch.nn.Linear:
            raise Unimplemented(
                f"{name} is a {type(module).__name__}; merge adapters and dequantise first."
            )
    for layer in model.get_submodule("model.layers").children():
        for name, _ in layer.named_parameters():
            is_moe = name.startswith("mlp.") and hasattr(layer.mlp, "experts")
            if not (is_moe or _READ.fullmatch(name)):
                raise Unimplemented(f"The decoder has no use for {name} of this model's layers.")
    return config


def _require_same_rope(rope: Rope, module: Any) -> None:
    """A model's code may ignore a field of its config, as Llama's does partial_rotary_factor."""
    ours, theirs = rope.frequencies(), module.inv_freq.cpu()
    # The model may have been through a 16-bit dtype, which also rounds these.
    same = ours.shape == theirs.shape and ours.allclose(theirs.float(), rtol=2**-7, atol=1e-7)
    if not (same and math.isclose(rope.amplitude, module.attention_scaling, rel_tol=1e-6)):
        raise Unimplemented(
            f"The model's {type(module).__name__} does not turn heads as its rope_parameters say: "
            f"{rope}. Remove from the config what the model ignores."
        )


def _bias_or_zeros(module: Any) -> Any:
    return module.weight.new_zeros(module.out_features) if module.bias is None else module.bias


class Checkpoint:
    """`shards` ranks share each head's cache. With `expert_tokens`, ranks hold whole experts."""

    def __init__(self, slicer: Slicer, model: Any, shards: int, expert_tokens: int | None) -> None:
        config, group, first = model.config, slicer.group, model.model.layers[0].self_attn
        self._slicer, self._config, self._expert_tokens = slicer, config, expert_tokens
        self._exchange: moe.Exchange | None = None
        self.is_latent = hasattr(first, "kv_b_proj")
        self.activation, self.eps = _ACTIVATIONS[config.hidden_act], float(config.rms_norm_eps)
        self.scale = float(first.scaling)
        self.head_eps = first.kv_a_layernorm.variance_epsilon if self.is_latent else self.eps
        turned = config.qk_rope_head_dim if self.is_latent else first.head_dim
        interleaved = self.is_latent and bool(config.rope_interleave)
        self.rope = Rope.from_parameters(turned, config.rope_parameters, interleaved)
        _require_same_rope(self.rope, model.model.rotary_emb)
        kv_heads = 1 if self.is_latent else config.num_key_value_heads
        dealt = [
            deal_heads(config.num_attention_heads, kv_heads, group.size, shards, rank)
            for rank in group.local_ranks
        ]
        self._heads = Heads(*map(list, zip(*dealt, strict=True)))
        self.cache_heads = len(dealt[0].keys)
        self.cache_width = turned + (config.kv_lora_rank if self.is_latent else 0)

        self.embedding = slicer.whole(model.model.embed_tokens.weight)
        self.layers = [self._layer(layer) for layer in model.model.layers]
        self.last_norm = slicer.whole(model.model.norm.weight)
        self.vocabulary = len(model.lm_head.weight)
        self.lm_head = self._fused((model.lm_head, partial(slicer.split, dim=0)))

    def _layer(self, layer: Any) -> LayerWeights:
        attention = self._latent if self.is_latent else self._attention
        return LayerWeights(
            self._slicer.whole(layer.input_layernorm.weight),
            attention(layer.self_attn),
            self._slicer.whole(layer.post_attention_layernorm.weight),
            self._experts(layer.mlp) if hasattr(layer.mlp, "experts") else self._dense(layer.mlp),
        )

    def _by_head(self, heads: Any, width: int, dim: int = 0) -> Cut:
        return partial(self._slicer.pick, dim=dim, units=heads, size=width)

    def _fused(self, *parts: tuple[Any, Cut]) -> list[Linear]:
        """Several modules' rows as one layer."""
        weights = joined(*(cut(module.weight) for module, cut in parts))
        if all(module.bias is None for module, _ in parts):
            return list(map(Linear, weights))
        biases = joined(*(cut(_bias_or_zeros(module)) for module, cut in parts))
        return list(map(Linear, weights, biases))

    def _summed(self, module: Any, cut: Cut) -> list[Linear]:
        return list(map(Linear, cut(module.weight), self._slicer.once(module.bias)))

    def _norm(self, module: Any, name: str) -> list[Any]:
        norm = getattr(module, name, None)
        return self._slicer.once(None) if norm is None else list(self._slicer.whole(norm.weight))

    def _attention(self, module: Any) -> list[Any]:
        heads, width = self._heads, module.head_dim
        queries, keys = self._by_head(heads.queries, width), self._by_head(heads.keys, width)
        qkv = self._fused((module.q_proj, queries), (module.k_proj, keys), (module.v_proj, keys))
        output = self._summed(module.o_proj, self._by_head(heads.outputs, width, 1))
        norms = self._norm(module, "q_norm"), self._norm(module, "k_norm")
        return list(map(AttentionWeights, qkv, output, *norms))

    def _latent(self, module: Any) -> list[Any]:
        config, heads, whole = self._config, self._heads, self._slicer.whole
        queries = self._by_head(heads.queries, config.qk_nope_head_dim + config.qk_rope_head_dim)
        q_up: list[Any] = self._slicer.once(None)
        if config.q_lora_rank is None:
            qkv = self._fused((module.q_proj, queries), (module.kv_a_proj_with_mqa, whole))
        else:
            qkv = self._fused((module.q_a_proj, whole), (module.kv_a_proj_with_mqa, whole))
            q_up = self._fused((module.q_b_proj, queries))
        by_head = module.kv_b_proj.weight.unflatten(0, (config.num_attention_heads, -1))
        output = self._summed(module.o_proj, self._by_head(heads.outputs, config.v_head_dim, 1))
        kv = whole(module.kv_a_layernorm.weight), self._by_head(heads.queries, 1)(by_head)
        return list(map(MlaWeights, qkv, output, *kv, self._norm(module, "q_a_layernorm"), q_up))

    def _dense(self, module: Any) -> tuple[list[Linear], list[Linear]]:
        rows, columns = (partial(self._slicer.split, dim=dim) for dim in (0, 1))
        up = self._fused((module.gate_proj, rows), (module.up_proj, rows))
        return up, self._summed(module.down_proj, columns)

    def _experts(self, module: Any) -> SlicedExperts | moe.Layer:
        slicer, shape = self._slicer, ModelShape.of(self._config)
        weights = moe.Weights.from_transformers(module, shape)
        if self._expert_tokens is None:
            return SlicedExperts(slicer, shape, weights, self.activation)
        layer = moe.Layer(
            slicer.group, shape, weights, max_tokens=self._expert_tokens, dtype=slicer.dtype
        )
        # Layers take turns, so one set of buffers serves them all.
        layer.exchange = self._exchange = self._exchange or layer.exchange
        return layer
