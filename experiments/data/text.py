"""From a file's bytes to text: gzip, size and encoding. No more than a chunk is held at a time."""

import codecs
import gzip
import io
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from . import limits
from .fault import Fault

CHUNK = 1 << 20
CODE_PAGES = [f"cp{page}" for page in (1250, 1251, 1253, 1254, 1255, 1256, 874, 932, 936, 949, 950)]
# Read as cp1252, other scripts give runs of accented letters, or signs in the middle of words.
SIGN = r"[\xa1-\xac\xaf-\xb3\xb6\xb8-\xbf\u0192\u2020\u2021\u2030\u02c6\u02dc]"
NOT_WESTERN = re.compile(rf"[À-ÿ]{{4}}|[A-Za-zÀ-ÿ]{SIGN}[A-Za-zÀ-ÿ]|[^\0-\x7f]{{6}}|\ufffd")


def open_bytes(file: Path) -> IO[bytes]:
    """The file's content, unpacked if it is gzipped, whatever its name says."""
    if file.is_dir():
        raise Fault("it is a folder; name a file in it, or a list of them")
    if not file.is_file():
        raise Fault("it is not a plain file" if file.exists() else "no such file")
    check_size(file.stat().st_size)
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(file)) if zipped else file.open("rb")


def check_size(size: int) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise Fault(f"it holds more than the limit of {limits.MAX_FILE_BYTES:,} bytes; split it")


def too_long(line: int | None = None) -> Fault:
    return Fault(f"the row is longer than the limit of {limits.MAX_ROW_CHARS:,} characters", line)


def open_text(stream: IO[bytes], name: str, encoding: str | None) -> IO[str]:
    """The stream as text, with every kind of line end turned into a line feed."""
    chosen = encoding or json.detect_encoding(stream.read(4))  # by the byte-order mark, or by zero bytes
    if fault := _first_fault(stream, chosen):
        line, sample = fault
        page = _code_page(sample) if chosen == "utf-8" and not encoding else None
        if page is None or _first_fault(stream, page):
            raise Fault(f"this is not {chosen} text; save it as UTF-8, or set data.encoding", line)
        warnings.warn(
            f"{name} is not UTF-8 and was read as {page}; data.encoding names another", stacklevel=1
        )
        chosen = page
    stream.seek(0)
    return io.TextIOWrapper(stream, "utf-8-sig" if codecs.lookup(chosen).name == "utf-8" else chosen)


def lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > limits.MAX_ROW_CHARS:
            raise too_long(number)
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep their marks


def _first_fault(stream: IO[bytes], encoding: str) -> tuple[int, bytes] | None:
    """The line of the first byte that doesn't decode, and the chunk that holds it."""
    stream.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while True:
        chunk = stream.read(CHUNK)
        check_size(stream.tell())
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if encoding != "utf-8" or b"\0" not in chunk:
                return line + error.object.count(b"\n", 0, error.start), chunk
            text = "\0"
        except UnicodeError:  # UTF-16 without its mark
            return line, chunk
        if "\0" in text:
            cause = "it has zero bytes, so it isn't text; use JSONL, JSON, CSV, TSV, Parquet or plain text"
            raise Fault(cause, line + text.count("\n", 0, text.index("\0")))
        if not chunk:
            return None
        line += text.count("\n")


def _code_page(sample: bytes) -> str | None:
    """The Windows code page of `sample`, if it can be told."""
    as_utf8 = sample.decode("utf-8", "replace")
    if len(re.findall(r"[^\0-\x7f]", as_utf8)) >= 2 * as_utf8.count("\ufffd"):
        return None  # damaged UTF-8
    # Statistics go wrong on a few accents and curly quotes, which is the usual case.
    if not NOT_WESTERN.search(sample.decode("cp1252", "replace")):
        return "cp1252"
    from charset_normalizer import from_bytes

    foreign = b"\n".join(line for line in sample.split(b"\n")[:2000] if not line.isascii())
    matches = list(from_bytes(foreign, cp_isolation=["cp1252", *CODE_PAGES]))
    if not matches or not matches[0].coherence:
        return None
    best, *others = matches
    tied = any(other.chaos <= best.chaos and other.coherence >= best.coherence for other in others)
    return None if tied else best.encoding
