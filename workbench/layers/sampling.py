"""Chooses the next tokens: sampling, and a step of beam search."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.layers import options
from workbench.runtime import tensors
from workbench.runtime.errors import InvalidArgument

PerRow = float | Sequence[float] | Tensor  # one for all rows, or one for each


class Sampled(NamedTuple):
    tokens: Tensor
    success: Tensor  # false where a row had nothing to choose from; its token is then 0
    log_probs: Tensor  # of the chosen tokens
    cumulative_log_probs: Tensor
    all_log_probs: Tensor  # [rows, vocabulary]


class Beams(NamedTuple):
    tokens: Tensor
    parents: Tensor  # the beam that each continues
    cumulative_log_probs: Tensor
    history: Tensor | None


class _Settings:
    """Makes each setting a column. One on a GPU is not looked at; a bad value fails its row."""

    def __init__(self, logits: Tensor) -> None:
        self._rows, self._device = len(logits), logits.device
        self.valid = torch.ones(self._rows, 1, dtype=torch.bool, device=self._device)

    def __call__(self, name: str, value: PerRow, least: float, most: float = math.inf) -> Tensor:
        """Whole numbers if `least` is one."""
        whole = isinstance(least, int)
        try:
            given = torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidArgument(f"{name} must be numbers: {error}") from None
        if given.shape not in ((), (self._rows,)) or (whole and given.is_floating_point()):
            kind = "whole number" if whole else "number"
            raise InvalidArgument(f"{name} must be a {kind}, or one for each of {self._rows} rows.")
        given = given.long() if whole else given.float()
        fine = (given >= least) & (given <= most) & given.isfinite()
        if not given.is_cpu:
            self.valid = self.valid & fine.view(-1, 1)
            given = given.where(fine, least)
        elif not fine.all():
            raise InvalidArgument(f"{name} must be finite and from {least:g} to {most:g}: {value}.")
        elif not given.dim():  # no copy from the host, so that a graph can capture it
            given = torch.full((), given.item(), dtype=given.dtype, device=self._device)
        return given.to(self._device).expand(self._rows)[:, None]


@options.known_options
@torch.no_grad()
def sample(
    logits: Tensor,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    seed: PerRow | None = None,
    history: Tensor | None = None,
    lengths: PerRow | None = None,
    repetition_penalty: PerRow | None = None,
    no_repeat_ngram: PerRow | None = None,
    min_length: PerRow | None = None,
    eos: PerRow | None = None,
    prompt_lengths: PerRow = 0,
    cumulative_log_probs: Tensor | None = None,
    vocabulary: int | None = None,
) -> Sampled:
    """A token for each row of `logits`, whose columns from `vocabulary` on are padding.

    A row's tokens so far are the first `lengths` of `history`. Penalties and bans come first, then
    the temperature, top-k (0 for all) and top-p, as in transformers. `eos` is banned until a row is
    `min_length` longer than its prompt. Temperature 0 takes the best token, and filters nothing.
    A row's draw follows from its `seed` and its length alone.
    """
    logits = tensors.require_shape("logits", logits, "rows", "vocabulary")
    tensors.require_implemented("logits' dtype", logits.dtype, options.TORCH_FLOATS)
    size = logits.shape[1] if vocabulary is None else vocabulary
    size = tensors.require_integer("vocabulary", size, 1, logits.shape[1])
    scores, column = logits[:, :size].float(), _Settings(logits)
    if history is None:
        if repetition_penalty is not None or no_repeat_ngram is not None:
            raise InvalidArgument("repetition_penalty and no_repeat_ngram need the history.")
        length = column("lengths", 0 if lengths is None else lengths, 0)
    else:
        history = tensors.require_shape("history", history, len(logits), "tokens").to(logits.device)
        tensors.require_choice("history's dtype", history.dtype, (torch.int32, torch.int64))
        most = history.shape[1]
        length = column("lengths", most if lengths is None else lengths, 0, most)
        counts = torch.arange(most, device=logits.device) < length
        history = history.long().where(counts & (history >= 0) & (history < size), size)
        if repetition_penalty is not None:
            penalty = column("repetition_penalty", repetition_penalty, 1e-30)
            penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
            scores = penalized.where(_among(history, size), scores)
        if no_repeat_ngram is not None:
            n = column("no_repeat_ngram", no_repeat_ngram, 0)
            repeats = _would_repeat(history, length, n, no_repeat_ngram)
            scores = scores.masked_fill(_among(history.where(repeats, size), size), -math.inf)
    if (min_length is None) != (eos is None):
        raise InvalidArgument("Give min_length and eos together.")
    if min_length is not None and eos is not None:
        new = length - column("prompt_lengths", prompt_lengths, 0)
        end = column("eos", eos, 0, size - 1)
        banned = end.where(new < column("min_length", min_length, 0), size)
        scores = scores.masked_fill(_among(banned, size), -math.inf)

    heat = column("temperature", temperature, 0.0)
    greedy = heat == 0
    scores = (scores - scores.amax(1, keepdim=True)) / heat.where(~greedy, 1.0)
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    k, place = column("top_k", top_k, 0), torch.arange(size, device=logits.device)
    ordered = ordered.masked_fill((place >= k) & (k > 0) & ~greedy, -math.inf)
    chances, p = ordered.softmax(1).double(), column("top_p", top_p, 0.0, 1.0)
    beyond = (chances.cumsum(1) - chances >= p) & (place > 0) & (p < 1) & ~greedy
    log_probs = ordered.masked_fill(beyond, -math.inf).log_softmax(1)

    totals = log_probs.double().exp().cumsum(1)
    if seed is None:
        uniform = torch.rand(len(logits), 1, dtype=torch.float64, device=logits.device)
    else:
        uniform = _uniform(column("seed", seed, -(2**63)), length)
    success = totals[:, -1:].isfinite() & column.valid
    last = (log_probs > -math.inf).sum(1, keepdim=True) - 1
    drawn = (totals <= uniform * totals[:, -1:]).sum(1, keepdim=True).minimum(last)
    drawn = drawn.where(success & ~greedy, 0)
    chosen = log_probs.gather(1, drawn).where(success, math.nan)[:, 0]
    total = chosen
    if cumulative_log_probs is not None:
        so_far = tensors.require_shape("cumulative_log_probs", cumulative_log_probs, len(logits))
        total = chosen + so_far
    tokens = order.gather(1, drawn).where(success, 0)[:, 0]
    return Sampled(tokens, success[:, 0], chosen, total, log_probs.scatter(1, order, log_probs))


def _among(tokens: Tensor, size: int) -> Tensor:
    """[rows, size], true at each row's `tokens`. A token of `size` stands for none."""
    marks = torch.zeros(len(tokens), size + 1, dtype=torch.bool, device=tokens.device)
    return marks.scatter_(1, tokens, True)[:, :size]


def _would_repeat(history: Tensor, length: Tensor, n: Tensor, given: PerRow) -> Tensor:
    """Where a token came after the same n - 1 tokens that the row ends in."""
    place = torch.arange(history.shape[1], device=history.device)
    repeats = (place >= n - 1) & (n > 0)
    longest = max(torch.as_tensor(given).flatten().tolist(), default=0)
    for back in range(1, min(longest, len(place))):
        ending = history.gather(1, (length - back).clamp(min=0))
        repeats &= (pad(history[:, :-back], (back, 0), value=-1) == ending) | (back >= n)
    return repeats


def _uniform(seed: Tensor, step: Tensor) -> Tensor:
    """In [0, 1), from SplitMix64's mixing of the seed, and again with the step."""

    def shifted(value: Tensor, by: int) -> Tensor:
        return (value >> by) & ((1 << 64 - by) - 1)

    def mixed(value: Tensor) -> Tensor:
        value = value + (0x9E3779B97F4A7C15 - 2**64)
        value = (value ^ shifted(value, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        value = (value ^ shifted(value, 27)) * (0x94D049BB133111EB - 2**64)
        return value ^ shifted(value, 31)

    return shifted(mixed(mixed(seed) + step), 11).double() * 2.0**-53


@options.known_options
@torch.no_grad()
def beam_step(
    logits: Tensor, cumulative_log_probs: Tensor, *, history: Tensor | None = None
) -> Beams:
    """The best continuations of each request's beams, best first.

    `logits` is [requests, beams, vocabulary]. Start `cumulative_log_probs`, [requests, beams], at 0
    for one beam and -inf for the rest. `history`, [requests, beams, tokens], comes back in the new
    order, with the new tokens at its end.
    """
    logits = tensors.require_shape("logits", logits, "requests", "beams", "vocabulary")
    requests, beams, size = logits.shape
    tensors.require_integer("The vocabulary", size, 1)
    so_far = tensors.require_shape("cumulative_log_probs", cumulative_log_probs, requests, beams)
    totals, best = (logits.float().log_softmax(2) + so_far[..., None]).flatten(1).topk(beams)
    tokens, parents = best % size, best // size
    if history is not None:
        history = tensors.require_shape("history", history, requests, beams, "tokens")
        kept = history.take_along_dim(parents[..., None], 1)
        history = torch.cat([kept, tokens[..., None].to(history.dtype)], 2)
    return Beams(tokens, parents, totals, history)
