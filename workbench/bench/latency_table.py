"""Measured latencies of collectives, from a table, an nccl-tests log or stored results."""

import csv
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.bench.nccl_log import read_nccl_tests, spell_operation
from workbench.bench.results import as_path, load_results
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import read_text

SERIES = (
    "system",
    "library",
    "version",
    "op",
    "dtype",
    "mode",
)  # rows that differ are fitted apart
NUMBERS = ("ranks", "bytes", "latency_us")
_MAX_FILE_BYTES, _MAX_ROWS = 64 << 20, 100_000
_HEADER_LINES = 50
_HEADINGS = {
    **{name.replace("_", ""): name for name in (*SERIES, *NUMBERS)},
    **dict.fromkeys(("gpus", "numgpus", "ngpus", "nranks", "worldsize"), "ranks"),
    **dict.fromkeys(("sizebytes", "sizeb", "nbytes"), "bytes"),
    **dict.fromkeys(("operation", "collective"), "op"),
    "timeus": "latency_us",
}
_MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")


def read_latencies(source: object) -> pd.DataFrame:
    """A row for each measurement, with the columns `SERIES` and `NUMBERS`.

    `source` is a path, a DataFrame, or a list of them. Rows without a message or a peer are left
    out, as are wrong ones.
    """
    sources = source if isinstance(source, list | tuple) and source else [source]
    table = pd.concat(map(_read_one, sources), ignore_index=True)
    table = table[(table.ranks > 1) & (table["bytes"] > 0)].reset_index(drop=True)
    if table.empty:
        raise InvalidArgument("There is no time for a message between two ranks or more.")
    return table.astype({"ranks": int, "bytes": int})


def _read_one(source: object) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return _from_sweep(source) if "contender" in source else _from_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgument(f"Latencies come from a path or a DataFrame, not {source!r}.")
    path = as_path(source)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InvalidArgument(f"Save {path} as CSV first.")
    text = read_text(path, _MAX_FILE_BYTES)
    if text.lstrip().startswith("{"):
        return _from_sweep(load_results(path))
    lines = [
        line.strip("\0\x1a\ufeff") for line in unicodedata.normalize("NFKC", text).splitlines()
    ]
    header, separator, names = _find_header(lines)
    if set(NUMBERS) <= set(names):
        return _from_cells(str(path), names, list(_rows(path, lines, header, separator)))
    if path.suffix.lower() in (".csv", ".tsv") and "busbw" not in text.replace(",busbw", ""):
        lacking = ", ".join(name for name in NUMBERS if name not in names)
        raise InvalidArgument(f"{path} has no column {lacking}." if text else f"{path} is empty.")
    return _from_sweep(read_nccl_tests(path))


def _heading(cell: object) -> str:
    letters = re.sub("[^a-z0-9]", "", re.sub("[µμ]", "u", str(cell).lower()))
    return _HEADINGS.get(letters, letters)


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most known headings, and those."""
    splits = (
        (
            number,
            separator,
            [_heading(cell) for cell in next(_reader([line[:2000]], separator), [])],
        )
        for number, line in enumerate(lines[:_HEADER_LINES] or [""])
        for separator in ",;\t| "
    )
    return max(splits, key=lambda split: len(set(split[2]) & set(NUMBERS)))


def _reader(lines: list[str], separator: str, strict: bool = False) -> Any:
    ended = (f"{line.strip() if separator == ' ' else line}\n" for line in lines)
    return csv.reader(ended, delimiter=separator, skipinitialspace=separator != "\t", strict=strict)


def _rows(
    path: Path, lines: list[str], header: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    if len(lines) > _MAX_ROWS:
        raise InvalidArgument(f"{path} has more than the limit of {_MAX_ROWS} lines.")
    # Comments, and the headers of files that were joined, count as empty lines.
    body = ["" if line == lines[header] or line.startswith("#") else line for line in lines]
    reader = _reader(body[header:], separator, strict=True)  # or an open quote swallows the rest
    try:
        yield from ((header + reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise InvalidArgument(f"{path}, line {header + reader.line_num}: {error}.") from None


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    names = [_heading(column) for column in frame]
    if lacking := [name for name in NUMBERS if name not in names]:
        raise InvalidArgument(f"The table has no column {', '.join(lacking)}.")
    rows = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    return _from_cells("The table", names, list(enumerate(rows, 1)))


def _from_sweep(sweep: pd.DataFrame) -> pd.DataFrame:
    if lacking := {"experiment", "topology", "device", "correct", *NUMBERS} - set(sweep):
        raise InvalidArgument(f"The sweep has no column {', '.join(sorted(lacking))}.")
    if others := set(sweep.topology) - {"multi-gpu"}:
        raise InvalidArgument(
            f"These results are {min(others)}, so they say nothing about links. Fitting needs "
            "times from a GPU for each rank."
        )
    if sweep.ranks.isna().any() or (sweep.experiment == "unknown").any():
        raise InvalidArgument(
            "The log does not settle its operation or its ranks. Read it with "
            "wb.read_nccl_tests(path, experiment=, ranks=), and pass that table."
        )
    right = sweep[sweep.correct.astype(bool)]
    if "in_place_latency_us" in right:  # a run may have timed only those
        right = right.assign(latency_us=right.latency_us.fillna(right.in_place_latency_us))
    renamed = {"device": "system", "contender": "library", "experiment": "op"}
    kept = right.dropna(subset="latency_us").filter([*renamed, "dtype", "mode", *NUMBERS])
    return _from_frame(kept.rename(columns=renamed))


def _from_cells(name: str, names: list[str], rows: Sequence[tuple[int, list[Any]]]) -> pd.DataFrame:
    if twice := [each for each in (*SERIES, *NUMBERS) if names.count(each) > 1]:
        raise InvalidArgument(f"{name} has two columns for {twice[0]}.")
    if "contender" in names:  # a sweep's CSV, whose `op` is the reduction
        raise InvalidArgument(f"{name} is a sweep's CSV. Give the .json beside it.")
    named = [(line, dict(zip(names, cells, strict=False))) for line, cells in rows]
    decimal = _decimal_mark(name, [(line, cells.get("latency_us")) for line, cells in named])
    records, untimed = [], []
    for (line, cells), (_, raw) in zip(named, rows, strict=True):
        texts = [str(cells.get(column, "")).strip() for column in NUMBERS]
        is_total = re.match(r"(grand )?total\b", " ".join(map(str, raw)).strip(), re.IGNORECASE)
        # Empty rows, notes and totals.
        if is_total or not any(re.search(r"\d", text) for text in texts):
            continue
        if any(str(cell).strip() for cell in raw[len(names) :]):
            raise InvalidArgument(f"{name}, line {line} has more cells than the header.")
        if texts[-1].lower() in _MISSING:
            untimed.append(line)
            continue
        record: dict[str, Any] = {each: str(cells.get(each, "")).strip().lower() for each in SERIES}
        record["op"] = spell_operation(record["op"].replace(" ", "_"))
        for column in NUMBERS:
            record[column] = _number(f"{name}, line {line}", column, cells.get(column), decimal)
        records.append(record)
    if untimed:
        note = f"{name}: left out {len(untimed)} row(s) without a time, from line {untimed[0]}."
        warnings.warn(note, stacklevel=2)
    if not records:
        raise InvalidArgument(f"{name} has no row with ranks, bytes and a time.")
    return pd.DataFrame(records)


def _decimal_mark(name: str, times: list[tuple[int, object]]) -> str:
    """Settled for the whole column, since `1,234` alone could be either."""
    marked = [(n, t.strip()) for n, t in times if isinstance(t, str) and re.search(r"\d[.,]\d", t)]
    for _, text in marked:
        if not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
            return max(",.", key=text.rfind)
    for line, text in marked:
        if "," in text:
            raise InvalidArgument(
                f"{name}, line {line}: the comma in {text!r} may mark decimals or thousands. Save "
                "the times with a decimal point."
            )
    return "."


def _number(where: str, column: str, cell: Any, decimal: str) -> float:
    whole, text = column != "latency_us", str(cell).strip()
    if isinstance(cell, str):
        # 1.024 cannot be a whole number, so there the point groups digits.
        marks = ",." if whole and text.count(".") != text.endswith(".000") else ".,".strip(decimal)
        if re.fullmatch(rf"\d{{1,3}}([{marks}'\s]\d{{3}})+([.,]\d*)?", text):
            text = re.sub(rf"[{marks}'\s](?=\d{{3}}(\D|$))", "", text)
        text = text.replace(decimal, ".")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (0 <= value < 2**62 and value.is_integer() if whole else 0 < value < math.inf):
        kind = "a whole number" if whole else "a time above 0"
        raise InvalidArgument(f"{where}: {column} must be {kind}, not {str(cell)[:40]!r}.")
    return value
