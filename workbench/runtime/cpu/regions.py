"""The memory that kernels and host threads reach by address: pinned memory, and windows."""

import weakref
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from workbench.runtime.cpu import native

Span = tuple[str, int, int]  # name, address, bytes
_COMMON = -1  # kernels/emulator/job.h


class _Entry(NamedTuple):
    name: str
    region: native.Region
    storage: weakref.ref[UntypedStorage]


class Regions:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by address

    def add(self, name: str, memory: Tensor, owner: int | None) -> None:
        start = memory.data_ptr()
        owner = _COMMON if owner is None else owner
        region = native.Region((start, start + memory.nbytes), owner)
        self._entries[start] = _Entry(name, region, weakref.ref(memory.untyped_storage()))

    def holds(self, tensor: Tensor) -> bool:
        if not self._entries:
            return False
        entry = self._entries.get(tensor.untyped_storage().data_ptr())
        return entry is not None and entry.storage() is not None

    def live(self) -> tuple[list[native.Region], list[object]]:
        """The regions in order of address, and what keeps them alive."""
        regions, held = [], []
        for start, entry in sorted(self._entries.items()):
            if (storage := entry.storage()) is None:
                del self._entries[start]
            else:
                regions.append(entry.region)
                held.append(storage)
        return regions, list(held)

    def spans(self) -> list[Span]:
        return [
            (entry.name, start, entry.region.range.end - start)
            for start, entry in self._entries.items()
        ]
