"""Follows the README as a new user would, cell by cell."""

import re
from pathlib import Path

import nbformat
import pytest

import workbench as wb
from workbench.experiments.figures import geometric_mean
from workbench.report import build, notebooks
from workbench.view import peer_plot

README = (Path(__file__).resolve().parents[1] / "README.md").read_text()


def test_its_cells_run_and_end_in_a_plot(tmp_path):
    cells = re.findall(r"```(?:python|cuda)\n(.*?)```", README, re.DOTALL)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, tmp_path / "readme.ipynb")
    (page,) = build.build_report([str(tmp_path / "readme.ipynb")], {}, tmp_path / "out")
    assert page.error == ""
    printed, plot = notebooks.read_notebook(tmp_path / "out" / "readme.ipynb").cells[-1].outputs
    assert printed.text.startswith("PASSED") and "image/png" in plot.data


def test_its_race_is_what_a_check_prints():
    (source,) = re.findall(r"%%kernel gather\n(.*?)```", README, re.DOTALL)
    hasty = "".join(line for line in source.splitlines(True) if "comm.wait(" not in line)
    (shown,) = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    assert shown in str(wb.check(wb.Kernel(hasty), "all_gather", progress=False))


@pytest.mark.parametrize("name", ["all_reduce_rmsnorm", "helix_all_to_all", "moe_exchange"])
def test_its_headlines_come_from_the_stored_results(name):
    table = wb.reference_results(name)
    ratios = peer_plot.speedups(table, "flashinfer")
    mean = geometric_mean(ratios)
    assert f"| **{mean:.2f}x** | {ratios.min():.2f}x | {len(ratios)} |" in README
    figure = peer_plot.plot_against_flashinfer({name: table})
    assert f"{mean:.2f}x" in figure.axes[0].get_title()
    assert "nothing crosses NVLink" in figure.get_supxlabel()
