"""Follows the README as a new user would, cell by cell."""

import re
from pathlib import Path

import nbformat
import numpy as np

import workbench as wb
from workbench.report import build, notebooks
from workbench.view import article

README = (Path(__file__).resolve().parents[1] / "README.md").read_text()


def test_its_cells_run_and_end_in_a_plot(tmp_path):
    cells = re.findall(r"```(?:python|cuda)\n(.*?)```", README, re.DOTALL)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbformat.write(notebook, tmp_path / "readme.ipynb")
    (page,) = build.build_report([str(tmp_path / "readme.ipynb")], {}, tmp_path / "out")
    assert page.error == ""
    printed, plot = notebooks.read_notebook(tmp_path / "out" / "readme.ipynb").cells[-1].outputs
    assert printed.text.startswith("PASSED") and "image/png" in plot.data


def test_its_headline_comes_from_the_stored_results():
    ratios = article.speedups(wb.reference_results("all_reduce_rmsnorm"), "flashinfer")
    assert f"**{np.exp(np.log(ratios).mean()):.2f}x as fast" in README
    assert f"over {len(ratios)} points, and at least {ratios.min():.2f}x" in README


def test_its_helix_figure_does_too():
    ratios = article.speedups(wb.reference_results("helix_all_to_all"), "flashinfer")
    mean, words = np.exp(np.log(ratios).mean()), " ".join(README.split())
    assert f"**{mean:.2f}x as fast as FlashInfer's** over {len(ratios)} points" in words
    assert f"and at least {ratios.min():.2f}x at each. The [MoE" in words
