import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.runtime.cuda.crowding import Footprint, fit_together

MULTIPROCESSORS = 132


def grid(blocks, stacked, shared_bytes=0, build="a kernel"):
    return Footprint(build, blocks, stacked, stacked * MULTIPROCESSORS, shared_bytes)


# An MoE dispatch and a combine with the norm in turns, as they fared on an H200.
# How many blocks stack is worked out from their registers.
@pytest.mark.parametrize(
    ("ranks", "dispatch", "combine", "ran"),
    [
        (8, grid(16, 4), grid(28, 4, 4112), True),
        (8, grid(16, 4), grid(8, 1, 4112), False),
        (8, grid(30, 4), grid(16, 2, 4112), False),
        (4, grid(30, 4), grid(16, 2, 4112), True),
        (4, grid(30, 4), grid(56, 4, 4112), True),
        (4, grid(30, 4), grid(56, 8, 4112), False),
        (2, grid(58, 4), grid(64, 2, 4112), True),
    ],
)
def test_what_deadlocked_does_not_start_early(ranks, dispatch, combine, ran):
    assert fit_together(dispatch, combine, ranks, MULTIPROCESSORS) == ran
    assert fit_together(combine, dispatch, ranks, MULTIPROCESSORS) == ran
    assert fit_together(dispatch, combine, 1, MULTIPROCESSORS)


def test_two_kernels_with_shared_memory_need_multiprocessors_of_their_own():
    for blocks, fits in ((16, True), (17, False)):
        earlier, later = grid(blocks, 4, 512), grid(blocks, 4, 512, "another")
        assert fit_together(earlier, later, 4, MULTIPROCESSORS) == fits
        assert fit_together(earlier, earlier, 4, MULTIPROCESSORS)


@given(st.data(), st.integers(1, 8), st.integers(1, 8), st.integers(1, 12))
def test_what_may_start_early_fits_wherever_the_earlier_blocks_are(data, earlier, later, blocks):
    landed = data.draw(st.lists(st.integers(0, earlier), min_size=6, max_size=6))
    places = sum((earlier - taken) * later // earlier for taken in landed)
    first = Footprint("one", (sum(landed) + 1) // 2, earlier, 6 * earlier, 0)
    if fit_together(first, Footprint("two", blocks, later, 6 * later, 0), 2, 6):
        assert 2 * blocks <= places
