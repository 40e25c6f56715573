import gc
from functools import partial
from itertools import cycle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.moe import reference
from workbench.runtime.backend.interface import Budget
from workbench.runtime.launch.plan import recording

LAYOUTS = ["by_rank", "by_expert"]


def batch(world, counts, hidden=64, experts=12, top_k=3, dtype=torch.bfloat16, seed=0):
    """Small whole numbers, so that every sum is exact. Ids repeat, and some are invalid."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high, width, dtype):
        drawn = [torch.randint(low, high, (count, width), generator=generator) for count in counts]
        return [own.to(device, dtype) for own, device in zip(drawn, world.devices, strict=True)]

    ids = draw(-2, experts + 2, top_k, torch.int32)
    return draw(-2, 3, hidden, dtype), ids, draw(1, 3, top_k, torch.float32)


def gain(ids):
    """Expert e multiplies its input by this."""
    return ids % 5 + 1


def apply_experts(exchange, sent):
    if sent.offsets is not None:
        return [x * gain(ids)[:, None] for x, ids in zip(sent.x, sent.ids, strict=True)]
    outputs = []
    for x, ids, weights, own in zip(
        sent.x, sent.ids, sent.weights, exchange.local_experts, strict=True
    ):
        here = (ids >= own.start) & (ids < own.stop)
        outputs.append(x * (weights * gain(ids) * here).sum(-1, keepdim=True).to(x.dtype))
    return outputs


def wanted(x, ids, weights, experts):
    return [
        own * (w * gain(i) * ((i >= 0) & (i < experts))).sum(-1, keepdim=True).to(own.dtype)
        for own, i, w in zip(x, ids, weights, strict=True)
    ]


def assert_round_trip(exchange, given, experts=12):
    sent = exchange.dispatch(*given)
    got = exchange.combine(apply_experts(exchange, sent), sent)
    assert all(map(torch.equal, got, wanted(*given, experts)))


def make(world, **options):
    sizes = {"experts": 12, "hidden": 64, "top_k": 3, "max_tokens": 8}
    return wb.moe.Exchange(world, **sizes | options)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(
    shape=st.sampled_from([(1, 5, 8), (2, 12, 2880), (3, 7, 264), (8, 12, 64), (11, 22, 8)]),
    max_tokens=st.sampled_from([1, 70]),
    data=st.data(),
)
def test_no_token_is_dropped_or_doubled(backend, layout, shape, max_tokens, data):
    ranks, experts, hidden = shape
    with wb.World(ranks, backend=backend) as world:
        exchange = make(world, experts=experts, hidden=hidden, max_tokens=max_tokens, layout=layout)
        counts = st.lists(st.integers(0, max_tokens), min_size=ranks, max_size=ranks)
        for seed in range(3):
            given = batch(world, data.draw(counts), hidden, experts, seed=seed)
            assert_round_trip(exchange, given, experts)


@pytest.mark.parametrize(("ranks", "max_tokens", "top_k"), [(2, 100, 4), (3, 33, 1), (33, 2, 8)])
def test_both_dispatch_kernels_fill_the_slot_alike(backend, ranks, max_tokens, top_k, monkeypatch):
    with wb.World(ranks, backend=backend) as world:
        if backend == "cpu":  # room for a warp for each token
            monkeypatch.setattr(world.backend, "budget", lambda _: Budget(40, 64, 1))
            monkeypatch.setattr(world.backend, "resident_blocks", lambda *_: 80)
        counts = [max_tokens, *(rank * 7 % max_tokens for rank in range(1, ranks))]
        x, ids, weights = batch(world, counts, top_k=top_k)
        unaligned = [torch.cat([own.new_zeros(1), own.flatten()])[1:].view_as(own) for own in ids]
        filled = []
        for kernel in (None, wb.Kernel.builtin("moe_dispatch")):
            exchange = make(world, max_tokens=max_tokens, top_k=top_k, kernel=kernel)
            with recording(world) as calls:
                sent = exchange.dispatch(x, unaligned, weights)
            assert ("small" in calls[0].plan.operation) == (kernel is None and ranks <= 32)
            fields = sent.x, sent.ids, sent.weights, sent.source, sent.counts, sent.send_counts
            filled.append([own.clone() for field in fields for own in field])
            got = exchange.combine(apply_experts(exchange, sent), sent)
            assert all(map(torch.equal, got, wanted(x, ids, weights, 12)))
        assert all(map(torch.equal, *filled))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_extreme_routing(backend, layout, dtype):
    with wb.World(4, backend=backend) as world:
        exchange = make(world, max_tokens=33, layout=layout, dtype=dtype)
        for only in (7, -1, 2**31 - 1):
            x, ids, weights = batch(world, [33] * 4, dtype=dtype)
            assert_round_trip(exchange, (x, [own.fill_(only) for own in ids], weights))
        assert_round_trip(exchange, batch(world, [0] * 4, dtype=dtype))
        x, ids, weights = batch(world, [3] * 4, dtype=dtype)
        assert_round_trip(exchange, (x, [own.long() + 2**32 for own in ids], weights))


def test_the_by_rank_layout(backend):
    with wb.World(3, backend=backend) as world:
        exchange = make(world, max_tokens=40)
        for counts in ([40, 40, 40], [37, 0, 5]):
            x, ids, weights = batch(world, counts)
            sent = exchange.dispatch(x, ids, weights)
            for here in range(3):
                assert sent.x[here].shape == (3, 40, 64)
                for home in range(3):
                    going = (ids[home] // 4 == here).any(1).nonzero().flatten()
                    used, cleaned = (
                        len(going),
                        ids[home].where((ids[home] >= 0) & (ids[home] < 12), -1),
                    )
                    assert sent.counts[here][home] == sent.send_counts[home][here] == used
                    assert sent.source[here][home].tolist() == going.tolist() + [-1] * (40 - used)
                    assert torch.equal(sent.x[here][home, :used], x[home][going])
                    assert torch.equal(sent.weights[here][home, :used], weights[home][going])
                    assert torch.equal(sent.ids[here][home, :used], cleaned[going])
                    assert (sent.ids[here][home, used:] == -1).all()
            exchange.combine(sent.x, sent)


def test_the_by_expert_layout(backend):
    with wb.World(3, backend=backend) as world:
        x, ids, weights = batch(world, [70, 0, 45])
        sent = make(world, max_tokens=70, layout="by_expert").dispatch(x, ids, weights)
        for here in range(3):
            choices = sorted(
                (expert, 70 * home + token, k)
                for home in range(3)
                for token, row in enumerate(ids[home].tolist())
                for k, expert in enumerate(row)
                if expert // 4 == here
            )
            used = len(choices)
            starts = [sum(each[0] < 4 * here + local for each in choices) for local in range(5)]
            assert sent.offsets[here].tolist() == starts
            assert sent.ids[here].tolist() == [c[0] for c in choices] + [-1] * (630 - used)
            assert sent.source[here][:used].tolist() == [c[1] for c in choices]
            rows = torch.stack([x[c[1] // 70][c[1] % 70] for c in choices])
            assert torch.equal(sent.x[here][:used], rows)


def test_a_token_crosses_to_a_rank_once():
    with wb.World(2, backend="cpu") as world:
        x, ids, weights = batch(world, [4, 0], hidden=1024)
        ids[0][:] = torch.tensor([6, 7, 8])
        make(world, hidden=1024).dispatch(x, ids, weights)
        assert x[0].nbytes < world.traffic.bytes[0, 1] < 1.1 * x[0].nbytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_combine_adds_in_rank_order_under_any_timing(backend, layout):
    results = []
    for seed in range(3):
        with wb.World(4, backend=backend, seed=seed) as world, world.delay(seed, 1e-4):
            torch.manual_seed(0)
            exchange = make(world, layout=layout, dtype=torch.float32)
            given = batch(world, [8] * 4, dtype=torch.float32)
            sent = exchange.dispatch(*given)
            y = [torch.randn(own.shape).to(own.device) for own in sent.x]
            source = [own.clone() for own in sent.source]
            results.append(torch.stack(exchange.combine(y, sent)))
    assert all(torch.equal(results[0], each) for each in results)
    if layout == "by_rank":
        total = torch.zeros_like(results[0])
        for parts, tokens in zip(y, source, strict=True):
            for home in range(4):
                total[home, tokens[home][tokens[home] >= 0].long()] += parts[home][
                    tokens[home] >= 0
                ]
        assert torch.equal(total, results[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("hidden", "dtype", "tokens"), [(2880, torch.bfloat16, 5), (144, torch.float32, 40)]
)
def test_fp8_is_quantised_on_the_way(backend, layout, hidden, dtype, tokens):
    with wb.World(2, backend=backend) as world:
        _, ids, weights = batch(world, [tokens] * 2)
        x = [(torch.randn(tokens, hidden) * 9).to(device, dtype) for device in world.devices]
        x[0][0, :128] = 0
        options = {"hidden": hidden, "dtype": dtype, "max_tokens": tokens, "layout": layout}
        sent = make(world, fp8=True, **options).dispatch(x, ids, weights)
        assert sent.scales[0].shape[-1] == -(-hidden // 128)
        for values, scales, source in zip(sent.x, sent.scales, sent.source, strict=True):
            used = source >= 0
            if layout == "by_rank":
                source = source + tokens * torch.arange(2, device=source.device)[:, None]
            rows = torch.cat(x)[source[used].long()]
            exact, exact_scales = reference.quantize(rows)
            assert torch.equal(values.view(torch.uint8)[used], exact.view(torch.uint8))
            assert torch.equal(scales[used], exact_scales)
            restored = reference.dequantize(values, scales, torch.float32)[used]
            assert ((restored - rows).abs() <= rows.abs() / 16 + 1e-3).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scale_bytes", [2, 8])
def test_the_caller_may_quantise_in_any_format(backend, layout, scale_bytes):
    with wb.World(2, backend=backend) as world:
        exchange, (x, ids, weights) = make(world, layout=layout), batch(world, [8, 3])
        values = [own[:, :32].to(torch.int8) for own in x]
        scales = [own[:, :scale_bytes].contiguous().view(torch.uint8) for own in values]
        sent = exchange.dispatch(list(zip(values, scales, strict=True)), ids, weights)
        y = [own.repeat_interleave(2, -1).bfloat16() for own in sent.x]
        for own, own_scales, source in zip(sent.x, sent.scales, sent.source, strict=True):
            assert torch.equal(
                own.view(torch.uint8)[source >= 0][:, :scale_bytes], own_scales[source >= 0]
            )
        got = exchange.combine(y, sent, apply_weights=False)
        for own, first, choices in zip(got, values, ids, strict=True):
            here = reference.on_rank(choices, 12, 2)
            times = (here.any(1) if layout == "by_rank" else here.sum(1)).sum(1, keepdim=True)
            assert torch.equal(own, (first.repeat_interleave(2, -1) * times).bfloat16())


@pytest.mark.parametrize(
    ("layout", "max_tokens"), [("by_rank", 8), ("by_rank", 40), ("by_expert", 8)]
)
def test_two_micro_batches_in_flight_pass_the_check(layout, max_tokens):
    expected = []

    def calls(world):
        exchange, got = make(world, layout=layout, max_tokens=max_tokens), []
        expected.clear()
        for step, counts in enumerate([[8, 0, 3], [1, 8, 8], [2, 2, 0]]):
            both = [batch(world, counts, seed=2 * step + half) for half in (0, 1)]
            first = exchange.dispatch(*both[0], async_op=True).wait()
            arriving = exchange.dispatch(*both[1], async_op=True)
            returning = exchange.combine(first.x, first, async_op=True)
            second = arriving.wait()
            got += [returning.wait(), exchange.combine(second.x, second)]
            for x, ids, weights in both:
                here = [reference.on_rank(own, 12, 3) for own in ids]
                times = [own.any(1).sum(1) for own in here]
                if layout == "by_expert":
                    times = [(own.any(2) * w).sum(1) for own, w in zip(here, weights, strict=True)]
                expected.append([own * n[:, None] for own, n in zip(x, times, strict=True)])
        return got

    wb.check(calls, oracle=lambda: expected, ranks=3, schedules=3, progress=False).require()


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "max_tokens"), [("by_rank", 70), ("by_expert", 1000)])
def test_ten_thousand_steps_of_changing_sizes(layout, max_tokens):
    with wb.World(4, backend="cuda") as world:
        exchange = make(world, hidden=512, max_tokens=max_tokens, layout=layout)
        generator, graphs = torch.Generator().manual_seed(0), []
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        assert_round_trip(exchange, batch(world, [1] * 4, 512))
        for seed in range(23):
            counts = torch.randint(-20, 71, (4,), generator=generator).clamp(min=0).tolist()
            given, graph = batch(world, counts, 512, seed=seed), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for x, ids in zip(*given[:2], strict=True):  # new data in every replay
                    x.random_(-2, 3), ids.random_(-2, 14)
                sent = exchange.dispatch(*given)
                got = exchange.combine(apply_experts(exchange, sent), sent)
                wrong += (torch.cat(got) != torch.cat(wanted(*given, 12))).sum()
            graphs.append((graph, given))
        for _, (graph, _) in zip(range(10_000), cycle(graphs)):
            graph.replay()
        assert wrong.item() == 0


@pytest.mark.gpu
def test_a_wide_launch_does_not_crowd_out_other_ranks_streams():
    with wb.World(8, backend="cuda", timeout=2) as world:
        exchange, given = make(world, hidden=7168, max_tokens=16), batch(world, [16] * 8, 7168)
        out, wide = ([torch.empty_like(x) for x in given[0]] for _ in range(2))
        copy = partial(wb.Kernel.builtin("copy"), world, blocks=4096, threads=256)
        source, target = ([x.view(torch.float32) for x in each] for each in (out, wide))

        def step():
            with world.rank_streams():
                for _ in range(10):
                    sent = exchange.dispatch(*given)
                    copy(source, target, out[0].nbytes // 16)
                    exchange.combine(sent.x, sent, out=out)

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
        world.synchronize()
        assert all(map(torch.equal, out, wide))


@pytest.mark.gpu
@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize("name", ["moe_dispatch", "moe_dispatch_small"])
@pytest.mark.parametrize(("ranks", "tokens"), [(2, 32), (4, 64)])
def test_unlike_kernels_that_fill_the_gpu_do_not_block_each_other(ranks, tokens, name, with_norm):
    """The first dispatch and the combine with the norm have shared memory, of different sizes."""
    with wb.World(ranks, backend="cuda", timeout=2) as world:
        exchange = make(world, hidden=7168, max_tokens=tokens, kernel=wb.Kernel.builtin(name))
        given = batch(world, [tokens] * ranks, 7168)
        out, z = ([torch.zeros_like(x) for x in given[0]] for _ in range(2))
        norm = {"weight": given[0][0][0].clone(), "residual_out": z} if with_norm else {}

        def steps(count):
            with world.rank_streams():
                for _ in range(count):
                    sent = exchange.dispatch(*given)
                    exchange.combine(sent.x, sent, out=out, **norm)

        steps(1)
        first = [own.clone() for own in out]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch._foreach_zero_(out)
            steps(50)
        for _ in range(20):
            graph.replay()
        world.synchronize()
        assert all(map(torch.equal, out, first))


def test_limits_say_what_is_needed():
    with wb.World(2, backend="cpu") as world:
        exchange = make(world, in_flight=1)
        with pytest.raises(wb.ResourceExhausted, match="max_tokens=11"):
            exchange.dispatch(*batch(world, [2, 11]))
        assert world.backend.calls == 0
        sent = exchange.dispatch(*batch(world, [2, 2]))
        with pytest.raises(wb.ResourceExhausted, match="in_flight=2"):
            exchange.dispatch(*batch(world, [2, 2]))
        with pytest.raises(wb.InvalidArgument, match="another exchange"):
            make(world).combine(sent.x, sent)
        with pytest.raises(wb.InvalidArgument, match=r"expert_outputs\[0\] has shape"):
            exchange.combine([own[0] for own in sent.x], sent)
        exchange.combine(sent.x, sent)
        with pytest.raises(wb.InvalidArgument, match="combined already"):
            exchange.combine(sent.x, sent)
        x, ids, weights = batch(world, [2, 2])
        for bad, message in [
            ((x, ids[::-1], [own[:1] for own in weights]), "weights"),
            ((x, [own.float() for own in ids], weights), "ids"),
            (([own.half() for own in x], ids, weights), "x"),
            (([own[0, :2] for own in sent.x], ids, weights), "lies in the exchange's buffer"),
            (((x, [torch.zeros(2, 99)] * 2), ids, weights), "scales have 396 bytes"),
        ]:
            with pytest.raises(wb.InvalidArgument, match=message):
                exchange.dispatch(*bad)
        with pytest.raises(wb.InvalidArgument, match="multiple of 8"):
            make(world, hidden=37)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_grows_with_tokens_times_ranks_and_is_freed(layout):
    def nbytes(ranks, tokens, experts):
        with wb.World(ranks, backend="cpu") as world:
            before = world.workspace_bytes
            held = make(
                world, hidden=1024, max_tokens=tokens, experts=experts, layout=layout
            ).nbytes
            gc.collect()
            assert world.workspace_bytes == before
            return held

    assert nbytes(4, 256, 512) <= 8 * nbytes(2, 64, 16)


def test_an_absent_rank_is_named_and_a_reset_recovers(backend):
    with wb.World(3, backend=backend, timeout=0.3) as world:
        exchange = make(world, in_flight=1)
        sent = exchange.dispatch(*batch(world, [8] * 3))
        with pytest.raises(wb.CollectiveTimeout, match="for rank 1"), world.withhold(1):
            exchange.combine(sent.x, sent)
            world.synchronize()
        world.reset()
        assert_round_trip(exchange, batch(world, [8] * 3, seed=1))


@pytest.mark.parametrize("name", ["moe_dispatch", "moe_dispatch_small"])
def test_rows_of_another_shape_wait_for_a_combine_in_place(name):
    def calls(kernel, world):
        exchange = make(world, in_flight=1, kernel=kernel)
        x, ids, weights = batch(world, [8] * 3)
        narrow = [(own[:, :32].contiguous(), own[:, :2].contiguous()) for own in x]
        sent = exchange.dispatch(x, ids, weights)
        exchange.combine(sent.x, sent)
        sent = exchange.dispatch(narrow, ids, weights)
        return exchange.combine([own.new_zeros(3, 8, 64) for own in sent.x], sent)

    hasty = wb.Kernel.builtin(name).replace("comm.barrier(0);", ";")
    assert wb.check(partial(calls, wb.Kernel.builtin(name)), ranks=3, schedules=2, progress=False)
    (race, *_) = wb.check(partial(calls, hasty), ranks=3, schedules=2, progress=False).races
    assert "moe_combine.cu" in str(race) and "shared memory" not in str(race)
