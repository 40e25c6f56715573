"""Runs each page's Python as a reader would, follows its links, and recomputes its figures."""

import json
import logging
import re
import shutil
import textwrap
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch

import workbench as wb
from reports import figures
from workbench.runtime.files import REFERENCE_RESULTS
from workbench.runtime.jit import nvcc

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def python_blocks(page):
    blocks = re.findall(r"```python\n(.*?) *```", PAGES[page].read_text(), re.S)
    return [textwrap.dedent(block) for block in blocks]


def write_the_readers_files():
    decode, prefill = wb.balance.synthetic_loads(2, 2, 32)
    Path("decode.json").write_text(json.dumps({"logical_count": decode.tolist()}))
    torch.save({"logical_count": prefill}, "prefill.pt")
    rows = [
        {"library": "nccl", "ranks": ranks, "bytes": 16**power, "latency_us": ranks + 8**power / 99}
        for ranks in (2, 4, 8)
        for power in range(2, 8)
    ]
    pd.DataFrame(rows).to_csv("latencies.csv", index=False)
    Path("include").mkdir()
    shutil.copy(ROOT / "tests/own_code/launchers.cu", "reduce.cu")


@pytest.fixture
def reader(page, backend, need, tmp_path, monkeypatch):
    """Gives a page the files, the job and the device that it assumes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_TUNING_FILE", str(tmp_path / "tuning.json"))
    write_the_readers_files()
    text = "".join(python_blocks(page))
    if "wb.Library" in text:
        need(nvcc.find_nvcc(), "nvcc")
    if backend == "cpu" and torch.cuda.is_available():
        pytest.skip("The pages take the GPU where there is one.")
    if backend == "cpu" and "torch.cuda.graph" in text:
        # Without a GPU the calls run on the emulator, and nothing is captured.
        for name in ("CUDAGraph", "Stream", "graph", "stream"):
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        emulated = wb.World(2, backend="cpu")
        monkeypatch.setattr(wb, "World", mock.Mock(wraps=wb.World, return_value=emulated))
    if "from_process_group" in text:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    logging.getLogger("workbench").setLevel(logging.NOTSET)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


# test_readme.py runs the README, whose cells need a notebook.
@pytest.mark.parametrize("page", [p for p in PAGES if p != "README.md" and python_blocks(p)])
def test_a_pages_python_runs_in_order_and_its_sweeps_and_checks_pass(page, reader, monkeypatch):
    results = []
    for name in ("sweep", "check"):

        def noted(*arguments, call=getattr(wb, name), **options):  # noqa: B008
            results.append(call(*arguments, **options))
            return results[-1]

        monkeypatch.setattr(wb, name, noted)
    names = {"__name__": __name__}
    for number, block in enumerate(python_blocks(page), 1):
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    assert all(each.correct.all() if isinstance(each, pd.DataFrame) else each for each in results)


def anchors(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_a_page_is_listed_and_its_links_lead_somewhere(page):
    assert list(broken_links(PAGES[page])) == []
    assert page == "README.md" or f"](docs/{page}) |" in PAGES["README.md"].read_text()


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A + b\n[1](#a--b) [2](page.md) [3](#gone) [4](gone.md)")
    assert list(broken_links(page)) == ["#gone", "gone.md#"]


def test_the_figures_are_those_of_the_stored_results():
    assert figures.render() == figures.PAGE.read_text(), "Run python -m reports.figures."


def test_the_figures_follow_a_result_and_never_show_a_wrong_one(tmp_path):
    folder = shutil.copytree(REFERENCE_RESULTS, tmp_path / "results")
    table = wb.load_results(path := folder / "one_launch.json")
    wb.save_results(table.assign(latency_us=[12.34, 123.4, 1234]), path)
    assert "| 12.3 | 123 | 1,234 |" in figures.render(folder)
    wb.save_results(table.assign(correct=[True, False, True]), path)
    with pytest.raises(LookupError, match=r"one_launch\.json has no right result"):
        figures.render(folder)
