"""Stored results: versioned JSON that says where and from which source they were measured."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import REFERENCE_RESULTS, read_text, write_text

FORMAT, VERSION = "collective-workbench results", 1
MAX_FILE_BYTES = 256 << 20
COLUMNS = (
    "experiment",
    "contender",
    "correct",
    "latency_us",
    "algbw",
    "busbw",
    "device",
    "topology",
)
RESULTS_PREFIX = "WORKBENCH_RESULTS_PREFIX"  # where `workbench report` collects a notebook's tables
STORED_INFIX = ".stored."
_REPORTED = ContextVar("reported", default=True)
_FIGURES = ("latency_us", "algbw", "busbw")
_ERRORS = ("max_error", "error_ratio")  # which older results and nccl-tests' logs lack
_WORDS = ("experiment", "contender", "device", "topology", "mode")


def to_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows), columns=None if rows else list(COLUMNS))
    numbers = [*_FIGURES, *(column for column in _ERRORS if column in table)]
    return table.astype(dict.fromkeys(numbers, float) | {"correct": bool})


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"That must be a file's path, not a {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def require_suffix(path: Path | None, *suffixes: str) -> None:
    if path is not None and path.suffix.lower() not in suffixes:
        raise InvalidArgument(f"{path} must end in {' or '.join(suffixes)}.")


def save_results(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a sweep as JSON, which `load_results` reads, or as CSV for a spreadsheet."""
    path = as_path(path)
    require_suffix(path, ".json", ".csv")
    if missing := [column for column in COLUMNS if column not in table]:
        raise InvalidArgument(f"The table is not a sweep: it lacks {', '.join(missing)}.")
    if path.suffix.lower() == ".csv":
        write_text(path, as_csv(table))
        return
    head = {"format": FORMAT, "version": VERSION}
    head |= {key: table.attrs.get(key, {}) for key in ("environment", "skipped")}
    rows = json.loads(table.to_json(orient="records", double_precision=15))
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)  # a row a line
    write_text(path, f'{json.dumps(head, indent=1)[:-2]},\n "rows": [\n{lines}\n]}}\n')


def as_csv(table: pd.DataFrame) -> str:
    return str(table.drop(columns="samples_us", errors="ignore").map(_as_cell).to_csv(index=False))


def _as_cell(value: object) -> object:
    text = json.dumps(value) if isinstance(value, dict) else value
    # A spreadsheet would run these as formulas.
    is_formula = isinstance(text, str) and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def load_results(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read stored results. `attrs["environment"]` has the versions and the kernels' hash."""
    path = as_path(path)
    try:
        stored = json.loads(read_text(path, MAX_FILE_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        hint = " Load the .json beside it." if path.suffix.lower() == ".csv" else ""
        raise InvalidArgument(f"{path} is not JSON ({error}).{hint}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InvalidArgument(f'{path} holds no results: its "format" is not "{FORMAT}".')
    if stored.get("version") != VERSION:
        raise InvalidArgument(
            f"{path} has format version {stored.get('version')!r}, and this release reads "
            f"version {VERSION}. Upgrade collective-workbench."
        )
    rows = stored.get("rows")
    if not isinstance(rows, list):
        raise InvalidArgument(f'{path} has no list of "rows".')
    for number, row in enumerate(rows, 1):
        if lacking := [c for c in COLUMNS if not isinstance(row, dict) or c not in row]:
            raise InvalidArgument(f"{path}: row {number} lacks {', '.join(lacking)}.")
        figures = all(isinstance(row.get(c), int | float | None) for c in _FIGURES + _ERRORS)
        if not figures or not isinstance(row["correct"], bool):
            raise InvalidArgument(f"{path}: row {number} has text for a number or for `correct`.")
        if others := [name for name in _WORDS if not isinstance(row.get(name), str | None)]:
            raise InvalidArgument(f"{path}: row {number}'s {others[0]} must be text.")
    table = to_table(rows)
    table.attrs = {key: stored.get(key, {}) for key in ("environment", "skipped")}
    return table


def reference_results(experiment: str) -> pd.DataFrame:
    """The results that ship with the package, which were measured on a GPU."""
    table = load_results(REFERENCE_RESULTS / f"{experiment}.json")
    table.attrs["stored"] = True
    if prefix := _report_prefix():
        save_results(table, f"{prefix}{STORED_INFIX}{_file_name(experiment)}.csv")
    return table


def keep_for_report(table: pd.DataFrame, experiment: str) -> None:
    """Under `workbench report`, store the table beside its notebook's page."""
    if prefix := _report_prefix():
        first = f"{prefix}.{_file_name(experiment)}"
        stems = (f"{first}-{number}" if number > 1 else first for number in count(1))
        stem = next(each for each in stems if not os.path.exists(f"{each}.json"))
        for suffix in ("json", "csv"):
            save_results(table, f"{stem}.{suffix}")


@contextmanager
def unreported() -> Iterator[None]:
    """For tables that are only steps toward another, or that a panel draws."""
    token = _REPORTED.set(False)
    try:
        yield
    finally:
        _REPORTED.reset(token)


def _report_prefix() -> str | None:
    return os.environ.get(RESULTS_PREFIX) if _REPORTED.get() else None


def _file_name(experiment: str) -> str:
    return re.sub(r"\W", "_", experiment)[:100]
