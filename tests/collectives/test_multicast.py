"""Multicast: when it is chosen, on the emulator, and how it is fenced, in the compiled PTX."""

import re
from itertools import groupby

import pytest
import torch

import workbench as wb
from workbench.runtime.launch.plan import recording


@pytest.mark.parametrize("experiment", ["all_reduce", "all_reduce_rmsnorm"])
def test_the_multicast_path_passes_the_check(experiment):
    wb.check(experiment, ranks=3, schedules=3, multicast=True).require()


def test_multicast_is_chosen_where_there_is_one():
    never_unicast = wb.Kernel.builtin("oneshot").replace(
        "comm.send_to_peers(to, pack);", "__trap();", file="collectives/all_reduce/tiles.cuh"
    )
    x = [torch.ones(8)] * 2
    with wb.World(2, backend="cpu", multicast=True) as world:
        assert wb.all_reduce(world, x, kernel=never_unicast)[0].tolist() == [2] * 8
    with wb.World(2, backend="cpu") as world, pytest.raises(wb.KernelFault):
        wb.all_reduce(world, x, kernel=never_unicast)


def sums_rightly(world, x, **options):
    return all(torch.equal(each, sum(x)) for each in wb.all_reduce(world, x, **options))


@pytest.mark.parametrize("algorithm", ["oneshot", "twoshot"])
def test_a_workspace_without_a_multicast_address_is_sent_to_peer_by_peer(algorithm):
    x = [torch.arange(64.0) + rank for rank in range(2)]
    with wb.World(2, backend="cpu", multicast=True) as world:
        world.backend._multicast = False  # the switch has run out
        with pytest.warns(UserWarning, match="no multicast address"):
            assert sums_rightly(world, x, algorithm=algorithm)


@pytest.mark.parametrize("by", ["a larger call", "reserve"])
def test_a_repeated_call_stops_multicasting_when_its_workspace_has_grown_without(by):
    small, out = ([torch.arange(64.0) + rank for rank in range(2)] for _ in range(2))
    with wb.World(2, backend="cpu", multicast=True) as world:
        assert all(sums_rightly(world, small, out=out) for _ in range(4))
        world.backend._multicast = False
        with pytest.warns(UserWarning, match="no multicast address"):
            if by == "reserve":
                world.reserve(4096)
            else:
                assert sums_rightly(world, [torch.ones(1024)] * 2)
        assert sums_rightly(world, small, out=out)


ACCESSES = {
    "fence": r"fence\.proxy\.alias",
    "multicast": r"multimem\.st",
    "send": r"st\.relaxed\.sys\.global\.v4",
    "poll": r"ld\.relaxed\.sys\.global\.v4",
    "clear": r"st\.global\.v4\.u32 \[%\w+\], \{(?P<zero>%\w+), (?P=zero), (?P=zero), (?P=zero)\}",
    "wait": r"griddepcontrol\.wait",
}


@pytest.mark.parametrize(
    ("algorithm", "multicast", "expected"),
    [
        ("oneshot", True, "wait fence multicast poll fence clear"),
        ("twoshot", True, "wait fence send poll multicast clear poll fence clear"),
        ("oneshot", False, "wait send poll clear"),
        ("twoshot", False, "wait send poll send clear poll clear"),
    ],
)
def test_a_proxy_fence_parts_the_multicast_from_each_clearing(algorithm, multicast, expected):
    with wb.World(2, backend="cpu", multicast=multicast) as world, recording(world) as calls:
        wb.all_reduce(world, [torch.ones(8)] * 2, algorithm=algorithm)
    ptx = calls[0].plan.variant.ptx(2, specialised=True, timeline=False)
    pattern = "|".join(f"(?P<{name}>{text})" for name, text in ACCESSES.items())
    found = [match.lastgroup for match in re.finditer(pattern, ptx.read_text())]
    assert [name for name, _ in groupby(found)] == expected.split()
