"""Grids of an exchange's kernels. They follow from its sizes alone, as token counts may differ.

The rules come from a sweep on an H200 (bf16, DeepSeek-V3's shape, 2 to 8 ranks sharing it).
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from workbench.moe.exchange.slot import MAX_BLOCKS, Area, Format, Sizes
from workbench.runtime.backend.interface import FLAG_COUNT
from workbench.runtime.errors import NotForThisKernel
from workbench.runtime.jit.builtin import enum_in
from workbench.runtime.jit.source import Define
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div, dtype_name

SEND, RECEIVE, BOTH = enum_in("moe/slot.cuh", "Halves")
_HALVES = {SEND: "send half", RECEIVE: "receive half", BOTH: "whole"}
_NARROW, _THREADS, _WIDE = 128, 256, 512
_DEPTH = 4  # kernels/moe/payload.cuh
# Threads, depth, and the most blocks for a multiprocessor. With one peer a thread stores little.
_SHAPES_OF_TWO = ((256, 1, 1), (256, 2, 1), (256, 4, 1), (256, 4, 2))
_SHAPES_OF_MORE = ((128, 1, 1), (256, 1, 1), (256, 1, 2), (256, 2, 2), (256, 4, 2))
_FIXED_STEPS = 4  # up to here, a combine does not ask how many tokens there are


def wants_fences(share: Share, sizes: Sizes) -> bool:
    """Whether emptying a combine's places would take longer than a fence and a barrier."""
    shape: dict[str, int | str] = {"dtype": dtype_name(sizes.dtype)}
    shape |= {n: getattr(sizes, n) for n in ("experts", "hidden", "top_k", "by_expert", "fp8")}
    if tuned := share.tuned("moe_exchange", sizes.max_tokens, **shape):
        return tuned["algorithm"] == "fenced"
    budget = share.budget
    lanes = sizes.max_tokens * ceil_div(sizes.row_bytes, 32 * 16) * 32
    room = budget.multiprocessors * budget.threads
    return lanes > (4 * room if share.ranks <= 2 else room if share.ranks <= 4 else room // 2)


def _describe(sizes: Sizes, slot: str, halves: int) -> str:
    return (
        f"{slot}, {_HALVES[halves]}: up to {sizes.max_tokens} tokens of {sizes.hidden} "
        f"{dtype_name(sizes.dtype)}, top {sizes.top_k} of {sizes.experts}"
    )


class Dispatch(NamedTuple):
    sizes: Sizes
    slot: str
    wire: Format
    quantize: bool
    halves: int
    kernel: str | None  # if the caller has chosen


class Combine(NamedTuple):
    sizes: Sizes
    slot: str
    halves: int
    norm: torch.dtype | None  # that of the norm's weight, if the sums go through one
    kernel: str | None  # if the caller has chosen


def _small_grid(share: Share, problem: Dispatch) -> tuple[int, int, int] | None:
    """Blocks, threads and depth for a piece a warp, if that leaves room for the next launch."""
    budget, sizes = share.budget, problem.sizes
    if sizes.max_tokens > 128 or share.ranks > 32:
        return None
    deepest = _DEPTH // (sizes.dtype.itemsize if problem.quantize else 1)
    for threads, depth, stacked in _SHAPES_OF_TWO if share.ranks <= 2 else _SHAPES_OF_MORE:
        threads = min(threads, budget.threads)
        lanes = sizes.max_tokens * ceil_div(problem.wire.packs, 32 * depth) * 32
        blocks = 1 + ceil_div(sizes.max_tokens * sizes.top_k, threads) + ceil_div(lanes, threads)
        if depth <= deepest and blocks <= stacked * budget.multiprocessors:
            return blocks, threads, depth
    return None


def _wide_grid(share: Share, problem: Dispatch) -> tuple[int, int, int]:
    budget, sizes, packs = share.budget, problem.sizes, problem.wire.packs
    # Threads in half of the room, at 64 registers each: the next launch can start beside them.
    half = budget.multiprocessors * budget.threads
    depth = 1
    if sizes.max_tokens * ceil_div(packs, 32) * 32 > half:
        depth = _DEPTH // (sizes.dtype.itemsize if problem.quantize else 1)
    lanes = sizes.max_tokens * ceil_div(packs, 32 * depth) * 32
    threads = min(128 if lanes <= 128 * budget.multiprocessors else _THREADS, budget.threads)
    most = half if lanes <= 4 * half else 2 * half
    blocks = min(ceil_div(min(lanes, most), threads), MAX_BLOCKS, FLAG_COUNT // share.ranks)
    return blocks, threads, depth


def choose_dispatch(share: Share, problem: Dispatch) -> Config:
    sizes, slot, wire, quantize, halves, asked = problem
    small = None if asked == "moe_dispatch" else _small_grid(share, problem)
    if asked == "moe_dispatch_small" and not small:
        raise NotForThisKernel("moe_dispatch_small cannot make this call; moe_dispatch would.")
    blocks, threads, depth = small or _wide_grid(share, problem)
    constants = {
        "max_tokens": sizes.max_tokens,
        "experts": sizes.experts,
        "rank_experts": sizes.rank_experts,
        "top_k": sizes.top_k,
        "packs": wire.packs,
        "scale_bytes": wire.scale_bytes,
        "depth": depth,
        "quantize": quantize,
        "new_shape": not sizes.fp8 and wire.packs * 16 != sizes.row_bytes,
        "halves": halves,
    }
    details = f"{_describe(sizes, slot, halves)}, sent as {wire.width} {dtype_name(wire.dtype)}"
    details += f" and {wire.scale_bytes} bytes of scales" * bool(wire.scale_bytes)
    fits = "fits" if small else "does not fit"
    rule = "the call asked for it" if asked else f"a warp for each piece {fits}"
    config = Config(
        "moe_dispatch_small" if small else "moe_dispatch",
        rule,
        blocks,
        threads,
        defines={"T": sizes.dtype},
        constants=constants,
        shared_bytes=0 if small else 8 * sizes.chunks,
        list_words=len(Area),
        details=details,
    )
    return config if small else replace(config, blocks=max(min(blocks, share.resident(config)), 1))


def _pull(share: Share, problem: Combine) -> Config | None:
    """For rows in place, where two waits for the peers take less time than copying the rows."""
    sizes, slot, halves, norm, asked = problem
    budget, packs = share.budget, sizes.row_bytes // 16
    can_pull = sizes.in_place and halves == BOTH and norm is None
    if asked == "moe_pull" and not can_pull:
        raise NotForThisKernel("moe_pull needs in_place=True, no norm and no async_op.")
    room = budget.multiprocessors * budget.threads
    is_large = sizes.fenced and 2 * sizes.max_tokens * packs >= 3 * room
    if not can_pull or asked == "moe_combine" or not (asked or is_large):
        return None
    threads, depth = min(_THREADS, budget.threads), 8 // min(share.ranks, 8)  # as in the kernel
    lanes = sizes.max_tokens * ceil_div(packs, 32 * depth) * 32
    most = room if lanes <= 4 * room else 2 * room  # one `room` lets the next launch start early
    config = Config(
        "moe_pull",
        "the call asked for it" if asked else "copying the rows would cost more than a second wait",
        min(ceil_div(min(lanes, most), threads), FLAG_COUNT // share.ranks),
        threads,
        defines={"T": sizes.dtype},
        constants={"packs": packs},
        shared_bytes=8 * sizes.chunks,
        details=_describe(sizes, slot, halves),
    )
    return replace(config, blocks=max(min(config.blocks, share.resident(config)), 1))


def choose_combine(share: Share, problem: Combine) -> Config:
    if pull := _pull(share, problem):
        return pull
    sizes, slot, halves, norm, _ = problem
    budget, packs = share.budget, sizes.row_bytes // 16
    if norm is None:
        cluster, threads, depth = 1, min(_THREADS, budget.threads), 0
        token_units = ceil_div(packs, 32)
        if sizes.max_tokens * token_units * 32 <= _NARROW * budget.multiprocessors:
            threads = min(_NARROW, threads)
    else:
        cluster, threads, depth = _spread_token(share, sizes)
        token_units = cluster * threads * depth // 32
    lanes, room = sizes.max_tokens * token_units * 32, budget.multiprocessors * budget.threads
    if norm is None:
        # With one peer, 64 registers are enough. With more they are worth it where they make room
        # for the next launch.
        lean = share.ranks <= 2 or room // 2 < lanes <= room
    else:
        # A block stands still while it sums a row, so with rows to spare more blocks pay: up to
        # the plain combine's number, since each has flags to send.
        lean = sizes.max_tokens > budget.multiprocessors and (
            share.ranks <= 2 or threads > _THREADS
        )
    bound = _THREADS if threads <= _THREADS else _WIDE
    defines: dict[str, Define] = {"T": sizes.dtype, "W": norm or sizes.dtype, "O": sizes.dtype}
    defines |= {"PACKS": 1, "WB_THREADS": bound, "WB_RESIDENT": (1 + lean) * _WIDE // bound}
    room *= 2 if lean else 1
    width = 1 << (threads - 1).bit_length()  # of the room, which a block takes
    most = room // 2 if lanes * width <= room // 2 * threads else room
    wanted = ceil_div(lanes, threads * cluster * max(depth, 1))
    blocks = max(min(wanted, most // (width * cluster)), 1) * cluster
    details = _describe(sizes, slot, halves) + ", with the norm" * (norm is not None)
    while True:  # clusters may leave some of the room unused, which only their build tells
        steps = ceil_div(lanes, blocks * threads * max(depth, 1)) * max(depth, 1)
        constants = {
            "max_tokens": sizes.max_tokens,
            "packs": packs,
            "token_units": token_units,
            "top_k": sizes.top_k,
            "by_expert": sizes.by_expert,
            "fixed_steps": steps if steps <= _FIXED_STEPS else 0,
            "small": 2 * blocks * width <= room,
            "fenced": sizes.fenced,
            "halves": halves,
            "norm_depth": depth,
        }
        rule = (
            "clearing Lamport places would cost more than a fence"
            if sizes.fenced
            else "it is small enough for Lamport"
        )
        config = Config(
            "moe_combine", rule, blocks, threads, cluster, defines, constants, details=details
        )
        both = [BOTH] if halves == BOTH else [SEND, RECEIVE]  # two halves must have one grid
        builds = (replace(config, constants=constants | {"halves": each}) for each in both)
        if blocks <= (fitting := max(min(map(share.resident, builds)) // cluster, 1) * cluster):
            return config
        blocks = fitting


def _spread_token(share: Share, sizes: Sizes) -> tuple[int, int, int]:
    """A cluster's blocks, their threads, and the steps in which they cover a row for the norm."""
    budget, packs = share.budget, sizes.row_bytes // 16
    # One multiprocessor's loads limit a block, so a row takes many while some are idle. With many
    # peers, two narrow blocks on each are better still.
    shapes = [(_NARROW, 2)] * (share.ranks > 2) + [(_THREADS, 1), (_WIDE, 1)]
    for width, stacked in shapes:
        cluster = ceil_div(packs, min(width, budget.threads))
        if sizes.max_tokens * cluster <= stacked * budget.multiprocessors:
            break
    else:
        cluster = ceil_div(cluster, 2)
    cluster = min(cluster, budget.cluster, budget.multiprocessors)
    most = min(max(width, _THREADS), budget.threads)
    depth = ceil_div(packs, cluster * most)
    return cluster, ceil_div(packs, cluster * depth * 32) * 32, depth


def choose_sort(share: Share, sizes: Sizes) -> Config:
    count = sizes.rows * sizes.top_k
    threads = min(ceil_div(count, 32 * 8) * 32, 2 * share.budget.threads)
    rule = "a block for each local expert"
    return Config("moe_sort", rule, sizes.rank_experts, threads, numbers={"count": count})


def choose_pack(share: Share, problem: tuple[Sizes, Format]) -> Config:
    (sizes, wire), threads = problem, min(256, share.budget.threads)
    lanes = sizes.rows * ceil_div(wire.packs, 32 * 4) * 32
    blocks = min(ceil_div(lanes, threads), 16 * share.budget.multiprocessors)
    constants = {"top_k": sizes.top_k, "packs": wire.packs, "scale_bytes": wire.scale_bytes}
    numbers = {"rows": sizes.rows, "max_tokens": sizes.max_tokens}
    return Config("moe_pack", "a warp for each piece", blocks, threads, 1, {}, constants, numbers)
