"""Who may touch a layer's weights and placement, GPU or host (kernels/balance/signal.cuh)."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runtime import host
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.groups.group import Group, require_group
from workbench.runtime.launch.plan import Config, Plan, Share, planned
from workbench.runtime.tensors import require_integer

HOST_OWNS, SKIPS_STATISTICS, STOPPED = 1, 2, 1 << 63
# The words of `struct Line`.
_FIELDS = ("word", "stop", "asked", "helped", "patience", "weights", "copies", "count")
LINE = {name: place for place, name in enumerate(_FIELDS)}
_ITERATION_SHIFT, _STOP_WORD = 2, LINE["stop"]
_WAIT, _HAND_BACK, _MAX_THREADS = "wait_for_layer", "hand_back_layer", 256


class Cargo(NamedTuple):
    """What the live balancer's two kernels move besides the signal, for each local rank."""

    weights: list[Tensor] | None = None
    load: list[Tensor] | None = None
    load_on_host: list[Tensor] | None = None
    experts: int = 0
    interval: int = 1


class Signal:
    """One layer's word on each local rank, in pinned memory. The host owns it at first.

    A step is `set_gpu_stage` on the host, `wait_gpu_stage` and `set_cpu_stage` on the device, and
    `wait_cpu_stage` on the host. Both waits end in a `CollectiveTimeout` at the world's deadline.
    """

    def __init__(self, group: Group) -> None:
        self.group, devices = require_group(group), group.devices
        self.memory = list(host.pinned(group, (len(devices), len(LINE)), name="signal"))
        self.enabled = [torch.zeros(1, dtype=torch.int32, device=device) for device in devices]
        self._held = [torch.zeros(1, dtype=torch.int64, device=device) for device in devices]
        self._is_held, self.cargo = False, Cargo()
        self.reset()
        for name in (_WAIT, _HAND_BACK):  # loading one waits for the device, so not in a step
            self._plan(name)

    @property
    def words(self) -> list[int]:
        """Bit 0: the host owns it. 1: no statistics. 2 to 62: the iteration. 63: stopped."""
        return [host.load_word(own) | host.load_word(own, _STOP_WORD) for own in self.memory]

    def set_gpu_stage(self, iteration: int, *, statistics: bool = True) -> None:
        """On the host: give the layer to the GPU, behind all that this thread has written."""
        word = require_integer("iteration", iteration, 0, 2**61 - 1) << _ITERATION_SHIFT
        words = self.words
        if any(each & STOPPED for each in words):
            return
        if not all(each & HOST_OWNS for each in words):
            raise InvalidArgument("The GPU still has the layer. Call wait_cpu_stage() first.")
        for own in self.memory:
            host.store_word(own, 0, word | (0 if statistics else SKIPS_STATISTICS))

    def wait_gpu_stage(self, *, on_host: bool = False) -> list[Tensor]:
        """Launch a kernel that waits for the layer, and return the `enabled` flags that it sets.

        With `on_host` this thread waits instead, and the flags that it returns are on the CPU.
        """
        self._is_held = not on_host
        if not on_host:
            self._plan(_WAIT).launch(
                signal=self.memory,
                held=self._held,
                enabled=self.enabled,
                weights=self.cargo.weights,
            )
            return self.enabled
        self._wait(0, "the layer to be given to the GPU")
        off = SKIPS_STATISTICS | STOPPED
        return [torch.tensor([not word & off], dtype=torch.int32) for word in self.words]

    def set_cpu_stage(self, *, on_host: bool = False) -> None:
        """Launch a kernel that hands the layer back, or with `on_host` do so from this thread."""
        held, self._is_held = self._held if self._is_held else None, False
        if not on_host:
            loads = {name: each for name, each in self.cargo._asdict().items() if name != "weights"}
            self._plan(_HAND_BACK).launch(signal=self.memory, held=held, **loads)
            return
        for own, word in zip(self.memory, self.words, strict=True):
            if not word & STOPPED:
                host.store_word(own, 0, word | HOST_OWNS)

    def wait_cpu_stage(self) -> None:
        """On the host: return once every local rank has handed the layer back, or it is stopped."""
        self._wait(HOST_OWNS, "the GPU to hand the layer back")

    def stop(self) -> None:
        """From now on every wait returns at once, with `enabled` 0."""
        for own in self.memory:
            host.store_word(own, _STOP_WORD, STOPPED)
            host.store_word(own, 0, host.load_word(own) | STOPPED)

    def reset(self) -> None:
        """As new. No launch that uses the signal may be under way."""
        for own in self.memory:
            host.store_word(own, 0, HOST_OWNS)
            host.store_word(own, _STOP_WORD, 0)

    def _wait(self, owner: int, what: str) -> None:
        for index, rank in enumerate(require_group(self.group).local_ranks):

            def ready(index: int = index) -> bool:
                word = self.words[index]
                return word & HOST_OWNS == owner or bool(word & STOPPED)

            host.wait_until(self.group, ready, f"{what} on rank {rank}")

    def _plan(self, name: str) -> Plan:
        return planned(require_group(self.group), _one_block, name, operation="balancer")


def _one_block(share: Share, name: str) -> Config:
    return Config(name, "one block serves a signal", 1, min(share.budget.threads, _MAX_THREADS))
