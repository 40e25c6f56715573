"""A repeated call skips its checks, so each of these changes one thing that a check looks at."""

import gc
import weakref

import pytest
import torch

import workbench as wb
from workbench.runtime import shortcut, tensors


@pytest.fixture
def world(backend):
    with wb.World(2, backend=backend, timeout=0.5) as made:
        yield made


@pytest.fixture
def checks(monkeypatch):
    """Grows whenever a call is checked in full."""
    made, per_rank = [], tensors.per_rank
    monkeypatch.setattr(tensors, "per_rank", lambda *a, **k: made.append(1) or per_rank(*a, **k))
    return made


def ones(world, *shape):
    return [torch.ones(shape or (4, 64), dtype=torch.bfloat16, device=d) for d in world.devices]


def remembered(world):
    x, out = ones(world), ones(world)
    for _ in range(4):
        wb.all_reduce(world, x, out=out)
    return x, out


def test_a_repeat_is_not_checked_again_and_sees_new_data(world, checks):
    x, out, residual, weight = ones(world), ones(world), ones(world), ones(world, 64)[0]
    for step in range(1, 5):
        checks.clear()
        x[0].fill_(step)
        residual[0].fill_(1), residual[1].fill_(1)
        result = wb.all_reduce_rmsnorm(
            world, x, weight, residual=residual, out=out, residual_out=residual
        )
        assert bool(checks) == (step < 3)
        assert result.normed[1] is out[1] and result.new_residual[0] is residual[0]
        assert all(each.eq(step + 2).all() for each in result.new_residual)


def test_other_tensors_at_the_same_address(world):
    x, out = remembered(world)
    for changed, message in (
        (out[1].view(8, 32), "has shape"),
        (out[1].view(torch.float16), "has dtype"),
        (out[1].view(64, 4).t(), "not contiguous"),
    ):
        with pytest.raises(wb.InvalidArgument, match=message):
            wb.all_reduce(world, x, out=[out[0], changed])
    aliases = [each.view(4, 64) for each in out]
    assert wb.all_reduce(world, x, out=aliases)[0] is aliases[0]


def test_a_tensor_that_changes_in_place(world):
    x, out = remembered(world)
    x[1].data = torch.full_like(x[1], 5)
    assert wb.all_reduce(world, x, out=out)[0].eq(6).all()
    for _ in range(3):
        wb.all_reduce(world, x, out=x)
    with pytest.raises(wb.InvalidArgument, match="not contiguous"):
        wb.all_reduce(world, [x[0], x[1].view(64, 4).t()], out=x)
    x[1].unsqueeze_(0)
    with pytest.raises(wb.InvalidArgument, match="has shape"):
        wb.all_reduce(world, x, out=x)


def test_other_values(world):
    x = ones(world)
    for _ in range(3):
        wb.broadcast(world, x, root=1)
    with pytest.raises(wb.InvalidArgument, match="root must be"):
        wb.broadcast(world, x, root=True)
    x[0].fill_(7)
    assert wb.broadcast(world, x, root=0)[1].eq(7).all()


def test_splits_in_tensors_are_read_every_time(world):
    x, out, splits = ones(world), ones(world), [torch.tensor([2, 2]) for _ in range(2)]
    for _ in range(3):
        wb.all_to_all(world, x, input_splits=splits, out=out)
    splits[0][0] = 3
    with pytest.raises(wb.InvalidArgument, match="comes to 5 rows"):
        wb.all_to_all(world, x, input_splits=splits, out=out)


def test_lists_of_tuples_and_of_junk(world):
    x, out = ones(world), ones(world, 8, 64)
    for _ in range(3):
        got = wb.all_gather(world, [(each,) for each in x], out=[(each,) for each in out])
        assert got[1][0] is out[1]
    for junk in ([], [1, 2], [None, None], [x[0], "x"], [x, x], [each.to_sparse() for each in x]):
        with pytest.raises(wb.InvalidArgument):
            wb.all_reduce(world, junk)


def test_results_that_were_allocated_are_allocated_again(world):
    x = ones(world)
    results = [wb.all_reduce(world, x)[0] for _ in range(4)]
    assert len({each.data_ptr() for each in results}) == 4


def test_the_state_of_the_world_still_counts(world):
    x, out = remembered(world)
    with pytest.raises(wb.CollectiveTimeout), world.withhold(1):
        wb.all_reduce(world, x, out=out)
        world.synchronize()
    with pytest.raises(wb.CollectiveTimeout):
        wb.all_reduce(world, x, out=out)
    world.reset()
    x, out = remembered(group := world.duplicate())
    group.close()
    with pytest.raises(wb.InvalidArgument, match="closed"):
        wb.all_reduce(group, x, out=out)


def test_it_keeps_nothing_alive_and_follows_a_workspace_that_grows(world):
    x, out = remembered(world)
    old = weakref.ref(world.workspace("sentinel", 1))
    world.reserve(1 << 16)
    x[0].fill_(2)
    assert old() is None and wb.all_reduce(world, x, out=out)[1].eq(3).all()
    gone = weakref.ref(x[0])
    del x
    gc.collect(0)
    assert gone() is None


def test_a_fingerprint_tells_arguments_apart(world):
    a, b = torch.ones(4, 4), torch.ones(4, 4)
    cycle = []
    cycle.append(cycle)

    def of(*arguments, **options):
        found = shortcut.fingerprint(wb.all_reduce, (world, *arguments), options)
        return found and found[0]

    firsts = a, b, a.t(), a[1:], a[:3], a.view(torch.int32), a[None], [a], (a,), [[a]], [], None
    prints = [
        of(each, b) for each in (*firsts, 1, 2, 1.0, 1.5, True, "out", "out_", [1], b.view(4, 4))
    ]
    prints += [of(a, out=b), of(a, x=b), of(a, "out", b), of([a, b]), of([a], [b]), of([a, b.t()])]
    prints += [of(a, a), of(a, a.view(4, 4))]
    assert all(prints) and len(set(prints)) == len(prints)
    assert of([a, b], eps=0.5) == of([a.view(4, 4), b.view(4, 4)], eps=0.5)
    for other in (
        object(),
        {},
        cycle,
        2**64,
        "x" * 9000,
        a.to_sparse(),
        a.to("meta"),
        [0] * 5000,
        [*a.repeat(500, 1)],
    ):
        assert of(other) is None


def test_without_a_compiler_every_call_is_checked(world, checks, monkeypatch):
    remembered(world)
    for name in ("fingerprint", "take"):
        monkeypatch.setattr(shortcut, name, shortcut._nothing)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        shortcut.load.__wrapped__(frozenset())
    x, out = remembered(world)
    checks.clear()
    assert wb.all_reduce(world, x, out=out)[0].eq(2).all() and checks


@pytest.mark.gpu
def test_a_repeat_can_be_captured_and_given_a_stream_for_each_rank():
    with wb.World(2, backend="cuda") as world:
        x, out = remembered(world)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            wb.all_reduce(world, x, out=out)
        captured = weakref.ref(world.workspace("sentinel", 1))
        world.reserve(1 << 20)
        x[0].fill_(2)
        graph.replay()
        assert captured() is not None and out[1].eq(3).all()
        x[0].fill_(4)
        with world.rank_streams():
            wb.all_reduce(world, x, out=out)
        assert out[1].eq(5).all()


@pytest.mark.gpu
def test_repeats_on_two_streams_stay_in_order():
    with wb.World(2, backend="cuda") as world:
        x = [torch.ones(64, 1024, device=device) for device in world.devices]
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        world.synchronize()
        for step in range(40):
            with torch.cuda.stream(streams[step // 5 % 2]):
                wb.all_reduce(world, x, out=x)
        world.synchronize()
        assert x[1].eq(2.0**40).all()
