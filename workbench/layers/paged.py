"""The paged KV cache, and where a batch of requests reads and writes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.layers import options
from workbench.layers.allocation import allocating, require_device
from workbench.layers.rotary import MAX_POSITIONS
from workbench.runtime import tensors
from workbench.runtime.backend.shortcut import Operand
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.tensors import ceil_div, require_integer

_DTYPES = (*tensors.FLOATS, *tensors.EIGHT_BITS)


@dataclass(frozen=True)
class KvCache(Operand):
    """One layer's cache on one rank: [blocks, heads, page_size, head_dim].

    An 8-bit cache has float32 scales, [blocks, heads, page_size]. MLA's has one head and no values.
    """

    keys: Tensor
    values: Tensor | None = None
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    def __post_init__(self) -> None:
        for name, part in vars(self).items():
            if part is not None:
                object.__setattr__(self, name, tensors.as_tensor(name, part))
        keys = tensors.require_shape("keys", self.keys, "blocks", "heads", "page_size", "head_dim")
        tensors.require_implemented("The cache's dtype", keys.dtype, _DTYPES)
        if not keys.numel() or len(keys) * self.page_size >= 2**31:
            raise InvalidArgument(f"A cache has 1 to 2^31 slots; keys are {list(keys.shape)}.")
        scales = (keys.shape[:3], torch.float32) if keys.element_size() == 1 else None
        wanted = {"keys": (keys.shape, keys.dtype), "key_scales": scales, "value_scales": None}
        if self.values is not None:
            wanted |= {"values": wanted["keys"], "value_scales": scales}
        for name, kind in wanted.items():
            own = getattr(self, name)
            if (None if own is None else (own.shape, own.dtype)) != kind:
                expected = f"{kind[1]} {list(kind[0])}" if kind else "None"
                raise InvalidArgument(f"For these keys, {name} must be {expected}.")
            if own is not None and (own.device != keys.device or not own.is_contiguous()):
                raise InvalidArgument(f"{name} must be contiguous, on {keys.device}.")
            if own is not None and own.is_neg():
                raise tensors.unresolved(name, own)

    @staticmethod
    def zeros(
        blocks: int,
        heads: int,
        page_size: int,
        head_dim: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        values: bool = True,
    ) -> "KvCache":
        shape = options.whole_numbers("The cache's shape", (blocks, heads, page_size, head_dim))
        tensors.require_implemented("dtype", dtype, _DTYPES)
        parts: dict[str, Any] = {}
        if (slots := shape[0] * shape[2]) >= 2**31:
            raise ResourceExhausted(f"A cache has fewer than 2^31 slots, not {slots}.")
        require_device(device)
        with allocating(f"a cache of {shape}"):
            for name in ("key", "value")[: 1 + bool(values)]:
                parts[f"{name}s"] = torch.zeros(shape, dtype=dtype, device=device)
                if dtype.itemsize == 1:
                    parts[f"{name}_scales"] = torch.zeros(
                        shape[:3], dtype=torch.float32, device=device
                    )
        return KvCache(**parts)

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self.operands if part is not None]

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.keys, self.values, self.key_scales, self.value_scales

    def read(self, run: "Run", dtype: torch.dtype) -> Iterator[Tensor]:
        """The keys of a run's requests, then their values: [requests, heads, keys, head_dim]."""
        for stored, scales in ((self.keys, self.key_scales), (self.values, self.value_scales)):
            if stored is not None:
                # torch gathers an element at a time, so make them wide.
                wide = stored.view(torch.uint8 if stored[0, 0, 0].nbytes % 8 else torch.int64)
                rows = wide[run.blocks, :, run.offsets].view(stored.dtype)
                if scales is not None:
                    rows = rows.float() * scales[run.blocks, :, run.offsets, None]
                yield rows.to(dtype).transpose(1, 2)


@dataclass(frozen=True)
class Run:
    """Neighbouring requests with as many new tokens each. Tensors are [requests, keys]."""

    rows: slice
    new_tokens: int
    is_square: bool  # whether the keys are exactly the new tokens
    blocks: Tensor
    offsets: Tensor
    key_positions: Tensor
    present: Tensor


class Batch(Operand):
    """A step's requests, prefill and decode alike. Their new tokens are rows, one after another.

    Request i has `cached[i]` tokens in the cache and brings `new[i]`; `block_table[i]` lists its
    blocks. With `shard=(s, n)` the cache holds only pages s, s + n, ... of each request, as Helix
    has it. `pad_rows` adds idle rows up to a multiple. With `max_length`, no shape depends on
    `cached`, so that `copy_` can update the batch under a CUDA graph.
    """

    @options.known_options
    def __init__(
        self,
        new: Sequence[int] | Tensor,
        cached: Sequence[int] | Tensor,
        block_table: Sequence[Sequence[int]] | Tensor,
        *,
        page_size: int,
        device: torch.device | str | None = None,
        shard: tuple[int, int] = (0, 1),
        pad_rows: int = 1,
        max_length: int | None = None,
    ) -> None:
        require_device(device)
        counts = options.whole_numbers("new", new)
        before = options.whole_numbers("cached", cached, len(counts))
        self.page_size = require_integer("page_size", page_size, 1)
        own, shards = options.whole_numbers("shard", shard, 2)
        self.shard = require_integer("shard", own, 0, shards - 1), shards
        lengths = [sum(pair) for pair in zip(counts, before, strict=True)]
        if not any(counts):
            raise InvalidArgument("A batch needs at least one new token.")
        longest = require_integer("The longest request", max(lengths), 1, MAX_POSITIONS)
        self.max_length = require_integer(
            "max_length", max_length or longest, longest, MAX_POSITIONS
        )
        table = self._table(block_table, lengths)
        self.blocks_needed = int(table.max()) + 1

        self.runs: list[Run] = []
        self.tokens, positions, slots = 0, [], []
        active = (request for request, count in enumerate(counts) if count)
        for count, members in groupby(active, counts.__getitem__):
            requests = list(members)
            ends = torch.tensor([lengths[each] for each in requests])[:, None]
            pages = table[requests]
            own_positions = ends - count + torch.arange(count)
            positions.append(own_positions.flatten())
            slots.append(self._slots(pages, own_positions).flatten())
            self.runs.append(self._run(pages, ends, count, max_length, device))
            self.tokens += count * len(requests)
        self.rows = self.tokens + -self.tokens % require_integer("pad_rows", pad_rows, 1, 1 << 20)
        idle = (0, self.rows - self.tokens)
        self.positions = pad(torch.cat(positions), idle, value=0)
        self.slots = pad(torch.cat(slots), idle, value=-1)
        written = self.slots[self.slots >= 0]
        if len(written.unique()) < len(written):
            raise InvalidArgument("block_table sends two new tokens to one slot of the cache.")
        self.positions, self.slots = self.positions.int().to(device), self.slots.int().to(device)

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.positions, self.slots, self.page_size, self.blocks_needed, self.max_length

    def copy_(self, other: "Batch") -> None:
        """Become `other` in place. They agree on `new`, `max_length`, `page_size` and `shard`."""
        if (other.page_size, other.shard) != (self.page_size, self.shard):
            raise InvalidArgument("The batches differ in their page_size or their shard.")
        shapes = [[tensor.shape for tensor in batch._tensors()] for batch in (self, other)]
        rows = [[(run.rows, run.is_square) for run in batch.runs] for batch in (self, other)]
        if shapes[0] != shapes[1] or rows[0] != rows[1] or other.max_length != self.max_length:
            raise InvalidArgument("The batches differ in their new tokens or their max_length.")
        self.blocks_needed = other.blocks_needed
        for own, given in zip(self._tensors(), other._tensors(), strict=True):
            own.copy_(given)

    def require_fits(self, cache: KvCache) -> None:
        if cache.page_size != self.page_size or len(cache.keys) < self.blocks_needed:
            raise InvalidArgument(
                f"The batch uses {self.blocks_needed} blocks of {self.page_size} tokens, and the "
                f"cache has {len(cache.keys)} of {cache.page_size}."
            )
        if cache.keys.device != self.slots.device:
            raise InvalidArgument(
                f"The batch is on {self.slots.device}, and the cache on {cache.keys.device}."
            )

    def _tensors(self) -> list[Tensor]:
        runs = ((run.blocks, run.offsets, run.key_positions, run.present) for run in self.runs)
        return [self.positions, self.slots, *(tensor for run in runs for tensor in run)]

    def _pages(self, length: int) -> int:
        """How many pages of a request of this length the shard has."""
        return ceil_div(ceil_div(length, self.page_size) - self.shard[0], self.shard[1])

    def _table(self, block_table: Any, lengths: list[int]) -> Tensor:
        rows = block_table.tolist() if hasattr(block_table, "tolist") else block_table
        if not isinstance(rows, list | tuple) or len(rows) != len(lengths):
            raise InvalidArgument(
                f"block_table must have a list for each of {len(lengths)} requests."
            )
        used = []
        for request, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            if not isinstance(row, list | tuple | range) or len(row) < self._pages(length):
                raise InvalidArgument(
                    f"Request {request} has {length} tokens, so block_table[{request}] must list "
                    f"{self._pages(length)} blocks."
                )
            used.append(options.whole_numbers("A block", row[: self._pages(length)]))
        width = max(1, *map(len, used))
        return torch.tensor([row + [0] * (width - len(row)) for row in used])

    def _slots(self, table: Tensor, positions: Tensor) -> Tensor:
        (own, shards), page = self.shard, positions // self.page_size
        blocks = table.gather(1, (page // shards).clamp(max=table.shape[1] - 1))
        slots = blocks * self.page_size + positions % self.page_size
        return slots.where(page % shards == own, -1)

    def _run(self, table: Tensor, ends: Tensor, count: int, length: int | None, device: Any) -> Run:
        (own, shards), size = self.shard, self.page_size
        is_square = length is None and shards == 1 and bool((ends == count).all())
        pages = max(self._pages(length or int(ends.max())), 1)
        keys = torch.arange(count if is_square else pages * size)
        positions = ((keys // size * shards + own) * size + keys % size).expand(len(ends), -1)
        present = positions < ends
        # An absent key reads the request's first, since another slot may hold someone's NaN.
        slots = self._slots(table, positions).where(present, table[:, :1] * size)
        parts = (slots // size, slots % size, positions.contiguous(), present)
        rows = slice(self.tokens, self.tokens + count * len(ends))
        return Run(rows, count, is_square, *(part.to(device) for part in parts))
