"""A set of ranks that call collectives together, with its own epochs and workspaces."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from workbench.runtime.backend.call import Members, Window
from workbench.runtime.backend.interface import HEADER_BYTES, PEER_FAILED_BYTE, Budget
from workbench.runtime.backend.shortcut import Shortcut
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.files import digest
from workbench.runtime.groups.registered import register
from workbench.runtime.groups.state import WorldState
from workbench.runtime.jit.variant import Variant
from workbench.runtime.tensors import require_integer

# The built-in kernels have two workspaces: one that is all zero between calls, for the Lamport
# protocol, and a small one for fenced steps. Together they stay under 256 MiB.
MAX_WORKSPACE_BYTES = 128 << 20
MAX_STAGING_BYTES = 64 << 20
_MAX_PLANS = 4096

Planned = TypeVar("Planned")


class Group(Members):
    """Ranks that call collectives together. Calls on one group are ordered.

    `size` is the number of ranks. `local_ranks` and `devices` run over those in this process, as
    does every list that a call takes or gives.
    """

    def __init__(self, world: WorldState, size: int, stride: int = 1) -> None:
        super().__init__(size, stride, world.ranks_here)
        self.world, self.devices = world, world.backend.devices
        # Of repeated calls (launch/operation.py). They end with any plan or workspace they use.
        self.repeats: dict[Hashable, Any] = {}
        self.shortcuts: dict[bytes, Shortcut] = {}
        self._workspaces: dict[str, Window] = {}
        self._captured: set[Window] = set()
        self._plans: dict[Hashable, Any] = {}
        self._resident: dict[Hashable, int] = {}
        self.side_streams: list[torch.cuda.Stream] = []
        self.process_group: Any = None  # where calls go through torch.distributed
        self._header: Window | None = Window(0, (), ())
        if world.maps_memory:
            self._header = self._allocate(HEADER_BYTES)
        else:
            self.process_group = world.processes.subgroup(size, stride)
        # A multicast address reaches the whole world. This holds while every workspace has one.
        self.multicasts = size == world.size and bool(self._header.multicast)
        world.groups.append(self)
        self._note_new_budget()

    def duplicate(self) -> Group:
        """The same ranks again, for calls that run at the same time as this group's."""
        self.require_usable()
        return Group(self.world, self.size, self.stride)

    def reserve(self, nbytes: int) -> None:
        """Size the workspaces for messages of up to `nbytes` a rank, ahead of graph capture."""
        self.require_usable()
        nbytes = require_integer("nbytes", nbytes, 0)
        if self.world.maps_memory:
            # Small messages travel at twice their size.
            needed = 2 * max(self.size, 2) * (nbytes + min(nbytes, 256 << 10) + (8 << 10))
            self.workspace("sentinel", min(needed, MAX_WORKSPACE_BYTES))
            self.workspace("staging", self.staging_bytes())

    def staging_bytes(self) -> int:
        """The most that a message which goes in steps may use, whatever its size."""
        budget = self.budget()
        a_block = max(budget.threads * 1024, self.size * (16 << 10))
        return min(2 * budget.multiprocessors * a_block + 4096, MAX_STAGING_BYTES)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """A registered tensor for each local rank. As `out=`, peers write to it without staging.

        Every process must make this call, and pass the same part of it to a collective.
        """
        self.require_usable()
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = [require_integer("shape", size, 0) for size in sizes]
        if not isinstance(dtype, torch.dtype):
            raise InvalidArgument(f"dtype must be a torch.dtype, not {dtype!r}.")
        if not self.world.maps_memory:
            return [torch.empty(sizes, dtype=dtype, device=device) for device in self.devices]
        nbytes = math.prod(sizes) * dtype.itemsize
        window = self._allocate(max(-(-nbytes // 16) * 16, 16))
        tensors = [memory[:nbytes].view(dtype).view(sizes) for memory in window.local]
        register(self.world, window, tensors)
        return tensors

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
        self._note_new_budget()
        self._header = self.process_group = None
        self._workspaces.clear()
        self._captured.clear()
        self.forget_plans()

    def require_usable(self) -> None:
        if torch.compiler.is_dynamo_compiling():  # an operation would not get this far
            from workbench.runtime import tracing

            tracing.eagerly(
                "This call is not traceable; make it outside the compiled function.", bool
            )
        if self._header is None:
            raise InvalidArgument(f"This {type(self).__name__.lower()} is closed.")
        self.world.raise_if_failed()

    @property
    def header(self) -> Window:
        assert self._header is not None
        return self._header

    def peer_has_failed(self) -> bool:
        return any(bool(memory[PEER_FAILED_BYTE]) for memory in self.header.local)

    def windows(self) -> Iterator[Window]:
        if self._header is not None:
            yield from {self._header, *self._workspaces.values(), *self._captured}

    def workspace(self, name: str, nbytes: int) -> Window:
        """The workspace `name`, with at least `nbytes` in its two halves together."""
        window = self._workspaces.get(name)
        if window is None or window.nbytes < nbytes:
            # Growing waits for the device, so leave room; but stay within the documented bounds.
            grown = min(window.nbytes * 5 // 4, MAX_WORKSPACE_BYTES) if window else 0
            window = self._allocate(
                -(-max(nbytes, grown, self.world.least_workspace_bytes) // 1024) * 1024
            )
            self._workspaces[name] = window
            self.forget_repeats()
            if self.multicasts and not window.multicast:
                self._give_up_multicast(window)
        if self.world.backend.is_capturing():
            self._captured.add(window)
        return window

    def release_workspace(self, name: str) -> None:
        """Free a workspace that no captured graph uses. No call that uses it may be running."""
        self._workspaces.pop(name, None)
        self.forget_repeats()

    def budget(self) -> Budget:
        return self.world.backend.budget(len(self.world.groups))

    def resident_blocks(self, variant: Variant) -> int:
        """How many blocks each rank has room for. The first time, this compiles the variant.

        A rendezvous follows: no deadline starts while one still compiles, and all get the same
        answer although their GPUs may differ. A kernel that does not communicate has none, since
        its build may follow from a process's own token count.
        """
        processes, sharers = self.world.processes, len(self.world.groups)
        key = variant.key, sharers
        if key not in self._resident:
            with processes.busy():
                own = self.world.backend.resident_blocks(variant, sharers)
            if variant.source.context != "alone":
                topic = f"first use of {variant.source.name} ({digest(key)[:6]})"
                own = min(self.world.rendezvous(topic, own))
            self._resident[key] = own
        return self._resident[key]

    def forget_plans(self) -> None:
        self._plans.clear()
        self._resident.clear()
        self.forget_repeats()

    def forget_repeats(self) -> None:
        self.repeats.clear()
        self.shortcuts.clear()

    def planned(self, key: Hashable, plan: Callable[[], Planned]) -> Planned:
        """Remember what `plan` works out for `key`, for as long as the budget stays the same."""
        key = key, len(self.world.groups)
        found: Planned | None = self._plans.get(key)
        if found is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
                self.forget_repeats()
            found = self._plans[key] = plan()
        return found

    def addressed_window(self, name: str, nbytes: int, on_host: bool = False) -> Window:
        """Symmetric memory that kernels and host threads reach by address. The caller keeps it."""
        window = self._allocate(nbytes, on_host)
        for memory in window.mappings():
            self.world.backend.declare(name, memory, window.bases.index(memory.data_ptr()))
        return window

    def _give_up_multicast(self, window: Window) -> None:
        self.multicasts = False
        self.forget_plans()
        warnings.warn(
            f"A workspace of {window.nbytes} bytes got no multicast address, as happens when the "
            "switch has run out of them. From now on this group sends to each peer in turn.",
            stacklevel=2,
        )

    def _note_new_budget(self) -> None:
        for group in self.world.groups:
            group.forget_repeats()

    def _allocate(self, nbytes: int, on_host: bool = False) -> Window:
        if self.world.backend.is_capturing():
            raise ResourceExhausted(
                f"A workspace of {nbytes} bytes cannot be allocated during graph capture. Make "
                "the call once before capturing, or call reserve() with the largest message."
            )
        if nbytes > 1 << 40:
            raise ResourceExhausted(f"No device has {nbytes} bytes for a rank.")
        self.world.rendezvous(f"allocating {nbytes} bytes")
        backend = self.world.backend
        try:
            return backend.allocate_on_host(nbytes) if on_host else backend.allocate(nbytes)
        except (torch.OutOfMemoryError, OSError) as error:
            raise ResourceExhausted(f"No memory for {nbytes} bytes a rank: {error}") from error


def as_group(group: object) -> Group:
    if not isinstance(group, Group):
        raise InvalidArgument(
            f"The first argument must be a World or a group, not a {type(group).__name__}."
        )
    return group


def require_group(group: object) -> Group:
    """One that is open, in a world that has not failed."""
    found = as_group(group)
    found.require_usable()
    return found
