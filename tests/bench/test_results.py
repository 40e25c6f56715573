import csv

import pandas as pd
import pytest

import workbench as wb

VERSION_1 = """{"format": "collective-workbench results", "version": 1,
 "environment": {"date": "x"},
 "rows": [{"experiment": "all_reduce", "contender": "workbench", "ranks": 2, "correct": true,
  "latency_us": 2.5, "algbw": 1, "busbw": null, "device": "d", "topology": "shared-gpu"}]}"""


def test_results_read_back_and_names_stay_text(tmp_path):
    table = wb.sweep("all_reduce", backend="cpu", hidden=8, contenders={"=1+1": wb.all_reduce})
    wb.save_results(table, tmp_path / "a.json")
    loaded = wb.load_results(tmp_path / "a.json")
    pd.testing.assert_frame_equal(loaded, table)
    assert loaded.attrs == table.attrs and loaded.attrs["environment"]["versions"]
    wb.save_results(table, tmp_path / "a.csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows[-1]["contender"] == "'=1+1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.json").write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert wb.load_results(tmp_path / "a.json").latency_us.tolist() == [2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        (VERSION_1[:-9], "is not JSON"),
        ("[1]", "holds no results"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2"),
        (VERSION_1.replace('"device"', '"machine"'), "row 1 lacks device"),
        (VERSION_1.replace("2.5", '"fast"'), "row 1 has text"),
        (VERSION_1.replace('"device"', '"max_error": "big", "device"'), "row 1 has text"),
        (VERSION_1.replace('"device"', '"mode": [], "device"'), "row 1's mode must be text"),
    ],
)
def test_other_files_get_a_message(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(wb.InvalidArgument, match=message):
        wb.load_results(tmp_path / "a.json")


def test_the_reference_covers_the_headline_grid():
    table = wb.reference_results("all_reduce_rmsnorm")
    assert table.correct.all() and set(table.topology) == {"shared-gpu"}
    grid = {(ranks, 2**power) for ranks in (2, 4, 8) for power in range(12)}
    for name in ("workbench", "flashinfer/oneshot"):
        rows = table[table.contender == name]
        assert set(zip(rows.ranks, rows.tokens, strict=True)) == grid
        assert set(rows.streams) == {"per-rank"}
    assert {"flashinfer", "sglang"} <= table.attrs["environment"]["versions"].keys()
    assert set(table["mode"]) == {"in_context"}


@pytest.mark.parametrize("read", [wb.load_results, wb.read_nccl_tests, wb.Fabric.fit])
def test_a_path_may_start_at_home_and_must_be_one(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(wb.InvalidArgument, match=f"{tmp_path}/a.json is not a file"):
        read("~/a.json")
    with pytest.raises(wb.InvalidArgument, match="path"):
        read(None)
