"""One layer under the live balancer: its slots' weights, its routing table and its signal."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from workbench.balance.ids import checked_ids
from workbench.balance.live.mailbox import Copy, Mailbox
from workbench.balance.live.signal import HOST_OWNS, Cargo, Signal
from workbench.balance.loads import Floats
from workbench.balance.placement import Placement
from workbench.balance.routing import Counting, Router, routing_tables, slots_like
from workbench.balance.statistics import Statistics
from workbench.runtime import host, tensors
from workbench.runtime.errors import InvalidArgument, ResourceExhausted
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.tensors import Tensors, ceil_div

_ALIGNMENT = 256


def ranks_by_device(group: Group) -> list[list[int]]:
    """The local ranks' indexes, for each device."""
    devices = group.devices
    return [[i for i, own in enumerate(devices) if own == each] for each in dict.fromkeys(devices)]


class BalancedLayer:
    """From `Balancer.add_layer`. Inside `step()`, call `route` and run the experts on `weights`.

    `weights` has a tuple of [slots_per_rank, ...] tensors for each local rank. They may be read
    only inside a step. `placement` is the latest, which may still be waiting for the end
    of a step, and `moves` counts the slots that have been given another expert.
    """

    def __init__(
        self,
        group: Group,
        weights: Sequence[Tensor],
        placement: Placement,
        interval: int,
        check: Callable[[], None],
    ) -> None:
        self.placement = self._replaced = placement
        self.moves = 0
        self._group, self._check, self._in_step = group, check, False
        devices, experts, table = group.devices, placement.experts, routing_tables(placement)[0]
        self._stored = [host.pinned(group, w.shape, w.dtype, "experts") for w in weights]
        for stored, given in zip(self._stored, weights, strict=True):
            stored.copy_(given.detach())
        self._next_table = host.pinned(group, table.shape, table.dtype, "next table")
        parts: list[tuple[Sequence[int], torch.dtype]] = [(table.shape, table.dtype)]
        parts += [((placement.slots_per_rank, *w.shape[1:]), w.dtype) for w in weights]
        allocations = [_allocate(parts, device) for device in devices]
        self.memory = [memory for memory, _ in allocations]
        self._tables = [views[0] for _, views in allocations]
        self.weights = [tuple(views[1:]) for _, views in allocations]
        self.signal = signal = Signal(group)
        # With this decay the load is, softly, that of the last window.
        self.statistics = statistics = Statistics(group, experts, decay=1 - 1 / interval)
        self._loads = host.pinned(group, (len(devices), experts), torch.float32, "loads")
        counting = Counting(signal.enabled, statistics.count, statistics.load, statistics.decay)
        self._router = Router(group, self._tables, experts, placement.slots, True, counting)
        signal.cargo = Cargo(self.memory, statistics.load, list(self._loads), experts, interval)
        self._served = ranks_by_device(group)
        self.mailboxes = [
            Mailbox(
                group,
                [signal.memory[index] for index in served],
                [self.memory[index] for index in served],
                placement.slots_per_rank * len(weights) + 1,
                interval,
            )
            for served in self._served
        ]
        self.load_now(placement, None)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Launches a wait for the layer, and at the end a kernel that hands it back.

        If the block raises, the GPU keeps the layer, and the next step goes on with it.
        """
        self._check()
        if self._in_step:
            raise InvalidArgument("This layer is in a step already.")
        self.signal.wait_gpu_stage()
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False
        self.signal.set_cpu_stage()

    def route(
        self,
        expert_ids: Tensors,
        *,
        out: Tensors | None = None,
        first: bool = True,
        last: bool = True,
    ) -> Tensors:
        """Count this rank's ids, and give their slots. `first` and `last` are for chunks."""
        ids = checked_ids(require_group(self._group), expert_ids)
        router, slots = self.router(), slots_like(self._group, ids, out)
        tensors.require_apart({"out": slots}, {"expert_ids": ids})
        router.launch(ids, slots, first, last)
        return tensors.like_input(slots, expert_ids)

    def router(self) -> Router:
        if not self._in_step:
            raise InvalidArgument("A live layer routes only inside `with layer.step():`.")
        return self._router

    # The rest is for the balancer's threads.

    def window(self) -> int:
        return min(box["windows"] for box in self.mailboxes)

    def window_loads(self) -> Floats:
        return self._loads.double().sum(0, keepdim=True).numpy()

    def is_given(self) -> bool:
        """Whether the native threads are done with the last step."""
        return not any(word & HOST_OWNS for word in self.signal.words)

    def has_job(self) -> bool:
        return any(box.has_job() for box in self.mailboxes)

    def post(self, placement: Placement, due: int) -> None:
        """Have the native threads change to `placement` before iteration `due`."""
        self._next_table.copy_(routing_tables(placement)[0])
        self.moves += int(placement.moves_from(self.placement))
        self._replaced, self.placement = self.placement, placement
        for box, served in zip(self.mailboxes, self._served, strict=True):
            box.post([self._copies(index, placement, self._replaced) for index in served], due)

    def finish_job(self) -> None:
        """Make the copies that the stopped threads had not come to, and start from iteration 0."""
        if self.has_job():
            self.load_now(self.placement, self._replaced)
        for box in self.mailboxes:
            box.clear()

    def load_now(self, placement: Placement, loaded: Placement | None) -> None:
        """Change to `placement` from this thread. No step or native thread may be running."""
        self._next_table.copy_(routing_tables(placement)[0])
        for index in range(len(self.weights)):
            for to, source in self._copies(index, placement, loaded):
                to.copy_(source)
        self.placement = placement

    def _copies(self, index: int, new: Placement, old: Placement | None) -> list[Copy]:
        """What takes a local rank from `old` to `new`."""
        rank, copies = self._group.local_ranks[index], [(self._tables[index], self._next_table)]
        experts = new.slot_to_expert.view(new.ranks, -1)[rank].tolist()
        before = old.slot_to_expert.view(new.ranks, -1)[rank].tolist() if old else None
        for slot, expert in enumerate(experts):
            if before is None or expert != before[slot]:
                pairs = zip(self.weights[index], self._stored, strict=True)
                copies += [(own[slot], every[expert]) for own, every in pairs]
        return copies


def _allocate(
    parts: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """One run of bytes, and a tensor in it for each shape and dtype."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
    padded = [ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes]
    try:
        memory = torch.empty(sum(padded), dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise ResourceExhausted(f"No memory for {sum(padded)} bytes of slots: {error}") from error
    pieces = zip(memory.split(padded), sizes, parts, strict=True)
    return memory, [piece[:size].view(dtype).view(*shape) for piece, size, (shape, dtype) in pieces]
