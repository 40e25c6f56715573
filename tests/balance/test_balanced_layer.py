"""The balancer inside wb.moe.Layer: it must change where experts run, and nothing else."""

import pytest
import torch

import workbench as wb
from workbench.balance import Balancer, synthetic_loads
from workbench.moe import Layer, Weights, draw_routing

RANKS, EXPERTS, HIDDEN, TOKENS = 4, 16, 64, 12
SIZES = {"hidden": HIDDEN, "experts": EXPERTS, "top_k": 2, "intermediate": 16}
EXACT = wb.ModelShape(**SIZES, scoring="sigmoid", normalize=False, activation="relu")
ROUNDED = wb.ModelShape(**SIZES, shared_intermediate=16)
LOADS = synthetic_loads(1, 20, EXPERTS)[0] ** 2


def make_weights(exact):
    """A token's first values name its experts. Exact experts stay within what bfloat16 holds."""
    router = 64 * torch.eye(EXPERTS, HIDDEN)
    if not exact:
        return Weights(**vars(Weights.random(ROUNDED)) | {"router": router / 16})
    generator = torch.Generator().manual_seed(0)

    def sparse(*shape, terms):
        matrix = torch.zeros(shape)
        places = torch.randint(shape[-1], (*shape[:-1], terms), generator=generator)
        signs = torch.randint(2, places.shape, generator=generator) * 2.0 - 1
        return matrix.scatter_(-1, places, signs).bfloat16()

    marks = torch.arange(EXPERTS)[:, None].expand(-1, HIDDEN).bfloat16()
    gate_up, down = sparse(EXPERTS, 32, HIDDEN, terms=3), sparse(EXPERTS, HIDDEN, 16, terms=4)
    return Weights(router, gate_up, down, down_bias=marks)


def make_tokens(world, workload, seed):
    generator, tokens = torch.Generator().manual_seed(seed), []
    for rank, device in enumerate(world.devices):
        ids, _ = draw_routing(TOKENS, EXPERTS, 2, LOADS[workload], seed=RANKS * seed + rank)
        x = torch.randint(-1, 2, (TOKENS, HIDDEN), generator=generator)
        x[:, :EXPERTS] = 0
        tokens.append(x.scatter_(1, ids.long(), 1).to(device, torch.bfloat16))
    return tokens


def make_layers(world, exact, **options):
    shape, weights = EXACT if exact else ROUNDED, make_weights(exact)
    balancer = Balancer(world, 5, **options)
    plain = Layer(world, shape, weights, max_tokens=TOKENS)
    return plain, Layer(world, shape, weights, max_tokens=TOKENS, balancer=balancer), balancer


def assert_same(got, expected, exact):
    got, expected = (torch.stack(list(each)).float() for each in (got, expected))
    assert expected.abs().mean() > 0.1
    allowed = 0 if exact else 2**-6 * float(expected.abs().max())
    torch.testing.assert_close(got, expected, rtol=0, atol=allowed)


def test_fp8_weights_move_with_their_scales(backend):
    weights = make_weights(False)
    sizes = 2.0 ** (torch.arange(EXPERTS) % 4)[:, None, None]  # so that the scales differ
    weights = Weights(**vars(weights) | {"down": weights.down * sizes}).in_fp8()
    with wb.World(RANKS, backend=backend) as world:
        balancer = Balancer(world, 5, interval=2, windows=1)
        plain, layer = (
            Layer(world, ROUNDED, weights, max_tokens=TOKENS, fp8=True, balancer=each)
            for each in (None, balancer)
        )
        for step in range(5):
            x = make_tokens(world, step // 2, step)
            assert_same(layer(x), plain(x), False)
            balancer.synchronize()
        assert layer.balanced.moves > 4 and layer.experts[0].has_fp8


@pytest.mark.parametrize("exact", [True, False])
def test_every_step_equals_the_layer_without_a_balancer(backend, exact):
    with wb.World(RANKS, backend=backend) as world:
        plain, layer, balancer = make_layers(world, exact, interval=2, windows=1)
        for step in range(7):
            x = make_tokens(world, step // 2, step)
            assert_same(layer(x), plain(x), exact)
            balancer.synchronize()
        assert layer.balanced.moves > 8

        other = make_tokens(world, 0, 9)
        for got, given in zip(layer.overlapped(x, other), (x, other), strict=True):
            assert_same(got, plain(given), exact)
        assert [int(own.sum()) for own in layer.balanced.statistics.count] == [4 * TOKENS] * RANKS
        layer(x, valid_tokens=torch.tensor(5, dtype=torch.int32, device=world.devices[0]))
        assert [int(own.sum()) for own in layer.balanced.statistics.count] == [10] * RANKS


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [True, False])
def test_a_thousand_replays_while_weights_move(exact):
    steps, kinds = 1000, 40
    with wb.World(RANKS, backend="cuda") as world:
        plain, layer, balancer = make_layers(world, exact, interval=10, windows=2)
        inputs = torch.stack([torch.stack(make_tokens(world, n // 2, n)) for n in range(kinds)])
        expected = torch.stack([torch.stack(plain(list(x))) for x in inputs])
        order = [step // 50 * 2 + step % 2 for step in range(steps)]
        x, got = inputs[0].clone(), torch.empty_like(inputs[order])
        layer(list(x))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = torch.stack(layer(list(x)))
        for step, kind in enumerate(order):  # the host runs ahead, until the launch queue is full
            x.copy_(inputs[kind])
            graph.replay()
            got[step].copy_(y)
            torch.cuda._sleep(1_000_000)  # the rest of a model, which gives the planner time
        balancer.synchronize()
        assert_same(got, expected[order], exact)
        print(f"{layer.balanced.moves} slots moved")
        assert layer.balanced.moves > 40


@pytest.mark.gpu
def test_a_replay_ends_in_an_error_if_the_host_thread_has_died():
    with wb.World(RANKS, backend="cuda", timeout=0.5) as world:
        _, layer, balancer = make_layers(world, True)
        x, graph = make_tokens(world, 0, 0), torch.cuda.CUDAGraph()
        layer(x)
        with torch.cuda.graph(graph):
            layer(x)
        balancer.threads[0].stop()
        for _ in range(20):
            graph.replay()
        with pytest.raises(wb.CollectiveTimeout, match=r"rank \d waited 0.5 s for the host"):
            world.synchronize()


def test_the_balancer_must_be_the_group_s_own():
    with wb.World(RANKS, backend="cpu") as world:
        with pytest.raises(wb.InvalidArgument, match="Balancer of the layer's own group"):
            Layer(world, EXACT, balancer=Balancer(world.duplicate(), 5))
