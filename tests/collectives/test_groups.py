import random

import pytest
import torch

import workbench as wb


def ranks_as_data(world, count=1):
    return [torch.full((count,), rank, device=d) for rank, d in enumerate(world.devices)]


def test_each_mode_has_its_ranks(backend):
    with wb.World(16, backend=backend) as world:
        mesh = world.mesh(pp=2, dp=2, tp=4, ffn_tp=2)
        members_with_rank_13 = {
            "tp": [12, 13, 14, 15],
            "dp": [9, 13],
            "dp_tp": list(range(8, 16)),
            "ffn_tp": [12, 13],
            "ep": list(range(8, 16)),
            "eplb": list(range(8, 16)),
            "pp": [5, 13],
        }
        for name, members in members_with_rank_13.items():
            group = getattr(mesh, name)
            assert wb.all_gather(group, ranks_as_data(world))[13].tolist() == members
            assert (group.size, group.local_ranks[13]) == (len(members), members.index(13))
            assert wb.broadcast(group, ranks_as_data(world), root=1)[13] == members[1]
        assert mesh.ep is mesh.ep and mesh.ep.header is not mesh.eplb.header


@pytest.mark.parametrize(
    "axes", [{"dp": 3}, {"dp": 2, "tp": 2}, {"tp": 8, "ffn_tp": 3}, {"ep": 0}, {"eplb": 8}]
)
def test_a_mesh_that_does_not_fit_is_refused(axes):
    with wb.World(8, backend="cpu") as world, pytest.raises(wb.InvalidArgument):
        world.mesh(**axes)


def interleaved(world, calls, async_op=False):
    """Random collectives on a world and on its TP and DP groups, with what each should give."""
    choices, mesh = random.Random(0), world.mesh(dp=2)
    results, expected = [], []
    for call in range(calls):
        group = choices.choice([world, world, mesh.tp, mesh.dp])
        count, size = choices.choice([0, 1, 5, 2100]) * group.size, group.size
        dtype = choices.choice([torch.int32, torch.float32])
        x = [
            (torch.arange(count, device=d) % 50 + r * 3 + call).to(dtype)
            for r, d in enumerate(world.devices)
        ]
        kind = choices.choice(
            ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
        )
        right = []
        for rank, own in enumerate(group.local_ranks):
            team = [x[rank + (peer - own) * group.stride] for peer in range(size)]
            right.append(
                {
                    "all_reduce": sum(team),
                    "all_gather": torch.cat(team),
                    "reduce_scatter": sum(team).tensor_split(size)[own],
                    "all_to_all": torch.cat([each.tensor_split(size)[own] for each in team]),
                    "broadcast": team[0].clone(),
                }[kind]
            )
        results.append(getattr(wb, kind)(group, x, async_op=async_op))
        expected.append(right)
    return [each.wait() for each in results] if async_op else results, expected


@pytest.mark.parametrize("async_op", [False, True])
def test_collectives_interleave_on_one_group_and_on_several(backend, async_op):
    with wb.World(6, backend=backend) as world:
        with world.deferred():
            results, expected = interleaved(world, 80, async_op)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_interleaved_collectives_pass_the_check():
    expected = []

    def calls(world):
        results, expected[:] = interleaved(world, 30)
        return results

    wb.check(calls, oracle=lambda: expected, ranks=6, schedules=3).require()


@pytest.mark.gpu
def test_an_overlapped_call_leaves_the_current_stream_free_and_replays_in_a_graph():
    with wb.World(2) as world:
        x = [torch.ones(1 << 20, device=device) for device in world.devices]
        wb.all_reduce(world, x, async_op=True).wait()
        with world.delay(1, 1.0):
            handle = wb.all_reduce(world, x, async_op=True)
        torch.cuda.current_stream().synchronize()
        assert not world.side_streams[0].query()
        assert (handle.wait()[0] == 2).all()

        world.reserve(x[0].nbytes)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            shares = wb.reduce_scatter(world, x, async_op=True).wait()
            wb.all_gather(world, shares, out=x)
        for _ in range(3):
            graph.replay()
        assert (x[1] == 8).all()
