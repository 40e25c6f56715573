import threading
import time

import pytest

import workbench as wb
from workbench.balance import Signal


@pytest.mark.parametrize("waits_on_host", [False, True])
@pytest.mark.parametrize("ends_on_host", [False, True])
def test_a_step_passes_the_layer_there_and_back(backend, waits_on_host, ends_on_host):
    with wb.World(2, backend=backend) as world:
        signal = Signal(world)
        assert signal.words == [1, 1]
        for iteration, statistics in [(0, True), (2**61 - 1, False), (7, True)]:
            word = 4 * iteration + 2 * (not statistics)
            signal.set_gpu_stage(iteration, statistics=statistics)
            assert signal.words == [word, word]
            enabled = signal.wait_gpu_stage(on_host=waits_on_host)
            assert [int(flag) for flag in enabled] == [statistics] * 2
            signal.set_cpu_stage(on_host=ends_on_host)
            signal.wait_cpu_stage()
            assert signal.words == [word + 1, word + 1]


def test_the_kernel_waits_for_the_host(backend):
    with wb.World(2, backend=backend) as world:
        signal, began = Signal(world), time.monotonic()
        late = threading.Timer(0.1, signal.set_gpu_stage, [5])
        late.start()
        enabled = signal.wait_gpu_stage()
        world.synchronize()
        assert time.monotonic() - began >= 0.1 and [int(flag) for flag in enabled] == [1, 1]
        late.join()
        with pytest.raises(wb.InvalidArgument, match="GPU still has the layer"):
            signal.set_gpu_stage(6)


def test_a_stop_outlasts_a_hand_back_that_crosses_it(backend):
    with wb.World(2, backend=backend, timeout=1) as world:
        signal = Signal(world)
        signal.set_gpu_stage(3)
        assert int(signal.wait_gpu_stage()[0]) == 1
        signal.stop()
        signal.set_cpu_stage()
        for _ in range(2):
            assert [int(flag) for flag in signal.wait_gpu_stage()] == [0, 0]
            signal.set_cpu_stage()
            signal.wait_cpu_stage()
            signal.set_gpu_stage(4)
        assert signal.words == [2**63 + 13] * 2


def test_neither_side_waits_for_ever(backend):
    with wb.World(2, backend=backend, timeout=0.1) as world:
        signal = Signal(world)
        with pytest.raises(wb.CollectiveTimeout, match=r"rank \d waited 0.1 s for the host"):
            signal.wait_gpu_stage()
            world.synchronize()
        world.reset()
        signal.set_gpu_stage(0)
        signal.wait_gpu_stage()
        with world.withhold(1):
            signal.set_cpu_stage()
        with pytest.raises(wb.CollectiveTimeout, match="hand the layer back on rank 1"):
            signal.wait_cpu_stage()


def test_the_signal_compiles_for_gpus(compile_for_gpus):
    def launch_all(world):
        signal = Signal(world)
        signal.wait_gpu_stage()
        signal.set_cpu_stage()

    assert compile_for_gpus(launch_all) == {"wait_for_layer", "hand_back_layer"}
