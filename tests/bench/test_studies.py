"""The studies' own rules, and the code that only a GPU's timings reach, with a made-up clock."""

import pytest
import torch

import workbench as wb
from workbench.experiments.compare import compare_rows
from workbench.experiments.studies import balance


def test_rows_are_judged_by_their_length():
    right = torch.tensor([[3.0, 4.0], [0.0, 0.0], [30.0, 40.0]])
    got = right + torch.tensor([[0.5, 0.0], [0.0, 0.0], [0.0, 1.0]])
    assert compare_rows(right, right, 0) == (None, 0, 0)
    assert compare_rows(got, right, 0.2) == (None, 1.0, pytest.approx(0.5))
    assert "off by 0.1 of their length" in compare_rows(got, right, 0.05).wrong
    assert not compare_rows(got, right, 0.05, torch.median).wrong
    assert compare_rows(got * torch.nan, right, 1e9).wrong


def test_what_the_balancer_adds_to_a_step(made_up_times):
    made_up_times([10.0, 12.0, 15.0, 10.5, 11.0])
    table = wb.sweep("balanced_step", ranks=2, tokens=1, backend="cpu")
    assert table.correct.all() and table.latency_us.tolist() == [10, 12, 15]
    assert table.added_us.dropna().tolist() == [1.5, 4] and "copy_floor_us" not in table


def test_each_ranks_experts_get_the_rows_of_its_slots(backend, monkeypatch):
    loads = torch.tensor([100.0, 100, 0, 0])
    placements = {"contiguous": wb.balance.Placement.contiguous(4, ranks=2)}
    record = balance.expert_time(placements, loads, "made up", wb.ModelShape(64, 4, 2, 32))
    table = wb.sweep(record, tokens=5, rank=[0, 1], backend=backend)
    assert table.correct.all() and table.rows.tolist() == [20, 0] and set(table.ranks) == {2}
    monkeypatch.setattr(balance, "run_experts", lambda world, experts, x, *_, **__: x)
    assert not wb.sweep(record, tokens=5, backend=backend).correct.any()


def test_a_bare_launch_is_timed_only_where_it_is_one(backend):
    table = wb.sweep("host_cost", ranks=2, tokens=1, hidden=64, mode="eager", backend=backend)
    assert table.correct.all() and len(table) == (3 if backend == "cuda" else 2)
    in_graphs = wb.sweep("host_cost", ranks=2, tokens=1, hidden=64, backend=backend)
    assert "eager" in in_graphs.attrs["skipped"]["bare-launch"]


def test_only_a_sweep_takes_a_study():
    with pytest.raises(wb.InvalidArgument, match="experiment"):
        wb.check("balanced_step")
