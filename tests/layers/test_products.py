import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import workbench as wb
from workbench import layers

FP8 = torch.float8_e4m3fn


def assert_close(got, exact, tolerance=1e-5):
    assert got.shape == exact.shape
    assert not exact.numel() or (got - exact).abs().max() <= tolerance * exact.abs().max()


@given(
    st.sampled_from([(), (3,)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1.0, -0.5]),
    st.sampled_from([None, (7,), (1, 7), (5, 7)]),
    st.sampled_from([0.0, 1.0, 2.5]),
    st.booleans(),
)
def test_gemm(randn, batch, flip_a, flip_b, alpha, c_shape, beta, into):
    a, b, c = randn(*batch, 5, 9), randn(*batch, 9, 7), c_shape and randn(*c_shape)
    expected = alpha * a.double() @ b.double() + (beta * c if c_shape else 0)
    out = randn(*batch, 5, 7) if into else None
    got = layers.gemm(
        a.mT if flip_a else a,
        b.mT if flip_b else b,
        c,
        transpose_a=flip_a,
        transpose_b=flip_b,
        alpha=alpha,
        beta=beta if c_shape else 1.0,
        activation="silu",
        out=out,
    )
    assert_close(got, functional.silu(expected))
    assert out is None or got is out


def test_compute_and_result_types(randn):
    a, b = randn(8, 64, dtype=torch.bfloat16), randn(64, 8, dtype=torch.bfloat16)
    exact = a.double() @ b.double()
    assert layers.gemm(a, b).dtype == torch.bfloat16
    assert_close(layers.gemm(a, b, compute_dtype=torch.float32, dtype=torch.float32), exact)
    narrow = layers.gemm(a.float(), b, compute_dtype=torch.bfloat16)
    assert narrow.dtype == torch.float32 and torch.equal(narrow, (a @ b).float())


@pytest.mark.parametrize("to", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize("scaling", [{}, {"scale": 0.03}, {"group_size": 16}], ids=str)
def test_quantised_operands(world, randn, to, scaling):
    for rows in (3, 32):  # torch has 8-bit kernels for some shapes only
        a, b, c = (
            randn(rows, 64, dtype=torch.bfloat16),
            randn(48, 64, dtype=torch.bfloat16),
            randn(48),
        )
        small_a, small_b = (layers.quantize(world, x, to, **scaling) for x in (a, b))
        for left, right in ((small_a, b), (a, small_b), (small_a, small_b)):
            x, y = (each if torch.is_tensor(each) else each.dequantize() for each in (left, right))
            got = layers.gemm(left, right, c, transpose_b=True, alpha=0.5, beta=2.0)
            assert got.dtype == torch.bfloat16
            assert_close(got, 0.5 * x.double() @ y.double().T + 2 * c, 1e-2)
    exact = small_a.dequantize().double().T @ small_a.dequantize().double()
    assert_close(layers.gemm(small_a, small_a, transpose_a=True, dtype=torch.float32), exact)


def test_a_limit_on_multiprocessors(randn, backend):
    a = randn(256, 256, dtype=torch.bfloat16)
    if backend == "cpu":
        with pytest.raises(wb.Unimplemented, match="SMs"):
            layers.gemm(a, a, sms=8)
        return
    before = torch._C._get_sm_carveout_experimental(), torch.backends.cuda.preferred_blas_library()
    assert_close(layers.gemm(a, a, sms=8), a.double() @ a.double(), 1e-2)
    assert before == (
        torch._C._get_sm_carveout_experimental(),
        torch.backends.cuda.preferred_blas_library(),
    )


def test_grouped_gemm(randn):
    shapes = [(2, 3, 4), (0, 5, 2), (7, 1, 3)]
    a, b, c = ([randn(s[i], s[j]) for s in shapes] for i, j in ((0, 1), (2, 1), (0, 2)))
    got = layers.grouped_gemm(a, b, c, transpose_b=True, alpha=2.0, beta=-1.0)
    for result, x, y, z in zip(got, a, b, c, strict=True):
        assert_close(result, 2 * x.double() @ y.double().T - z)


def layer_with_adapters(randn, rows, columns, width):
    """And what it does, in float64. The last row has no request."""
    first, second = (layers.Adapter(randn(r, columns), randn(width, r), 0.5 * r) for r in (2, 3))
    lora = layers.Lora([first, first, None, second], [2, 1, 2, rows - 6])
    layer = layers.Linear(randn(width, columns), randn(width), lora)
    deltas = [each.scale * each.b.double() @ each.a.double() for each in (first, second)]
    by_row = [deltas[0]] * 3 + [0] * 2 + [deltas[1]] * (rows - 6) + [0]
    weights = torch.stack([layer.weight.double() + delta for delta in by_row])
    return layer, lambda x: torch.einsum("roi,ri->ro", weights, x.double()) + layer.bias


def test_each_request_has_its_adapter(randn):
    x, (layer, exact) = randn(9, 6), layer_with_adapters(randn, 9, 6, 5)
    assert_close(layers.linear(x, *layer), exact(x))
    assert_close(layers.linear(x, *layer, activation="gelu"), functional.gelu(exact(x)))


@pytest.mark.parametrize("pieces", [None, 2, 64])
@pytest.mark.parametrize("scaling", [None, {}, {"scale": 0.03}, {"group_size": 8}], ids=str)
def test_linear_beside_collectives(backend, randn, pieces, scaling):
    with wb.World(3, backend=backend) as world:

        def inputs(rows):
            x = [randn(rows, 16) for _ in range(3)]
            if scaling is None:
                return x, x
            small = layers.quantize(world, x, torch.int8, **scaling)
            return small, small.dequantize()

        made, exact = zip(*(layer_with_adapters(randn, 15, 16, 8) for _ in range(3)), strict=True)
        options = {"pieces": pieces, "dtype": torch.float32}
        x, floats = inputs(5)
        out, gathered = layers.all_gather_linear(
            world, x, list(made), return_gathered=True, **options
        )
        for rank, whole in enumerate(gathered if scaling is None else gathered.dequantize()):
            assert torch.equal(whole, torch.cat(floats))
            assert_close(out[rank], exact[rank](whole))
        x, floats = inputs(15)
        shares = layers.linear_reduce_scatter(world, x, list(made), **options)
        assert_close(torch.cat(shares), sum(f(own) for f, own in zip(exact, floats, strict=True)))


@pytest.mark.gpu
def test_pieces_replay_in_a_graph():
    with wb.World(2) as world:
        x = [torch.randn(64, 32, device="cuda") for _ in range(2)]
        layer = layers.Linear(torch.randn(32, 32, device="cuda"))

        def both():
            hidden = layers.all_gather_linear(world, x, layer, pieces=2)
            return layers.linear_reduce_scatter(world, hidden, layer, pieces=2)

        both()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = both()
        x[1].normal_()
        graph.replay()
        weight = layer.weight.double()
        assert_close(torch.cat(out), 2 * torch.cat(x).double() @ weight.T @ weight.T)


def test_embedding(randn, device):
    table, places, kinds, image = randn(10, 4), randn(8, 4), randn(2, 4), randn(2, 4)
    ids, mask, positions, types = torch.tensor(
        [[3, 9, -7, 99, 50, 0], [1, 1, 0, 0, 0, 1], [0, 1, 2, 3, 4, 7], [0, 0, 1, 1, 1, 0]],
        device=device,
    )
    got = layers.embedding(
        ids,
        table,
        scale=2.0,
        text_mask=mask,
        positions=positions,
        position_table=places,
        token_types=types,
        token_type_table=kinds,
        features=[image],
        feature_starts=[2],
    )
    expected = places[positions].double() + kinds[types]
    expected[[0, 1, 5]] += 2 * table[[3, 9, 0]]
    expected[2:4] = image
    assert_close(got, expected)


def test_the_torch_calls_that_the_docs_name(randn):
    scales, rows = randn(3), randn(3, 2, 3)
    scaled = torch.einsum("m,m...->m...", scales, rows)
    assert all(torch.equal(scaled[row], scales[row] * rows[row]) for row in range(3))
    logits, labels = randn(3, 5), torch.tensor([4, 0, 2], device=rows.device)
    loss = functional.cross_entropy(logits, labels, reduction="none")
    assert_close(loss, logits.double().logsumexp(1) - logits[range(3), labels])


def test_refusals():
    a, ids = torch.zeros(4, 4), torch.tensor([0, 4])
    for error, call in [
        (wb.Unimplemented, lambda: layers.gemm(a, a, activation="mish")),
        (wb.Unimplemented, lambda: layers.gemm(a.int(), a.int())),
        (wb.Unimplemented, lambda: layers.gemm(a, a, stream=1)),
        (wb.InvalidArgument, lambda: layers.gemm(a, a[:3])),
        (wb.InvalidArgument, lambda: layers.gemm(a, a.half())),
        (wb.InvalidArgument, lambda: layers.gemm(a, a, a[:3])),
        (wb.InvalidArgument, lambda: layers.gemm(a, a, beta=2.0)),
        (wb.InvalidArgument, lambda: layers.gemm(a, a, out=a)),
        (wb.InvalidArgument, lambda: layers.gemm(layers.Quantized(a.char(), a), a)),
        (wb.InvalidArgument, lambda: layers.grouped_gemm([a], [a, a])),
        (wb.InvalidArgument, lambda: layers.linear(a, a, lora=layers.Lora([None], [5]))),
        (
            wb.InvalidArgument,
            lambda: layers.linear(a, a, lora=layers.Lora([layers.Adapter(a, a[:3])], [2])),
        ),
        (wb.InvalidArgument, lambda: layers.embedding(ids, a)),
        (wb.InvalidArgument, lambda: layers.embedding(ids[:1], a, positions=ids[:1])),
        (
            wb.InvalidArgument,
            lambda: layers.embedding(ids[:1], a, features=[a], feature_starts=[0]),
        ),
    ]:
        with pytest.raises(error):
            call()
    with (
        wb.World(3, backend="cpu") as world,
        pytest.raises(wb.InvalidArgument, match="multiple of 3"),
    ):
        layers.linear_reduce_scatter(world, [a] * 3, layers.Linear(a))
