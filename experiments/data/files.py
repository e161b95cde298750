"""From a file of any supported kind to its rows. Text is held only a line at a time."""

import csv
import gzip
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

from . import faults
from .faults import Doubts, Fault
from .json_rows import json_rows
from .row import PROMPT_FIELDS, plain_key
from .settings import DataSettings
from .table_rows import find_header, table_rows

SAMPLE_BYTES = 1 << 20
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Windows and spreadsheets save in these. Greek's cp1253 is left out, since short Western text passes for it.
CODE_PAGES = (*(f"cp{page}" for page in (1250, 1251, 1252, 1254, 1255, 1256, 874, 932, 949, 950)), "gb18030")
RESAVE = "save it as UTF-8, or set data.encoding"
LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*\{\s*"|\[\s*\[)')
# The first bytes of other files that people have their prompts in
UNREAD_KINDS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or zip archive, and isn't text; save it as CSV",
    (b"\xff\xff\xff\xff", b"ARROW1"): "an Arrow file, and isn't text; save it with to_parquet or to_json",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "packed with zstd, xz or bzip2, and not gzip; unpack it",
}


def read_rows(file: Path, data: DataSettings, doubts: Doubts) -> Iterator[tuple[str, Any]]:
    """Each row, after where it is in the file, such as "line 3"."""
    if file.is_dir():
        raise Fault("it is a folder; name a file in it, or a list of them")
    if not file.is_file():
        raise Fault("it is not a plain file" if file.exists() else "no such file")
    faults.check_file_size(file.stat().st_size)
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    with _unpacked(file) as stream:
        start = stream.read(SAMPLE_BYTES)
        for signatures, kind in UNREAD_KINDS.items():
            if start.startswith(signatures):
                raise Fault(f"it is {kind}")
        if start.startswith(b"PAR1") or suffix == ".parquet":
            from .parquet_rows import parquet_rows  # slow to import

            yield from parquet_rows(stream, data.limit)
        else:
            lines = partial(_lines, file, data.encoding or _encoding_of(start, file))
            yield from _text_rows(lines, suffix, data, doubts)


def _unpacked(file: Path) -> Any:
    with file.open("rb") as stream:
        return gzip.open(file) if stream.read(2) == b"\x1f\x8b" else file.open("rb")


def _encoding_of(start: bytes, file: Path) -> str:
    known = ("ascii", *UNICODE, *CODE_PAGES)
    guess = chardet.detect(
        start, max_bytes=SAMPLE_BYTES, include_encodings=known, no_match_encoding="utf-8", compat_names=False
    )["encoding"]
    if guess in CODE_PAGES:
        warnings.warn(f"{file} was read as {guess}; data.encoding names another", stacklevel=1)
    return guess if guess and guess != "ascii" else "utf-8"  # An ASCII start says nothing of the rest.


def _lines(file: Path, encoding: str, in_pieces: bool = False) -> Iterator[str]:
    """The file's lines. One that is too long for a row is refused, unless it may come `in_pieces`."""
    number, size = 1, 0
    with io.TextIOWrapper(_unpacked(file), encoding) as text:
        try:
            while line := text.readline(faults.MAX_ROW_CHARS + 1):
                faults.check_file_size(size := size + len(line))
                faults.check_row_length(0 if in_pieces else len(line), number)
                if "\0" in line:
                    raise Fault(f"it has zero bytes, so it isn't text; {RESAVE}", number)
                yield line.removeprefix("\ufeff")  # Files that were joined keep their byte-order marks.
                number += line.endswith("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise Fault(f"this is not {encoding} text; {RESAVE}", number) from None


def _text_rows(
    lines: Callable[..., Iterator[str]], suffix: str, data: DataSettings, doubts: Doubts
) -> Iterator[tuple[str, Any]]:
    def check_count(are_rows: Iterable[Any]) -> None:
        """Reading a million rows takes a minute, and counting them a second."""
        if not data.limit or data.limit > faults.MAX_ROWS:
            with suppress(csv.Error):  # It is reported later, with its line.
                counted = islice(filter(None, are_rows), faults.MAX_ROWS + 1)
                faults.check_row_count(sum(1 for _ in counted), data.limit)

    top = [line[:4096] for line in islice(lines(in_pieces=True), 20)]
    if suffix in (".json", ".jsonl", ".ndjson") or LOOKS_LIKE_JSON.match("".join(top)):
        check_count(line.startswith('{"') for line in lines(in_pieces=True))
        return json_rows(lines(in_pieces=True), data, doubts)
    columns = [plain_key(data.field)] if data.field else PROMPT_FIELDS
    header = find_header(top[:1], columns)
    # Spreadsheets save tab-separated text as .txt.
    if suffix in (".csv", ".tsv", ".tab") or (header and header.delimiter == "\t"):
        if header:
            check_count(map(any, islice(csv.reader(lines(), delimiter=header.delimiter), 1, None)))
        return table_rows(lines(), columns, doubts)
    if suffix not in (".txt", ".text", ""):
        raise Fault(f"{suffix} files are not read; use .jsonl, .json, .csv, .tsv, .parquet or .txt")
    if header and all(" " not in cell.strip() for cell in header.cells):
        doubts.add("line 1", "this looks like a header, and is read as a prompt; a table's name ends in .csv")
    check_count(map(str.strip, lines()))
    return ((f"line {number}", line.rstrip()) for number, line in enumerate(lines(), 1) if line.strip())
