"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from . import limits
from .example import plain_key
from .fault import Fault
from .text import too_long

HEADER_WITHIN = 20  # lines
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    delimiter: str


def table_rows(lines: Iterator[str], fields: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, after the number of the line where it starts. The header is the line that has a field."""
    head = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    header = find_header(head, fields)
    if header is None:
        wanted = f"`{next(iter(fields))}`"
        raise Fault(f"no header with a column such as {wanted}; add one, or name it with data.field", 1)
    names = [cell.strip() for cell in header.cells]
    for name in fields:
        if [plain_key(cell) for cell in names].count(name) > 1:
            raise Fault(f"two columns are called `{name}`", header.line)
    for line, cells in _records(chain(head[header.line :], lines), header):
        if not _filled(cells) or cells == header.cells:  # joined files repeat the header
            continue
        if _filled(cells[len(names) :]) or len(cells) == 1 < _filled(names):
            cause = f"the header has {len(names)} cells and this row {len(cells)}"
            raise Fault(f"{cause}; put quotes around text with {header.delimiter!r} or line breaks", line)
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def find_header(head: list[str], fields: Collection[str]) -> Header | None:
    found = [header for line in range(1, len(head) + 1) if (header := _as_header(head, line, fields))]
    if len(found) > 1 and _filled(found[0].cells) == 1 < _filled(found[1].cells):
        between = head[found[0].line : found[1].line - 1]
        if not "".join(between).strip(f"{DELIMITERS} \n") and found[1].delimiter != NO_DELIMITER:
            return found[1]  # the first was a title such as "Prompt"
    return found[0] if found else None


def _as_header(head: list[str], line: int, fields: Collection[str]) -> Header | None:
    for delimiter in sorted(DELIMITERS, key=head[line - 1].count, reverse=True):
        cells = _split(head[line - 1], delimiter)
        if not any(plain_key(cell) in fields for cell in cells):
            continue
        # Right below a row as full as itself, this is data that happens to hold a word such as "text".
        if line > 1 and _filled(_split(head[line - 2], delimiter)) >= max(_filled(cells), 2):
            continue
        # In a single column, commas and semicolons are text.
        return Header(line, cells, delimiter if len(cells) > 1 else NO_DELIMITER)
    return None


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter), [])


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _records(lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARS))
    padded = any(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(line) from None
        raise Fault('unbalanced quotes; put the cell in quotes, and write each " in it as ""', line) from None
