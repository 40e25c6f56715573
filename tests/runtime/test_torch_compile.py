"""Each function is compiled whole, and must do what it does eagerly."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import workbench as wb
from workbench.runtime.launch.plan import recording


@pytest.fixture
def world(backend):
    torch.manual_seed(0)
    with wb.World(2, backend=backend) as made:
        yield made
    torch.compiler.reset()


def randn(world, *shape, dtype=torch.bfloat16):
    return [torch.randn(shape, device=device).to(dtype) for device in world.devices]


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def launches_and_tensors(world, function, arguments):
    arguments = copy.deepcopy(arguments)
    with recording(world) as calls:
        result = function(*arguments)
    held = [list(vars(each).values()) for each in tree_leaves(arguments) if hasattr(each, "keys")]
    return [call.plan.operation for call in calls], tree_leaves((result, arguments, held))


def assert_as_eager(world, function, *arguments, compiled=None):
    """The same launches in the same order, the same results, and the same changes to arguments."""
    got = launches_and_tensors(world, compiled or whole(function), arguments)
    wanted = launches_and_tensors(world, function, arguments)
    assert got[0] == wanted[0] and got[0]
    for own, other in zip(got[1], wanted[1], strict=True):
        assert isinstance(own, torch.Tensor) == isinstance(other, torch.Tensor)
        if isinstance(own, torch.Tensor):
            assert own.dtype == other.dtype and torch.equal(own.float(), other.float())


def test_collectives(world):
    def step(x, weight, out):
        wb.all_reduce(world, x)  # unused, and the same as the next
        y = wb.all_reduce(world, x)
        result = wb.all_reduce_rmsnorm(world, y, weight, residual=x, out=out, residual_out=x)
        gathered = wb.all_gather(world, [(own, own + 1) for own in result.normed])
        shares = wb.reduce_scatter(world, [pair[1] for pair in gathered])
        wb.broadcast(world, y, root=1)
        uneven = wb.all_to_all(world, shares, input_splits=[[1, 3], [0, 4]])
        return y, result.new_residual, uneven

    weight = torch.nn.Parameter(randn(world, 64)[0])
    assert_as_eager(world, step, randn(world, 4, 64), weight, randn(world, 4, 64))


def test_inductor_keeps_every_call_and_their_order(world):
    mesh = world.mesh(tp=2)  # its groups are made on first use

    def step(x, out):
        wb.all_gather(mesh.tp, x)
        wb.all_reduce(group=world, x=x, out=out)
        first, second = wb.all_reduce(world, x), wb.all_reduce(world, x)
        return wb.all_to_all(mesh.tp, first, out=[own.clone() for own in first]), second

    inputs = randn(world, 4, 64), randn(world, 4, 64)
    assert_as_eager(world, step, *inputs, compiled=whole(step, "inductor"))


def test_helix(world):
    def step(o, stats):
        padded = [own[..., :8] for own in o]
        got = wb.helix_all_to_all(world, padded, stats)
        merged = wb.helix_merge(world, got.o, got.stats, stats_kind="lse", return_lse=True)
        return merged.o, merged.lse, wb.helix_reduce(world, padded, stats, stats_kind="lse")

    assert_as_eager(world, step, randn(world, 3, 2, 16), randn(world, 3, 2, dtype=torch.float32))


def test_layers_on_bare_tensors(backend):
    with wb.World(1, backend=backend) as world:
        (device,), rope = world.devices, wb.layers.Rope(16)
        batch = wb.layers.Batch([4], [1], [[1, 0]], page_size=4, device=device)

        def step(x, weight, cache):
            normed, z = wb.layers.norm(world, x, weight, residual=x, prenorm=True)
            wb.layers.head_norm(world, normed, weight[:16], heads=2)
            q = wb.layers.rope_write(world, normed, cache, batch, rope)
            scores = wb.layers.softmax(world, q.flatten(1), scale=0.5)
            gated = wb.layers.activation(world, z, "silu", gate_up=True)
            eight = wb.layers.norm(world, gated, quantize=torch.int8, scale=0.25)
            return scores, eight.values, eight.scales, cache.keys + 1

        cache = wb.layers.KvCache.zeros(2, 1, 4, 16, device=device)
        assert_as_eager(world, step, *randn(world, 4, 64), *randn(world, 64), cache)


def test_gate_and_routing(world):
    placement = wb.balance.Placement([0, 1, 2, 3, 0, 1], 2)
    statistics = wb.balance.Statistics(world, 4, decay=0)

    def step(logits):
        ids, weights = wb.moe.gate(world, logits, top_k=2)
        slots = wb.balance.route(world, ids, placement, statistics=statistics)
        counted = statistics.count[1] + 0
        fused = wb.moe.gate(world, logits, top_k=1, placement=placement, statistics=statistics)
        return slots, weights, counted, fused.slots, statistics.count[1] + 0

    assert_as_eager(world, step, randn(world, 5, 4))


def moe_step(world):
    exchange = wb.moe.Exchange(world, experts=4, hidden=64, top_k=2, max_tokens=8, in_flight=1)

    def dispatch(x, logits):
        return exchange.dispatch(x, *wb.moe.gate(world, logits, top_k=2))

    def combine(sent, x, weight):
        outputs = [own * 2 for own in sent.x]
        return exchange.combine(outputs, sent, weight=weight, residual=x), sent.counts[0] + 0

    def step(x, logits, weight):
        return combine(dispatch(x, logits), x, weight)

    return dispatch, combine, step


def moe_inputs(world, *tokens):
    x, logits = ([randn(world, count, n)[0] for count in tokens] for n in (64, 4))
    return x, logits, randn(world, 64)[0]


def test_an_exchange(world):
    dispatch, combine, step = moe_step(world)
    compiled = whole(step, dynamic=True)
    assert_as_eager(world, step, *moe_inputs(world, 3, 5), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(world, step, *moe_inputs(world, 7, 6), compiled=compiled)

    x, logits, weight = moe_inputs(world, 3, 5)
    wanted = step(x, logits, weight)[0].normed[1]
    sent = whole(dispatch)(x, logits)
    assert combine(sent, x, weight)[0].normed[1].equal(wanted)
    with pytest.raises(wb.InvalidArgument, match="not open"):
        combine(sent, x, weight)
    with pytest.raises(wb.Unimplemented, match="dispatch must be in a compiled"):
        whole(combine)(dispatch(x, logits), x, weight)


def test_a_token_count_stays_a_symbol(world):
    def gather(x):
        return wb.all_gather(world, x)

    def pad(x):
        return wb.layers.quantize(world, x, pad_rows=8).values

    for function in (gather, pad):
        compiled = whole(function, counter := CompileCounterWithBackend("aot_eager"))
        for tokens in (2, 3, 9):
            assert_as_eager(world, function, randn(world, tokens, 64), compiled=compiled)
        assert counter.frame_count == 2


def test_what_cannot_be_traced_is_refused_before_any_launch(world):
    x, splits = randn(world, 4, 64), torch.tensor([[2, 2], [2, 2]])
    for call, error, message in (
        (lambda: wb.all_reduce(world, x, async_op=True), wb.Unimplemented, "async_op"),
        (lambda: wb.all_to_all(world, x, input_splits=splits), wb.Unimplemented, "on the host"),
        (lambda: wb.all_to_all(world, x, out=x), wb.InvalidArgument, "overlaps"),
        (lambda: wb.all_reduce(world, x[:1]), wb.InvalidArgument, "has 1 tensors"),
        (lambda: world.duplicate(), wb.Unimplemented, "outside the compiled"),
        (lambda: wb.all_reduce(None, x), wb.InvalidArgument, "must be a World"),
    ):
        with recording(world) as calls, pytest.raises(error, match=message):
            whole(call)()
        assert not calls


def test_without_fullgraph_such_a_call_is_eager(world):
    def step(x):
        y = wb.all_reduce(world, [own + 1 for own in x], async_op=True).wait()
        world.reserve(64)
        y = wb.all_to_all(world, y, input_splits=torch.tensor([[2, 2], [2, 2]]))
        return wb.all_reduce(world, y)

    compiled = torch.compile(step, backend="aot_eager")
    assert_as_eager(world, step, randn(world, 4, 64), compiled=compiled)
    with pytest.raises(wb.InvalidArgument, match="has 1 tensors"):
        compiled(randn(world, 4, 64)[:1])


def test_an_exchange_in_halves_is_eager(world):
    exchange = wb.moe.Exchange(world, experts=4, hidden=64, top_k=2, max_tokens=8)

    def step(x, logits, weight):
        sent = exchange.dispatch(x, *wb.moe.gate(world, logits, top_k=2), async_op=True).wait()
        return exchange.combine([own * 2 for own in sent.x], sent, weight=weight)

    compiled = torch.compile(step, backend="aot_eager")
    assert_as_eager(world, step, *moe_inputs(world, 3, 5), compiled=compiled)


@pytest.mark.gpu
def test_a_compiled_function_can_be_captured():
    with wb.World(2, backend="cuda") as world:
        step = moe_step(world)[2]
        compiled, inputs = whole(step), moe_inputs(world, 3, 5)
        compiled(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = compiled(*inputs)[0].normed
        inputs[0][1].neg_()
        graph.replay()
        assert result[1].equal(step(*inputs)[0].normed[1])
