"""Whether a rank's launch may start early, on a GPU that holds several ranks' streams.

Ranks wait for each other, so a grid that finds no place stops them all. The early grid has to fit
among the earlier ones, or it holds up those behind it; and a slower rank's earlier grid has to fit
among the early ones. Both must hold wherever the blocks have landed.
"""

from typing import NamedTuple

from workbench.runtime.tensors import ceil_div

# Kernels that split L1 and shared memory differently seem unable to share a multiprocessor. On an
# H200, 20 KiB of one mixed with a kernel that has none, and 40 KiB deadlocked.
_USUAL_SHARED_BYTES = 32 << 10
_RESERVED_BYTES = 1024  # of shared memory, for each block


class Footprint(NamedTuple):
    build: object
    blocks: int  # of one rank
    stacked: int  # how many an empty multiprocessor holds
    resident: int  # and an empty GPU
    shared_bytes: int  # of a block


def fit_together(earlier: Footprint, later: Footprint, ranks: int, multiprocessors: int) -> bool:
    if ranks == 1 or (earlier.blocks + later.blocks) * ranks <= multiprocessors:
        return True
    return (
        _split_alike(earlier, later)
        and _fits_among(later, earlier, ranks)
        and _fits_among(earlier, later, ranks)
    )


def _fits_among(own: Footprint, others: Footprint, ranks: int) -> bool:
    spoiled = others.blocks * ceil_div(own.stacked, others.stacked)  # places, at worst
    return (spoiled + own.blocks) * ranks <= own.resident


def _split_alike(first: Footprint, second: Footprint) -> bool:
    if first.shared_bytes and second.shared_bytes:
        return (first.build, first.shared_bytes) == (second.build, second.shared_bytes)
    return all(
        each.stacked * (each.shared_bytes + _RESERVED_BYTES) <= _USUAL_SHARED_BYTES
        for each in (first, second)
    )
