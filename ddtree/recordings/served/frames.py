"""A log's bytes. A frame is a head, notes in JSON, new tokens with their rounds, and their candidates."""

import struct
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ddtree.files import damaged

from ..codec import deflate, inflate
from ..earlier import is_whole_stream
from .format import LATTICE_TYPES, ROUND_TYPES, Opening, Server

MAGIC = b"ddtr"
HEAD = struct.Struct("<4sIIII")  # MAGIC, the notes' CRC-32, and the bytes of the three parts
LARGEST_FRAME = 2**28  # A damaged size must not make the reader take gigabytes.
SEARCHED_BYTES = 2**20  # at a time

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Notes:
    """What a frame holds: the description of a `server`, a `piece` of text, or some rounds of a `request`."""

    server: Server | None = None
    piece: int | None = None  # Pieces and requests are numbered apart, in rising order.
    request: int | None = None
    opening: Opening | None = None  # in a request's first frame
    start: int = 0  # how many tokens come before the frame's own
    after: int | None = None  # for a piece or a first frame: the piece in which those tokens end
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the arrays
    checksum: int | None = None  # the CRC-32 of their two streams


NOTES = TypeAdapter(Notes)


def encode_frame(notes: Notes, columns: Columns) -> bytes:
    rounds, lattice = (
        deflate(columns[name].astype(kind) for name, kind in types.items() if name in columns)
        for types in (ROUND_TYPES, LATTICE_TYPES)
    )
    shapes = {name: list(column.shape) for name, column in columns.items()}
    notes = replace(notes, shapes=shapes, checksum=zlib.crc32(rounds + lattice))
    as_json = NOTES.dump_json(notes, exclude_defaults=True)
    head = HEAD.pack(MAGIC, zlib.crc32(as_json), len(as_json), len(rounds), len(lattice))
    return head + as_json + rounds + lattice


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """Where a sound frame lies in its log. Its arrays are read on demand."""

    file: Path
    notes: Notes
    round_bytes: range
    lattice_bytes: range
    unread_before: int  # how many earlier bytes of the log are in no sound frame

    @property
    def length(self) -> int:
        """Of its own text."""
        return self.notes.shapes["text"][0]

    def rounds(self) -> Columns:
        return self._read(self.round_bytes, ROUND_TYPES)

    def lattice(self) -> Columns:
        return self._read(self.lattice_bytes, LATTICE_TYPES)

    def _read(self, span: range, types: Mapping[str, str]) -> Columns:
        shapes = self.notes.shapes
        layout = {name: (kind, shapes[name]) for name, kind in types.items() if name in shapes}
        try:
            with self.file.open("rb") as log:
                log.seek(span.start)
                arrays = inflate(log.read(len(span)), layout.values())
        except (FileNotFoundError, zlib.error):
            raise damaged(self.file, "it was moved or changed while it was open", "run again") from None
        return dict(zip(layout, arrays, strict=True))


def read_log(file: Path, outcome: str) -> list[Frame]:
    """The sound frames. If anything else is in the log, a warning says so and ends in `outcome`."""
    if not file.exists() or not (size := file.stat().st_size):  # A server may be adding more.
        warnings.warn(f"{file} is empty or missing; {outcome}", stacklevel=1)
        return []
    frames = []
    offset = first_unread = unread = 0
    with file.open("rb") as log:
        while offset < size:
            if frame := _frame_at(log, offset, size, file, unread):
                frames.append(frame)
                offset = frame.lattice_bytes.stop
                continue
            # Go on where the next frame may begin.
            log.seek(offset + 1)
            index = log.read(SEARCHED_BYTES + len(MAGIC)).find(MAGIC)
            skipped = min(SEARCHED_BYTES if index < 0 else index + 1, size - offset)
            first_unread = first_unread if unread else offset
            offset += skipped
            unread += skipped
    if unread:
        loss = f"{unread:,} of its {size:,} bytes, the first at {first_unread:,}, can't be read"
        warnings.warn(f"{file} is damaged or cut short: {loss}; {outcome}", stacklevel=1)
    return frames


def _frame_at(log: BinaryIO, offset: int, size: int, file: Path, unread_before: int) -> Frame | None:
    """None unless a whole and sound frame begins there."""
    log.seek(offset)
    magic, notes_checksum, *sizes = HEAD.unpack(log.read(HEAD.size).ljust(HEAD.size))
    if magic != MAGIC or HEAD.size + sum(sizes) > min(size - offset, LARGEST_FRAME):
        return None
    as_json, rounds, lattice = map(log.read, sizes)
    if zlib.crc32(as_json) != notes_checksum:
        return None
    try:
        notes = NOTES.validate_json(as_json)
    except ValidationError:  # Zeros pass for empty notes and their checksum.
        return None
    if notes.checksum is None:
        is_sound = is_whole_stream(rounds) and is_whole_stream(lattice)
    else:
        is_sound = zlib.crc32(lattice, zlib.crc32(rounds)) == notes.checksum
    end = log.tell()
    round_bytes = range(end - len(lattice) - len(rounds), end - len(lattice))
    return Frame(file, notes, round_bytes, range(round_bytes.stop, end), unread_before) if is_sound else None
