"""Builds a report in a draft folder, and moves it into place only when it is whole."""

import json
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
import yaml

from workbench.bench.progress import QUIET, progress_bar
from workbench.bench.results import describe_environment, read_text
from workbench.report import notebooks, pages
from workbench.runtime.cpu import native
from workbench.runtime.errors import CompileError, InvalidArgument
from workbench.view.article import RESULTS_PREFIX

_MANIFEST = ".report.json"  # the files of the last report, which the next may remove
_CELL_SECONDS = 1800


def read_parameters(path: Path) -> dict[str, Any]:
    try:
        parameters = yaml.safe_load(read_text(path, 1 << 20))
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidArgument(f"{path} is not YAML: {error}") from None
    if not isinstance(parameters, dict | None):
        raise InvalidArgument(f"{path} must hold lines such as `ranks: [2, 4]`.")
    for name, value in (parameters or {}).items():
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float | None) for item in items):
            raise InvalidArgument(f"{path}: {name} must be a number, a word or a list of them.")
    return {str(name): value for name, value in (parameters or {}).items()}


def build_report(
    names: Sequence[str], parameters: Mapping[str, Any], out: Path
) -> list[pages.Page]:
    """Run the notebooks, each with the parameters that it has, and write the report to `out`."""
    found = {path.stem: notebooks.read_notebook(path) for path in notebooks.find_notebooks(names)}
    known = {name: notebooks.parameter_names(notebook) for name, notebook in found.items()}
    every = sorted({name for each in known.values() for name in each})
    if unknown := [name for name in parameters if name not in every]:
        raise InvalidArgument(
            f"No notebook has a parameter {unknown[0]!r}; they have {', '.join(every)}."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        drafting = tempfile.TemporaryDirectory(prefix=".draft-", dir=out)
    except OSError as error:
        raise InvalidArgument(f"Cannot write a report to {out}: {error.strerror}.") from error

    done = []
    threading.Thread(target=_build_emulator_ahead, daemon=True).start()
    with drafting as folder, notebooks.own_kernel(), progress_bar("report", len(found)) as advance:
        draft = Path(folder).resolve()
        for name, notebook in found.items():
            own = {key: value for key, value in parameters.items() if key in known[name]}
            done.append(_run(name, notebook, own, draft))
            advance()
        about = describe_environment()
        settings = [f"{key}={value}" for key, value in parameters.items()]
        line = ", ".join([about["date"], f"kernels {about['kernel_source_hash']}", *settings])
        (draft / "index.html").write_text(pages.index_html(done, line), encoding="utf-8")
        _publish(draft, out)
    return done


def _build_emulator_ahead() -> None:
    """On another core, while the first notebook's kernel starts."""
    with suppress(CompileError):  # the notebooks will say so
        native.build_all()


def _run(name: str, notebook: Any, parameters: dict[str, Any], draft: Path) -> pages.Page:
    before, executed, error = set(draft.iterdir()), draft / f"{name}.ipynb", ""
    nbformat.write(notebook, executed)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    with notebooks.environment({QUIET: "1", RESULTS_PREFIX: str(draft / name)}):
        try:
            papermill.execute_notebook(
                notebook,
                # papermill fills {fields} in paths
                str(executed).replace("{", "{{").replace("}", "}}"),
                parameters,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,
                execution_timeout=_CELL_SECONDS,
                extra_arguments=["--log-level=ERROR", "--HistoryManager.enabled=False"],
            )
        except papermill.PapermillExecutionError as failure:
            if failure.ename == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            error = f"{failure.ename}: {failure.evalue}"
        except (RuntimeError, TimeoutError) as failure:  # its kernel died, or a cell never ended
            error = f"{type(failure).__name__}: {failure}"
    result = notebooks.read_notebook(executed)
    page = pages.summarise(name, result, error)
    page.files = sorted(path.name for path in set(draft.iterdir()) - before)
    (draft / f"{name}.html").write_text(pages.notebook_html(name, result), encoding="utf-8")
    return page


@contextmanager
def _uninterrupted() -> Iterator[None]:
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _publish(draft: Path, out: Path) -> None:
    """Files in `out` that no report wrote are left alone."""
    files = sorted(path.name for path in draft.iterdir())
    try:
        earlier = set(json.loads((out / _MANIFEST).read_text())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        earlier = set()
    (draft / _MANIFEST).write_text(json.dumps({"version": 1, "files": files}))
    with _uninterrupted():
        for name in [*files, _MANIFEST]:
            os.replace(draft / name, out / name)
        for path in out.iterdir():
            if path.name in earlier - set(files) and path.is_file():
                path.unlink()
