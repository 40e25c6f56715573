"""Loads in a text table, as a script or a spreadsheet saves it: a row for each layer."""

import csv
import io
import re
import warnings
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from workbench.balance.loads import MAX_LAYERS, Floats
from workbench.runtime.errors import InvalidArgument

_NUMBER = re.compile(r"[-+−(]?([\d.,][\d.,'\s]*(e[-+]?\d+)?|nan|inf(inity)?)\)?", re.IGNORECASE)
_LAYER_HEADING = re.compile(
    r"|index|name|unnamed: 0|(moe)?[ _]?layers?[ _#]?(id|idx|index|no|number)?", re.IGNORECASE
)
_SUMMARY = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)


@dataclass
class _Row:
    line: int
    cells: list[str]

    @property
    def is_data(self) -> bool:
        """Whether most of it is numbers. One bad cell must not pass a layer off as a title."""
        if _is_number(self.cells[0]) and not re.search("[A-Za-z]{4}", "".join(self.cells)):
            return True
        cells = [cell for cell in self.cells[1:] if cell]
        return bool(cells) and 2 * sum(map(_is_number, cells)) >= len(cells)


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_table(name: str, text: str) -> Floats:
    """[layers, experts]. Titles, a header, a column of layers and totals may be present."""
    separator, rows = _split(name, text)
    header, rows = _body(name, rows)
    for row in rows:
        if len(row.cells) != len(rows[0].cells):
            raise InvalidArgument(
                f"{name} is ragged: line {row.line} has {len(row.cells)} values, and line "
                f"{rows[0].line} has {len(rows[0].cells)}."
            )
    labels, columns = _columns(name, header, rows)
    comma_is_decimal = _comma_is_decimal(name, rows, separator)
    counts = np.array([[_count(name, row, c, comma_is_decimal) for c in columns] for row in rows])
    if labels is not None:
        return _by_layer(name, rows, labels, counts)
    if counts.size and _counts_up(counts[:, 0].tolist()):
        warnings.warn(
            f"{name}: the first column is read as an expert's counts. If it numbers the layers, "
            "add a header line that starts with 'layer'.",
            stacklevel=3,
        )
    return counts


def _columns(name: str, header: list[str], rows: list[_Row]) -> tuple[int | None, list[int]]:
    """The column that names the layers, if any does, and the experts' columns in their order."""
    width = len(rows[0].cells)
    numbers = [re.search(r"\d{1,9}", cell) for cell in header]
    is_numbered = 2 * sum(map(bool, numbers)) > len(header)
    if is_numbered and len(header) > width:
        raise InvalidArgument(
            f"{name} is ragged: its header has {len(header)} columns, and line {rows[0].line} has "
            f"{width} values."
        )
    first = [float(row.cells[0]) if row.cells[0].isdecimal() else np.nan for row in rows]
    # R and pandas' printed tables leave the corner out. A title may have as many words, though.
    if len(header) == width - 1 and _counts_up(first, least=2):
        header, numbers = ["", *header], [None, *numbers]
    if len(header) != width:
        header, is_numbered = [], False
    of_layers = [column for column, cell in enumerate(header) if "layer" in cell.lower()]
    of_layers = of_layers if is_numbered else []
    if len(of_layers) > 1:
        raise InvalidArgument(f"{name} has a column for each layer. Give a row for each.")
    first_is_text = all(row.cells[0] and not _is_number(row.cells[0]) for row in rows)
    first_is_index = bool(header and _LAYER_HEADING.fullmatch(header[0]))
    labels = next(iter(of_layers), 0 if first_is_text or first_is_index else None)
    columns = [column for column in range(width) if column != labels]
    if not is_numbered:
        return labels, [c for c in columns if not (header and _SUMMARY.fullmatch(header[c]))]
    # Where headings number the experts, a column without a number holds a total or a note.
    experts = {
        c: int(found[0]) for c in columns if (found := numbers[c]) and (c or not first_is_index)
    }
    return labels, sorted(experts, key=experts.__getitem__)


def _split(name: str, text: str) -> tuple[str, list[_Row]]:
    """The rows that are not empty, split at whichever separator most lines have."""
    lines = [line.strip(" \0\x1a\ufeff") for line in text.splitlines()]
    # Comments go, but a spreadsheet's #N/A is a bad cell.
    lines = ["" if re.match(r"#(?![A-Z/0]+[A!?])", line) else line for line in lines]
    sample = [line for line in lines if re.search(r"\d", line)][:200]
    numbers = [re.sub(r'"[^"]*"', "0", line) for line in sample]
    numbers = [line for line in numbers if not re.search("[A-Za-z]{2}", line)] or numbers
    # A comma comes after the others, between which it may be a decimal mark.
    separator = next(
        (mark for mark in "\t;|," if 2 * sum(mark in line for line in numbers) > len(numbers)), " "
    )
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InvalidArgument(f"{name}, line {reader.line_num}: {error}.") from None
    rows = [row for row in rows if any(row.cells)]
    # Spreadsheets pad every row to the widest, and a table may start some columns in.
    data = [row for row in rows if row.is_data]
    indent = min((next(i for i, cell in enumerate(row.cells) if cell) for row in data), default=0)
    for row in rows:
        while not row.cells[-1]:
            row.cells.pop()
        row.cells = row.cells[indent:] or [""]
    return separator, rows


def _body(name: str, rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header's cells, if there is one, and the rows of layers."""
    rows = [row for row in rows if not _SUMMARY.fullmatch(row.cells[0])]
    width = max((len(row.cells) for row in rows if row.is_data), default=0)
    # A title may hold a number too, but it starts with a word and is short.
    data = [
        index
        for index, row in enumerate(rows)
        if row.is_data and (_is_number(row.cells[0]) or len(row.cells) >= width - 1)
    ]
    if not data:
        cause = "no line is a row of numbers" if rows else "it is empty"
        raise InvalidArgument(f"{name} holds no counts: {cause}.")
    # Titles may come before the header, and a row of units after it.
    above = [row.cells for row in rows[: data[0]] if len(row.cells) >= width - 1]
    header = max(reversed(above), key=lambda cells: len(set(cells)), default=[])
    # A last row of bad cells is an error, where a footnote is not.
    last = max(i for i, row in enumerate(rows) if i in data or _is_number(row.cells[0]))
    body = rows[data[0] : last + 1]
    first = body[0].cells
    ids = [float(cell) if cell.isdecimal() else np.nan for cell in first]
    if re.fullmatch(r"|\D*", first[0]) and _LAYER_HEADING.fullmatch(first[0]):
        if len(body) > 1 and _counts_up(ids[1:], least=2):
            return first, body[1:]
    elif len(body) > 1 and ids[0] in (0, 1) and _counts_up(ids):
        warnings.warn(
            f"{name}: line {body[0].line} is read as a header of expert numbers. If it is a "
            "layer's counts, write them with a decimal point.",
            stacklevel=4,
        )
        return first, body[1:]
    return header, body


def _counts_up(values: list[float], least: int = 4) -> bool:
    return len(values) >= least and all(after == before + 1 for before, after in pairwise(values))


def _comma_is_decimal(name: str, rows: list[_Row], separator: str) -> bool:
    """Settled for the whole table, since `1,234` alone could be either."""
    marked = [(r, c) for r in rows for c in r.cells if ("," in c or "." in c) and _is_number(c)]
    for _, cell in marked:
        mark = max(",.", key=cell.rfind)
        if cell.count(mark) > 1:
            return mark == "."
        if not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
            return mark == ","
    for row, cell in marked:
        if "," in cell or separator == ";":
            raise InvalidArgument(
                f"{name}, line {row.line}: {cell!r} may have a decimal mark or a thousands "
                "separator. Save the counts without thousands separators."
            )
    return False


def _count(name: str, row: _Row, column: int, comma_is_decimal: bool) -> float:
    cell = row.cells[column]
    grouping, decimal = ".," if comma_is_decimal else ",."
    text = re.sub(rf"(?<=\d)[{grouping}'\s](?=\d{{3}}(\D|$))", "", cell).replace(decimal, ".")
    where = f"{name}, line {row.line}, column {column + 1}"
    try:
        count = float(re.sub(r"^\((.*)\)$|^−(.*)", r"-\1\2", text))
    except ValueError:
        shown = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
        raise InvalidArgument(f"{where}: {shown}.") from None
    if not 0 <= count < np.inf:
        cause = "negative" if count < 0 else "NaN" if np.isnan(count) else "infinite"
        raise InvalidArgument(f"{where}: the count is {cause} ({cell}).")
    return count


def _by_layer(name: str, rows: list[_Row], labels: int, counts: Floats) -> Floats:
    """Puts each row at the layer that its label names. Layers that are left out are zero."""
    numbers = [re.search(r"\d{1,9}", row.cells[labels]) for row in rows]
    if not any(numbers):
        return counts
    lines: dict[int, int] = {}
    for row, number in zip(rows, numbers, strict=True):
        where = f"{name}, line {row.line}"
        if not number or (layer := int(number[0])) >= MAX_LAYERS:
            raise InvalidArgument(f"{where}: {row.cells[labels][:40]!r} does not name a layer.")
        if lines.setdefault(layer, row.line) != row.line:
            raise InvalidArgument(
                f"{where} repeats layer {layer} of line {lines[layer]}. Give one row for each "
                "layer, with a column for each expert."
            )
    loads = np.zeros((max(lines) + 1, counts.shape[1]))
    loads[list(lines)] = counts
    return loads
