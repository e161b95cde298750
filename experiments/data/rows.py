"""From a file of any supported kind to its rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from . import limits
from .fault import Doubts, Fault
from .json_rows import json_values
from .row import PROMPT_FIELDS, plain_key
from .settings import DataSettings
from .shapes import json_rows
from .table_rows import find_header, table_rows
from .text import BYTE_ORDER_MARK, lines, open_bytes, open_text

LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*\{\s*"|\[\s*\[)')
SAMPLE_CHARS = 4096
# The first bytes of files that people may have their prompts in, and what to do about each.
UNREAD_KINDS = {
    b"PK\x03\x04": "it is a workbook or a zip archive, and isn't text; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "it is a workbook, and isn't text; save it as CSV",
    b"\xff\xff\xff\xff": "it is an Arrow file, and isn't text; save it with to_parquet or to_json",
    b"ARROW1": "it is an Arrow file, and isn't text; save it with to_parquet or to_json",
    b"\x28\xb5\x2f\xfd": "it is packed with zstd, and only gzip is read; unpack it",
    b"\xfd7zXZ": "it is packed with xz, and only gzip is read; unpack it",
    b"BZh91AY": "it is packed with bzip2, and only gzip is read; unpack it",
}


def read_rows(file: Path, data: DataSettings, doubts: Doubts) -> Iterator[tuple[str, Any]]:
    """Each row, after its place in the file, such as "line 3"."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    with open_bytes(file) as stream:
        signature = stream.read(8)
        stream.seek(0)
        for start, cause in UNREAD_KINDS.items():
            if signature.startswith(start):
                raise Fault(cause)
        if signature.startswith(b"PAR1") or suffix == ".parquet":
            from .parquet_rows import parquet_rows  # slow to import

            yield from parquet_rows(stream, data.limit)
        else:
            with open_text(stream, str(file), data.encoding) as text:
                yield from _text_rows(text, suffix, data, doubts)


def _text_rows(text: IO[str], suffix: str, data: DataSettings, doubts: Doubts) -> Iterator[tuple[str, Any]]:
    def check_count(are_rows: Iterable[Any]) -> None:
        """Parsing a million rows takes a minute, and counting them a second."""
        if not data.limit or data.limit > limits.MAX_ROWS:
            limits.check_row_count(sum(map(bool, are_rows)), data.limit)
            text.seek(0)

    field = data.field
    start = text.read(SAMPLE_CHARS).removeprefix(BYTE_ORDER_MARK)
    text.seek(0)
    if suffix in (".json", ".jsonl", ".ndjson") or LOOKS_LIKE_JSON.match(start):
        check_count(line.startswith('{"') for line in iter(lambda: text.readline(limits.MAX_ROW_CHARS), ""))
        return json_rows(json_values(text), data, doubts)

    columns = [plain_key(field)] if field else PROMPT_FIELDS
    header = find_header(start.split("\n")[:1], columns)
    # Spreadsheets save tab-separated text as .txt.
    if suffix in (".csv", ".tsv", ".tab") or (header and header.delimiter == "\t"):
        if header:
            with suppress(csv.Error):  # It is reported below, with its line.
                check_count(map(any, islice(csv.reader(lines(text), delimiter=header.delimiter), 1, None)))
            text.seek(0)
        return table_rows(lines(text), columns, doubts)
    if suffix not in (".txt", ".text", ""):
        raise Fault(f"{suffix} files are not read; use .jsonl, .json, .csv, .tsv, .parquet or .txt")
    if header and all(" " not in cell.strip() for cell in header.cells):
        doubts.add("line 1", "this looks like a header, and is read as a prompt; a table's name ends in .csv")
    check_count(map(str.strip, lines(text)))
    numbered = enumerate(lines(text), 1)
    return ((f"line {number}", line.rstrip()) for number, line in numbered if line.strip())
