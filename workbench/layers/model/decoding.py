"""Drives a decoder token by token: the generation loop, and a step as a CUDA graph."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from workbench.layers.model.requests import Tokens
from workbench.layers.sampling import sample
from workbench.runtime.errors import InvalidArgument, Unimplemented
from workbench.runtime.tensors import require_integer

if TYPE_CHECKING:
    from workbench.layers.model.decoder import Decoder


def generate(
    decoder: Decoder, prompts: Tokens, count: int, eos: int | None, sampling: Mapping[str, Any]
) -> list[list[int]]:
    decoder.reset()
    requests, world = decoder.requests, decoder.group.world
    history, count = requests.checked(prompts), require_integer("max_new_tokens", count, 1)
    starts = list(map(len, history))
    if not all(starts):
        raise InvalidArgument("Every prompt needs a token.")
    requests.require_room(starts.index(max(starts)), max(starts) + count - 1)
    if eos is not None:
        require_integer("eos", eos, 0, requests.vocabulary - 1)
    if taken := sampling.keys() & {"history", "lengths", "prompt_lengths", "vocabulary"}:
        raise InvalidArgument(f"generate works out {min(taken)} itself.")
    chosen = {"temperature": 0.0, "prompt_lengths": starts, **sampling}
    if chosen.get("min_length") is not None:
        chosen["eos"] = eos
    if chosen.get("seed") is None:  # all processes must draw the same tokens
        seeds = torch.randint(1 << 62, [len(starts)]).tolist()
        chosen["seed"] = world.rendezvous("seeds", seeds)[0]

    new = [list(own) for own in history]
    for _ in range(count):
        going, found = [request for request, own in enumerate(new) if own], decoder(new)
        logits = found.new_zeros(len(new), found.shape[1])
        logits[going] = found
        lengths = list(map(len, history))
        padded = torch.tensor([own + [0] * (max(lengths) - len(own)) for own in history])
        drawn = sample(logits, history=padded, lengths=lengths, **chosen)
        world.synchronize()
        tokens, success = drawn.tokens.tolist(), drawn.success.tolist()
        for request in going:
            if not success[request]:
                raise InvalidArgument(f"Request {request} has NaN logits, or no token to choose.")
            history[request].append(tokens[request])
            new[request] = [] if tokens[request] == eos else [tokens[request]]
        if not any(new):
            break
    return [own[start:] for own, start in zip(history, starts, strict=True)]


class CapturedStep:
    """Call it like the decoder, with one token for each request. Each call reuses the result."""

    def __init__(self, decoder: Decoder, count: int) -> None:
        (device, *others), requests = set(decoder.group.devices), decoder.requests
        if device.type != "cuda" or others:
            raise Unimplemented("A CUDA graph needs the ranks of a process to be on one GPU.")
        most = min(len(requests.lengths), requests.max_tokens)
        self._decoder, self._count = decoder, require_integer("requests", count, 1, most)
        self._caches = decoder.caches
        # The trial run writes the slots that the next real tokens will overwrite.
        self._step = requests.step(requests.checked([[0]] * count), static=True)
        decoder.logits(decoder.run(self._step))
        gc.collect()  # freeing an old graph would invalidate the capture
        self._graph = torch.cuda.CUDAGraph()
        # torch's default stream for captures stays on the GPU of the first one.
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(device)):
            self._logits = decoder.logits(decoder.run(self._step))

    def __call__(self, tokens: Tokens) -> Tensor:
        decoder, requests = self._decoder, self._decoder.requests
        decoder.group.require_usable()
        if decoder.caches is not self._caches:
            raise InvalidArgument("The caches have moved since this capture; capture again.")
        new = requests.checked(tokens)
        if list(map(len, new)) != [1] * self._count:
            raise InvalidArgument(f"This graph takes one token for each of {self._count} requests.")
        step = requests.step(new, static=True)
        self._step.ids[0].copy_(step.ids[0])
        for own, given in dict(zip(self._step.batches, step.batches, strict=True)).items():
            own.copy_(given)
        self._graph.replay()
        requests.advance(new)
        return self._logits
