"""A transformers model, run in parallel on our collectives."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from workbench import moe
from workbench.collectives.all_reduce.api import all_reduce, all_reduce_rmsnorm, reduce_scatter
from workbench.collectives.movement.api import all_gather
from workbench.layers import options
from workbench.layers.lora import linear
from workbench.layers.model.blocks import attention_layer, ffn
from workbench.layers.model.checkpoint import Checkpoint, LayerWeights, require_supported
from workbench.layers.model.decoding import CapturedStep, generate
from workbench.layers.model.requests import Requests, Step, Tokens
from workbench.layers.model.sliced_experts import SlicedExperts
from workbench.layers.model.slicing import Slicer
from workbench.layers.paged import KvCache
from workbench.layers.rows.norms import norm
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.tensors import ceil_div, require_integer

MODES = ("tensor", "sequence", "expert", "helix")
AfterLayer = Callable[[int], object] | None


class Decoder:
    """Runs `model` on `group`, with a paged cache for `max_requests` of up to `max_length` tokens.

    - `tensor`: ranks split the heads and the columns of every FFN and expert, and all-reduce.
    - `sequence`: the same, but between blocks a rank has its share of the tokens.
    - `expert`: like `sequence`, but ranks hold whole experts, and tokens travel to them.
    - `helix`: like `tensor`, but `kv_shards` ranks (by default all) split each request's cache.

    `fused=False` keeps the norm apart from the all-reduce or the combine before it. A step takes
    `max_tokens` at a time.
    """

    @options.known_options
    def __init__(
        self,
        group: Group,
        model: Any,
        *,
        parallel: str = "tensor",
        max_requests: int = 8,
        max_length: int = 1024,
        max_tokens: int = 1024,
        page_size: int = 16,
        dtype: torch.dtype | None = None,
        cache_dtype: torch.dtype | None = None,
        kv_shards: int | None = None,
        fused: bool = True,
    ) -> None:
        self.group, config = require_group(group), require_supported(model)
        self.parallel, self.dtype = parallel, dtype or model.dtype
        tensors.require_implemented("parallel", parallel, MODES)
        tensors.require_implemented("dtype", self.dtype, tensors.FLOATS)
        cache_dtype = cache_dtype or self.dtype
        tensors.require_implemented("cache_dtype", cache_dtype, (self.dtype, *tensors.EIGHT_BITS))
        self._splits_rows, self.fused = parallel in ("sequence", "expert"), fused
        stray_shards = kv_shards is not None and parallel != "helix"
        if stray_shards or (parallel == "sequence" and not fused):
            raise InvalidArgument(
                "kv_shards goes with helix, and fused=False with tensor, expert or helix."
            )
        if parallel == "expert" and not any(hasattr(x.mlp, "experts") for x in model.model.layers):
            raise InvalidArgument(f"This {config.model_type} model has no experts.")
        shards = group.size if parallel == "helix" else 1
        if kv_shards is not None:
            shards = require_integer("kv_shards", kv_shards, 1)
        if group.size % shards:
            raise InvalidArgument(f"kv_shards={shards} must divide the {group.size} ranks.")
        splits = group.size // shards
        own_shards = [rank // splits for rank in group.local_ranks]
        self.requests = requests = Requests(
            [0] * require_integer("max_requests", max_requests, 1, 1 << 16),
            require_integer("max_length", max_length, 1, 1 << 24),
            require_integer("max_tokens", max_tokens, 1, 1 << 17),
            require_integer("page_size", page_size, 1, 1 << 16),
            len(model.model.embed_tokens.weight),
            list(zip(group.devices, own_shards, strict=True)),
            shards,
            group.size if self._splits_rows else 1,
        )
        if (window := getattr(config, "sliding_window", None)) and window < max_length:
            raise Unimplemented(
                f"There are no sliding windows; set max_length to {window} or less."
            )

        expert_tokens = ceil_div(max_tokens, group.size) if parallel == "expert" else None
        self.weights = weights = Checkpoint(Slicer(group, self.dtype), model, shards, expert_tokens)
        blocks = max_requests * requests.pages(max_length)
        shape = blocks, weights.cache_heads, page_size, weights.cache_width
        kind: dict[str, Any] = {"dtype": cache_dtype, "values": not weights.is_latent}
        self.caches = [  # by layer, then by local rank
            [KvCache.zeros(*shape, device=device, **kind) for device in group.devices]
            for _ in weights.layers
        ]
        self._helix = None
        if shards > 1:
            self._helix = (
                group if splits == 1 else Group(group.world, shards, group.stride * splits)
            )

    @property
    def lengths(self) -> list[int]:
        return list(self.requests.lengths)

    @options.known_options
    def __call__(self, tokens: Tokens, *, every_token: bool = False) -> Tensor:
        """Append `tokens[i]` to request i, and give the logits that follow.

        They have a row for each request that got tokens, or with `every_token` for each token.
        """
        return self.logits(self.hidden_states(tokens, every_token=every_token))

    @options.known_options
    def hidden_states(
        self, tokens: Tokens, *, every_token: bool = False, after_layer: AfterLayer = None
    ) -> list[Tensor]:
        """The same up to the last norm, on each local rank.

        `after_layer(index)` is called once that layer's cache has all the tokens.
        """
        new, parts = self.requests.checked(tokens), []
        chunks = list(self.requests.chunks(new))
        for chunk in chunks:
            hook = after_layer if chunk is chunks[-1] else None
            parts.append(self.run(self.requests.step(chunk), hook))
            self.requests.advance(chunk)
        hidden = [torch.cat(own) for own in zip(*parts, strict=True)]
        last = [end - 1 for end in accumulate(len(own) for own in new if own)]
        return hidden if every_token else [own[last] for own in hidden]

    def logits(self, hidden: list[Tensor]) -> Tensor:
        """Each rank works out its part of the vocabulary. The result is the first local rank's."""
        hidden = options.float_rows(self.group, "hidden", hidden)
        parts = [linear(x, *head) for x, head in zip(hidden, self.weights.lm_head, strict=True)]
        whole: Tensor = (all_gather(self.group, parts) if self.group.size > 1 else parts)[0]
        by_rank = whole.view(self.group.size, *parts[0].shape)
        return by_rank.transpose(0, 1).flatten(1)[:, : self.weights.vocabulary]

    def reset(self, request: int | None = None) -> None:
        """Forget a request, or all."""
        requests = self.requests
        if request is None:
            requests.lengths = [0] * len(requests.lengths)
        else:
            requests.lengths[requests.index("request", request)] = 0

    def generate(
        self, prompts: Tokens, max_new_tokens: int, *, eos: int | None = None, **sampling: Any
    ) -> list[list[int]]:
        """Start afresh, and give each prompt's new tokens, up to and with `eos`.

        `sampling` is for `sample`, with a temperature of 0 unless one is given.
        """
        return generate(self, prompts, max_new_tokens, eos, sampling)

    def capture(self, requests: int) -> CapturedStep:
        """A decode step of the first `requests` requests, as one CUDA graph."""
        return CapturedStep(self, requests)

    def run(self, step: Step, after_layer: AfterLayer = None) -> list[Tensor]:
        """The device's work for a step, up to the last norm. The host waits for nothing."""
        group, weights, ids = self.group, self.weights, step.ids
        if self._splits_rows:
            shares = zip(ids, group.local_ranks, strict=True)
            ids = [own.chunk(group.size)[rank] for own, rank in shares]
        residual = list(map(torch.nn.functional.embedding, ids, weights.embedding))
        x = norm(group, residual, weights.layers[0].first_norm, eps=weights.eps)
        next_norms = [*(layer.first_norm for layer in weights.layers[1:]), weights.last_norm]
        for index, (layer, next_norm) in enumerate(zip(weights.layers, next_norms, strict=True)):
            x = attention_layer(
                group,
                x,
                layer.attention,
                self.caches[index],
                step.batches,
                weights.rope,
                scale=weights.scale,
                eps=weights.head_eps,
                helix=self._helix,
                sequence_parallel=self._splits_rows,
                reduce=self._splits_rows,
            )
            if after_layer is not None:
                after_layer(index)
            x, residual = self._add_and_norm(x, residual, layer.second_norm)
            if isinstance(layer.ffn, moe.Layer) and self.fused:
                x, residual = layer.ffn(x, weight=next_norm, residual=residual, eps=weights.eps)
            else:
                x, residual = self._add_and_norm(self._ffn(layer, x), residual, next_norm)
        whole = all_gather(group, x) if self._splits_rows else x
        return [own[: step.batches[0].tokens] for own in whole]

    def _ffn(self, layer: LayerWeights, x: list[Tensor]) -> Any:
        group, block, split = self.group, layer.ffn, self._splits_rows
        if isinstance(block, moe.Layer):
            return block(x)
        if isinstance(block, SlicedExperts):
            return reduce_scatter(group, block(all_gather(group, x))) if split else block(x)
        activation = self.weights.activation
        return ffn(group, x, *block, activation=activation, sequence_parallel=split, reduce=split)

    def _add_and_norm(self, x: list[Tensor], residual: list[Tensor], weight: list[Tensor]) -> Any:
        group, eps = self.group, self.weights.eps
        if not self._splits_rows and group.size > 1:  # x is partial sums
            if self.fused:
                return all_reduce_rmsnorm(group, x, weight, residual=residual, eps=eps)
            x = all_reduce(group, x)
        return norm(group, x, weight, residual=residual, eps=eps, prenorm=True)
