"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import NamedTuple

from .faults import MAX_FILE_BYTES, Doubts, Fault
from .row import plain_key

HEADER_WITHIN_LINES = 20
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, where commas and semicolons are text

csv.field_size_limit(MAX_FILE_BYTES)  # Its default is shorter than a long prompt.


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


def find_header(top: list[str], columns: Sequence[str]) -> Header | None:
    """The first of the lines `top` with one of `columns`. Its delimiter is the one that sets that apart."""
    headers = []
    for number, (above, line) in enumerate(zip(["", *top], top, strict=False), 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            cells, cells_above = (next(csv.reader([text], delimiter=delimiter), []) for text in (line, above))
            # Right below a row as full as itself, this is data that happens to hold a word such as "text".
            is_data = _filled(cells_above) >= max(_filled(cells), 2)
            if not is_data and any(plain_key(cell) in columns for cell in cells):
                headers.append(Header(number, cells, delimiter if len(cells) > 1 else NO_DELIMITER))
                break
    match headers:
        case [title, header, *_] if _filled(title.cells) == 1 < _filled(header.cells):  # such as "Prompt"
            return title if any(map(_has_text, top[title.line : header.line - 1])) else header
    return headers[0] if headers else None


def table_rows(lines: Iterator[str], columns: Sequence[str], doubts: Doubts) -> Iterator[tuple[str, object]]:
    """Each row, after the line where it starts."""
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(top).strip():
        return
    header = find_header(top, columns)
    if header is None:
        raise Fault(f"no header with a column such as `{columns[0]}`; add one, or name it with data.field", 1)
    names = [cell.strip() for cell in header.cells]
    if twice := [name for name in columns if list(map(plain_key, names)).count(name) > 1]:
        raise Fault(f"two columns are called `{twice[0]}`", header.line)
    for number, text in enumerate(top[: header.line - 1], 1):
        if _has_text(text) and not text.lower().startswith(("sep=", '"sep=')):
            cause = f"left out as a title, since the header is in line {header.line}; if it isn't, add one"
            doubts.add(f"line {number}", cause)

    is_padded = any(cell.startswith(" ") for cell in header.cells[1:])  # as in a table that was typed
    uncut = [index for index, name in enumerate(names) if plain_key(name) in columns and not is_padded]
    parsed, copied = tee(chain(top[header.line :], lines))
    reader = csv.reader(parsed, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            source = list(islice(copied, header.line + reader.line_num + 1 - line))
            if _filled(cells) and cells != header.cells:  # Files that were joined repeat the header.
                if _filled(cells[len(names) :]) or len(cells) == 1 < _filled(names):
                    cause = f"the header has {len(names)} cells and this row {len(cells)}; put quotes around"
                    raise Fault(f"{cause} text with {header.delimiter!r} or line breaks", line)
                if doubt := _doubt_about(cells, source, header, uncut):
                    doubts.add(f"line {line}", doubt)
                yield f"line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line += len(source)
    except csv.Error:
        raise Fault('unbalanced quotes; put the cell in quotes, and write each " in it as ""', line) from None


def _doubt_about(cells: list[str], source: list[str], header: Header, uncut: list[int]) -> str | None:
    """A sign that the lines `source` parse, but not as was meant. No cell of `uncut` should be cut short."""
    _, names, delimiter = header
    unquoted = (line.split(delimiter) for line in source)
    if len(source) > 1 and all(len(parts) == len(names) > 1 and parts[0].strip() for parts in unquoted):
        return 'a quote makes one cell of lines that look like rows; if they are, write each " as ""'
    for prompt, following in (cells[index : index + 2] for index in uncut if index + 1 < len(cells)):
        is_unquoted = f"{prompt}{delimiter}{following}" in "".join(source)
        if is_unquoted and following.startswith(" ") and following.strip():
            return f"the prompt seems to be cut at a {delimiter!r}; put quotes around it"
    if _filled(names[len(cells) :]):
        return "the row has fewer cells than the header; put quotes around text with line breaks"
    return None


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_text(line: str) -> bool:
    return bool(line.strip(f'{DELIMITERS} "\n'))
