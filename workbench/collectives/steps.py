"""Grids for the LL protocol and for fenced steps (kernels/protocols/)."""

from dataclasses import replace

from workbench.runtime.launch.config import Config, Share
from workbench.runtime.tensors import ceil_div

PACK_BYTES = 16
UNIT_BYTES = 8  # what one LL packet carries
CHUNK_BYTES = 2048  # what a warp moves at once in fenced steps
# Chunks that a block stages in a step, over all peers: few enough for the buffers to stay in L2.
_STEP_CHUNKS_A_WARP = 2
_STREAMED_BYTES = 192 << 10  # of a message, for each multiprocessor


def most_blocks(share: Share, config: Config) -> int:
    """Two on a multiprocessor, so that one copies while the other waits."""
    return max(min(2 * share.budget.multiprocessors, share.resident(config)), 1)


def is_streamed(share: Share, message_bytes: int) -> bool:
    """Whether the tensors would push the buffers out of L2."""
    return message_bytes >= _STREAMED_BYTES * share.budget.multiprocessors


def in_steps(share: Share, config: Config, peer_bytes: int | None, sources: int) -> Config:
    """With its blocks, `chunks` and workspace, for `peer_bytes` in each slot or any amount.

    A rank has a slot for each of `sources`.
    """
    slots = 2 * sources  # two steps are in flight
    room = (share.staging_bytes // 2 - 2048) // (slots * CHUNK_BYTES)
    blocks = max(min(most_blocks(share, config), room), 1)
    wanted = _STEP_CHUNKS_A_WARP * config.threads // 32 // sources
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
