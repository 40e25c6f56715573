from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.balance import Placement, Statistics, plan, reference, route, synthetic_loads

RANKS = 3


@pytest.fixture(scope="module")
def world(backend):
    with wb.World(RANKS, backend=backend) as world:
        yield world


def random_ids(world, tokens, experts, seed=0, top_k=4):
    """Skewed, with ids on both sides of the valid range. `tokens` has a number for each rank."""
    generator = torch.Generator().manual_seed(seed)
    draws = [torch.rand(count, top_k, generator=generator) ** 2 for count in tokens]
    ids = [(each * (experts + 4) - 2).floor().int() for each in draws]
    return [each.to(device) for each, device in zip(ids, world.devices, strict=True)]


def routed_by_the_spec(ids, slot_to_expert, offset):
    replicas, seen, slots = {}, Counter(), []
    for slot, expert in enumerate(slot_to_expert):
        replicas.setdefault(expert, []).append(slot)
    for expert in ids.flatten().tolist():
        own = replicas.get(expert, [len(slot_to_expert)])
        slots.append(own[(seen[expert] + offset) % len(own)])
        seen[expert] += 1
    return slots


def counted_by_the_spec(ids, experts):
    seen = Counter(ids.flatten().tolist())
    return [seen[expert] for expert in range(experts)]


def check_both(world, experts, slots_per_rank, tokens, by_rank, seed):
    loads = synthetic_loads(1, 2, experts, seed=seed)
    placement = plan(loads, RANKS, slots_per_rank, method="greedy")
    ids = random_ids(world, tokens, experts, seed)
    fused, apart = Statistics(world, experts), Statistics(world, experts)
    slots = route(world, ids, placement, layer=1, offset_by_rank=by_rank, statistics=fused)
    apart.update(ids)
    row, routes = placement.slot_to_expert[1].tolist(), reference.Routes(placement, 1)
    for rank, own in enumerate(ids):
        assert slots[rank].shape == own.shape
        assert slots[rank].flatten().tolist() == routed_by_the_spec(own, row, rank * by_rank)
        assert torch.equal(routes(own.cpu(), rank * by_rank), slots[rank].cpu())
        counts = counted_by_the_spec(own, experts)
        for each in (fused.count, fused.load, apart.count, apart.load):
            assert each[rank].tolist() == counts
        assert reference.count(own, experts).tolist() == counts


@settings(max_examples=20)
@given(
    st.sampled_from([(1, 2), (5, 7), (70, 30)]),
    st.lists(st.integers(0, 150), min_size=RANKS, max_size=RANKS),
    st.booleans(),
    st.integers(0, 99),
)
def test_routes_and_counts_equal_the_spec(world, shape, tokens, by_rank, seed):
    check_both(world, *shape, tokens, by_rank, seed)


def test_many_ids_and_many_experts(world):
    many = 700 if world.topology == "emulated" else 70_001
    check_both(world, 2560, 960, [many, 1, many // 2], True, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "slots_per_rank"), [(1, 3), (256, 96), (4096, 5461)])
def test_every_size_on_a_gpu(experts, slots_per_rank):
    with wb.World(RANKS, backend="cuda") as world:
        for tokens in (1, 128, 129, 256, 4096, 4100, 30_000):
            check_both(world, experts, slots_per_rank, [tokens, tokens - 1, tokens], True, tokens)


def test_the_ids_of_torch_topk_are_taken_as_they_are(world):
    ids = [torch.tensor([[0, 2**32], [0, -(2**32)]], device=device) for device in world.devices]
    slots = route(world, ids, Placement([0, 1, 0], RANKS))
    assert slots[1].dtype == torch.int64 and slots[1].tolist() == [[2, 3], [0, 3]]


def test_tokens_follow_the_shares(world):
    placement = Placement([0, 1, 0, 2, 0, 3], RANKS).with_shares([100, 0, 30, 200])
    torch.testing.assert_close(
        placement.shares[0, ::2], torch.tensor([0.65, 0.35, 0]).double(), atol=1e-4, rtol=0
    )
    ids = [torch.tensor([0, 2, 9] * 100, dtype=torch.int32, device=d) for d in world.devices]
    routes = reference.Routes(placement)
    for rank, slots in enumerate(route(world, ids, placement)):
        assert torch.equal(slots.cpu(), routes(ids[rank].cpu(), rank, RANKS))
        off = slots.cpu().bincount() - torch.tensor([65, 0, 35, 100, 0, 0, 100])
        assert off.abs().max() <= 2 and off[4] == 0


@pytest.mark.parametrize("form", ["gathered", "hierarchical", "with routing"])
def test_steps_in_chunks_decay_and_obey_the_flag(world, form):
    statistics, placement = (
        Statistics(world, 70),
        Placement.contiguous(70, ranks=3, slots_per_rank=30),
    )
    count, load = torch.zeros(RANKS, 70, dtype=torch.int32), torch.zeros(RANKS, 70)
    for step, on in enumerate([1, 0, 1, 1]):
        enabled = [torch.tensor([on], dtype=torch.int32, device=d) for d in world.devices]
        chunks = [random_ids(world, [9, 0, 4], 70, seed=3 * step + n) for n in range(step % 3 + 1)]
        for number, ids in enumerate(chunks):
            stage = {"first": number == 0, "last": number == len(chunks) - 1, "enabled": enabled}
            if form == "gathered":
                statistics.update(torch.cat(ids), **stage)
            elif form == "hierarchical":
                statistics.update_hierarchical(ids, **stage)
            else:
                route(world, ids, placement, statistics=statistics, **stage)
        if on:
            own = [torch.cat(of_rank) for of_rank in zip(*chunks, strict=True)]
            counted = own if form == "with routing" else [torch.cat(own)] * RANKS
            count = torch.tensor([counted_by_the_spec(ids, 70) for ids in counted])
            load = 0.95 * load + count
        assert torch.stack(statistics.count).tolist() == count.tolist()
        assert torch.equal(torch.stack(statistics.load).cpu(), load)


@pytest.mark.gpu
def test_a_graph_reads_the_flag_and_keeps_its_placement():
    with wb.World(RANKS, backend="cuda") as world:
        ids, statistics = random_ids(world, [9000] * 3, 70), Statistics(world, 70, decay=1)
        placement = Placement.contiguous(70, ranks=3, slots_per_rank=30)
        enabled = torch.ones(1, dtype=torch.int32, device="cuda")
        expected = route(world, ids, placement)
        statistics.update_hierarchical(ids)
        once, graph = statistics.load[0].clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            slots = route(world, ids, placement)
            statistics.update_hierarchical(ids, enabled=enabled)
        del placement
        litter = [torch.full((160,), -1, dtype=torch.int32, device="cuda") for _ in range(99)]
        for on in (1, 0, 1):
            enabled.fill_(on)
            graph.replay()
        assert torch.equal(statistics.load[2], 3 * once) and litter
        assert all(map(torch.equal, slots, expected))


def test_the_check_would_see_a_missing_barrier():
    barrier = "__syncthreads();  // the counts have been read before they change"
    broken = wb.Kernel.builtin("route_experts").replace(barrier, "")
    options = {"ranks": 1, "schedules": 1, "progress": False, "tokens": 40}
    assert wb.check(broken, "expert_route", **options).races


def test_bad_arguments_get_their_cause(world):
    ids, placement = random_ids(world, [2] * 3, 5), Placement.contiguous(5, ranks=3)
    calls = {
        "expert_ids' dtype": lambda: route(world, [each.float() for each in ids], placement),
        "must be a Placement": lambda: route(world, ids, placement.slot_to_expert),
        "layer must be": lambda: route(world, ids, placement, layer=1),
        "overlaps": lambda: route(world, ids, placement, out=ids),
        "shape and dtype": lambda: route(world, ids, placement, out=[x.long() for x in ids]),
        "of 5 experts": lambda: route(world, ids, placement, statistics=Statistics(world, 6)),
        "one int32": lambda: Statistics(world, 5).update(ids, enabled=ids),
        "decay must be": lambda: Statistics(world, 5, decay=float("nan")),
        "expected \\[5\\]": lambda: Statistics(world, 5).update_from_counts(ids),
    }
    for cause, call in calls.items():
        with pytest.raises(wb.InvalidArgument, match=cause):
            call()
