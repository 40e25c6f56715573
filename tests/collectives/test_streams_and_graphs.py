import random

import pytest
import torch

import workbench as wb

pytestmark = pytest.mark.gpu

# Both start early under PDL; the first writes its output as late as it can.
SLOW_FILL = """
__global__ void slow_fill(float* x, float value, int count) {
  for (auto since = wb::nanoseconds(); wb::nanoseconds() - since < 20000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = value;
}"""
ACCUMULATE = """
__global__ void accumulate(const float* y, float* total, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) total[i] += y[i];
}"""


def filled(world, count, value=0.0):
    return [torch.full((count,), value, device=device) for device in world.devices]


def captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@pytest.mark.parametrize("by_graph", [False, True])
def test_100_000_calls_of_random_sizes_and_algorithms(by_graph):
    """Each call's inputs differ from the last ones in its buffer, and every result is compared."""
    choices = random.Random(by_graph)
    with wb.World(4) as world:
        cases = []
        for _ in range(50):
            tokens = choices.choice([0, 1, 2, 3, 5, 16, 37, 130])
            shape = tokens, choices.choice([8, 264, 2880, 7168])
            x = torch.randn(4, *shape, device="cuda").bfloat16()
            x.view(-1)[::997], x.view(-1)[1::1499] = torch.inf, torch.nan
            residual, f = torch.randn(shape, device="cuda").bfloat16(), x.float()
            expected = (f[0] + f[1] + f[2] + f[3]).bfloat16()
            fused = choices.random() < 0.5
            expected = (expected + residual if fused else expected).nan_to_num(12345.0)
            out = torch.empty_like(x)
            cases.append(
                (
                    list(x),
                    [residual] * 4,
                    residual.new_ones(shape[1]),
                    fused,
                    out,
                    list(out),
                    expected,
                )
            )
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")

        def run(calls):
            for _ in range(calls // 10):
                batch = choices.sample(cases, 10)
                for x, residual, weight, fused, _, out, _ in batch:  # back to back, under PDL
                    algorithm = choices.choice(["oneshot", "twoshot", "auto"])
                    if fused:
                        wb.all_reduce_rmsnorm(
                            world,
                            x,
                            weight,
                            residual=residual,
                            residual_out=out,
                            algorithm=algorithm,
                        )
                    else:
                        wb.all_reduce(world, x, out=out, algorithm=algorithm)
                for *_, out, _, expected in batch:
                    wrong.add_((out.nan_to_num_(12345.0) != expected).sum())
                    out.zero_()

        if by_graph:
            world.reserve(130 * 7168 * 2)
            graphs = [captured(lambda: run(250)) for _ in range(4)]
            for _ in range(400):
                choices.choice(graphs).replay()
        else:
            run(100_000)
        world.synchronize()
        assert wrong.item() == 0
        assert world.header.local[0].view(torch.int64)[0] >> 20 >= 100_000


def test_calls_from_two_streams_are_ordered():
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with wb.World(2) as world:
        x = filled(world, 50_000, 1.0)
        torch.cuda.synchronize()
        for call in range(40):
            with torch.cuda.stream(streams[call % 2]):
                torch.cuda._sleep(200_000 * (call % 3))
                wb.all_reduce(world, x, out=x)
        world.synchronize()
        assert all((each == 2.0**40).all() for each in x)


def test_a_call_may_follow_one_on_a_stream_that_is_also_a_ranks():
    """torch deals out its 32 streams in turn, so that happens by itself."""
    with wb.World(2, timeout=2) as world:
        x = filled(world, 64, 1.0)
        torch.cuda.synchronize()
        with world.rank_streams():
            first = world.backend.stream_of(0)
        with torch.cuda.stream(first):
            wb.all_reduce(world, x, out=x)
        with world.rank_streams():
            wb.all_reduce(world, x, out=x)
        world.synchronize()
        assert all((each == 4).all() for each in x)


def test_two_graphs_and_eager_calls_share_a_world_that_grows():
    with wb.World(4) as world:
        small, large = filled(world, 100, 1.0), filled(world, 300_000, 1.0)
        first = captured(lambda: wb.all_reduce(world, small, out=small))
        second = captured(lambda: wb.all_reduce(world, large, out=large))
        for _ in range(5):
            first.replay()
            assert (wb.all_reduce(world, filled(world, 3_000_000, 1.0))[3] == 4).all()
            second.replay()
        assert (small[1] == 4.0**6).all() and (large[2] == 4.0**6).all()


def test_graphs_that_overlap_on_one_group_are_refused():
    with wb.World(2, timeout=0.5) as world:
        x = filled(world, 64, 1.0)
        with world.delay(1, 0.1):
            graphs = [captured(lambda: wb.all_reduce(world, x, out=x)) for _ in range(2)]
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        with pytest.raises(wb.InvalidArgument, match="ran at once"):
            world.synchronize()


def test_duplicates_run_at_the_same_time():
    with wb.World(8) as world:
        groups = [world, world.duplicate(), world.duplicate()]
        data = [filled(world, 2_000_000, 1.0) for _ in groups]
        streams = [torch.cuda.Stream() for _ in groups]
        torch.cuda.synchronize()
        for _ in range(20):
            for group, x, stream in zip(groups, data, streams, strict=True):
                with torch.cuda.stream(stream):
                    wb.all_reduce(group, x, out=x)
        world.synchronize()
        assert all((each == 8.0**20).all() for x in data for each in x)


@pytest.mark.parametrize("algorithm", ["oneshot", "twoshot"])
def test_a_pdl_producer_and_consumer_around_the_call(algorithm):
    fill, accumulate = wb.Kernel(SLOW_FILL), wb.Kernel(ACCUMULATE)
    with wb.World(4) as world:
        x, y, total = (filled(world, 4096) for _ in range(3))

        def steps():
            for value in range(1, 11):
                fill(world, x, value, 4096)
                wb.all_reduce(world, x, out=y, algorithm=algorithm)
                accumulate(world, y, total, 4096)

        captured(steps).replay()
        assert all((each == 2 * 4 * 55).all() for each in total)


def test_a_stream_for_each_rank():
    with wb.World(4) as world:
        x = filled(world, 70_000, 1.0)
        wb.all_reduce(world, x, out=x)
        with world.rank_streams():
            for _ in range(9):
                wb.all_reduce(world, x, out=x)
        assert all((each == 4.0**10).all() for each in x)


def test_the_workspace_cannot_grow_in_a_capture_and_out_allocates_nothing():
    with wb.World(2) as world:
        x = filled(world, 1000, 1.0)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x[0].mul_(1)
            with pytest.raises(wb.ResourceExhausted, match="reserve"):
                wb.all_reduce(world, x, out=x)
        world.reserve(4000)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        wb.all_reduce(world, x, out=x)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_cupy_arrays_are_used_without_a_copy():
    import cupy

    with wb.World(2) as world:
        arrays = [cupy.full(9, 2, cupy.float32) for _ in range(2)]
        wb.all_reduce(world, arrays, out=arrays)
        assert arrays[1].tolist() == [4.0] * 9
