"""The kernel that streams experts' matrices, and layers with FP8 weights."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.moe import reference
from workbench.moe.experts import Experts, activate, run_experts
from workbench.moe.product import product
from workbench.moe.weights import FP8, narrow
from workbench.runtime.launch.plan import recording

BF16 = torch.bfloat16
SHAPE = wb.ModelShape(256, 8, 2, 128, 128)
RULES = [
    {},
    {"activation": "gelu"},
    {"activation": "gelu_pytorch_tanh"},
    {"activation": "relu2", "gated": False},
    {"activation": "relu", "swiglu_limit": 0.5, "swiglu_clamp": "activated"},
    {"swiglu_limit": 0.5, "swiglu_clamp": "inputs"},
    {"swiglu_limit": 0.5},
]


@pytest.fixture(scope="module")
def world(backend):
    with wb.World(2, backend=backend) as world:
        yield world


def drawn(world, *size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(world.devices[0])


@pytest.mark.parametrize(
    ("dtype", "fp8_rows", "fp8_weights", "rows_each"),
    [
        (BF16, False, False, 1),
        (BF16, True, False, 8),
        (BF16, True, True, 40),
        (torch.float16, False, True, 8),
    ],
    ids=str,
)
@settings(max_examples=5)
@given(data=st.data())
def test_experts_match_float64_and_read_no_unused_row(
    world, dtype, fp8_rows, fp8_weights, rows_each, data
):
    hidden, inner = (data.draw(st.sampled_from(each)) for each in ([16, 272, 1104], [16, 144]))
    counts = data.draw(st.lists(st.sampled_from([0, 0, 1, 9, 35]), min_size=2, max_size=4))
    shape = wb.ModelShape(hidden, len(counts), 1, inner, **data.draw(st.sampled_from(RULES)))
    weights = wb.moe.Weights.random(shape, dtype, world.devices[0])
    biases = (drawn(world, *each.shape[:2]).to(dtype) for each in (weights.gate_up, weights.down))
    weights = replace(weights, gate_up_bias=next(biases), down_bias=next(biases))
    weights.gate_up[:, :128, :128] *= 3  # so that a block cannot do with its neighbour's scale
    weights = weights.in_fp8() if fp8_weights else weights
    x, scales, used = drawn(world, sum(counts) + 3, hidden).to(dtype), None, sum(counts)
    x[:, :128] /= 4
    x[used:] = math.nan
    exact, by = x.double(), drawn(world, len(x), seed=1)
    if fp8_rows:
        x, scales = reference.quantize(x)
        x, exact = x.contiguous(), reference.dequantize(x, scales, torch.float64)
    # The first rank has all the experts, and the second none.
    held = range(len(counts)), range(0)
    experts = [Experts(weights, shape, each, dtype, x.device) for each in held]
    offsets = torch.tensor([0, *counts], device=x.device).cumsum(0).int()
    of_rows = {"x_scales": None if scales is None else [scales] * 2, "row_weights": [by] * 2}
    with recording(world) as launched:
        got = run_experts(world, experts, [x] * 2, [offsets] * 2, rows_each=rows_each, **of_rows)
    assert [call.plan.operation for call in launched] == ["moe_product"] * 2
    for expert, rows in enumerate(torch.arange(used).split(counts)):
        gate_up, down = (weights.matrix(n, torch.float64, expert) for n in ("gate_up", "down"))
        products = (exact * by[:, None])[rows] @ gate_up.mT + weights.gate_up_bias[expert]
        activated = activate(products, shape)
        right = activated @ down.mT + weights.down_bias[expert]
        allowed = torch.finfo(dtype).eps * (activated.abs() @ down.abs().mT + right.abs()) + 1e-5
        assert ((got[0][rows] - right).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_every_fp8_number_is_widened_exactly_and_no_unused_row_is_written(world, dtype):
    numbers = torch.arange(256, device=world.devices[0]).byte().view(FP8).float().nan_to_num()
    matrix = numbers.view(1, 16, 16)
    x, scales = torch.eye(20, 16).to(matrix.device, dtype), torch.ones_like(matrix[:, :1, :1])
    out = [torch.full_like(x, 7) for _ in range(2)]
    offsets = [torch.tensor([0, 16], dtype=torch.int32, device=x.device)] * 2
    product(
        world, [x] * 2, [matrix.to(FP8)] * 2, dtype, offsets=offsets, scales=[scales] * 2, out=out
    )
    assert torch.equal(out[1][:16].float(), matrix[0].mT) and out[1][16:].eq(7).all()


def test_rows_find_their_expert_among_many():
    assert wb.sweep(
        "moe_product", ranks=1, tokens=70, hidden=16, outputs=8, experts=[33, 1100]
    ).correct.all()


def block_fp8_layer(x, weights, shape):
    """As DeepSeek-V3's own code computes it: each product's rows are rounded to FP8 first."""

    def network(rows, prefix, *expert):
        for name in ("gate_up", "down"):
            rounded = reference.dequantize(*reference.quantize(rows), torch.float32)
            rows = (rounded @ weights.matrix(prefix + name, torch.float32, *expert).mT).to(BF16)
            rows = activate(rows, shape) if name == "gate_up" else rows
        return rows.float()

    ids, shares = reference.gate(x.float() @ weights.router.float().mT, **shape.gate_options())
    every = torch.stack([network(x, "", expert) for expert in range(shape.experts)], 1)
    chosen = every.gather(1, ids.long()[..., None].expand(-1, -1, shape.hidden))
    return (chosen * shares[..., None]).sum(1) + network(x, "shared_")


@pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16 rows", "fp8 rows"])
def test_fp8_weights_err_no_more_than_the_block_fp8_reference(world, fp8):
    weights = wb.moe.Weights.random(SHAPE, device=world.devices[0]).in_fp8()
    layer = wb.moe.Layer(world, SHAPE, weights, max_tokens=6, fp8=fp8)
    assert layer.dtype == BF16 and layer.experts[0].tensors["down"].dtype == FP8
    x = drawn(world, 12, 256).to(BF16)
    exact = reference.layer(x.double(), weights, SHAPE)
    ours, theirs = torch.cat(layer(list(x.chunk(2)))), block_fp8_layer(x, weights, SHAPE)
    assert (ours - exact).norm(dim=1).max() <= (theirs - exact).norm(dim=1).max()


def test_narrowing_gives_each_block_its_own_scale():
    matrices = torch.randn(2, 130, 260, generator=torch.Generator().manual_seed(0))
    matrices[1, 128:, 128:256] *= 1e6
    values, scales = narrow(matrices)
    assert scales.shape == (2, 2, 3) and (scales > 1).nonzero().tolist() == [[1, 1, 1]]
    back = wb.moe.Weights(matrices, values, values, gate_up_scales=scales).matrix(
        "gate_up", torch.float32
    )
    torch.testing.assert_close(back, matrices, rtol=2**-4, atol=1e-4)


def test_fp8_weights_need_their_scales_and_are_widened_aloud():
    weights = wb.moe.Weights.random(SHAPE).in_fp8()
    with wb.World(1, backend="cpu") as world:
        with pytest.raises(wb.InvalidArgument, match="down_scales goes with down"):
            wb.moe.Layer(world, SHAPE, replace(weights, down_scales=None))
        with pytest.raises(wb.InvalidArgument, match=r"makes \[8, 2, 1\]"):
            wb.moe.Layer(world, SHAPE, replace(weights, down_scales=weights.gate_up_scales))
        with pytest.warns(UserWarning, match="widened to torch.float32"):
            layer = wb.moe.Layer(world, SHAPE, weights, dtype=torch.float32)
        x = drawn(world, 3, 256)
        torch.testing.assert_close(layer(x), reference.layer(x, weights, SHAPE))


def test_the_study_checks_each_contender_and_counts_the_used_weights(backend):
    shape = wb.ModelShape(256, 8, 2, 128, 128)
    table = wb.sweep(
        "moe_layer",
        backend=backend,
        model=shape,
        ranks=1,
        tokens=1,
        weights=["bfloat16", "fp8"],
        samples=3,
        calls=4,
        contenders=["workbench", "torch"],
    )
    assert table.correct.all() and list(table.contender) == ["workbench", "torch", "workbench"]
    inner = 128 if backend == "cuda" else 8
    assert table.weight_bytes[0] == (2 + 1) * 3 * 256 * inner * 2
    assert backend == "cpu" or (table.weight_floor_us < table.latency_us).all()
