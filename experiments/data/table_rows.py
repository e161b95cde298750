"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from . import limits
from .fault import Doubts, Fault
from .row import plain_key

HEADER_WITHIN_LINES = 20
HEADER_CHARS = 10_000
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, where commas and semicolons are text


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    delimiter: str

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter, as in a table that was typed."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]
    source: list[str]  # its lines as they are in the file


def table_rows(
    lines: Iterator[str], columns: Sequence[str], doubts: Doubts
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row, after the line where it starts. The header is the first line that has one of `columns`."""
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    header = find_header(top, columns)
    if header is None:
        raise Fault(f"no header with a column such as `{columns[0]}`; add one, or name it with data.field", 1)
    names = [cell.strip() for cell in header.cells]
    plain_names = [plain_key(name) for name in names]
    for name in columns:
        if plain_names.count(name) > 1:
            raise Fault(f"two columns are called `{name}`", header.line)
    _doubt_lines_above(header, top, doubts)
    prompt_columns = [index for index, name in enumerate(plain_names) if name in columns]

    for record in _records(chain(top[header.line :], lines), header):
        cells = record.cells
        # Files that were joined repeat the header.
        if not _filled(cells) or cells == header.cells:
            continue
        if _filled(cells[len(names) :]) or len(cells) == 1 < _filled(names):
            cause = f"the header has {len(names)} cells and this row {len(cells)}"
            raise Fault(
                f"{cause}; put quotes around text with {header.delimiter!r} or line breaks", record.line
            )
        place = f"line {record.line}"
        if doubt := _doubt_about(record, header, prompt_columns):
            doubts.add(place, doubt)
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def find_header(top: list[str], columns: Sequence[str]) -> Header | None:
    candidates = (_as_header(top, line, columns) for line in range(1, len(top) + 1))
    headers = [header for header in candidates if header]
    if len(headers) > 1 and _filled(headers[0].cells) == 1 < _filled(headers[1].cells):
        between = top[headers[0].line : headers[1].line - 1]
        if not _has_text(between) and headers[1].delimiter != NO_DELIMITER:
            return headers[1]  # The first was a title such as "Prompt".
    return headers[0] if headers else None


def _as_header(top: list[str], line: int, columns: Sequence[str]) -> Header | None:
    text = top[line - 1]
    above = top[line - 2] if line > 1 else ""
    for delimiter in sorted(DELIMITERS, key=text.count, reverse=True):
        cells = _split(text, delimiter)
        if not any(plain_key(cell) in columns for cell in cells):
            continue
        # Right below a row as full as itself, this is data that happens to hold a word such as "text".
        if _filled(_split(above, delimiter)) >= max(_filled(cells), 2):
            continue
        return Header(line, cells, delimiter if len(cells) > 1 else NO_DELIMITER)
    return None


def _doubt_lines_above(header: Header, top: list[str], doubts: Doubts) -> None:
    """They are a title, unless the file has no header and one of its prompts is a word such as "text"."""
    for number, line in enumerate(top[: header.line - 1], 1):
        if _has_text([line]) and not line.lower().startswith(("sep=", '"sep=')):
            cause = f"left out as a title, since the header is in line {header.line}; if it isn't, add one"
            doubts.add(f"line {number}", cause)


def _doubt_about(record: Record, header: Header, prompt_columns: list[int]) -> str | None:
    """A sign that a record which parses is not the row that was meant."""
    delimiter = header.delimiter
    width = len(header.cells)
    if len(record.source) > 1 and width > 1:
        unquoted = [line.split(delimiter) for line in record.source]
        if all(len(cells) == width and cells[0].strip() for cells in unquoted):
            return 'a quote makes one cell of lines that look like rows; if they are, write each " as ""'
    for column in prompt_columns:
        following = record.cells[column + 1 : column + 2]
        if header.is_padded or not _filled(following) or not following[0].startswith(" "):
            continue
        if f"{record.cells[column]}{delimiter}{following[0]}" in "".join(record.source):  # Neither is quoted.
            return f"the prompt seems to be cut at a {delimiter!r}; put quotes around it"
    if _filled(header.cells[len(record.cells) :]):
        return "the row has fewer cells than the header; put quotes around text with line breaks"
    return None


def _records(lines: Iterable[str], header: Header) -> Iterator[Record]:
    source: list[str] = []

    def noted_lines() -> Iterator[str]:
        for text in lines:
            source.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARS))
    reader = csv.reader(
        noted_lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield Record(line, cells, source.copy())
            line += len(source)
            source.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_long(line) from None
        raise Fault('unbalanced quotes; put the cell in quotes, and write each " in it as ""', line) from None


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:HEADER_CHARS]], delimiter=delimiter), [])


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_text(lines: Iterable[str]) -> bool:
    return bool("".join(lines).strip(f'{DELIMITERS} "\n'))
