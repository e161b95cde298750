"""From a file's bytes to text: gzip, size and encoding. No more than a chunk is held at a time."""

import codecs
import gzip
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from . import limits
from .fault import Fault

CHUNK_BYTES = 1 << 20
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Windows and spreadsheets save in these. Greek's cp1253 is left out, since short Western text passes for it.
CODE_PAGES = (*(f"cp{page}" for page in (1250, 1251, 1252, 1254, 1255, 1256, 874, 932, 949, 950)), "gb18030")
BYTE_ORDER_MARK = "\ufeff"


def open_bytes(file: Path) -> IO[bytes]:
    """The file's content, unpacked if it is gzipped, whatever its name says."""
    if file.is_dir():
        raise Fault("it is a folder; name a file in it, or a list of them")
    if not file.is_file():
        raise Fault("it is not a plain file" if file.exists() else "no such file")
    limits.check_file_size(file.stat().st_size)
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(file)) if zipped else file.open("rb")


def open_text(stream: IO[bytes], name: str, encoding: str | None) -> IO[str]:
    """The stream as text, with every kind of line end turned into a line feed."""
    chosen = encoding or _detect_encoding(stream.read(CHUNK_BYTES))
    _check_text(stream, chosen)
    if not encoding and chosen not in UNICODE:
        cause = f"{name} is not UTF-8 and was read as {chosen}; data.encoding names another"
        warnings.warn(cause, stacklevel=1)
    stream.seek(0)
    return io.TextIOWrapper(stream, chosen)


def lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > limits.MAX_ROW_CHARS:
            raise limits.too_long(number)
        yield line.removeprefix(BYTE_ORDER_MARK)  # Files that were joined with `cat` keep their marks.


def _detect_encoding(start: bytes) -> str:
    import chardet  # slow to import

    guess = chardet.detect(
        start,
        max_bytes=CHUNK_BYTES,
        include_encodings=("ascii", *UNICODE, *CODE_PAGES),
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    # An ASCII start says nothing of the rest, and chardet names no encoding for text with control codes.
    return "utf-8" if guess is None or guess == "ascii" else guess


def _check_text(stream: IO[bytes], encoding: str) -> None:
    """Refuse a file that is too large or doesn't decode, with the line of its first bad byte."""
    stream.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        chunk = stream.read(CHUNK_BYTES)
        limits.check_file_size(stream.tell())
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object.count(b"\n", 0, error.start)
            raise Fault(
                f"this is not {encoding} text; save it as UTF-8, or set data.encoding", line
            ) from None
        if "\0" in text:
            cause = "it has zero bytes, so it isn't text; save it as UTF-8, or set data.encoding"
            raise Fault(cause, line + text.count("\n", 0, text.index("\0")))
        if not chunk:
            return
        line += text.count("\n")
