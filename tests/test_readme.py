"""Follows the README as a new user would, cell by cell."""

import json
import re
from pathlib import Path

import nbformat

import workbench as wb
from reports import measure
from workbench.report import build, notebooks
from workbench.runtime.files import REFERENCE_RESULTS
from workbench.view.plots import peer_plot

README = (Path(__file__).resolve().parents[1] / "README.md").read_text()


def test_its_cells_run_and_end_in_a_plot(tmp_path):
    cells = re.findall(r"```(?:python|cuda)\n(.*?)```", README, re.DOTALL)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, tmp_path / "readme.ipynb")
    (page,) = build.build_report([str(tmp_path / "readme.ipynb")], {}, tmp_path / "out")
    assert page.error == ""
    printed, plot = notebooks.read_notebook(tmp_path / "out" / "readme.ipynb").cells[-1].outputs
    assert printed.text.startswith("PASSED") and "image/png" in plot.data


def test_its_kernel_has_a_race_without_the_waits():
    (source,) = re.findall(r"%%kernel gather\n(.*?)```", README, re.DOTALL)
    hasty = "".join(line for line in source.splitlines(True) if "comm.wait(" not in line)
    assert wb.check(wb.Kernel(hasty), "all_gather", progress=False).races


def test_its_finding_is_the_stored_one_and_gone_in_the_next_release():
    (shown,) = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    rows = json.loads((REFERENCE_RESULTS / "upstream" / "verdicts.json").read_text())["rows"]
    old, new = (r for r in rows if r["kernel"].endswith("fusion.cuh oneshot") and r["ranks"] == 2)
    quoted = [*re.findall(r"\w+\.cuh:\d+", shown), shown.splitlines()[-1].strip()]
    assert len(quoted) == 3 and all(each in old["findings"][0] for each in quoted)
    assert new["passed"]


def test_its_headlines_come_from_the_stored_results_and_show_each_loss():
    races = measure.races(REFERENCE_RESULTS)
    assert peer_plot.headline_table(races) in README
    figure = peer_plot.plot_against_peers(races)
    for race, axes in zip(races, figure.axes, strict=True):
        assert re.fullmatch(r"\w+ \d[\d.]+", race.release) and race.release in axes.get_title()
        (rings,) = (line for line in axes.lines if line.get_markerfacecolor() == "none")
        assert sorted(rings.get_ydata()) == sorted(race.ratios[race.ratios < 1])
    assert "nothing crosses NVLink" in figure.get_supxlabel()


def test_its_balancer_figures_are_the_stored_ones():
    plans = json.loads((REFERENCE_RESULTS / "balance/imbalance.json").read_text())["plans"]
    text = " ".join(README.split())
    assert f"{plans['workbench']['unseen']:.1%} above the mean" in text
    assert f"a greedy plan leaves {plans['greedy']['unseen']:.0%}" in text
