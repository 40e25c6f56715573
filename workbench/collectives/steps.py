"""Grids for the LL protocol and for fenced steps (kernels/protocols/)."""

from dataclasses import replace

from workbench.runtime.backend.interface import FLAG_COUNT
from workbench.runtime.launch.plan import Config, Share
from workbench.runtime.tensors import ceil_div

PACK_BYTES = 16
UNIT_BYTES = 8  # what one LL packet carries
CHUNK_BYTES = 2048  # what a warp moves at once in fenced steps
_STREAMED_BYTES = 192 << 10  # of a message, for each multiprocessor


def most_blocks(share: Share, config: Config) -> int:
    """Two or more on a multiprocessor, so that one copies while another waits."""
    stacked = 2 * share.budget.threads // config.threads
    most = min(stacked * share.budget.multiprocessors, FLAG_COUNT // share.ranks)
    return max(min(most, share.resident(config)), 1)


def is_streamed(share: Share, message_bytes: int) -> bool:
    """Whether the tensors would push the buffers out of L2."""
    return message_bytes >= _STREAMED_BYTES * share.budget.multiprocessors


def in_steps(
    share: Share, config: Config, peer_bytes: int | None, sources: int, chunks_a_warp: int = 2
) -> Config:
    """With its blocks, `chunks` and workspace, for `peer_bytes` in each slot or any amount.

    A rank has a slot for each of `sources`. A step stages `chunks_a_warp` over all of them: few
    enough for the buffers to stay in L2.
    """
    slots = 2 * sources  # two steps are in flight
    room = (share.staging_bytes // 2 - 2048) // (slots * CHUNK_BYTES)
    blocks = max(min(most_blocks(share, config), room), 1)
    wanted = chunks_a_warp * config.threads // 32 // sources
    chunks = max(min(wanted, room // blocks), 1)  # in a slot
    if peer_bytes is not None:
        needed = max(ceil_div(peer_bytes, CHUNK_BYTES), 1)
        chunks = min(chunks, ceil_div(needed, blocks))
        blocks = min(blocks, ceil_div(needed, chunks))
    nbytes = 2 * (1024 + slots * blocks * chunks * CHUNK_BYTES)
    numbers = {**config.numbers, "chunks": chunks}
    return replace(
        config, blocks=blocks, numbers=numbers, workspace="staging", workspace_bytes=nbytes
    )


def ll_grid(share: Share, items: int) -> tuple[int, int] | None:
    """Blocks and threads for a thread an item, or None if they do not fit a rank's share."""
    budget = share.budget
    threads = min(128, budget.threads)
    if items > threads * budget.multiprocessors:
        threads = budget.threads
    blocks = max(ceil_div(items, threads), 1)
    return (blocks, threads) if blocks <= budget.multiprocessors else None
