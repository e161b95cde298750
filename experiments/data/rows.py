"""From a file of any supported kind to its rows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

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

            yield from parquet_rows(stream)
        else:
            with open_text(stream, str(file), data.encoding) as text:
                yield from _text_rows(text, suffix, data.field, doubts)


def _text_rows(text: IO[str], suffix: str, field: str | None, doubts: Doubts) -> Iterator[tuple[str, Any]]:
    start = text.read(SAMPLE_CHARS).removeprefix(BYTE_ORDER_MARK)
    text.seek(0)
    if suffix in (".json", ".jsonl", ".ndjson") or LOOKS_LIKE_JSON.match(start):
        return json_rows(json_values(text), field, doubts)

    columns = [plain_key(field)] if field else PROMPT_FIELDS
    header = find_header(start.split("\n")[:1], columns)
    # Spreadsheets save tab-separated text as .txt.
    if suffix in (".csv", ".tsv", ".tab") or (header and header.delimiter == "\t"):
        return table_rows(lines(text), columns, doubts)
    if suffix not in (".txt", ".text", ""):
        raise Fault(f"{suffix} files are not read; use .jsonl, .json, .csv, .tsv, .parquet or .txt")
    if header and _is_all_names(header.cells):
        doubts.add("line 1", "this looks like a header, and is read as a prompt; a table's name ends in .csv")
    numbered = enumerate(lines(text), 1)
    return ((f"line {number}", line.rstrip()) for number, line in numbered if line.strip())


def _is_all_names(cells: Sequence[str]) -> bool:
    return all(" " not in cell.strip() for cell in cells)
