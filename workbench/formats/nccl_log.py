"""Read the text that nccl-tests, rccl-tests, mscclpp-test and `workbench bench` print."""

import math
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Integral
from typing import Any

import pandas as pd

from workbench.formats.results import MAX_FILE_BYTES, as_path, to_table
from workbench.runtime.errors import InvalidArgument
from workbench.runtime.files import read_text

# Whether it reduces, has a root and counts one rank's share; then k in busbw = algbw k(n-1)/n,
# or 0 where the two are equal.
_OPERATIONS = {
    "all_reduce": (True, False, False, 2),
    "reduce_scatter": (True, False, True, 1),
    "all_gather": (False, False, True, 1),
    "all_to_all": (False, False, True, 1),
    "broadcast": (False, True, False, 0),
    "reduce": (True, True, False, 0),
    "gather": (False, True, True, 1),
    "scatter": (False, True, True, 1),
    "sendrecv": (True, False, False, 0),  # prints "sum" although it reduces nothing
}
_SPELLINGS = {name.replace("_", ""): name for name in _OPERATIONS}
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_DTYPES |= {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
# The older `error` column is a distance, which rounding may add this much to for each peer
# (DeltaMaxValue in nccl-tests). The oldest releases allow more in float16, so an OK counts too.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-12}
_FIGURES = {"time": "latency_us", "algbw": "algbw", "busbw": "busbw"}
_LONGEST_LINE = 2000

_DECORATION = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\[\d{1,9},\d{1,9}\] ?<std\w{3}>:|\ufeff")
_TYPE = r"u?int\d{1,2}|half|b?float\d{0,2}(?:_e\dm\d(?:fn)?)?|double|[bf]?[fp]8_?e\dm\d"
_SIZES = r"(?<![\w.])(?<!\d,)(?<![eE]\+)(\d{1,19}) (\d{1,19})"  # and not the tail of 1,024 or 1E+10
_ROW = re.compile(rf"{_SIZES} ({_TYPE})")
_UNTYPED_ROW = re.compile(rf"{_SIZES}(?= [\d.]{{1,20}} \d{{1,20}}\.\d\d )")
_LIKE_A_ROW = re.compile(rf"\d\w{{0,3}}[ ,;|\"]{{1,3}}(?:{_TYPE})[ ,;|\"].{{0,30}}\d[.,]\d")
_SECOND_HALF = re.compile(r"\d(?: {30}|\t{4})")  # the first half of the row is blank
_REDOP = re.compile("sum|prod|min|max|avg|mulsum|none")
_NUMBER = re.compile(r"N/A|-?(?:\d{1,20}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,3})?|inf|nan)")
_BEFORE_HOST = re.compile(r"-1|N/A|\de[-+]\d\d|0|\d{1,20}")
_BINARY = re.compile(r"\b([a-z_]{1,30}?)(?:_test)?_perf\b")
_OURS = re.compile(r"# collective-workbench contender (.{1,200}) topology (\S+)")
_PARTS = {  # in the order that a run prints them, so a step back starts another run
    "title": re.compile(r"# Collective test starting: (\w+)"),
    "settings": re.compile(r"\bnThread \d"),
    "devices": re.compile("# Using devices"),
    "rank": re.compile(r"# Rank (\d{1,9}) (?:Group (\d+) )?Pid [^\[]{1,300}\[[^\]]{0,40}\] ?(.*)"),
    "places": re.compile(r"# (out-of-place|in-place)"),
    "header": re.compile(r"\bsize count (type .{0,40}?)?\b((?:cpu)?time algbw .*)"),
    "row": _ROW,
    "footer": re.compile(r"# (?:Out of bounds values : \d+ (\w+)|Avg bus bandwidth)"),
}
_ORDER = list(_PARTS)


@dataclass
class _Row:
    line: int
    size: int
    count: int
    dtype: str
    prefix: list[str]
    op: str = ""
    root: int | None = None
    cells: list[str] = field(default_factory=list)


@dataclass
class _Run:
    stage: int = -1
    title: str | None = None
    binaries: set[str] = field(default_factory=set)
    contender: str = "nccl"
    topology: str = "multi-gpu"
    devices: dict[int, tuple[str | None, str]] = field(default_factory=dict)  # group and name
    labels: list[str] | None = None  # the header's words between `count` and `time`
    columns: list[str] = field(default_factory=lambda: _column_names([*_FIGURES, "check"] * 2))
    in_place_first: bool = False
    verdict: str | None = None
    rows: list[_Row] = field(default_factory=list)
    unread: list[int] = field(default_factory=list)  # lines that look like rows, and do not parse

    @property
    def is_untyped(self) -> bool:
        """mscclpp-test prints no type, reduction or root, and fills one half of each row."""
        return self.labels == []


def read_nccl_tests(
    path: str | os.PathLike[str],
    *,
    experiment: str | None = None,
    ranks: int | None = None,
    name: str | None = None,
) -> pd.DataFrame:
    """One row for each table row of a log, shaped like a sweep.

    `experiment` and `ranks` supply what the log does not settle, and must not contradict it.
    `name` is the contender: by default the one that the log names, or else "nccl".
    """
    if ranks is not None and (type(ranks) is bool or not isinstance(ranks, Integral) or ranks < 1):
        raise InvalidArgument(f"ranks must be a positive integer, not {ranks!r}.")
    for argument, value in (("experiment", experiment), ("name", name)):
        if value is not None and not (isinstance(value, str) and value):
            raise InvalidArgument(f"{argument} must be a non-empty string, not {value!r}.")
    text = read_text(as_path(path), MAX_FILE_BYTES)
    experiment = experiment and spell_operation(experiment)
    records: list[dict[str, Any]] = []
    notes: list[str] = []
    for run in _split_runs(text):
        _require_plain_numbers(path, run)
        if unread := run.unread:
            notes.append(
                f"{path}: left out {len(unread)} unreadable row(s), from line {unread[0]}."
            )
        if cut := [row.line for row in run.rows if len(row.cells) < len(run.columns)]:
            notes.append(f"{path}: left out {len(cut)} incomplete row(s), from line {cut[0]}.")
        run.rows = [row for row in run.rows if len(row.cells) >= len(run.columns)]
        if not run.rows:
            continue
        number = records[-1]["run"] + 1 if records else 0
        where = f"{path}, run {number}"
        operation, size = _identify(run, experiment, ranks, where, notes)
        device = ", ".join(dict.fromkeys(name for _, name in run.devices.values())) or "unknown"
        head = {"experiment": operation, "contender": name or run.contender}
        tail = {"device": device, "topology": run.topology, "run": number}
        measured = [_measurements(run, row, size) for row in run.rows]
        if run.verdict == "FAILED" and all(row["correct"] for row in measured):
            notes.append(f"{where} failed its check, but none of its rows shows where.")
        records += [{**head, "ranks": size or math.nan, **row, **tail} for row in measured]
    if not records:
        raise InvalidArgument(f"{path} has no rows: {_why_no_rows(text)}.")
    if unit := re.search(r"\(elements\)\s{1,200}\(([mn]?s)\)", text):
        raise InvalidArgument(f"{path} has times in {unit[1]}, where nccl-tests prints them in us.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return to_table(records)


def _require_plain_numbers(path: object, run: _Run) -> None:
    for row in run.rows:
        if row.size * 8 < row.count * _bits(row.dtype):
            raise InvalidArgument(
                f"{path}, line {row.line}: {row.count} elements do not fit in {row.size} bytes. "
                "Save the log as it was printed, without thousands separators."
            )


def _bits(dtype: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", dtype)) else 0


def _why_no_rows(text: str) -> str:
    lines = [" ".join(line[:_LONGEST_LINE].split()) for line in text.splitlines()]
    header = next((n for n, line in enumerate(lines) if "busbw" in line.lower()), len(lines))
    for number, line in enumerate(lines, 1):
        words = line[found.end() :].split() if (found := _ROW.search(line)) else [line]
        is_cut = all(_NUMBER.fullmatch(word) or _REDOP.fullmatch(word) for word in words)
        has_figures = number > header + 1 and len(re.findall(r"\d[.,]\d", line)) > 1
        if (has_figures or _LIKE_A_ROW.search(line)) and not is_cut and "NCCL " not in line:
            return (
                f"line {number} is {line[:100]!r}, which is not the layout of nccl-tests (size, "
                "count, type, time, algbw and busbw, as plain numbers between spaces)"
            )
    has_started = header < len(lines) or re.search("# Using devices|nThread", text)
    if has_started or any(map(_ROW.search, lines)):
        return "the run ended before it finished a row"
    if not text.strip():
        return "it is empty"
    return "no line has a size, a count, a type and times, as nccl-tests prints them"


def spell_operation(name: str) -> str:
    name = name.lower().removesuffix("_perf")
    return _SPELLINGS.get(name.replace("_", "").replace("-", ""), name)


def _column_names(header: list[str], in_place: bool = False) -> list[str]:
    """Names for the cells from the first time to the last one that we use."""
    aliases = {"cputime": "time", "#wrong": "check", "error": "check"}
    names: list[str] = []
    for word in (aliases.get(word, word) for word in header):
        in_place ^= word == "time" and bool(names)
        names.append("in_place_" * in_place + word if word in (*_FIGURES, "check") else "")
    while not names[-1]:
        names.pop()
    return names


def _split_runs(text: str) -> Iterator[_Run]:
    run, binaries, is_mscclpp = _Run(), set[str](), False
    for number, raw in enumerate(text.splitlines(), 1):
        line = " ".join(_DECORATION.sub("", raw[:_LONGEST_LINE]).split())
        line, message, _ = line.partition("NCCL ")
        part, found = next(((p, m) for p, r in _PARTS.items() if (m := r.search(line))), ("", None))
        if found is None and run.is_untyped and (found := _UNTYPED_ROW.search(line)):
            run.stage = _ORDER.index("row")
            _add_untyped_row(run, number, found, is_second_half=bool(_SECOND_HALF.search(raw)))
            continue
        if found is None:
            if ours := _OURS.search(line):
                run.contender, run.topology = ours.groups()
            elif line.endswith(("Initializing MSCCL++", "in MSCCL++")):
                is_mscclpp = True
            elif _LIKE_A_ROW.search(line):
                run.unread.append(number)
            elif run.stage == _ORDER.index("row"):
                _continue_row(run, line.split(), bool(message))
            elif "concluded" not in line:
                binaries.update(map(spell_operation, _BINARY.findall(line)))
            continue
        stage = _ORDER.index(part)
        repeats = stage == run.stage and part not in ("rank", "row", "footer")
        if stage < run.stage or repeats or (part == "row" and _starts_over(run, found)):
            yield run
            run = _Run()
        run.stage = stage
        if part != "footer":
            run.binaries, binaries = run.binaries | binaries, set()
        if part == "title":
            run.title = spell_operation(found[1])
        elif part == "rank":
            run.devices[int(found[1])] = (found[2], found[3] or "unknown")
        elif part == "places":
            run.in_place_first = found[1] == "in-place"
        elif part == "header":
            run.labels = (found[1] or "").split()
            run.columns = _column_names(found[2].split(), run.in_place_first)
            if run.is_untyped:
                run.contender = "mscclpp" if is_mscclpp else "unknown"
        elif part == "footer":
            run.verdict = found[1] or run.verdict
        elif part == "row":
            dtype, prefix = _DTYPES.get(found[3], found[3]), line[: found.start()].split()
            run.rows.append(_Row(number, int(found[1]), int(found[2]), dtype, prefix))
            _add_cells(run, line[found.end() :].split(), bool(message))
    yield run


def _add_untyped_row(run: _Run, line: int, found: re.Match[str], is_second_half: bool) -> None:
    cells = list(takewhile(_NUMBER.fullmatch, found.string[found.end() :].split()))
    half = len(run.columns) // 2
    if len(cells) <= half:
        cells = (["N/A"] * half * is_second_half + cells + ["N/A"] * 2 * half)[: 2 * half]
    dtype = "int32" if run.contender == "mscclpp" else "unknown"  # it tests nothing else
    run.rows.append(_Row(line, int(found[1]), int(found[2]), dtype, [], cells=cells))


def _starts_over(run: _Run, row: re.Match[str]) -> bool:
    """Between bare rows, a smaller size is the only sign of another run."""
    is_bare = run.labels is None and not run.devices
    return is_bare and bool(run.rows) and int(row[1]) < run.rows[-1].size


def _continue_row(run: _Run, words: list[str], interrupted: bool) -> None:
    row = run.rows[-1]
    if words and (not _NUMBER.fullmatch(words[0]) or any(map(_NUMBER.fullmatch, row.prefix[:1]))):
        words = words if _REDOP.fullmatch(words[0]) else words[len(row.prefix) :]
    # Another program's line may begin with a number, but hardly with three.
    first = words[:3]
    is_cells = all(_NUMBER.fullmatch(word) or _REDOP.fullmatch(word) for word in first)
    if is_cells and (len(first) == 3 or not interrupted) and len(row.cells) < len(run.columns):
        _add_cells(run, words, interrupted)


def _add_cells(run: _Run, words: list[str], interrupted: bool) -> None:
    row = run.rows[-1]
    for position, word in enumerate(words):
        at_start = not row.cells and row.root is None
        if at_start and not row.op and (redop := _REDOP.match(word)):
            row.op = redop[0]
            continue
        may_be_root = at_start and (run.labels is None or "root" in run.labels)
        is_whole = _NUMBER.fullmatch(word)
        if not is_whole:
            # NCCL writes its host name straight after the root or a check, with no space.
            at_check = "".join(run.columns[len(row.cells) :][:1]).endswith("check")
            glued = _BEFORE_HOST.match(word)
            if not (interrupted and glued and (may_be_root or at_check)):
                return
            word = glued[0]
        # A time is printed without a point only from five digits up.
        is_short = word.isdecimal() and len(word) < 5 and len(words) - position != 8
        if may_be_root and (word == "-1" or is_short or (run.labels and word.isdecimal())):
            row.root = int(word)
        else:
            row.cells.append(word)
        if not is_whole:
            return


def _numbers(run: _Run, row: _Row) -> dict[str, float]:
    cells = zip(run.columns, row.cells, strict=False)
    return {column: float(cell) for column, cell in cells if cell != "N/A"}


def _measurements(run: _Run, row: _Row, ranks: int | None) -> dict[str, Any]:
    numbers = _numbers(run, row)
    checks = [value for column, value in numbers.items() if column.endswith("check")]
    # A count of wrong elements is at least 1, which is beyond every tolerance.
    tolerance = min(0.5, _TOLERANCES.get(row.dtype, 0) * max(1, (ranks or 2) - 1))
    passed_as_distance = run.verdict == "OK" and all(check < 1 for check in checks)
    return {
        "bytes": row.size,
        "count": row.count,
        "dtype": row.dtype,
        "op": row.op or "none",
        "root": -1 if row.root is None else row.root,
        "correct": passed_as_distance or all(check <= tolerance for check in checks),
        "checked": bool(checks),
    } | {
        place + column: numbers.get(place + heading, math.nan)
        for place in ("", "in_place_")
        for heading, column in _FIGURES.items()
    }


def _operations_by_columns(run: _Run, shares: int | None) -> set[str]:
    row = run.rows[0]
    shape = (row.op not in ("", "none"), row.root is not None and row.root >= 0)
    fitting = {
        name
        for name, (reduces, rooted, is_split, _) in _OPERATIONS.items()
        if (run.is_untyped or shape == (reduces, rooted)) and (is_split or shares in (None, 1))
    }
    if run.is_untyped:
        return fitting
    numbers = _numbers(run, row)
    if "in_place_check" in numbers and row.root is not None:
        fitting -= {"all_to_all", "sendrecv"}  # these two are never checked in place
    elif "check" in numbers and "in_place_check" in run.columns and row.root is not None:
        fitting &= {"all_to_all", "sendrecv"}
    if not row.op and row.root is None and run.labels is not None:
        # Older releases have a header for each operation, and all-to-all's has a blank redop.
        fitting = {"all_to_all" if "redop" in run.labels else "all_gather", "sendrecv"}
    return fitting


def _rank_bounds(run: _Run, operation: str, shares: int | None) -> tuple[float, float]:
    """The least and the most ranks that give this operation the numbers in the table."""
    *_, is_split, factor = _OPERATIONS[operation]
    least, most = (shares, shares) if is_split and shares else (1.0, math.inf)
    rows = (_numbers(run, row) for row in run.rows)
    pairs = [
        (row.get(f"{place}algbw", 0), row.get(f"{place}busbw", math.nan))
        for row in rows
        for place in ("", "in_place_")[: 1 + ("algbw" not in row)]
    ]
    algbw, busbw = max((pair for pair in pairs if math.isfinite(sum(pair))), default=(0, 0))
    if algbw < 0.01:
        return least, most
    rounding = 0.00501  # both are printed with two decimals
    low, high = (busbw - rounding) / (algbw + rounding), (busbw + rounding) / (algbw - rounding)
    if not factor:
        return (least, most) if low <= 1 <= high else (1, 0)
    if low >= factor:
        return 1, 0
    ceiling = math.floor(factor / (factor - high)) if high < factor else math.inf
    return max(least, math.ceil(factor / (factor - low))), min(most, ceiling)


def _identify(
    run: _Run, experiment: str | None, ranks: int | None, where: str, notes: list[str]
) -> tuple[str, int | None]:
    """The operation and the rank count: what the log settles, and the arguments for the rest."""
    largest = max(run.rows, key=lambda row: row.size)
    share_bits = largest.count * _bits(largest.dtype)
    shares = largest.size * 8 // share_bits if share_bits else None
    fitting = {run.title} if run.title else _operations_by_columns(run, shares)
    bounds = {name: _rank_bounds(run, name, shares) for name in fitting & _OPERATIONS.keys()}
    bounds = {name: (least, most) for name, (least, most) in bounds.items() if least <= most}

    def allowing(size: int) -> dict[str, tuple[float, float]]:
        return {name: (size, size) for name, (low, high) in bounds.items() if low <= size <= high}

    groups = [group for group, _ in run.devices.values()]
    listed = groups.count(groups[0]) if len(set(groups)) > 1 else max(run.devices, default=-1) + 1
    if listed and bounds and not allowing(listed):
        notes.append(f"{where}: ignored the {listed} ranks listed, which do not fit the numbers.")
        listed = 0
    bounds = allowing(listed) if listed else bounds
    if len(named := run.binaries & bounds.keys()) == 1:
        bounds = {name: bounds[name] for name in named}
    if experiment:
        possible = sorted([run.title] if run.title else bounds or _OPERATIONS)
        if experiment not in possible:
            fits = " or ".join(possible)
            raise InvalidArgument(f"{where} fits {fits}, not experiment={experiment!r}.")
        bounds = {name: span for name, span in bounds.items() if name == experiment}
    least = listed or min((low for low, _ in bounds.values()), default=1)
    most = listed or max((high for _, high in bounds.values()), default=math.inf)
    if ranks:
        if not least <= ranks <= most or (bounds and not allowing(ranks)):
            span = f"{least:.0f}" if least == most else f"{least:.0f} to {most:.0f}"
            raise InvalidArgument(f"{where} fits {span} ranks, not ranks={ranks}.")
        bounds, least, most = allowing(ranks), ranks, ranks
    operation = experiment or run.title or (next(iter(bounds)) if len(bounds) == 1 else None)
    if operation is None:
        choices = f" ({' or '.join(sorted(bounds))})" if bounds else ""
        notes.append(f"{where} does not settle the operation{choices}. Pass experiment=.")
    if least != most:
        notes.append(f"{where} does not settle the number of ranks. Pass ranks=.")
    return operation or "unknown", int(least) if least == most else None
