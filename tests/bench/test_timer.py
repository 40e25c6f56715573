from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from workbench.bench import timer


def test_the_wait_before_a_graph_is_bounded_if_its_launch_waits_for_the_gpu(monkeypatch):
    clock, waits = [0.0], []

    def replay():
        clock[0] += sum(waits[-1:])

    cuda = MagicMock(device=nullcontext, _sleep=lambda cycles: waits.append(cycles / 2e9))
    cuda.CUDAGraph().replay = replay
    monkeypatch.setattr(timer, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    world = MagicMock(devices=[torch.device("cpu")], processes=SimpleNamespace(size=1))
    world.rendezvous = lambda topic, own: [1.0]
    timer.interleave([timer.Timed(world, lambda: None, "graph", False, calls=4)], 21)
    assert len(waits) > 21 and waits[0] < max(waits) < 0.1
