import math
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import workbench as wb
from workbench import layers
from workbench.layers.rows import launch

FP8 = torch.float8_e4m3fn
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
# A few lanes, a warp, a block, and more than a block's registers on either backend.
WIDTHS = st.sampled_from([1, 7, 8, 40, 129, 256, 1000, 2051, 16400])
ROWS, SKEW = st.integers(0, 5), st.sampled_from([0, 0, 1])
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
few = settings(max_examples=10)  # a GPU compiles each


def some_of(*names):
    return st.sets(st.sampled_from(names))


NORM_OPTIONS = ("weight", "beta", "bias", "residual", "second_residual", "alpha", "in_place")


@every_float
@few
@given(
    ROWS,
    WIDTHS,
    SKEW,
    st.sampled_from(["rms", "layer"]),
    some_of(*NORM_OPTIONS),
    st.sampled_from([None, None, torch.int8, FP8]),
    st.sampled_from([None, 0.02]),
)
@example(3, 16400, 0, "layer", set(NORM_OPTIONS), None, None)
@example(3, 16400, 0, "rms", set(NORM_OPTIONS), FP8, None)
@example(3, 520, 0, "layer", set(NORM_OPTIONS), torch.int8, 0.02)
def test_norm(
    world, randn, assert_near, assert_quantizes, dtype, rows, width, skew, kind, chosen, to, scale
):
    x = randn(rows, width, dtype=dtype, skew=skew)
    given = {name: randn(rows, width, dtype=dtype) for name in ("residual", "second_residual")}
    given |= {"weight": randn(width), "beta": randn(width, dtype=dtype), "bias": randn(width)}
    given = {name: value for name, value in given.items() if name in chosen}
    exact = {name: value.double() for name, value in given.items()}
    if {"alpha", "residual"} <= chosen:
        given["alpha"] = 1.75
    z = x.double() + exact.get("bias", 0) + exact.get("second_residual", 0)
    z = z + given.get("alpha", 1) * exact.get("residual", 0)
    if "in_place" in chosen:
        given |= {"out": None if to else x, "residual_out": given.get("residual")}
    normed, new_residual = layers.norm(
        world, x, kind=kind, eps=1e-3, prenorm=True, quantize=to, scale=to and scale, **given
    )
    assert_near(new_residual, z)
    plain = functional.rms_norm if kind == "rms" else functional.layer_norm
    expected = plain(new_residual.double(), [width], eps=1e-3) * exact.get("weight", 1)
    expected = expected + exact.get("beta", 0)
    if to is None:
        assert_near(normed, expected)
        assert (normed is x) == ("in_place" in chosen)
    else:
        assert_quantizes(normed, expected, scale)


def test_layer_norm_of_a_row_far_from_zero(world, randn):
    x = randn(2, 512) + 3000
    expected = functional.layer_norm(x.double(), [512], eps=1e-6)
    assert (layers.norm(world, x, kind="layer") - expected).abs().max() < 2e-3


@pytest.mark.parametrize(("kind", "width", "offset"), [("rms", 64, 128), ("layer", 20, 3)])
def test_head_norm_leaves_the_rest_of_the_row(world, randn, assert_near, kind, width, offset):
    x, weight, beta = randn(5, 512, dtype=torch.bfloat16), randn(width), randn(width)
    expected, heads = x.double(), slice(offset, offset + 3 * width)
    plain = functional.rms_norm if kind == "rms" else functional.layer_norm
    normed = plain(expected[:, heads].view(5, 3, width), [width], eps=1e-6) * weight + beta
    expected[:, heads] = normed.flatten(1)
    assert layers.head_norm(world, x, weight, beta, heads=3, offset=offset, kind=kind) is x
    assert_near(x, expected)


FUNCTIONS = {
    "identity": lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "silu": lambda x: x / (1 + (-x).exp()),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
@settings(max_examples=5)
@given(
    st.sampled_from(FLOATS),
    ROWS,
    WIDTHS,
    SKEW,
    st.sampled_from([None, "gate", "gate_up"]),
    some_of("bias", "gate_bias", "scale", "in_place"),
)
@example(torch.float32, 3, 40, 0, "gate", {"bias", "gate_bias", "scale", "in_place"})
@example(torch.bfloat16, 3, 129, 0, "gate_up", {"bias", "gate_bias"})
def test_activation(world, randn, assert_near, kind, dtype, rows, width, skew, gating, chosen):
    x, gate = (randn(rows, width, dtype=dtype, skew=skew).mul_(3) for _ in range(2))
    given = {"bias": randn(width), "scale": randn(width).abs() + 0.5}
    given |= {"gate_bias": randn(width, dtype=dtype)} if gating else {}
    given = {name: value for name, value in given.items() if name in chosen}
    up, gates = x.double() + given.get("bias", 0), gate.double() + given.get("gate_bias", 0)
    expected = FUNCTIONS[kind](gates) * up if gating else FUNCTIONS[kind](up)
    if gating == "gate_up":
        got = layers.activation(world, torch.cat([gate, x], 1), kind, gate_up=True, **given)
    else:
        out = x if "in_place" in chosen else None
        got = layers.activation(world, x, kind, gate=gating and gate, out=out, **given)
    assert_near(got, expected / given.get("scale", 1))


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "sigmoid", "relu"])
def test_activations_far_out(world, device, kind):
    x = torch.tensor([-1e30, -200.0, -90, 0, 90, 200, 1e30, math.nan], device=device)
    got = layers.activation(world, x, kind)
    torch.testing.assert_close(got, FUNCTIONS[kind](x.double()).float(), equal_nan=True)


@every_float
@few
@given(
    WIDTHS,
    SKEW,
    st.sampled_from([None, torch.bool, torch.float16]),
    st.sampled_from([None, (3, 4), (2, 1, 1), ()]),
    st.booleans(),
    st.sampled_from(FLOATS),
)
@example(16400, 0, torch.bool, (3, 4), True, torch.float32)
@example(40, 0, torch.float16, (2, 1, 1), True, torch.bfloat16)
def test_softmax(world, randn, assert_near, dtype, keys, skew, mask_dtype, bias_shape, alibi, to):
    x, given = randn(2, 3, 4, keys, dtype=dtype, skew=skew), {}
    scores = x.double() * 0.7
    if bias_shape is not None:
        given["bias"] = randn(*bias_shape, keys, dtype=dtype)
        scores = scores + given["bias"]
    if alibi:
        given["alibi_slopes"] = randn(3).abs() / 8
        place = torch.arange(keys, device=x.device)
        scores = scores + given["alibi_slopes"].double()[:, None, None] * (place - keys)
    if mask_dtype is not None:
        kept = randn(2, 4, keys) > -0.5
        kept[1, 2] = False
        given["mask"] = kept.to(mask_dtype)
        scores = scores.where(kept[:, None], -math.inf)
    got = layers.softmax(world, x, scale=0.7, dtype=to, out=x if to == dtype else None, **given)
    assert_near(got, scores.softmax(-1).nan_to_num(0.0))
    assert got.dtype == to and (mask_dtype is None or not got[1, :, 2].any())


@pytest.mark.parametrize("causal", [True, False])
def test_masks_from_lengths(causal):
    mask = layers.attention_mask([3, 1], torch.tensor([0, 3]), causal=causal, dtype=torch.float16)
    first = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]] if causal else [[1, 1, 1, 0]] * 3
    assert mask.tolist() == [first, [[1] * 4, [0] * 4, [0] * 4]] and mask.dtype == torch.float16
    assert layers.attention_mask([2]).tolist() == [[[True, False], [True, True]]]


@pytest.mark.parametrize("to", [torch.int8, FP8], ids=str)
@few
@given(
    st.sampled_from(FLOATS),
    ROWS,
    WIDTHS,
    SKEW,
    some_of("smoother", "shift", "pad_rows"),
    st.sampled_from([{}, {"scale": 0.01}, {"group_size": 128}, {"group_size": 20}]),
)
@example(torch.bfloat16, 3, 2880, 0, {"smoother", "shift", "pad_rows"}, {"group_size": 128})
@example(torch.float16, 2, 64, 0, {"smoother", "shift"}, {"scale": 0.01})
def test_quantize(world, randn, assert_quantizes, to, dtype, rows, width, skew, chosen, scaling):
    x = randn(rows, width, dtype=dtype, skew=skew)
    x[1:2] = 0
    given = {"smoother": randn(width).abs() + 0.5, "shift": randn(width), "pad_rows": 4}
    given = {name: value for name, value in given.items() if name in chosen}
    exact = x.double() / given.get("smoother", 1) + given.get("shift", 0)
    exact = functional.pad(exact, (0, 0, 0, -rows % given.get("pad_rows", 1)))
    got = layers.quantize(world, x, to, **given, **scaling)
    assert got.values.shape == exact.shape
    assert_quantizes(got, exact, scaling.get("scale"))


def test_the_checks_notice_a_wrong_result(world, randn, assert_near, assert_quantizes):
    x = randn(2, 64, dtype=torch.bfloat16)
    with pytest.raises(AssertionError):
        assert_near(x, x.double() * 1.01)
    right = layers.quantize(world, x, torch.int8)
    with pytest.raises(AssertionError):
        assert_quantizes(right._replace(values=right.values | 1), x.double())


@pytest.mark.parametrize("name", ["norm", "activation", "softmax", "quantize", "rope_write"])
def test_many_rows_on_several_ranks(backend, name):
    """Threads then take several chunks."""
    tokens = 1100 if backend == "cuda" else 40 if name != "softmax" else 5
    hidden = 4096 if backend == "cuda" else 2048
    table = wb.sweep(
        name, backend=backend, ranks=2, tokens=tokens, hidden=hidden, samples=1, progress=False
    )
    assert table.correct.all() and set(table.contender) == {"workbench", "torch"}, table.note


def test_a_small_grid_covers_all_rows(world, randn, assert_near, monkeypatch):
    whole = launch.Grid
    monkeypatch.setattr(
        launch, "Grid", lambda _, threads, items, __, *rest: whole(2, threads, items, True, *rest)
    )
    x = randn(70, 48)
    assert_near(layers.norm(world, x), functional.rms_norm(x.double(), [48], eps=1e-6))
    assert_near(layers.activation(world, x, "relu"), x.double().relu())


def test_a_norm_without_its_barrier_fails_the_check(monkeypatch):
    broken = wb.Kernel.builtin("norm").replace("__syncthreads();", "", file="layers/rows.cuh")
    monkeypatch.setattr("workbench.runtime.jit.builtin.source", lambda name: broken.parsed)
    assert not wb.check("norm", ranks=1, schedules=2, progress=False)


def test_all_options_at_once_compile_for_gpus(compile_for_gpus):
    def launch_all(world):
        x, column = [torch.zeros(2, 4, 3, 36, dtype=torch.float16)] * 8, torch.ones(36)
        added = {"residual": x, "second_residual": x, "bias": column, "prenorm": True}
        layers.norm(world, x, column, column, kind="layer", quantize=FP8, **added)

    assert compile_for_gpus(launch_all) == {"norm"}


X = torch.zeros(4, 16)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (wb.Unimplemented, partial(layers.norm, x=X, kind="group")),
        (wb.Unimplemented, partial(layers.norm, x=X, quantize=torch.float8_e5m2)),
        (wb.Unimplemented, partial(layers.norm, x=X, weight_bias=1.0)),
        (wb.Unimplemented, partial(layers.norm, x=X.double())),
        (wb.Unimplemented, partial(layers.activation, x=X, kind="mish")),
        (wb.Unimplemented, partial(layers.quantize, x=X, dtype=torch.uint8)),
        (wb.Unimplemented, partial(layers.quantize, x=X, axis=0)),
        (wb.Unimplemented, partial(layers.softmax, x=X, mask=X.long())),
        (wb.InvalidArgument, partial(layers.norm, x=X, alpha=2.0)),
        (wb.InvalidArgument, partial(layers.norm, x=X, scale=2.0)),
        (wb.InvalidArgument, partial(layers.norm, x=X, eps=-1.0)),
        (wb.InvalidArgument, partial(layers.norm, x=X, weight=torch.ones(15))),
        (wb.InvalidArgument, partial(layers.norm, x=X, out=X, residual_out=X)),
        (wb.InvalidArgument, partial(layers.norm, x=X[:3], out=X[1:])),
        (
            wb.InvalidArgument,
            partial(layers.head_norm, x=X, weight=torch.ones(8), heads=2, offset=1),
        ),
        (wb.InvalidArgument, partial(layers.activation, x=X, gate_bias=torch.ones(16))),
        (wb.InvalidArgument, partial(layers.activation, x=X, gate=X, gate_up=True)),
        (wb.InvalidArgument, partial(layers.quantize, x=X, scale=0.0)),
        (wb.InvalidArgument, partial(layers.quantize, x=X, scale=1.0, group_size=8)),
        (wb.InvalidArgument, partial(layers.softmax, x=X, mask=X[:3])),
        (wb.InvalidArgument, partial(layers.softmax, x=X, alibi_slopes=torch.ones(4))),
    ],
)
def test_refusals(error, call):
    with wb.World(1, backend="cpu") as world, pytest.raises(error):
        call(world)
