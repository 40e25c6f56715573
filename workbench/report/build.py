"""Builds a report in a draft folder, and moves it into place only when it is whole."""

import datetime
import json
import os
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from workbench.bench.progress import QUIET
from workbench.formats.parameters import parse_yaml
from workbench.formats.results import RESULTS_PREFIX, STORED_INFIX, load_results
from workbench.report import notebooks, pages
from workbench.report.runner import Runner, core_count, uninterrupted
from workbench.runtime.cpu import native
from workbench.runtime.errors import CompileError, InvalidArgument
from workbench.runtime.files import read_text
from workbench.runtime.tensors import require_integer
from workbench.runtime.world import resolve_backend

_BAR = "{desc}: {n} of {total} notebooks done in {elapsed}{postfix}"
_MANIFEST = ".report.json"  # the files of the last report, which the next may remove


def read_parameters(path: Path) -> dict[str, Any]:
    parameters = parse_yaml(str(path), read_text(path, 1 << 20))
    if not isinstance(parameters, dict | None):
        raise InvalidArgument(f"{path} must hold lines such as `ranks: [2, 4]`.")
    for name, value in (parameters or {}).items():
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float | None) for item in items):
            raise InvalidArgument(
                f"{path}: {name} must be a number, a word or a list of them. A word that looks "
                "like a date needs quotes."
            )
    return {str(name): value for name, value in (parameters or {}).items()}


def build_report(
    names: Sequence[str], parameters: Mapping[str, Any], out: Path, *, jobs: int | None = None
) -> list[pages.Page]:
    """Run the notebooks, each with the parameters that it has, and write the report to `out`.

    `jobs` of them run at once: by default one for each core, or on a GPU, which they time, one.
    Each page names the parameters that its notebook does not have.
    """
    found = {path.stem: notebooks.read_notebook(path) for path in notebooks.find_notebooks(names)}
    known = {name: notebooks.parameter_names(notebook) for name, notebook in found.items()}
    every = sorted({name for each in known.values() for name in each})
    if unknown := [name for name in parameters if name not in every]:
        raise InvalidArgument(
            f"No notebook has a parameter {unknown[0]!r}; they have {', '.join(every)}."
        )
    if jobs is None:
        on_gpu = parameters.get("backend") != "cpu" and resolve_backend("auto") == "cuda"
        jobs = 1 if on_gpu else core_count()
    jobs = min(require_integer("jobs", jobs, 1), len(found))
    try:
        out.mkdir(parents=True, exist_ok=True)
        drafting = tempfile.TemporaryDirectory(prefix=".draft-", dir=out)
    except OSError as error:
        raise InvalidArgument(f"Cannot write a report to {out}: {error.strerror}.") from error

    threading.Thread(target=_build_emulator_ahead, daemon=True).start()
    with (
        drafting as folder,
        notebooks.own_kernel(),
        tqdm(desc="report", total=len(found), leave=False, bar_format=_BAR) as bar,
        Runner(jobs) as runner,
    ):
        draft, runs, ended = Path(folder).resolve(), {}, {}
        for name, notebook in found.items():
            given = {key: value for key, value in parameters.items() if key in known[name]}
            own = _own_folder(draft, name)
            own.mkdir()
            variables = {QUIET: "1", RESULTS_PREFIX: str(own / name)}
            runs[runner.start(notebook, given, own / f"{name}.ipynb", variables)] = name
        while runs:
            running = ", ".join(name for run, name in runs.items() if run.running())
            if running != bar.postfix or sys.stderr.isatty():  # a log needs no ticking clock
                bar.set_postfix_str(running)
            for run in wait(runs, 0.5, FIRST_COMPLETED).done:
                name = runs.pop(run)
                ended[name] = _collect(name, run.result(), draft)
                bar.update()
        done = [ended[name] for name in found]
        for page in done:
            page.unused = [name for name in parameters if name not in known[page.name]]
        settings = [f"{key}={value}" for key, value in parameters.items()]
        line = ", ".join([datetime.date.today().isoformat(), *settings])
        (draft / "index.html").write_text(pages.index_html(done, line), encoding="utf-8")
        _publish(draft, out)
    return done


def _build_emulator_ahead() -> None:
    """On another core, while the first notebook's kernel starts."""
    with suppress(CompileError):  # the notebooks will say so
        native.emulator()


def _collect(name: str, error: str, draft: Path) -> pages.Page:
    """Move what a notebook wrote from its own folder into the draft, and make its page."""
    own = _own_folder(draft, name)
    result = notebooks.read_notebook(own / f"{name}.ipynb")
    page = pages.summarise(name, result, error)
    page.files = sorted(path.name for path in own.iterdir())
    for file in page.files:
        page.kinds.setdefault(_kind(own / file), []).append(file)
    for file in page.files:
        os.replace(own / file, draft / file)
    own.rmdir()
    (draft / f"{name}.html").write_text(pages.notebook_html(name, result), encoding="utf-8")
    return page


def _kind(path: Path) -> str:
    """The words that the index puts before a file, so that no table passes for another."""
    if STORED_INFIX in path.name:
        return "Stored GPU results that it read"
    with suppress(InvalidArgument):
        table = load_results(path.with_suffix(".json"))
        if table.topology.eq("estimate").any():
            return "Estimates of a model"
        timed = table.latency_us.notna().any()
        return "Timed in this run" if timed else "Checked in this run, without times"
    return "Notebook" if path.suffix == ".ipynb" else "Other files"


def _own_folder(draft: Path, name: str) -> Path:
    return draft / f".{name}.running"


def _publish(draft: Path, out: Path) -> None:
    """Files in `out` that no report wrote are left alone."""
    files = sorted(path.name for path in draft.iterdir())
    try:
        earlier = set(json.loads((out / _MANIFEST).read_text())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        earlier = set()
    (draft / _MANIFEST).write_text(json.dumps({"version": 1, "files": files}))
    with uninterrupted():
        for name in [*files, _MANIFEST]:
            os.replace(draft / name, out / name)
        for path in out.iterdir():
            if path.name in earlier - set(files) and path.is_file():
                path.unlink()
