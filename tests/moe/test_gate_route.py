import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.balance import Balancer, Placement, Statistics, reference, route
from workbench.moe import gate
from workbench.moe import reference as moe_reference
from workbench.runtime.backend.interface import Budget
from workbench.runtime.launch.plan import recording

RANKS = 2
SHAPES = {  # experts, slots, and the gate's options
    "grouped": (256, 288, {"top_k": 8, "scoring": "sigmoid", "groups": 8, "top_groups": 4}),
    "odd": (45, 2200, {"top_k": 5, "scale": 2.5}),  # a table that takes a block several loads
    "wide": (896, 960, {"top_k": 16, "normalize": False}),
    "sqrtsoftplus": (64, 72, {"top_k": 6, "scoring": "sqrtsoftplus", "scale": 1.5}),
}


@pytest.fixture
def world(backend, monkeypatch):
    with wb.World(RANKS, backend=backend) as world:
        if backend == "cpu":  # a GPU's, so that all of an expert's bits are used
            monkeypatch.setattr(world.backend, "budget", lambda _: Budget(16, 512, 8))
        yield world


def placement_of(experts, slots, shares=False):
    """Two layers, in which the first experts have the replicas."""
    torch.manual_seed(0)
    held = torch.cat([torch.arange(experts), torch.arange(slots - experts) % 9])
    placement = Placement(torch.stack([held, held[torch.randperm(slots)]]), RANKS)
    return placement.with_shares(torch.rand(2, experts)) if shares else placement


def draw(world, counts, experts):
    """Those with replicas are chosen often."""
    lift = 2.0 * (torch.arange(experts) < 9)
    pairs = zip(counts, world.devices, strict=True)
    return [(torch.randn(count, experts) + lift).to(device) for count, device in pairs]


def on_device(world, number):
    return torch.tensor(number, dtype=torch.int32, device=world.devices[0])


def assert_equal(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("name", SHAPES)
def test_it_gives_the_bits_of_the_two_calls(world, name):
    experts, slots, options = SHAPES[name]
    placement = placement_of(experts, slots, shares=name == "wide")
    ours, theirs = Statistics(world, experts), Statistics(world, experts)

    def agree(counts, valid=None, on=1, **chunk):
        logits = draw(world, counts, experts)
        logits[0][1:2, ::3] = math.nan
        shape = options | {"valid_tokens": valid if valid is None else on_device(world, valid)}
        routing = {"placement": placement, "layer": 1, "enabled": on_device(world, on), **chunk}
        got = gate(world, logits, **shape, **routing, statistics=ours)
        ids, weights = gate(world, logits, **shape)
        assert_equal(got[::2], (ids, route(world, ids, **routing, statistics=theirs)))
        bits = [[own.view(torch.int32) for own in each] for each in (got.weights, weights)]
        assert_equal((bits[0], ours.count, ours.load), (bits[1], theirs.count, theirs.load))

    for counts in ([1, 0], [96, 9], [97, 3], [0, 0])[: 4 if name == "odd" else 2]:
        agree(counts)
    flags = dict.fromkeys(("first", "last", "offset_by_rank"), st.booleans())
    tokens = st.integers(0, 40)

    @settings(max_examples=6)
    @given(
        st.tuples(tokens, tokens),
        st.none() | tokens,
        st.sampled_from([1, 1, 0]),
        st.fixed_dictionaries(flags),
    )
    def any_step_agrees(counts, valid, on, chunk):
        agree(counts, valid, on, **chunk)

    any_step_agrees()


def test_a_decode_batch_is_one_launch_and_matches_float64(world):
    experts, slots, options = SHAPES["odd"]
    placement, statistics = placement_of(experts, slots), Statistics(world, experts)
    held = min(16 * world.budget().cluster, 96)
    for tokens, launches in ((3, 1), (held, 1), (held + 1, 2)):
        logits = draw(world, [tokens, 2], experts)
        with recording(world) as launched:
            got = gate(world, logits, **options, placement=placement, statistics=statistics)
        assert len(launched) == launches
        for rank, (own, ids, weights, to) in enumerate(zip(logits, *got, strict=True)):
            exact_ids, exact_weights = moe_reference.gate(own.double(), **options)
            assert torch.equal(ids, exact_ids)
            torch.testing.assert_close(weights.double(), exact_weights.double(), rtol=1e-5, atol=0)
            assert torch.equal(to, reference.Routes(placement, 0, own.device)(ids, rank, RANKS))
            assert torch.equal(statistics.count[rank], reference.count(ids, experts))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 100, 300])
def test_a_graph_replays_with_new_logits_and_padding(tokens):
    experts, slots, options = SHAPES["grouped"]
    with wb.World(RANKS, backend="cuda") as world:
        placement, logits = placement_of(experts, slots), draw(world, [tokens, 3], experts)
        ours, theirs = Statistics(world, experts), Statistics(world, experts)
        options = options | {"valid_tokens": (valid := on_device(world, tokens))}
        gate(world, logits, **options, placement=placement)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = gate(world, logits, **options, placement=placement, statistics=ours)
        for step in range(30):
            torch._foreach_copy_(logits, draw(world, [tokens, 3], experts))
            valid.fill_(tokens - step * tokens // 29)
            graph.replay()
            ids, weights = gate(world, logits, **options)
            expected = ids, weights, route(world, ids, placement, statistics=theirs), theirs.load
            assert_equal((*got, ours.load), expected)


def test_the_check_sees_every_missing_barrier():
    kernel = wb.Kernel.builtin("moe_gate_route")
    options = {"ranks": 1, "schedules": 2, "progress": False, "experts": 16, "groups": 1}
    wb.check(kernel, "moe_gate_route", **options).require()
    barriers = list(re.finditer(r"__syncthreads\(\);|wb::cluster_sync\(\);", kernel.source))
    assert len(barriers) == 3
    for barrier in barriers:
        without = kernel.source[: barrier.start()] + kernel.source[barrier.end() :]
        assert not wb.check(kernel.replace(kernel.source, without), "moe_gate_route", **options)


def test_bad_routing_options_get_their_cause():
    with wb.World(RANKS, backend="cpu") as world:
        logits, placement = draw(world, [2, 2], 16), placement_of(16, 20)
        live = Balancer(world, 10).add_layer([torch.zeros(16)])
        ids, weights = gate(world, logits, top_k=2)
        for options, message in [
            ({"statistics": Statistics(world, 16)}, "go with a Placement"),
            ({"last": False}, "go with placement="),
            ({"placement": live, "layer": 1}, "a live layer has its own"),
            ({"placement": live}, "inside `with layer.step"),
            ({"placement": placement_of(12, 20)}, "placement has 12 experts, and logits has 16"),
            ({"placement": placement.slot_to_expert}, "must be a Placement"),
            ({"placement": placement, "statistics": Statistics(world, 8)}, "of 16 experts"),
            ({"placement": placement, "out": (ids, weights)}, r"\(ids, weights, slots\)"),
            ({"placement": placement, "out": (ids, weights, ids)}, "overlaps"),
        ]:
            with pytest.raises(wb.InvalidArgument, match=message):
                gate(world, logits, top_k=2, **options)
