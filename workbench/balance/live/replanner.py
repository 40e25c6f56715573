"""The live balancer's Python thread. It makes no CUDA call, and no step waits for its planning.

All ranks must change placement at the same iteration. Where one keeper serves them all, it just
takes its next chance. Otherwise each names a limit a little way ahead, which it will not pass
without the job, and the job is due at the furthest limit.
"""

import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.balance.live.live_layer import BalancedLayer
from workbench.balance.loads import Floats
from workbench.balance.placement import Placement
from workbench.balance.planning.policy import Policy
from workbench.runtime import host
from workbench.runtime.groups.group import Group

_POLL_SECONDS = 0.001
_NOTICE_SECONDS = 0.1  # about how long agreeing may take before a step has to wait for it


class Replanner:
    def __init__(
        self,
        group: Group,
        layers: Sequence[BalancedLayer],
        policy: Policy,
        load_aware: bool,
        interval: int,
    ) -> None:
        self._group, self._layers, self._policy = group, list(layers), policy
        self._load_aware, self._interval = load_aware, interval
        self._processes = group.world.processes.channel()
        self._history: list[list[Floats]] = [[] for _ in layers]
        self._seen = [0] * len(layers)  # the last window that was planned for
        self._last_round = time.monotonic(), 0
        self._stopping = threading.Event()
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="balancer", daemon=True)
        self._thread.start()

    def is_idle(self) -> bool:
        return not (self._thread.is_alive() and self._has_news())

    def stop(self) -> None:
        """Returns after the round that is under way, whose waits all have deadlines."""
        self._stopping.set()
        self._thread.join()

    def _has_news(self) -> bool:
        return any(map(self._is_ready, range(len(self._layers))))

    def _is_ready(self, number: int) -> bool:
        layer = self._layers[number]
        return layer.window() > self._seen[number] and not layer.has_job()

    def _run(self) -> None:
        try:
            while self._round():
                pass
        except Exception as error:
            if not self._stopping.is_set():
                self.error = error

    def _round(self) -> bool:
        # Steps end on all ranks or on none, so if one process has news, all soon will.
        nap = _POLL_SECONDS * len(self._layers)  # looking holds the interpreter
        while not self._has_news() and not self._stopping.wait(nap):
            pass
        own = [
            [layer.window(), layer.window_loads().tolist()] if self._is_ready(number) else None
            for number, layer in enumerate(self._layers)
        ]
        report = None if self._stopping.is_set() else own
        reports = self._processes.rendezvous("the balancer's loads", report)
        if None in reports:
            return False
        by_layer = zip(*reports, strict=True)
        ready = {number: news for number, news in enumerate(by_layer) if all(news)}
        for number, news in ready.items():
            history = self._history[number]
            history.append(np.sum([loads for _, loads in news], 0))
            del history[: -self._policy.windows]
        changes = self._plan(list(ready))
        windows = {number: max(window for window, _ in news) for number, news in ready.items()}
        turn = 0  # layers move their weights in different steps, so that a step can hide the copies
        for number, due in self._agree(list(changes), max(windows.values(), default=0)).items():
            moves = bool(changes[number].moves_from(self._layers[number].placement))
            self._layers[number].post(changes[number], due + turn * moves)
            turn += moves
        for number, window in windows.items():
            self._seen[number] = window
        return True

    def _plan(self, numbers: list[int]) -> dict[int, Placement]:
        """The layers that change. Processes split the work, and so need not compute alike."""
        processes, own = self._processes, []
        with processes.busy():
            for number in numbers[processes.rank :: processes.size]:
                if self._stopping.is_set():
                    break
                old, history = self._layers[number].placement, self._history[number]
                new = self._policy.revise(old, history)
                new = new.with_shares(history[-1]) if self._load_aware else new
                if encoded(new) != encoded(old):
                    own.append([number, encoded(new)])
        parts = processes.rendezvous("the balancer's plans", own)
        return {number: decoded(self._group, *new) for part in parts for number, new in part}

    def _agree(self, numbers: list[int], window: int) -> dict[int, int]:
        """The first iteration at which each of these layers changes."""
        boxes = [self._layers[number].mailboxes for number in numbers]
        if not boxes or len(boxes[0]) * self._processes.size == 1:
            return {number: own[0]["iteration"] for number, own in zip(numbers, boxes, strict=True)}
        (then, earlier), self._last_round = self._last_round, (time.monotonic(), window)
        steps_a_second = (window - earlier) * self._interval / (time.monotonic() - then)
        notice = max(int(min(steps_a_second * _NOTICE_SECONDS, self._interval)), 1)
        every = [box for of_layer in boxes for box in of_layer]
        for box in every:
            box.announce(notice)
        host.wait_until(
            self._group,
            lambda: all(box["noted"] == box["announced"] for box in every),
            "the balancer's native thread",
        )
        own = [max(box["limit"] for box in of_layer) for of_layer in boxes]
        limits = np.max(self._processes.rendezvous("the balancer's limits", own), 0)
        return dict(zip(numbers, limits.tolist(), strict=True))


def encoded(placement: Placement) -> list[Any]:
    """As processes can send it to each other."""
    shares = placement.shares
    return [placement.slot_to_expert.tolist(), None if shares is None else shares.tolist()]


def decoded(group: Group, slots: Any, shares: Any) -> Placement:
    placement = Placement(slots, group.size)
    placement.shares = None if shares is None else torch.tensor(shares, dtype=torch.float64)
    return placement
