from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import workbench as wb


@pytest.fixture
def world(backend):
    """One rank, which takes bare tensors."""
    torch.manual_seed(0)
    with wb.World(1, backend=backend) as world:
        yield world


@pytest.fixture
def device(backend):
    torch.manual_seed(0)
    return torch.device("cuda", 0) if backend == "cuda" else torch.device("cpu")


@pytest.fixture
def randn(device):
    """`skew` moves the tensor that many elements off its aligned address."""

    def make(*shape, dtype=torch.float32, skew=0):
        values = torch.randn(torch.Size(shape).numel() + skew, device=device).to(dtype)
        return values[skew:].view(shape)

    return make


@pytest.fixture(scope="session")
def assert_near():
    """Within `roundings` of the result's dtype from a float64 oracle, and float32's own noise."""

    def check(got, exact, roundings=1.0):
        assert got.shape == exact.shape
        noise = 3e-6 * exact.abs().max() + 1e-7 if exact.numel() else 0
        allowed = roundings * torch.finfo(got.dtype).eps / 2 * exact.abs() + noise
        wrong = ~((got.double() - exact).abs() <= allowed)
        assert not wrong.any(), f"{got[wrong][:4]} is not {exact[wrong][:4]}"

    return check


@pytest.fixture(scope="session")
def assert_quantizes():
    """Values are the nearest to `exact / scales`, and scales that were found fill the range."""

    def check(got, exact, static=None):
        limit = 127 if got.values.dtype == torch.int8 else 448
        size = got.group_size or exact.shape[-1]
        largest = torch.stack([part.abs().amax(-1) for part in exact.split(size, -1)], -1)
        scales = largest.clamp(min=1e-30) / limit if static is None else largest * 0 + static
        torch.testing.assert_close(got.scales.double().expand_as(scales), scales, rtol=2e-5, atol=0)
        each = scales.repeat_interleave(size, -1)[..., : exact.shape[-1]]
        wanted = (exact / each).clamp(-limit, limit)
        step = 1 if limit == 127 else (wanted.abs().clamp(min=2**-6).log2().floor() - 3).exp2()
        assert ((got.values.double() - wanted).abs() <= step / 2 + 4e-3).all()
        torch.testing.assert_close(
            got.dequantize().double(), got.values.double() * each, rtol=3e-5, atol=0
        )

    return check


@pytest.fixture(scope="session")
def transformers(need):
    need(find_spec("transformers"), "transformers")
    return import_module("transformers")
