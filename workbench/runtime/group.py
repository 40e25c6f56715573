"""A set of ranks that call collectives together, with its own epochs and workspaces."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from workbench.runtime.backend import Budget, Variant, Window
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.tensors import require_integer

if TYPE_CHECKING:
    from workbench.runtime.world import World

HEADER_BYTES = 8 * (176 + 32768)  # kernels/device/call.cuh
# The built-in kernels have two workspaces, and a rank's staging memory is at most 256 MiB.
MAX_WORKSPACE_BYTES = 128 << 20
BUILT_IN_WORKSPACES = ("sentinel",)
_MAX_PLANS = 4096

Planned = TypeVar("Planned")


class Group:
    """Ranks that call collectives together. Calls on one group are ordered.

    `size` is the number of ranks. `local_ranks` and `devices` run over those in this process, as
    does every list that a call takes or gives.
    """

    def __init__(self, world: World, size: int, stride: int = 1) -> None:
        self.world = world
        self.size = size
        # The world splits into groups of `size` ranks, `stride` apart.
        self.stride = stride
        self.local_ranks = [rank // stride % size for rank in world.ranks_here]
        self.devices = world.backend.devices
        self.last_streams: dict[int, int] = {}
        self._workspaces: dict[str, Window] = {}
        self._captured: set[Window] = set()
        self._plans: dict[Hashable, Any] = {}
        self._header: Window | None = self._allocate(HEADER_BYTES)
        world.groups.append(self)

    def duplicate(self) -> Group:
        """The same ranks again, for calls that run at the same time as this group's."""
        self.require_usable()
        return Group(self.world, self.size, self.stride)

    def reserve(self, nbytes: int) -> None:
        """Size the workspaces for messages of up to `nbytes` a rank, ahead of graph capture."""
        self.require_usable()
        needed = 2 * max(self.size, 2) * (require_integer("nbytes", nbytes, 0) + (8 << 10))
        for name in BUILT_IN_WORKSPACES:
            self.workspace(name, min(needed, MAX_WORKSPACE_BYTES))

    @property
    def workspace_bytes(self) -> int:
        """The symmetric memory that the group holds on each rank."""
        return sum(window.nbytes for window in self.windows())

    def close(self) -> None:
        """Free the workspaces. Graphs that captured the group's calls must not be replayed."""
        if self._header is None:
            return
        self.world.backend.synchronize()
        self.world.groups.remove(self)
        self._header = None
        self._workspaces.clear()
        self._captured.clear()
        self._plans.clear()

    def require_usable(self) -> None:
        if self._header is None:
            raise InvalidArgument(f"This {type(self).__name__.lower()} is closed.")
        self.world.raise_if_failed()

    @property
    def header(self) -> Window:
        assert self._header is not None
        return self._header

    def windows(self) -> Iterator[Window]:
        if self._header is not None:
            yield from {self._header, *self._workspaces.values(), *self._captured}

    def workspace(self, name: str, nbytes: int) -> Window:
        """The workspace `name`, with at least `nbytes` in its two halves together."""
        window = self._workspaces.get(name)
        if window is None or window.nbytes < nbytes:
            # Growing waits for the device, so leave room; but stay within the documented bounds.
            grown = min(window.nbytes * 5 // 4, MAX_WORKSPACE_BYTES) if window else 0
            window = self._allocate(-(-max(nbytes, grown, 1) // 1024) * 1024)
            self._workspaces[name] = window
        if self.world.backend.is_capturing():
            self._captured.add(window)
        return window

    def budget(self) -> Budget:
        return self.world.backend.budget(len(self.world.groups))

    def resident_blocks(self, variant: Variant) -> int:
        return self.world.backend.resident_blocks(variant, len(self.world.groups))

    def planned(self, key: Hashable, plan: Callable[[], Planned]) -> Planned:
        """Remember what `plan` works out for `key`, for as long as the budget stays the same."""
        key = key, len(self.world.groups)
        found: Planned | None = self._plans.get(key)
        if found is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            found = self._plans[key] = plan()
        return found

    def _allocate(self, nbytes: int) -> Window:
        if self.world.backend.is_capturing():
            raise ResourceExhausted(
                f"A workspace of {nbytes} bytes cannot be allocated during graph capture. Make "
                "the call once before capturing, or call reserve() with the largest message."
            )
        try:
            return self.world.backend.allocate(nbytes)
        except (torch.OutOfMemoryError, OSError) as error:
            raise ResourceExhausted(f"No memory for {nbytes} bytes a rank: {error}") from error


def require_group(group: object) -> Group:
    if not isinstance(group, Group):
        raise InvalidArgument(
            f"The first argument must be a World or a group, not a {type(group).__name__}."
        )
    group.require_usable()
    return group
