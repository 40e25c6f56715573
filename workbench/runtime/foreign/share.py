"""A library on a GPU that several ranks share (kernels/cudart/share.cpp)."""

import ctypes
from collections.abc import Callable

from workbench.runtime.errors import ResourceExhausted

_TOLD = "multiprocessors", "dry_run", "sharers"  # to the library
_FOUND = "blocks", "threads", "cluster", "resident_blocks"  # of its fullest launch


class Share(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in (*_TOLD, *_FOUND))

    def grid_of(self, launch: Callable[[], object], launches: int) -> dict[str, int] | None:
        """The fullest grid of `launch`, which does not run; None unless `launches` of them fit."""
        self.dry_run, self.blocks = True, 0
        try:
            launch()
        except (RuntimeError, ValueError):  # it refuses the shape
            return None
        finally:
            self.dry_run = False
        if self.blocks == 0 or self.blocks * launches > self.resident_blocks:
            return None
        return {"blocks": self.blocks, "threads": self.threads, "cluster": self.cluster}


def require_room(name: str, blocks: int, sharers: int, resident: int) -> None:
    if sharers > 1 and blocks * sharers > resident:
        raise ResourceExhausted(
            f"{name} was not launched: it has {blocks} blocks, and with all ranks on one GPU each "
            f"has room for {resident // sharers}. Blocks that wait for each other would hang. "
            "Launch fewer, or pass waits=False if they never wait."
        )
