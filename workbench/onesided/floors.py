"""What the hardware needs for the least that a transport must do (kernels/floors/bare.cu)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from workbench.runtime.groups.group import Group
from workbench.runtime.host import HostThread, pinned
from workbench.runtime.launch.plan import Config, Share, planned


def _one_thread(share: Share, name: str) -> Config:
    return Config(name, "one thread sends", 1, 1)


class Bare:
    """For `direct`, a store to a peer and a system fence. For `proxy`, a word to the host and back.

    The same ranks run it as run a ping. Any other transport has no floor.
    """

    def __init__(self, group: Group, transport: str | None) -> None:
        self._group, self._to_host = group, transport == "proxy"
        self.exists = transport in ("direct", "proxy")
        self._words: list[Any] = [None] * len(group.devices)
        self._threads: list[HostThread] = []
        window = self._window = group.addressed_window("floor", 16) if self.exists else None
        for index, rank in enumerate(group.local_ranks):
            if window is None or rank % 2 or rank + 1 == group.size:
                continue
            if self._to_host:
                self._words[index] = words = pinned(group, 48)
                self._threads.append(HostThread(group, "echo", [words], index=index))
            else:
                self._words[index] = window.bases[group.world.ranks_here[index] + group.stride]

    def __call__(self, rounds: int, clocks: list[Tensor]) -> None:
        plan = planned(self._group, _one_thread, "bare")
        plan.launch(word=self._words, to_host=self._to_host, rounds=rounds, clocks=clocks)

    def __enter__(self) -> Bare:
        return self

    def __exit__(self, *exception: object) -> None:
        self._group.world.backend.synchronize()
        for thread in self._threads:
            thread.stop()
