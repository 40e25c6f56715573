"""The GPU backend's quick way to repeat a launch, with a stand-in for the driver."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from workbench.bench.launches import recording

pytest.importorskip("cupy", reason="the GPU backend needs cupy")
from workbench.runtime.cuda import backend as cuda
from workbench.runtime.cuda import driver


@pytest.fixture
def gpu(monkeypatch):
    """A world of CPU tensors whose launches go through `CudaBackend`, and are noted."""
    state = SimpleNamespace(device=0, stream=7, capturing=False, status=0, log=[])

    def quick(config, function, pointers, extra):
        seen = driver.driver.CUlaunchConfig(_ptr=ctypes.addressof(config._obj))
        assert (seen.gridDimZ, seen.numAttrs, function.value) == (2, 1, 99)
        pdl = driver.driver.CUlaunchAttribute(_ptr=config._obj.attributes)
        assert pdl.value.programmaticStreamSerializationAllowed == 1
        state.log.append(("quick", int(seen.hStream)))
        return state.status

    def launcher(variant, device, blocks, hosted, timeline):
        return driver.Launcher(None, variant, device, (blocks, hosted), hopper=True)

    for owner, name, value in (
        (driver, "_launch_kernel", lambda: quick),
        (driver, "_function", lambda *_: (driver.driver.CUfunction(99), None)),
        (driver, "order_after", lambda *streams: state.log.append(("order", *streams))),
        (driver.Launcher, "_attribute", lambda *_: 1 << 16),
        (driver.Launcher, "launch", lambda _, stream, packed: state.log.append(("full", stream))),
        (torch._C, "_cuda_getDevice", lambda: state.device),
        (torch._C, "_cuda_getCurrentRawStream", lambda device: state.stream),
        (torch.cuda, "current_device", lambda: state.device),
        (torch.cuda, "set_device", lambda device: None),
        (torch.cuda, "device", lambda device: torch.no_grad()),
    ):
        monkeypatch.setattr(owner, name, value, raising=False)
    with wb.World(2, backend="cpu") as world:
        state.backend = made = cuda.CudaBackend.__new__(cuda.CudaBackend)
        vars(made).update(_forked=False, _gpus={0: None}, _indexes=[0, 0], _world_size=2)
        vars(made).update(_launcher=launcher, _ranks_per_gpu=2)
        vars(world.backend).update(submit=made.submit, relauncher=made.relauncher)
        world.backend.is_capturing = lambda: state.capturing
        world.backend.budget = lambda sharers: cuda.Budget(4, 64, cluster=1)
        x, out = ([torch.ones(4, 64, dtype=torch.bfloat16) for _ in range(2)] for _ in range(2))

        def call(out=out):
            state.log.clear()
            wb.all_reduce(world, x, out=out)
            return state.log[:]

        assert [call()[0][0] for _ in range(4)] == ["full", "full", "full", "quick"]
        state.world, state.call, state.x = world, call, x
        yield state


def test_another_stream_waits_for_the_last(gpu):
    gpu.stream = 8
    assert gpu.call() == [("order", 8, 7), ("order", 8, 7), ("full", 8)]
    assert gpu.call() == [("quick", 8)]
    gpu.stream = 9
    gpu.call(out=gpu.x)
    gpu.stream = 8
    assert gpu.call()[0] == ("order", 8, 9)


def test_what_changes_a_launch_takes_the_full_way(gpu):
    gpu.device = 1
    assert gpu.call() == [("full", 7)]
    gpu.device = 0
    with gpu.world.delay(1, 0.1):
        assert gpu.call() == [("full", 7)]
    with recording(gpu.world) as calls:
        assert gpu.call() == [("full", 7)]
    assert len(calls) == 1
    gpu.world.reserve(1 << 16)
    assert gpu.call() + gpu.call() == [("full", 7), ("quick", 7)]
    streams = [SimpleNamespace(cuda_stream=7)] * 2
    vars(gpu.backend).update(_forked=True, _rank_streams=streams, _left_room={})
    gpu.backend.resident_blocks = lambda *_: 64
    assert gpu.call() == [("full", 7)] * 2


def test_a_captured_workspace_is_kept(gpu):
    gpu.capturing = True
    assert gpu.call() == [("quick", 7)]
    gpu.capturing = False
    gpu.world.reserve(1 << 16)
    assert len(list(gpu.world.windows())) == 4  # the header, staging, and both sentinels


def test_the_drivers_error_is_raised(gpu):
    gpu.status = 1
    with pytest.raises(wb.InternalError, match="INVALID_VALUE"):
        gpu.call()
