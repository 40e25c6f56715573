"""Grids of an exchange's kernels. They follow from its sizes alone, as token counts may differ.

The rules come from a sweep on an H200 (bf16, DeepSeek-V3's shape, 2 and 8 ranks sharing it).
"""

from typing import NamedTuple

from workbench.moe.slot import MAX_BLOCKS, Format, Sizes
from workbench.runtime.backend import FLAG_COUNT
from workbench.runtime.group import Group
from workbench.runtime.kernel import Kernel
from workbench.runtime.launch import Plan
from workbench.runtime.tensors import ceil_div, dtype_name

SEND, RECEIVE, BOTH = 1, 2, 3  # kernels/moe/slot.cuh
_HALVES = {SEND: "send half", RECEIVE: "receive half", BOTH: "whole"}
_THREADS = 256
_DEPTH = 4  # kernels/moe/moe_dispatch.cu


class Planned(NamedTuple):
    plan: Plan
    constants: tuple[int, ...]  # the kernel's last arguments


def _plan(
    kernel: Kernel,
    group: Group,
    sizes: Sizes,
    grid: tuple[int, int],
    constants: dict[str, int],
    details: str,
    shared_bytes: int = 0,
    list_words: int = 0,
) -> Planned:
    blocks, threads = grid
    defines = {"T": sizes.dtype}
    variant = kernel.variant(group, threads, 1, defines, constants, shared_bytes, list_words)
    if not constants.get("single"):  # which is built for its grid
        blocks = max(min(blocks, group.resident_blocks(variant)), 1)
    plan = kernel.plan(group, variant, blocks, details=details)
    return Planned(plan, tuple(constants.values()))


def wants_fences(group: Group, sizes: Sizes) -> bool:
    """Whether emptying a combine's places would take longer than a fence and a meeting."""
    shape: dict[str, int | str] = {"dtype": dtype_name(sizes.dtype)}
    shape |= {n: getattr(sizes, n) for n in ("experts", "hidden", "top_k", "by_expert", "fp8")}
    if tuned := group.world.tuning.choose(group, "moe_exchange", sizes.max_tokens, **shape):
        return tuned["algorithm"] == "fenced"
    budget = group.budget()
    lanes = sizes.max_tokens * ceil_div(sizes.row_bytes, 32 * 16) * 32
    return lanes > 2 * budget.multiprocessors * budget.threads


def _describe(sizes: Sizes, slot: str, halves: int) -> str:
    return (
        f"{slot}, {_HALVES[halves]}: up to {sizes.max_tokens} tokens of {sizes.hidden} "
        f"{dtype_name(sizes.dtype)}, top {sizes.top_k} of {sizes.experts}"
    )


def plan_dispatch(
    group: Group, kernel: Kernel, sizes: Sizes, slot: str, wire: Format, quantize: bool, halves: int
) -> Planned:
    budget = group.budget()
    # Threads in half of the room, at 64 registers each: the next launch can start beside them.
    half = budget.multiprocessors * budget.threads
    depth = 1
    if sizes.max_tokens * ceil_div(wire.packs, 32) * 32 > half:
        depth = _DEPTH // (sizes.dtype.itemsize if quantize else 1)
    lanes = sizes.max_tokens * ceil_div(wire.packs, 32 * depth) * 32
    threads = min(128 if lanes <= 128 * budget.multiprocessors else _THREADS, budget.threads)
    most = half if lanes <= 4 * half else 2 * half
    blocks = min(ceil_div(min(lanes, most), threads), MAX_BLOCKS, FLAG_COUNT // group.size)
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
    return _plan(kernel, group, sizes, (blocks, threads), constants, details, 8 * sizes.chunks, 8)


def plan_combine(group: Group, kernel: Kernel, sizes: Sizes, slot: str, halves: int) -> Planned:
    budget, packs = group.budget(), sizes.row_bytes // 16
    room = budget.multiprocessors * budget.threads * (2 if group.size <= 2 else 1)
    lanes = sizes.max_tokens * ceil_div(packs, 32) * 32
    threads = min(_THREADS, budget.threads)
    most = room // 2 if lanes <= room // 2 else room
    blocks = ceil_div(min(lanes * (1 if sizes.fenced else group.size), most), threads)
    single = lanes <= blocks * threads
    pairs = ceil_div(lanes * group.size, blocks * threads) if single else group.size
    constants = {
        "max_tokens": sizes.max_tokens,
        "packs": packs,
        "top_k": sizes.top_k,
        "by_expert": sizes.by_expert,
        "pairs": group.size if sizes.fenced else pairs,
        "fenced": sizes.fenced,
        "single": single,
        "halves": halves,
    }
    grid = blocks, threads
    return _plan(kernel, group, sizes, grid, constants, _describe(sizes, slot, halves))


def plan_packing(group: Group, sizes: Sizes, wire: Format) -> tuple[Plan, Planned]:
    sort, pack, budget = Kernel.builtin("moe_sort"), Kernel.builtin("moe_pack"), group.budget()
    threads = min(ceil_div(sizes.rows * sizes.top_k, 32 * 8) * 32, 2 * budget.threads)
    sorting = sort.plan(group, sort.variant(group, threads), sizes.rank_experts)
    constants = {"top_k": sizes.top_k, "packs": wire.packs, "scale_bytes": wire.scale_bytes}
    threads = min(256, budget.threads)
    lanes = sizes.rows * ceil_div(wire.packs, 32 * 4) * 32
    blocks = min(ceil_div(lanes, threads), 16 * budget.multiprocessors)
    packing = pack.plan(group, pack.variant(group, threads, constants=constants), blocks)
    return sorting, Planned(packing, tuple(constants.values()))
