"""Exchanges whose experts write over their inputs, and the combine that pulls those rows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.moe.test_exchange import apply_experts, batch, make, wanted
from workbench.runtime.launch.plan import recording


def over_their_inputs(exchange, sent):
    return [x.copy_(y) for x, y in zip(sent.x, apply_experts(exchange, sent), strict=True)]


@settings(max_examples=8)
@given(
    shape=st.sampled_from([(1, 5, 8), (2, 12, 2880), (3, 7, 264), (8, 12, 64), (11, 22, 8)]),
    max_tokens=st.sampled_from([1, 70]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    data=st.data(),
)
def test_a_pull_gives_the_bits_of_a_push(backend, shape, max_tokens, dtype, data):
    ranks, experts, hidden = shape
    sizes = {"experts": experts, "hidden": hidden, "max_tokens": max_tokens, "dtype": dtype}
    with wb.World(ranks, backend=backend) as world:
        push = make(world, **sizes)
        pull = make(world, **sizes, in_place=True, kernel=wb.Kernel.builtin("moe_pull"))
        counts = st.lists(st.integers(0, max_tokens), min_size=ranks, max_size=ranks)
        for seed in range(2):
            torch.manual_seed(seed)
            x, *routing = batch(world, data.draw(counts), hidden, experts, dtype=dtype, seed=seed)
            x, got = list(map(torch.randn_like, x)), []
            for exchange in (push, pull):
                sent = exchange.dispatch(x, *routing)
                got.append(exchange.combine(over_their_inputs(exchange, sent), sent))
            assert all(map(torch.equal, *got))


def test_only_a_large_whole_combine_in_place_pulls(backend):
    tokens = 40 if backend == "cpu" else 400
    with wb.World(4, backend=backend) as world:

        def kernel(tokens, in_place=True, **options):
            exchange = make(world, hidden=2048, max_tokens=tokens, in_place=in_place)
            given = batch(world, [tokens, 1, 0, 1], 2048)
            sent = exchange.dispatch(*given)
            with recording(world) as calls:
                got = exchange.combine(over_their_inputs(exchange, sent), sent, **options)
                got = got.wait() if options else got
            assert all(map(torch.equal, got, wanted(*given, 12)))
            return calls[0].plan.operation

        assert kernel(tokens) == "moe_pull"
        assert kernel(tokens, False) == kernel(tokens, async_op=True) == "moe_combine"
        assert backend == "cpu" or kernel(1) == "moe_combine"


def test_what_cannot_be_in_place_is_refused():
    with wb.World(2, backend="cpu") as world:
        for options in ({"fp8": True}, {"layout": "by_expert"}):
            with pytest.raises(wb.InvalidArgument, match="in_place=True needs"):
                make(world, in_place=True, **options)
        exchange = make(world, in_place=True)
        sent = exchange.dispatch(*batch(world, [2, 2]))
        with pytest.raises(wb.InvalidArgument, match=r"must be sent\.x itself"):
            exchange.combine([sent.x[0], sent.x[1].clone()], sent)
        exchange.combine(sent.x, sent)
