"""A launch as a backend gets it, and the bytes that it reads (kernels/device/launch.cuh)."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from workbench.runtime.jit.variant import Variant
from workbench.runtime.tensors import Address


@dataclass(eq=False)
class Window:
    """A symmetric allocation: the same number of bytes on every rank, zero at first."""

    nbytes: int
    bases: Sequence[int]  # by rank in the world
    local: Sequence[Tensor]  # the local ranks' bytes
    multicast: int = 0  # an address whose stores reach every rank
    keep_alive: list[object] = field(default_factory=list)

    def mappings(self) -> list[Tensor]:
        """The ranks' bytes that this process holds as tensors."""
        return [*self.local, *(each for each in self.keep_alive if isinstance(each, Tensor))]


class Members:
    """The ranks of a group. The world splits into groups of `size` ranks, `stride` apart."""

    def __init__(self, size: int, stride: int, ranks_here: list[int]) -> None:
        self.size, self.stride, self.ranks_here = size, stride, ranks_here
        self.local_ranks = [rank // stride % size for rank in ranks_here]
        self.last_streams: dict[int, int] = {}


@dataclass(eq=False)
class Settled:
    """A launch with everything settled but its arguments."""

    group: Members
    operation: str
    signature: int
    variant: Variant
    blocks: int
    workspace_bytes: int
    sharers: int  # the groups that can be in flight

    def __post_init__(self) -> None:
        self.prepared: dict[Any, Any] = {}  # the backend's own notes
        parameters = self.variant.source.parameters
        self.lists = [index for index, each in enumerate(parameters) if each.is_list]
        spare_words = self.variant.argument_words - len(parameters)
        codes = "".join(each.struct_code for each in parameters)
        self.rank_format = struct.Struct(f"<2Q{codes}{spare_words}q")


@dataclass(eq=False, slots=True)
class Call:
    plan: Settled
    arguments: list[list[Any]]  # by parameter, then by local rank
    header: Window
    workspace: Window | None
    registered: Window | None
    present: list[int]  # the local ranks that are not withheld
    delays: list[float]
    marks: list[Tensor] | None
    timeout: float
    failures: int  # the address of the world's failure records
    written: Sequence[Tensor]
    held: Sequence[Tensor] = ()  # what a repeat's addresses point into
    packed: dict[tuple[int, ...], bytes] = field(default_factory=dict)  # shared with its repeats

    def pack(
        self, indexes: Sequence[int], world_slots: int, has_room: bool, argument_slots: int = 0
    ) -> bytes:
        """The parameters of one launch, which hosts the local ranks `indexes`.

        A generic build has more `argument_slots` than the launch fills.
        """
        key = world_slots, has_room, argument_slots, *indexes
        if (parameters := self.packed.get(key)) is None:
            parameters = self._pack(indexes, world_slots, has_room, argument_slots)
            self.packed[key] = parameters
        return parameters

    def _pack(
        self, indexes: Sequence[int], world_slots: int, has_room: bool, argument_slots: int
    ) -> bytes:
        plan, group = self.plan, self.plan.group
        words = [
            group.size,
            group.stride,
            plan.signature,
            int(self.timeout * 1e9),
            self.failures,
            has_room,
            plan.workspace_bytes // 2,
        ]
        for window in (self.header, self.workspace, self.registered):
            own = [window.nbytes, window.multicast, *window.bases] if window else []
            words += own + [0] * (2 + world_slots - len(own))
        parts: list[bytes] = []
        columns = list(self.arguments)
        for index in indexes:
            rank, in_world = group.local_ranks[index], group.ranks_here[index]
            values = [column[index] for column in columns]
            for place in plan.lists:
                items = values[place]
                values[place] = len(values) | len(items) << 32
                values += items
            values += [0] * (plan.variant.argument_words - len(values))
            own_words = plan.rank_format.pack(
                self.header.bases[in_world] if self.header.nbytes else 0,
                int(self.delays[index] * 1e9),
                *[v.data_ptr() if isinstance(v, Tensor) else v or 0 for v in values],
            )
            workspace = self.workspace.bases[in_world] if self.workspace else 0
            timeline = self.marks[index].data_ptr() if self.marks else 0
            rest = struct.pack("<4Q", rank, in_world - rank * group.stride, workspace, timeline)
            parts += own_words.ljust(8 * (2 + argument_slots), b"\0"), rest
        return b"".join([*parts, struct.pack(f"<{len(words)}Q", *words)])

    def tensors(self, index: int) -> dict[str, Tensor | Address]:
        """A local rank's tensors, by the names of their parameters."""
        named: dict[str, object] = {}
        for each, column in zip(self.plan.variant.source.parameters, self.arguments, strict=True):
            items = column[index] if each.is_list else ()
            named[each.name] = column[index]
            named |= {f"{each.name}[{place}]": item for place, item in enumerate(items)}
        return {name: each for name, each in named.items() if isinstance(each, Tensor | Address)}
