"""The live balancer: it follows the traffic, and moves experts between steps."""

from __future__ import annotations

import atexit
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.balance.live.live_layer import BalancedLayer, ranks_by_device
from workbench.balance.live.replanner import Replanner, decoded, encoded
from workbench.balance.placement import Placement, require_placement, require_room
from workbench.balance.planning.planner import plan, require_layout
from workbench.balance.planning.policy import Policy
from workbench.runtime import host
from workbench.runtime.errors import InternalError, InvalidArgument, WorkbenchError
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.tensors import as_tensor, require_integer


class Balancer:
    """Balances the layers that are added to it, while they run eagerly or in a captured graph.

    Every `interval` steps make a window. A Python thread plans for the last `windows` of them,
    changing at most `max_moves` slots of a layer, and with `load_aware` it sets shares from the
    last one. Between two steps, a native thread copies the experts' weights from pinned memory.

    Layers start from `placement`, in the order that they are added. Every process must make the
    same calls on its balancer. It runs until `stop()`, or until the world closes.
    """

    def __init__(
        self,
        group: Group,
        slots_per_rank: int,
        *,
        interval: int = 50,
        windows: int = 4,
        max_moves: int = 16,
        load_aware: bool = True,
        nodes: int = 1,
        groups: int = 1,
        placement: Placement | None = None,
    ) -> None:
        self.group = require_group(group)
        self.slots_per_rank = require_integer("slots_per_rank", slots_per_rank, 1)
        self.interval = require_integer("interval", interval, 1, 1 << 20)
        self.layers: list[BalancedLayer] = []
        self.threads: list[host.HostThread] = []
        self._policy, self._load_aware = Policy(windows, max_moves, nodes, groups), bool(load_aware)
        self._first = None if placement is None else require_placement("placement", placement)
        self._replanner: Replanner | None = None
        self._stopped = False

    def add_layer(self, weights: Sequence[Tensor]) -> BalancedLayer:
        """`weights` are the layer's tensors for all its experts, each [experts, ...], anywhere.

        This keeps a pinned copy of them, and waits for the device.
        """
        self._require_no_capture()
        if not isinstance(weights, list | tuple) or not weights:
            raise InvalidArgument("weights must be a tuple of tensors, each [experts, ...].")
        given = [as_tensor(f"weights[{index}]", each) for index, each in enumerate(weights)]
        if any(not w.numel() or not w.ndim or w.shape[:1] != given[0].shape[:1] for w in given):
            shapes = ", ".join(str(list(each.shape)) for each in given)
            raise InvalidArgument(f"weights must all be [experts, ...], not {shapes}.")
        placement = self._first_placement(len(given[0]))
        self._halt()
        try:
            layer = BalancedLayer(self.group, given, placement, self.interval, self._check)
            layer.signal.stop()
            self.layers.append(layer)
        finally:
            if not self._stopped:
                self.start()
        return layer

    def stop(self) -> None:
        """End the threads. Steps and captured graphs go on, with the placements as they are."""
        self._require_no_capture(usable=False)
        self._stopped = True
        try:
            self._check()
        finally:
            self._halt()

    def start(self) -> None:
        """Go on after `stop()`, or after a failure and `world.reset()`."""
        self._require_no_capture()
        self._halt()
        self._stopped, world = False, self.group.world
        if not self.layers:
            return
        with world.processes.starting():
            # A failure may have left the processes with different placements.
            own = [encoded(layer.placement) for layer in self.layers]
            first = world.rendezvous("starting the balancer", own)[0]
        for layer, ours, agreed in zip(self.layers, own, first, strict=True):
            if ours != agreed:
                layer.load_now(decoded(self.group, *agreed), layer.placement)
            layer.signal.reset()
        weights = [memory for layer in self.layers for memory in layer.memory]
        for number, served in enumerate(ranks_by_device(self.group)):
            boxes = [layer.mailboxes[number].words for layer in self.layers]
            for is_mover in (False, True):
                arguments = is_mover, len(boxes), *boxes
                thread = host.HostThread(
                    self.group, "weight_mover", arguments, index=served[0], tensors=weights
                )
                self.threads.append(thread)
        self._replanner = Replanner(
            self.group, self.layers, self._policy, self._load_aware, self.interval
        )
        world.closers.append(self._halt)
        atexit.register(self._replanner.stop)

    def synchronize(self) -> None:
        """Wait for the steps so far, and then for the planner to have dealt with their windows."""
        self.group.world.synchronize()
        if (replanner := self._replanner) is not None:
            for layer in self.layers:
                host.wait_until(self.group, layer.is_given, "the balancer's native thread")
            host.wait_until(self.group, replanner.is_idle, "the balancer's planner")
        self._check()

    def __enter__(self) -> Balancer:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _first_placement(self, experts: int) -> Placement:
        ranks, each, policy = self.group.size, self.slots_per_rank, self._policy
        require_room(experts, ranks, each)
        nodes = require_layout("auto", experts, ranks, each, policy.nodes, policy.groups)
        if (first := self._first) is not None:
            shape = first.experts, first.ranks, first.slots_per_rank
            if shape != (experts, ranks, each) or first.layers <= len(self.layers):
                raise InvalidArgument(
                    f"{first} has no layer {len(self.layers)} of {experts} experts on {ranks} "
                    f"ranks of {each} slots."
                )
            return first[len(self.layers)]
        if nodes > 1:
            return plan(torch.zeros(experts), ranks, each, nodes=nodes, groups=policy.groups)
        return Placement.contiguous(experts, ranks=ranks, slots_per_rank=each)

    def _halt(self) -> None:
        replanner, self._replanner = self._replanner, None
        if replanner is None:
            return
        world = self.group.world
        world.backend.synchronize()  # the steps that are queued still need the threads
        atexit.unregister(replanner.stop)
        replanner.stop()
        while self.threads:
            self.threads.pop().stop()
        for layer in self.layers:
            layer.finish_job()
            layer.signal.stop()
        if self._halt in world.closers:
            world.closers.remove(self._halt)

    def _check(self) -> None:
        error = self._replanner.error if self._replanner else None
        if isinstance(error, WorkbenchError):
            raise error
        if error is not None:
            raise InternalError(f"The balancer's planner failed: {error!r}") from error

    def _require_no_capture(self, usable: bool = True) -> None:
        if usable:
            require_group(self.group)
        if self.group.world.backend.is_capturing():
            raise InvalidArgument("A balancer cannot start, stop or grow during graph capture.")
