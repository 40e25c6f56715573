import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.runtime.launch.plan import recording

KEY = 0x7FA57FA4  # kernels/protocols/escape.cuh
AWKWARD = torch.tensor([0, 1, -1, -(2**31), KEY, KEY + 1, KEY + 2, KEY - 1], dtype=torch.int32)


def bits(shape, dtype, device, seed):
    """Any bit pattern, with many of those that a protocol might take for a flag."""
    generator = torch.Generator(device).manual_seed(seed)
    draw = partial(torch.randint, size=(math.prod(shape) * dtype.itemsize // 4,), device=device)
    words = draw(-(2**31), 2**31, generator=generator).int()
    picks = draw(0, 5 * len(AWKWARD), generator=generator)
    words = words.where(picks >= len(AWKWARD), AWKWARD.to(device)[picks % len(AWKWARD)])
    return words.view(dtype).view(shape) if len(words) else words.new_empty(shape, dtype=dtype)


def fields(world, entries, dim=16, width=2, pad=0, dtype=torch.bfloat16, seed=0):
    def field(size, padding, dtype, first):
        shape = entries, world.size, size + padding
        return [bits(shape, dtype, d, first + r)[..., :size] for r, d in enumerate(world.devices)]

    return field(dim, 8 * pad, dtype, 1000 * seed), field(
        width, pad, torch.float32, 1000 * seed + 99
    )


def assert_exchanged(sent, got, axis=1):
    for before, after in zip(sent, got, strict=True):
        as_integers = torch.int32 if before[0].element_size() == 4 else torch.int16
        for rank, own in enumerate(after):
            wanted = torch.stack(
                [each.view(as_integers).select(axis, rank) for each in before], axis
            )
            assert torch.equal(own.view(as_integers), wanted)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 16])
def test_bits_arrive_as_the_entry_count_changes(backend, ranks):
    largest = 65_536 if backend == "cuda" or ranks == 2 else 700 // ranks
    with wb.World(ranks, backend=backend) as world:
        calls = []
        with world.deferred():
            for seed, entries in enumerate([5, 0, 1, largest, 33, 1]):
                sent = fields(world, entries, dim=8 if backend == "cpu" else 128, seed=seed)
                calls.append((sent, wb.helix_all_to_all(world, *sent)))
        for sent, got in calls:
            assert_exchanged(sent, got)


@settings(max_examples=12)
@given(
    ranks=st.sampled_from([2, 5]),
    entries=st.integers(0, 150),
    shape=st.sampled_from([(8, 2), (72, 6), (512, 4)]),
    pads=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_padded_rows_on_both_sides(backend, ranks, entries, shape, pads, dtype):
    with wb.World(ranks, backend=backend) as world:
        sent = fields(world, entries, *shape, pads[0], dtype)
        out = fields(world, entries, *shape, pads[1], dtype, seed=1)
        padding = [own._base.view(torch.uint8).clone() for own in out[0] if entries]
        assert_exchanged(sent, wb.helix_all_to_all(world, *sent, out=out))
        for own, before in zip(out[0], padding, strict=False):
            rows = partial(torch.Tensor.view, size=(entries * ranks, -1))
            after = own._base.view(torch.uint8)
            assert torch.equal(rows(after)[:, 2 * shape[0] :], rows(before)[:, 2 * shape[0] :])


@pytest.mark.parametrize("ranks", [2, 8])
def test_every_channel_count(backend, ranks):
    with wb.World(ranks, backend=backend) as world:
        sent = fields(world, 3000 if backend == "cuda" else 800 // ranks, dim=128 // ranks)
        most = wb.helix.max_channels(world)
        for channels in range(most + 1):
            assert_exchanged(sent, wb.helix_all_to_all(world, *sent, channels=channels))
        with pytest.raises(wb.InvalidArgument, match=f"channels .* from 0 to {most}"):
            wb.helix_all_to_all(world, *sent, channels=most + 1)


@pytest.mark.parametrize(("axis", "in_steps"), [(0, False), (1, False), (2, False), (1, True)])
def test_the_rank_axis_may_be_anywhere(backend, axis, in_steps):
    with wb.World(4, backend=backend) as world:
        rows, dim = ([1024 if backend == "cuda" else 4, 8], 128) if in_steps else ([3, 5], 24)
        rows.insert(axis, 4)
        o = [torch.randn(*rows, dim, device=d).half() for d in world.devices]
        lse = [torch.randn(rows, device=d) for d in world.devices]
        got = wb.helix_all_to_all(world, o, lse, rank_dim=axis)
        assert_exchanged((o, lse), got, axis)
        fused = wb.helix_reduce(world, o, lse, stats_kind="lse", rank_dim=axis)
        for own, parts, logs in zip(fused, *got, strict=True):
            exact = (parts.double() * logs.double().softmax(axis)[..., None]).sum(axis)
            torch.testing.assert_close(own, exact.half())


@pytest.mark.parametrize(("ranks", "pad"), [(2, 0), (3, 8)])
def test_peers_write_straight_into_a_registered_output(backend, ranks, pad):
    with wb.World(ranks, backend=backend) as world:
        most = 20_000 if backend == "cuda" else 500
        whole = world.empty((most + 1, ranks, 128 + pad), torch.bfloat16)
        for seed, entries in enumerate([most, 3, most - 7]):
            sent = fields(world, entries, dim=128, seed=seed)
            for own in whole:
                own.fill_(7)
            out = [own[1 : entries + 1, :, :128] for own in whole]
            with recording(world) as calls:
                got = wb.helix_all_to_all(world, *sent, out=(out, None))
            assert (calls[0].registered is not None) == (entries > 3)
            assert_exchanged(sent, got)
            for own in whole:
                assert all(
                    (rest == 7).all() for rest in (own[0], own[entries + 1 :], own[..., 128:])
                )


@pytest.mark.gpu
def test_a_long_merge_that_wants_no_lse_writes_none():
    """A miscompiled null pointer made some of these calls write to a stray address."""
    with wb.World(4, backend="cuda") as world:
        o = [torch.randn(1024, 4, 8, 128, device=d).bfloat16() for d in world.devices]
        stats = [1 + torch.rand(1024, 4, 8, 2, device=d) for d in world.devices]
        first = wb.helix_merge(world, *wb.helix_all_to_all(world, o, stats, rank_dim=1), rank_dim=1)
        for _ in range(200):
            assert all(map(torch.equal, wb.helix_reduce(world, o, stats, rank_dim=1), first))


def test_both_fields_may_share_padded_rows(backend):
    with wb.World(2, backend=backend) as world:
        rows = [torch.zeros(7, 2, 48, dtype=torch.uint8, device=d) for d in world.devices]
        o = [each[..., :32].view(torch.bfloat16) for each in rows]
        stats = [each[..., 32:40].view(torch.float32) for each in rows]
        sent = fields(world, 7)
        assert_exchanged(sent, wb.helix_all_to_all(world, *sent, out=(o, stats)))
        clash = [each[..., 28:36].view(torch.float32) for each in rows]
        with pytest.raises(wb.InvalidArgument, match=r"out.stats\[.\] overlaps out.o"):
            wb.helix_all_to_all(world, *sent, out=(o, clash))


def test_groups_of_a_mesh(backend):
    with wb.World(4, backend=backend) as world:
        group = world.mesh(cp=2, tp=2).cp
        sent = fields(group, 9)
        got = wb.helix_all_to_all(group, *sent)
        for first in (0, 1):
            assert_exchanged(*([field[first::2] for field in each] for each in (sent, got)))


def sharded_attention(world, keys_of_rank, dim, dtype, requests=3, spread=3.0):
    """Partial outputs, maxima and sums for [request, owner of the head], and the exact result."""
    generator = torch.Generator().manual_seed(dim)
    draw = partial(torch.randn, dtype=torch.float64, generator=generator)
    scores = spread * draw(requests, world.size, sum(keys_of_rank))
    values = draw(requests, world.size, sum(keys_of_rank), dim)
    whole = torch.einsum("erk,erkd->erd", scores.softmax(-1), values)
    o, most, total = [], [], []
    shards = zip(scores.split(keys_of_rank, 2), values.split(keys_of_rank, 2), strict=True)
    for (own, own_values), device in zip(shards, world.devices, strict=True):
        m = torch.cat([own, torch.full((requests, world.size, 1), -math.inf)], -1).amax(-1)
        weights = (own - m[..., None]).exp()
        part = torch.einsum("erk,erkd->erd", weights, own_values) / weights.sum(-1, keepdim=True)
        o.append(part.to(device, dtype).contiguous())
        most.append(m.to(device))
        total.append(weights.sum(-1).to(device))
    return o, most, total, whole, scores.logsumexp(-1)


def statistics(kind, most, total):
    if kind == "max_sum":
        return [torch.stack(pair, -1).float() for pair in zip(most, total, strict=True)]
    base = math.log(2) if kind == "lse2" else 1
    return [((m + n.log()) / base).float() for m, n in zip(most, total, strict=True)]


@pytest.mark.parametrize(
    ("keys", "dim", "dtype", "kind", "requests"),
    [
        ([4], 8, torch.bfloat16, "max_sum", 3),
        ([5, 0], 512, torch.bfloat16, "max_sum", 3),
        ([0, 3, 1], 72, torch.float16, "lse", 3),
        ([2, 2, 0, 7], 128, torch.float16, "lse2", 3),
        ([1, 0, 3, 2, 0, 0, 9, 1], 576, torch.bfloat16, "lse", 2),
        ([0] * 9 + [1, 2, 3, 0, 4, 5, 6], 64, torch.bfloat16, "max_sum", 2),
        ([3, 1, 0, 2], 64, torch.bfloat16, "max_sum", None),
    ],
)
def test_reduce_is_attention_over_the_whole_cache(backend, keys, dim, dtype, kind, requests):
    requests = requests or (700 if backend == "cpu" else 40_000)  # several steps
    with wb.World(len(keys), backend=backend) as world:
        o, most, total, whole, lse = sharded_attention(world, keys, dim, dtype, requests)
        assert any(own.isnan().any() for own in o) == (0 in keys)
        stats, options = statistics(kind, most, total), {"stats_kind": kind, "return_lse": True}
        fused = wb.helix_reduce(world, o, stats, **options)
        unfused = wb.helix_merge(world, *wb.helix_all_to_all(world, o, stats), **options)
        # Each shard's output was rounded, and so is their merge.
        shares = [(m + n.log()).cpu().sub(lse).exp() for m, n in zip(most, total, strict=True)]
        terms = sum(
            w[..., None] * own.cpu().nan_to_num(0).abs() for w, own in zip(shares, o, strict=True)
        )
        limits = torch.finfo(dtype)
        allowed = 1.05 * limits.eps * (terms + limits.tiny)
        for rank in range(world.size):
            assert ((fused.o[rank].cpu().double() - whole[:, rank]).abs() <= allowed[:, rank]).all()
            wanted = lse[:, rank] / (math.log(2) if kind == "lse2" else 1)
            torch.testing.assert_close(fused.lse[rank].cpu(), wanted.float(), atol=1e-4, rtol=1e-5)
            assert torch.equal(fused.o[rank], unfused.o[rank])


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_no_keys_anywhere_gives_zero(backend, empty):
    with wb.World(2, backend=backend) as world:
        o = [torch.full((3, 2, 8), math.nan, device=d).bfloat16() for d in world.devices]
        lse = [torch.full((3, 2), empty, device=d) for d in world.devices]
        merged = wb.helix_reduce(world, o, lse, stats_kind="lse", return_lse=True)
        assert all((own == 0).all() for own in merged.o)
        assert all((own == -math.inf).all() for own in merged.lse)


def test_large_sums_and_outputs_do_not_overflow(backend):
    with wb.World(2, backend=backend) as world:
        o = [torch.full((1, 2, 8), 3e38, device=d).bfloat16() for d in world.devices]
        stats = [torch.tensor([[[5e4, 1e6]] * 2], device=d) for d in world.devices]
        assert torch.equal(wb.helix_reduce(world, o, stats)[0], o[0][:, 0])


@pytest.mark.gpu
def test_graphs_of_different_sizes_replay_in_any_order():
    with wb.World(8, backend="cuda") as world:
        wb.helix_all_to_all(world, *fields(world, 1, dim=128))
        captured = []
        for entries in (1, 0, 70, 9000):
            sent, graph = fields(world, entries, dim=128), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                got = wb.helix_all_to_all(world, *sent)
            captured.append((graph, sent, got))
        for seed, pick in enumerate([3, 0, 0, 2, 1, 3, 3, 2, 0]):
            graph, sent, got = captured[pick]
            for field, fresh in zip(
                sent, fields(world, len(sent[0][0]), 128, seed=seed), strict=True
            ):
                torch._foreach_copy_(field, fresh)
            graph.replay()
            assert_exchanged(sent, got)


@pytest.mark.parametrize("name", ["helix_all_to_all", "helix_reduce"])
def test_the_check_passes(name):
    wb.check(name, ranks=3, schedules=2, progress=False).require()


def test_escapes_pass_the_check():
    def calls(world):
        return [wb.helix_all_to_all(world, *fields(world, entries)) for entries in (9, 50)]

    wb.check(calls, ranks=2, schedules=2, progress=False).require()


def test_the_workspace_does_not_grow(backend):
    with wb.World(8, backend=backend) as world:
        flags = world.workspace_bytes
        for entries in (1, 65_536 if backend == "cuda" else 200):
            wb.helix_all_to_all(world, *fields(world, entries))
            wb.helix_reduce(world, *fields(world, entries))
            assert world.workspace_bytes == flags + wb.helix.workspace_bytes(world) <= 32e6


def test_a_gpu_for_each_rank_needs_no_more(monkeypatch):
    from workbench.runtime.backend.interface import Budget

    with wb.World(8, backend="cpu") as world:
        monkeypatch.setattr(world.backend, "budget", lambda _: Budget(148, 512, 8))
        assert world.workspace_bytes + wb.helix.workspace_bytes(world) <= 32e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, s: (o[..., :12], s), "partial_o has rows of 12"),
        (lambda o, s: (o[..., 4:12], s), r"partial_o\[0\] is not aligned"),
        (lambda o, s: (o[..., ::2], s), r"partial_o\[0\] has stride 2"),
        (lambda o, s: (o.new_zeros(4, 2, 20)[..., :16], s), r"partial_o\[0\] has strides"),
        (lambda o, s: (o[:, :1], s), "partial_o has shape .* the 2 ranks"),
        (lambda o, s: (o.float(), s), "partial_o has dtype"),
        (lambda o, s: (o[0, 0], s), "partial_o has shape"),
        (
            lambda o, s: (o.view(2, 2, 2, 16).transpose(0, 1), s.view(2, 2, 2, 2)),
            "partial_o.* do not flatten",
        ),
        (lambda o, s: (o, s[..., :1]), "softmax_stats has shape"),
        (lambda o, s: (o, s[:3]), "softmax_stats has shape"),
        (lambda o, s: (o, s.double()), r"softmax_stats\[0\] has dtype"),
    ],
)
def test_bad_fields_are_named(change, message):
    with wb.World(2, backend="cpu") as world:
        o, stats = map(list, zip(*map(change, *fields(world, 4)), strict=True))
        for call in (wb.helix_all_to_all, wb.helix_reduce):
            with pytest.raises(wb.InvalidArgument, match=message):
                call(world, o, stats)
        assert world.backend.calls == 0


def test_bad_options_are_refused():
    with wb.World(2, backend="cpu") as world:
        o, stats = sent = fields(world, 4)
        repeated = [own[:1].clone().expand(4, 2, 16) for own in o]
        for call, options, message in [
            (wb.helix_all_to_all, {"out": sent}, "overlaps"),
            (wb.helix_all_to_all, {"out": o}, "out must be a tuple"),
            (wb.helix_all_to_all, {"out": (repeated, None)}, "its rows overlap"),
            (wb.helix_all_to_all, {"rank_dim": -1}, "rank_dim"),
            (wb.helix_reduce, {"stats_kind": "lse"}, "for stats_kind='lse'"),
            (wb.helix_merge, {"stats_kind": "log"}, "stats_kind must be"),
        ]:
            with pytest.raises(wb.InvalidArgument, match=message):
                call(world, o, stats, **options)


def test_an_absent_rank_is_named(backend):
    with wb.World(3, backend=backend, timeout=0.3) as world:
        for call in (wb.helix_all_to_all, wb.helix_reduce):
            with pytest.raises(wb.CollectiveTimeout, match="for rank 1"), world.withhold(1):
                call(world, *fields(world, 4))
                world.synchronize()
            world.reset()
        sent = fields(world, 4)
        assert_exchanged(sent, wb.helix_all_to_all(world, *sent))
