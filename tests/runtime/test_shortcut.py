"""The GPU backend's quick way to repeat a launch, with a stand-in for the driver."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from workbench.runtime.launch.plan import recording

pytest.importorskip("cupy", reason="the GPU backend needs cupy")
from workbench.runtime.cuda import backend as cuda
from workbench.runtime.cuda import driver


@pytest.fixture
def gpu(monkeypatch):
    """A world of CPU tensors whose launches go through `CudaBackend`, and are noted."""
    state = SimpleNamespace(device=0, stream=7, capturing=False, status=0, log=[])

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
    def quick(config, function, pointers, extra):
        seen = driver.driver.CUlaunchConfig(_ptr=config)
        pdl = driver.driver.CUlaunchAttribute(
            _ptr=driver._LaunchConfig.from_address(config).attributes
        )
        early = pdl.value.programmaticStreamSerializationAllowed
        packed = ctypes.string_at(ctypes.c_void_p.from_address(pointers).value, len(state.packed))
        right = (seen.gridDimZ, seen.numAttrs, early, function, extra, packed) == (
            2,
            1,
            1,
            99,
            None,
            state.packed,
        )
        state.log.append(("quick" if right else "wrong", int(seen.hStream)))
        return state.status

    def full(launcher, stream, packed):
        state.log.append(("full", stream))
        state.packed = packed

    def launcher(variant, device, blocks, hosted, timeline, owner):
        shape = cuda.Shape((blocks, 1, hosted), (variant.threads, 1, 1), pdl=True)
        return driver.Launcher(driver.driver.CUfunction(99), "", shape)

    for owner, name, value in (
        (driver, "_launch_kernel", lambda: ctypes.cast(quick, ctypes.c_void_p).value),
        (driver, "order_after", lambda *streams: state.log.append(("order", *streams))),
        (driver, "capture_of", lambda stream: state.capturing),
        (driver.Launcher, "_attribute", lambda *_: 1 << 16),
        (driver.Launcher, "launch", full),
        (torch._C, "_cuda_getDevice", lambda: state.device),
        (torch._C, "_cuda_getCurrentRawStream", lambda device: state.stream),
        (torch._C, "_cuda_isCurrentStreamCapturing", lambda: state.capturing),
        (torch.cuda, "current_device", lambda: state.device),
        (torch.cuda, "set_device", lambda device: None),
        (torch.cuda, "device", lambda device: torch.no_grad()),
    ):
        monkeypatch.setattr(owner, name, value, raising=False)
    with wb.World(2, backend="cpu") as world:
        state.backend = made = cuda.CudaBackend.__new__(cuda.CudaBackend)
        vars(made).update(_forked=False, _gpus={0: None}, _indexes=[0, 0], _world_size=2)
        vars(made).update(_launcher=launcher, _ranks_per_gpu=2)
        vars(world.backend).update(submit=made.submit, shortcut=made.shortcut, _forked=False)
        world.backend.is_capturing = lambda: state.capturing
        world.backend.budget = lambda sharers: cuda.Budget(4, 64, cluster=1)
        x, out = ([torch.ones(4, 64, dtype=torch.bfloat16) for _ in range(2)] for _ in range(2))

        def call(out=out):
            state.log.clear()
            assert list(map(id, wb.all_reduce(world, x, out=out))) == list(map(id, out))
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
    assert [gpu.call()[0][0] for _ in range(4)] == ["full", "full", "full", "quick"]
    streams = [SimpleNamespace(cuda_stream=7)] * 2
    vars(gpu.backend).update(_forked=True, _rank_streams=streams, _triggers={})
    gpu.world.backend._forked = True
    gpu.backend.resident_blocks = lambda *_: 64
    assert gpu.call() == [("full", 7)] * 2


def test_a_captured_workspace_is_kept(gpu):
    gpu.capturing = True
    assert gpu.call() == [("full", 7)]
    gpu.capturing = False
    gpu.world.reserve(1 << 16)
    assert len(list(gpu.world.windows())) == 4  # the header, staging, and both sentinels


def test_a_launch_that_the_driver_refuses_goes_the_full_way(gpu):
    gpu.status = 1
    assert gpu.call() == [("quick", 7), ("full", 7)]


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.duplicate(),
        lambda world: world.reset(),
        lambda world: world.empty(4),
        lambda world: world.release_workspace("sentinel"),
        lambda world: setattr(world, "timeout", 3.0),
        lambda world: setattr(world, "recording", SimpleNamespace(marks_for=lambda *_: None)),
    ],
)
def test_a_change_in_the_world_ends_a_shortcut(gpu, change):
    gpu.backend.resident_blocks = lambda *_: 64
    change(gpu.world)
    assert gpu.call() == [("full", 7)]


def test_a_failed_or_closed_world_launches_nothing(gpu):
    world = gpu.world
    world.failures.error = lambda more: wb.CollectiveTimeout("a kernel's record")
    world.failures.flag[0] = 1
    with pytest.raises(wb.CollectiveTimeout):
        gpu.call()
    world.failures.flag[0], world.backend.fault = 0, wb.KernelFault("a fault")
    with pytest.raises(wb.KernelFault):
        gpu.call()
    world.backend.fault = None
    assert not gpu.log and gpu.call() == [("quick", 7)]
    world.close()
    with pytest.raises(wb.InvalidArgument, match="closed"):
        gpu.call()


def test_a_shortcut_gives_a_named_result_and_leaks_no_reference(gpu):
    x, out = gpu.x, [own.clone() for own in gpu.x]
    weight, counts = x[0][0].clone(), []
    for _ in range(6):
        gpu.log.clear()
        result = wb.all_reduce_rmsnorm(gpu.world, x, weight, out=out, residual_out=x)
        counts.append([sys.getrefcount(each) for each in (weight, out[0], result, result.normed)])
    assert gpu.log == [("quick", 7)] and counts[-1] == counts[1]
    assert result.normed[1] is out[1] and result.new_residual[0] is x[0]


def test_a_shortcut_counts_its_writes_and_refuses_a_negative_view(gpu):
    out = [own.clone() for own in gpu.x]
    for _ in range(3):
        gpu.call(out)
    before = [own._version for own in (*gpu.x, *out)]
    assert gpu.call(out) == [("quick", 7)]
    after = [own._version for own in (*gpu.x, *out)]
    assert [new - old for new, old in zip(after, before, strict=True)] == [0, 0, 1, 1]
    with pytest.raises(wb.InvalidArgument, match="negative bit"):
        gpu.call([out[0], torch._neg_view(out[1])])
    assert not gpu.log
