"""The benchmark kernels under every switch. The oracle is the payload itself."""

from itertools import product

import pytest
import torch

import workbench as wb
from workbench.onesided import benchmarks
from workbench.onesided.benchmarks import Setup
from workbench.onesided.transport import MEMORIES, SHARINGS

SWITCHES = list(product(SHARINGS, (False, True), MEMORIES, MEMORIES))
pytestmark = pytest.mark.parametrize("transport", ["direct", "proxy"])


def payloads(world, nbytes):
    generator = torch.Generator().manual_seed(nbytes)
    draw = [torch.randint(1, 256, (nbytes,), generator=generator) for _ in world.devices]
    return [each.byte().to(device) for each, device in zip(draw, world.devices, strict=True)]


def flood(world, setup, producers, burst, nbytes=12):
    x = payloads(world, nbytes * producers * burst)
    grid = benchmarks.message_grid(world, nbytes, producers, burst)
    out = benchmarks.flood(world, x, grid=grid, setup=setup, rounds=2)
    world.synchronize()
    assert all(torch.equal(out[rank], x[rank - 1]) for rank in range(world.size)), setup


@pytest.mark.parametrize("sharing", SHARINGS)
def test_all_24_combinations_deliver(backend, transport, sharing):
    with wb.World(2, backend=backend) as world:
        for switches in (each for each in SWITCHES if each[0] == sharing):
            # The emulator takes half a second for the largest, so there each path has it once.
            largest = backend == "cuda" or switches[:2] == ("cta", False)
            for nbytes in (4, 1001, 65536, 4 << 20)[: 3 + largest]:
                x = payloads(world, nbytes)
                setup, rounds = Setup(transport, *switches), 1 if nbytes > 65536 else 3
                out = benchmarks.ping(world, x, verb="put", setup=setup, rounds=rounds)
                world.synchronize()
                assert torch.equal(out[1], x[0]) and not out[0].any(), (setup, nbytes)


@pytest.mark.parametrize("sharing", SHARINGS)
def test_many_producers_deliver_through_a_ring_that_wraps_and_fills(backend, transport, sharing):
    producers = 512 if backend == "cuda" else 128
    with wb.World(2, backend=backend) as world:
        for _, skip, source, destination in (each for each in SWITCHES if each[0] == sharing):
            setup = Setup(transport, sharing, skip, source, destination, None if skip else 2)
            flood(world, setup, producers, burst=3)


@pytest.mark.parametrize("sharing", SHARINGS)
def test_the_same_load_overruns_without_the_credit_check(backend, transport, sharing):
    with wb.World(2, backend=backend, timeout=2) as world:
        careless = Setup(transport, sharing, True, entries=2)
        if transport == "direct":  # it has no ring
            flood(world, careless, 128, burst=8)
            return
        with pytest.raises(wb.ResourceExhausted, match="overran its ring of 2 descriptors"):
            flood(world, careless, 128, burst=8)
        world.reset()
        flood(world, Setup(transport, sharing, False, entries=2), 128, burst=1)


@pytest.mark.parametrize(
    "name", ["get_latency", "signal_latency", "ping_pong", "put_bandwidth", "message_rate"]
)
def test_the_other_experiments_deliver(backend, transport, name):
    few = {"producers": 6} if name == "message_rate" else {}
    both = {"source": MEMORIES, "destination": MEMORIES}
    table = wb.sweep(
        name,
        backend=backend,
        ranks=3,
        nbytes=[4, 40_001 if not few else 33],
        transport=transport,
        iterations=3,
        samples=1,
        progress=False,
        **both | few,
    )
    assert len(table) == 8 and table.correct.all(), table.note.tolist()
    assert table.latency_us.notna().all() == (backend == "cuda")


@pytest.mark.gpu
def test_a_captured_call_replays(transport):
    with wb.World(2, backend="cuda") as world:
        x, setup = payloads(world, 5000), Setup(transport, "gpu")
        out = benchmarks.ping(world, x, verb="ping_pong", setup=setup, rounds=3)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            benchmarks.ping(world, x, verb="ping_pong", setup=setup, rounds=3, out=out)
        for value in range(4):
            x[0].fill_(value)
            graph.replay()
            world.synchronize()
            assert torch.equal(out[1], x[0]) and torch.equal(out[0], x[1])
