"""From a file of any supported kind to its rows."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from .example import FIELDS, plain_key
from .fault import Fault
from .json_rows import json_rows
from .table_rows import find_header, table_rows
from .text import check_size, lines, open_bytes, open_text

LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*\{\s*"|\[\s*\[)')


def read_rows(file: Path, field: str | None, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Each row, after its place in the file, such as "line 3"."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    fields = [plain_key(field)] if field else FIELDS
    with open_bytes(file) as stream:
        if stream.read(4) == b"PAR1" or suffix == ".parquet":
            yield from _parquet_rows(stream)
            return
        stream.seek(0)
        text = open_text(stream, str(file), encoding)
        start = text.read(4096)
        text.seek(0)
        if suffix in (".json", ".jsonl", ".ndjson") or LOOKS_LIKE_JSON.match(start):
            for line, row in json_rows(text):
                yield from _unwrap(f"line {line}", row, fields[0] if field else None)
        elif suffix in (".csv", ".tsv", ".tab") or _has_tab_header(start, fields):
            yield from ((f"line {line}", row) for line, row in table_rows(lines(text), fields))
        elif suffix in (".txt", ".text", ""):
            numbered = enumerate(lines(text), 1)
            yield from ((f"line {line}", row.rstrip()) for line, row in numbered if row.strip())
        else:
            raise Fault(f"{suffix} files are not read; use .jsonl, .json, .csv, .tsv, .parquet or .txt")


def _has_tab_header(start: str, fields: list[str]) -> bool:
    """Spreadsheets save tab-separated text as .txt."""
    header = find_header(start.split("\n")[:1], fields)
    return header is not None and header.delimiter == "\t"


def _unwrap(place: str, row: Any, field: str | None) -> Iterator[tuple[str, Any]]:
    """An object such as {"data": [...]} stands for the rows in it."""
    keys = {plain_key(key): key for key in row} if isinstance(row, dict) else {}
    holders = [
        keys[key] for key in ("data", "rows", "items", "examples", "prompts", "questions") if key in keys
    ]
    is_row = not keys.keys().isdisjoint([field.split(".")[0]] if field else FIELDS)
    if len(holders) == 1 and isinstance(row[holders[0]], list) and not is_row:
        for number, item in enumerate(row[holders[0]], 1):
            yield f"{place}, item {number} of `{holders[0]}`", item
    else:
        yield place, row


def _parquet_rows(stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        table = parquet.ParquetFile(stream)
        check_size(sum(table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups)))
        size, numbers = 0, count(1)
        for batch in table.iter_batches(16, use_threads=False):
            check_size(size := size + batch.nbytes)  # the metadata counts a repeated value once
            for row, number in zip(batch.to_pylist(), numbers, strict=False):
                if any(value is not None for value in row.values()):
                    yield f"row {number}", row
    except ArrowException as error:
        raise Fault(f"broken Parquet: {error}") from None
