import math
import random
from contextlib import closing
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.collectives.all_reduce import config
from workbench.runtime.backend.interface import Budget
from workbench.runtime.launch.plan import Share

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ALGORITHMS = ["oneshot", "twoshot"]
WITH_STAGED = [*ALGORITHMS, "staged"]
FP8 = torch.float8_e4m3fn
BITS = {BF16: torch.int16, FP16: torch.int16, FP32: torch.int32}


def draw(world, *shape, dtype=BF16, seed=0):
    generator = torch.Generator(world.devices[0]).manual_seed(seed)
    return [torch.randn(shape, generator=generator, device=d).to(dtype) for d in world.devices]


def exact_sum(x):
    total = x[0].float()
    for term in x[1:]:
        total = total + term.float()
    return total.to(x[0].dtype)


def assert_exact(outputs, expected):
    torch.testing.assert_close(outputs[0], expected, rtol=0, atol=0, equal_nan=True)
    assert_same_bits(outputs)


def assert_same_bits(outputs):
    bits = BITS[outputs[0].dtype]
    assert all(torch.equal(each.view(bits), outputs[0].view(bits)) for each in outputs)


def assert_normed(outputs, z, weight, eps=1e-6, bias=0.0):
    exact = torch.nn.functional.rms_norm(z.double(), weight.shape, weight.double() + bias, eps)
    if z.dtype == FP32:
        torch.testing.assert_close(
            outputs[0].double(), exact, rtol=1e-5, atol=1e-30, equal_nan=True
        )
    else:
        nearest = exact.to(z.dtype)
        assert torch.equal(outputs[0].isnan(), nearest.isnan())
        apart = (outputs[0].view(torch.int16).int() - nearest.view(torch.int16).int()).abs()
        assert ((apart <= 1) | (outputs[0] == nearest) | nearest.isnan()).all()
    assert_same_bits(outputs)


def check_both(world, x, algorithm, seed=1):
    residual = draw(world, *x[0].shape, dtype=x[0].dtype, seed=seed)[0]
    weight = draw(world, x[0].shape[1], dtype=x[0].dtype, seed=seed + 1)[0]
    total = wb.all_reduce(world, x, algorithm=algorithm)
    normed, z = wb.all_reduce_rmsnorm(
        world, x, weight, residual=[residual] * world.size, algorithm=algorithm
    )
    world.synchronize()
    assert_exact(total, exact_sum(x))
    assert_exact(z, (exact_sum(x).float() + residual.float()).to(x[0].dtype))
    assert_normed(normed, z[0], weight)


@pytest.mark.parametrize("algorithm", WITH_STAGED)
@pytest.mark.parametrize(
    ("ranks", "tokens", "hidden", "dtype"),
    [
        (1, 3, 8, BF16),
        (2, 2048, 64, BF16),
        (2, 0, 7168, BF16),
        (3, 1, 264, FP16),
        (3, 7, 1237, BF16),
        (4, 2, 2880, FP32),
        (4, 5, 8192, BF16),
        (6, 4, 16384, FP16),
        (6, 13, 7, FP32),
        (8, 1, 7168, BF16),
        (8, 19, 7168, BF16),
        (16, 5, 2880, BF16),
        (64, 3, 264, BF16),
        (2, 2, 150_001, BF16),
    ],
)
def test_equals_the_reference(backend, algorithm, ranks, tokens, hidden, dtype):
    with wb.World(ranks, backend=backend, seed=tokens) as world:
        check_both(world, draw(world, tokens, hidden, dtype=dtype), algorithm)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", WITH_STAGED)
@pytest.mark.parametrize(("ranks", "tokens"), [(2, 2048), (4, 60), (8, 2048), (64, 130)])
def test_large_messages(algorithm, ranks, tokens):
    with wb.World(ranks) as world:
        check_both(world, draw(world, tokens, 7168), algorithm)


@given(
    ranks=st.integers(1, 9),
    tokens=st.integers(0, 40),
    hidden=st.integers(1, 700),
    algorithm=st.sampled_from(WITH_STAGED),
    seed=st.integers(0, 2**32),
)
def test_any_shape_under_any_schedule(ranks, tokens, hidden, algorithm, seed):
    with wb.World(ranks, backend="cpu", seed=seed) as world:
        check_both(world, draw(world, tokens, hidden, seed=seed), algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_any_bit_pattern(backend, algorithm, dtype):
    """Every 16-bit value, words that look like a sentinel, subnormals, NaN and infinity."""
    words = np.array(
        [
            0,
            1 << 31,
            0x8000,
            0x80008000,
            0xFFFFFFFF,
            0x80000001,
            1,
            0x7F800000,
            0xFF800000,
            0x7C00FC00,
        ]
    )
    random_words = np.random.default_rng(0)
    with wb.World(3, backend=backend) as world:
        x = []
        for device in world.devices:
            special = random_words.choice(words, 2048).astype(np.uint32).view(np.int16)
            every = random_words.permutation(np.arange(65536).astype(np.int16))
            bits = np.concatenate([special, every, np.zeros(64, np.int16)])
            x.append(torch.from_numpy(bits).view(dtype).view(-1, 32).to(device))
        assert_exact(wb.all_reduce(world, x, algorithm=algorithm), exact_sum(x))
        normed, z = wb.all_reduce_rmsnorm(world, x, torch.ones_like(x[0][0]), algorithm=algorithm)
        assert_exact(z, exact_sum(x))
        assert_same_bits(normed)


def test_squares_do_not_overflow_float16_and_gains_may_be_float32(backend):
    with wb.World(2, backend=backend) as world:
        x = [each * 300 for each in draw(world, 3, 264, dtype=FP16)]
        weight = draw(world, 264, dtype=FP32)[0]
        normed, z = wb.all_reduce_rmsnorm(world, x, weight, eps=0.5, weight_bias=1.0)
        assert_exact(z, exact_sum(x))
        assert_normed(normed, z[0], weight, eps=0.5, bias=1.0)


@pytest.mark.parametrize("algorithm", WITH_STAGED)
def test_in_place_and_unaligned(backend, algorithm):
    with wb.World(3, backend=backend) as world:
        x = [each[1:].view(9, 2048) for each in draw(world, 9 * 2048 + 1)]
        residual, weight = draw(world, 9, 2048, seed=1), draw(world, 2048, seed=2)
        total = exact_sum(x)
        wb.all_reduce(world, x, out=x, algorithm=algorithm)
        assert_exact(x, total)
        expected = [(exact_sum(x).float() + each.float()).to(BF16) for each in residual]
        wb.all_reduce_rmsnorm(
            world, x, weight, residual=residual, out=x, residual_out=residual, algorithm=algorithm
        )
        for rank in range(3):
            assert torch.equal(residual[rank], expected[rank])
            assert_normed([x[rank]], expected[rank], weight[rank])


def assert_quantized(normed, z, weight, scale=None):
    exact = torch.nn.functional.rms_norm(z.double(), weight.shape, weight.double(), 1e-6)
    if scale is None:
        size = normed.group_size or len(weight)
        largest = torch.stack([each.abs().amax(1) for each in exact.split(size, 1)], 1)
        scale = largest.clamp(min=1e-30) / 448
        torch.testing.assert_close(normed.scales[0].double(), scale, rtol=1e-5, atol=0)
        scale = scale.repeat_interleave(size, 1)[:, : len(weight)]
    # Either neighbour will do only where float32's rounding decides between them.
    low, high = ((exact / scale * by).clamp(-448, 448).to(FP8).float() for by in (0.99999, 1.00001))
    for values, scales in zip(normed.values, normed.scales, strict=True):
        assert ((values.float() == low) | (values.float() == high)).all()
        assert torch.equal(values.view(torch.uint8), normed.values[0].view(torch.uint8))
        assert torch.equal(scales, normed.scales[0])


@pytest.mark.parametrize(  # that static scale saturates the largest values
    ("scale", "group_size"), [(None, None), (0.004, None), (None, 128)]
)
@pytest.mark.parametrize(
    ("algorithm", "tokens", "hidden", "dtype"),
    [
        ("oneshot", 2, 7168, BF16),
        ("oneshot", 0, 64, BF16),
        ("oneshot", 2, 70_001, BF16),
        ("twoshot", 9, 264, FP32),
        ("staged", 21, 1024, BF16),
    ],
)
def test_fp8_output(backend, algorithm, tokens, hidden, dtype, scale, group_size):
    with wb.World(3, backend=backend) as world:
        x, weight = draw(world, tokens, hidden, dtype=dtype), draw(world, hidden, dtype=dtype)[0]
        for each in x:
            each[1:2] = 0
        options = {
            "quantize": FP8,
            "scale": scale,
            "group_size": group_size,
            "algorithm": algorithm,
        }
        normed, z = wb.all_reduce_rmsnorm(world, x, weight, **options)
        assert_exact(z, exact_sum(x))
        assert_quantized(normed, z[0], weight, scale)
        assert normed.group_size == group_size


@pytest.mark.parametrize("group_size", [None, 128])
def test_fp8_output_in_pieces_and_its_check_can_fail(backend, monkeypatch, group_size):
    monkeypatch.setattr(config, "MAX_WORKSPACE_BYTES", 32 << 10)
    with wb.World(3, backend=backend) as world:
        x, weight = draw(world, 50, 264), draw(world, 264)[0]
        normed, z = wb.all_reduce_rmsnorm(world, x, weight, quantize=FP8, group_size=group_size)
        assert_quantized(normed, z[0], weight)
        normed.values[1].view(torch.uint8)[49, 263] ^= 1
        with pytest.raises(AssertionError):
            assert_quantized(normed, z[0], weight)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"quantize": FP8, "group_size": 64}, wb.Unimplemented),
        ({"quantize": FP8, "group_size": 128, "scale": 1.0}, wb.InvalidArgument),
        ({"group_size": 128}, wb.InvalidArgument),
        ({"batch_invariant": "no"}, wb.InvalidArgument),
    ],
)
def test_an_option_that_makes_no_sense_is_named(options, error):
    with wb.World(1, backend="cpu") as world:
        with pytest.raises(error, match=r"group_size|batch_invariant"):
            wb.all_reduce_rmsnorm(world, torch.ones(1, 256), torch.ones(256), **options)


def bits_of_one_row(world, hidden, batches, **options):
    """The distinct results of one float32 row, at the end of each (tokens, algorithm)."""
    row, weight = draw(world, hidden, dtype=FP32), draw(world, hidden, dtype=FP32, seed=1)[0]
    found = set()
    for tokens, algorithm in batches:
        x = draw(world, tokens, hidden, dtype=FP32, seed=tokens)
        for batch, own in zip(x, row, strict=True):
            batch[-1] = own
        normed, z = wb.all_reduce_rmsnorm(world, x, weight, algorithm=algorithm, **options)
        assert_normed(normed, z[0], weight)
        found.add(normed[0][-1].cpu().numpy().tobytes())
    return found


@pytest.mark.parametrize("hidden", [264, 1021, 7168])
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch_and_algorithm(backend, hidden):
    sizes = [2**power for power in range(12)] if backend == "cuda" else [1, 9]
    batches = list(product(sizes, ["auto", *WITH_STAGED]))
    with wb.World(3, backend=backend) as world:
        found = bits_of_one_row(world, hidden, batches, batch_invariant=True)
        with closing(world.duplicate()):  # which halves the world's share of the GPU
            found |= bits_of_one_row(world, hidden, batches[:2], batch_invariant=True)
    assert len(found) == 1


def test_with_an_h100s_grids_only_a_batch_invariant_row_keeps_its_bits():
    batches = [(1, "auto"), (16, "auto"), (150, "auto"), (2, "staged")]
    with wb.World(2, backend="cpu") as world:
        world.backend.full_grid = True
        assert len(bits_of_one_row(world, 3584, batches)) > 1
        assert len(bits_of_one_row(world, 3584, batches, batch_invariant=True)) == 1


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_order_of_a_batch_invariant_norm_is_one_for_all_batches_and_tunings(ranks):
    tuned = {"algorithm": "twoshot", "packs": 1, "threads": 224, "cluster": 4, "clusters": 2}
    share, orders = Share(ranks, Budget.of_gpu(132, ranks, True), 1 << 24), set()
    for tokens, found in product(range(1, 2049), ({}, tuned)):
        problem = config.Problem("", "auto", tokens * 7168, 7168, BF16, BF16, True)
        own = share._replace(tuned=lambda *_, found=found, **__: found)
        for each in config.choose(own, problem._replace(batch_invariant=True)):
            orders.add((each.defines["PACKS"], each.threads, each.cluster))
    assert len(orders) == 1


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (0, 3)])
def test_all_reduce_takes_any_shape(backend, shape):
    with wb.World(2, backend=backend) as world:
        x = draw(world, *shape)
        assert_exact(wb.all_reduce(world, x), exact_sum(x))


def test_bare_tensors_and_dlpack():
    with wb.World(1, backend="cpu") as world:
        assert torch.equal(wb.all_reduce(world, torch.ones(3)), torch.ones(3))
    with wb.World(2, backend="cpu") as world:
        arrays = [np.full(4, 1.5, np.float32), np.full(4, 2, np.float32)]
        wb.all_reduce(world, arrays, out=arrays)
        assert arrays[0].tolist() == arrays[1].tolist() == [3.5] * 4


def test_four_packs_a_thread(backend, monkeypatch):
    """The emulator's narrow blocks never choose this shape by themselves."""
    monkeypatch.setattr(config, "for_rows", lambda name, *_: config.Layout(name, 4, 32, 1, 2))
    with wb.World(2, backend=backend) as world:
        check_both(world, draw(world, 5, 1000), "oneshot")


def test_changing_sizes_across_a_wrapping_epoch(backend):
    choices = random.Random(0)
    with wb.World(4, backend=backend) as world:
        for header in world.header.local:  # the epoch, and the count of calls begun
            header.view(torch.int64)[[0, 16]] = -7 << 20
        calls = []
        with world.deferred():
            for seed, tokens in enumerate([40, 0, 1, 40, *choices.choices(range(12), k=60)]):
                x = draw(world, tokens, 264, seed=seed)
                calls.append((x, wb.all_reduce(world, x, algorithm=choices.choice(ALGORITHMS))))
        for x, y in calls:
            assert_exact(y, exact_sum(x))
        assert world.header.local[0].view(torch.int64)[0] == (64 - 7) << 20


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_message_larger_than_the_workspace_goes_in_pieces(backend, algorithm, monkeypatch):
    monkeypatch.setattr(config, "MAX_WORKSPACE_BYTES", 32 << 10)
    with wb.World(3, backend=backend) as world:
        check_both(world, draw(world, 50, 264), algorithm)
        assert world.workspace_bytes - world.header.nbytes <= 40 << 10


@given(
    ranks=st.sampled_from([1, 2, 3, 8, 64]),
    tokens=st.integers(0, 1 << 18),
    hidden=st.sampled_from([None, 1, 3, 9, 7168]),
    algorithm=st.sampled_from(ALGORITHMS),
)
def test_the_workspace_is_bounded(ranks, tokens, hidden, algorithm):
    elements = tokens * (hidden or 100)
    problem = config.Problem("bound", algorithm, elements, hidden, BF16, BF16, False)
    with wb.World(ranks, backend="cpu") as world:
        pieces = config.choose(Share(ranks, world.budget(), world.staging_bytes()), problem)
        assert sum(piece.numbers["elements"] for piece in pieces) == elements
        needed = max(piece.workspace_bytes for piece in pieces)
        world.workspace("sentinel", needed - 1024)  # so that it grows, by the most that it can
        world.workspace("sentinel", needed)
        bound = (1 << 20) + (3 * ranks if algorithm == "oneshot" else 6) * 2 * elements
        assert world.workspace_bytes <= min(bound, 256 << 20)


def test_two_shot_sends_fewer_bytes_in_more_hops():
    with wb.World(4, backend="cpu") as world:
        x, handshake = draw(world, 2048), 8
        wb.all_reduce(world, x, algorithm="oneshot")
        assert (world.traffic.bytes == (4096 + handshake) * (1 - np.eye(4))).all()
        assert world.traffic.hops.max() == 1
        world.traffic.clear()
        wb.all_reduce(world, x, algorithm="twoshot")
        assert (world.traffic.bytes == (2048 + handshake) * (1 - np.eye(4))).all()
        assert (world.traffic.messages == 5 * (1 - np.eye(4))).all()
        assert world.traffic.hops.max() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x, g: wb.all_reduce(w, x[:1]), "x has 1 tensors"),
        (lambda w, x, g: wb.all_reduce(w, x[0]), "must be a list"),
        (lambda w, x, g: wb.all_reduce(x, w), "must be a World"),
        (lambda w, x, g: wb.all_reduce(w, [x[0], x[1][:1]]), r"x\[1\] has shape"),
        (lambda w, x, g: wb.all_reduce(w, [x[0], x[1].float()]), r"x\[1\] has dtype"),
        (lambda w, x, g: wb.all_reduce(w, [x[0], x[1].to("meta")]), r"x\[1\] is on meta"),
        (lambda w, x, g: wb.all_reduce(w, [x[0], None]), "not a tensor"),
        (lambda w, x, g: wb.all_reduce(w, [each.t() for each in x]), "not contiguous"),
        (lambda w, x, g: wb.all_reduce(w, [each.bool() for each in x]), "dtype"),
        (lambda w, x, g: wb.all_reduce(w, x, algorithm="ring"), "algorithm must be"),
        (lambda w, x, g: wb.all_reduce(w, x, op="xor"), "op must be"),
        (lambda w, x, g: wb.all_reduce(w, x, out=x[::-1]), "overlaps"),
        (lambda w, x, g: wb.all_reduce(w, x, out=[torch.empty_like(x[0])] * 2), "overlaps"),
        (lambda w, x, g: wb.all_reduce(w, x, kernel=wb.Kernel.builtin("copy")), "kernel must"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g[:4]), r"weight\[0\] has shape"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g.half()), r"weight\[0\] has dtype"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, residual=[g, g]), r"residual\[0\]"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, [g, g], g), r"\[tokens, hidden\]"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, eps=-1), "eps must"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, eps=1e300), "eps must"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, scale=1.0), "go with quantize"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, quantize=FP8, scale=0), "scale must"),
        (
            lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, quantize=FP8, out=x),
            "has dtype",
        ),
        (lambda w, x, g: wb.all_gather(w, x, kernel=[1]), "kernel must"),
        (lambda w, x, g: wb.reduce_scatter(w, x, kernel=[1]), "kernel must"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, weight_bias=math.nan), "weight_bias"),
        (lambda w, x, g: wb.all_reduce_rmsnorm(w, x, g, out=x, residual_out=x), "overlaps"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, call, message):
    with wb.World(2, backend=backend) as world:
        with pytest.raises(wb.InvalidArgument, match=message):
            call(world, draw(world, 4, 8), draw(world, 8)[0])
        world.synchronize()
        assert not world.header.local[0].any()
