import pytest
import torch

from workbench.experiments.compare import first_difference
from workbench.experiments.record import Expected

RIGHT = torch.tensor([1.0, -3.0, 0.0, torch.inf, torch.nan], dtype=torch.bfloat16)


def nudged(index, ulps):
    result = RIGHT.clone()
    result.view(torch.int16)[index] += ulps
    return result


@pytest.mark.parametrize(
    ("got", "ulps", "tolerance", "passes"),
    [
        (RIGHT, 0, None, True),
        (nudged(2, -(1 << 15)), 0, None, True),  # the sign of a zero
        (nudged(0, 1), 0, None, False),
        (nudged(1, 1), 1, None, True),
        (nudged(1, 2), 1, None, False),
        (nudged(0, 20), 0, 8.0, True),
        (nudged(0, 30), 0, 8.0, False),
        (nudged(3, -1), 1, 8.0, False),  # finite for infinite
        (RIGHT.nan_to_num(0, torch.inf), 1, 8.0, False),
        (torch.full_like(RIGHT, torch.nan), 1, 8.0, False),
        (RIGHT.float(), 1, 8.0, False),
        (RIGHT[:2], 1, 8.0, False),
        (None, 1, 8.0, False),
    ],
)
def test_what_counts_as_right(got, ulps, tolerance, passes):
    expected = {"out": Expected([RIGHT.double()] * 2, torch.bfloat16, ulps)}
    assert (first_difference([RIGHT, got], expected, tolerance) is None) == passes


def test_moved_data_gets_no_tolerance():
    expected = {"out": Expected([RIGHT], torch.bfloat16, rounded=False)}
    assert "element 0" in first_difference([nudged(0, 1)], expected, 8.0)
