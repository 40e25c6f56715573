import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.view.balance_panel import PlannerPanel
from workbench.view.balance_study import Study, spare_slot_findings


@pytest.fixture
def folder(tmp_path):
    loads = wb.balance.synthetic_loads(3, 3, 16)
    loads[:, 0] = 0
    for number, each in enumerate(loads):
        np.save(tmp_path / f"{number}.npy", each.numpy())
    return tmp_path


def test_the_last_workload_is_held_out_and_dense_layers_are_left_out(folder):
    study = Study(str(folder), None, 4, None)
    assert study.layer_ids == [1, 2] and study.slots_per_rank == 5
    assert (
        study.unseen[0].tolist() == np.load(folder / "2.npy")[1:].tolist() and len(study.fit) == 2
    )
    assert "do not divide" in study.between_nodes(3, 8).data
    alone = Study(str(folder / "0.npy"), None, 4, None)
    assert "nothing unseen" in alone.source and "nothing was held out" in alone.findings().data
    assert "imbalance, unseen" not in alone.summary() and "held out," in study.findings().data


def test_the_panel_follows_its_controls_and_shows_errors(folder):
    study = Study(str(folder), None, 4, None)
    panel = PlannerPanel(study)
    before = bytes(panel.picture.value)
    panel.controls["ranks"].value = 3
    assert "ranks=3, slots_per_rank=7" in panel.code and bytes(panel.picture.value) != before
    names = {"wb": wb, "study": study}
    exec(panel.code, names)
    assert names["placement"].slots == 21
    study.fit[0, 0, 0] = -1
    panel.controls["spare"].value = 2
    assert "negative" in panel.message.value


def test_spare_slots_are_enough_when_more_do_not_speed_up_the_slowest_rank():
    times = {1: {"0": (50, 100), "8": (99, 99), "16": (120, 60)}}
    times[1024] = {"0": (10, 900), "8": (505, 500), "16": (500, 400)}
    rows = [
        {"tokens": tokens, "contender": spare, "rank": rank, "latency_us": time}
        for tokens, plans in times.items()
        for spare, ranks in plans.items()
        for rank, time in enumerate(ranks)
    ]
    said = spare_slot_findings(pd.DataFrame(rows).assign(device="d", topology="shared-gpu")).data
    assert "1 token a rank, **0 spare slots** are enough: 100 µs" in said
    assert "1,024 tokens a rank, **8 spare slots** are enough: 505 µs" in said
