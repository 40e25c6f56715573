"""Grids for the kernels that move runs of 2 KiB (kernels/collectives/runs.cuh)."""

from typing import NamedTuple

from workbench.runtime.backend import Variant
from workbench.runtime.group import Group
from workbench.runtime.tensors import ceil_div

RUN_BYTES = 2048
UNIT_BYTES = 8  # kernels/collectives/tagged.cuh
# Runs that a block stages in a step, over all peers: few enough for the buffers to stay in L2.
STEP_RUNS_A_WARP = 2
_STREAMED_BYTES = 192 << 10  # of a message, for each multiprocessor


class Steps(NamedTuple):
    blocks: int
    runs: int  # for each peer, in a step
    nbytes: int  # of one buffer with `areas` areas


def most_blocks(group: Group, variant: Variant) -> int:
    """Two on a multiprocessor, so that one copies while the other waits."""
    return max(min(2 * group.budget().multiprocessors, group.resident_blocks(variant)), 1)


def is_streamed(group: Group, message_bytes: int) -> bool:
    """Whether the tensors would push the buffers out of L2."""
    return message_bytes >= _STREAMED_BYTES * group.budget().multiprocessors


def plan_steps(group: Group, variant: Variant, peer_bytes: int | None, areas: int) -> Steps:
    """For `peer_bytes` between two ranks, or for any amount if that is None."""
    slots = 2 * areas * group.size  # two steps are in flight
    room = (group.staging_bytes() // 2 - 2048) // (slots * RUN_BYTES)
    blocks = max(min(most_blocks(group, variant), room), 1)
    runs = max(
        min(STEP_RUNS_A_WARP * variant.threads // 32 // (areas * group.size), room // blocks), 1
    )
    if peer_bytes is not None:
        needed = max(ceil_div(peer_bytes, RUN_BYTES), 1)
        runs = min(runs, ceil_div(needed, blocks))
        blocks = min(blocks, ceil_div(needed, runs))
    return Steps(blocks, runs, 1024 + slots * blocks * runs * RUN_BYTES)


def tagged_grid(group: Group, items: int) -> tuple[int, int] | None:
    """Blocks and threads for a thread an item, or None if they do not fit a rank's share."""
    budget = group.budget()
    threads = min(128, budget.threads)
    if items > threads * budget.multiprocessors:
        threads = budget.threads
    blocks = max(ceil_div(items, threads), 1)
    return (blocks, threads) if blocks <= budget.multiprocessors else None
