"""The files of one start of a server: what it was, and a log of its requests.

The log is only ever appended to, a frame at a time, so a kill can spoil no more than its last frame.
A frame is a head, notes in JSON, the request's new tokens with its new rounds, and their candidates.
"""

import struct
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from ddtree.files import damaged
from ddtree.tree import Lattice

from ..codec import deflate, inflate
from ..facts import DrafterFacts

FORMAT = 1
SERVER_FILE = "server.json"
LOG_FILE = "requests.log"
LEAVE_IT_OUT = "move its folder out of the recording"

MAGIC = b"ddtr"
HEAD = struct.Struct("<4sIIII")  # MAGIC, the notes' CRC-32, and the bytes of the three parts
# The arrays of a frame with R rounds, in the order in which they are stored.
ROUND_TYPES = {
    "text": "<i4",  # the tokens since the last frame; the first frame starts with the prompt
    "position": "<i4",  # [R]: the anchor's place in the text
    "emitted": "<i2",  # [R]
    "nodes": "<i2",  # [R]: how many the step verified
    "load": "<i2",  # [R]: the requests in that step
}
LATTICE_TYPES = {
    "tokens": "<i4",  # [R, depth, M, K]
    "logq": "<f2",
    "next": "<i2",  # only where there are several states
    "entropy": "<f2",  # [R, depth, M]
}

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class ServedDrafter(DrafterFacts):
    """With what it takes to serve it again."""

    path: str  # a hub id or an absolute path
    revision: str | None
    shortlist: str | bool | None  # as in `speculator_options`


@dataclass(frozen=True)
class Server:
    """The content of server.json."""

    started: str  # ISO 8601, in UTC
    target: str
    vocab_size: int
    markers: dict[str, int]  # the ids of those of MARKERS that the vocabulary has
    drafter: ServedDrafter
    tree: str  # No code is ever imported by this name.
    budget: int
    width: int | list[int] | None
    max_depth: int
    candidates: int  # per state, that the tree could use
    drafted_width: int  # per state, that the drafter was asked for
    size: str  # "auto", "fixed" or "table"
    head: str | None  # as in `speculator_options`; a copy of the file lies beside server.json
    fp64_noise: bool
    device: str
    step_seconds: dict[int, dict[int, float]]  # by nodes, then by requests; empty if nothing was timed
    step_context: int  # the tokens that each timed request had


@dataclass(frozen=True)
class Opening:
    """What a request's first frame says of it."""

    prompt_length: int  # After a preemption this counts the earlier output too.
    prompt_key: int  # the same for requests that were sent the same prompt
    seed: int
    temperature: float
    has_grammar: bool
    sampling: dict[str, Any]  # the request's other settings


@dataclass(frozen=True)
class Notes:
    request: int  # counts from 0 in each log
    shapes: dict[str, list[int]]  # of the arrays; a frame with no rounds has only the text
    opening: Opening | None


NOTES = TypeAdapter(Notes)


def to_stored(lattice: Lattice) -> dict[str, Tensor]:
    """A copy of the lattice in LATTICE_TYPES, on its device."""
    stored = {name: column for name, column in vars(lattice).items() if column is not None}
    if lattice.next.shape[2] == 1:
        del stored["next"]
    types = {name: getattr(torch, np.dtype(kind).name) for name, kind in LATTICE_TYPES.items()}
    return {name: column.to(types[name], copy=True) for name, column in stored.items()}


def from_stored(stored: Mapping[str, Tensor]) -> Lattice:
    tokens = stored["tokens"].long()
    next_state = stored["next"].long() if "next" in stored else torch.zeros_like(tokens)
    entropy = stored["entropy"].float() if "entropy" in stored else None
    return Lattice(tokens, stored["logq"].float(), next_state, entropy)


def prompt_key(prompt: list[int]) -> int:
    return zlib.crc32(np.array(prompt, ROUND_TYPES["text"]).tobytes())


def encode_frame(request: int, opening: Opening | None, columns: Columns) -> bytes:
    shapes = {name: list(column.shape) for name, column in columns.items()}
    notes = NOTES.dump_json(Notes(request, shapes, opening))
    rounds = _pack(columns, ROUND_TYPES)
    lattice = _pack(columns, LATTICE_TYPES)
    return (
        HEAD.pack(MAGIC, zlib.crc32(notes), len(notes), len(rounds), len(lattice)) + notes + rounds + lattice
    )


@dataclass(frozen=True, slots=True)
class Frame:
    """A frame's place in its log. Its arrays are read on demand."""

    file: Path
    notes: Notes
    round_bytes: range
    lattice_bytes: range

    def rounds(self) -> Columns:
        return self._unpack(self.round_bytes, ROUND_TYPES)

    def lattice(self) -> Columns:
        return self._unpack(self.lattice_bytes, LATTICE_TYPES)

    def _unpack(self, span: range, types: Mapping[str, str]) -> Columns:
        with self.file.open("rb") as log:
            log.seek(span.start)
            packed = log.read(len(span))
        shapes = self.notes.shapes
        layout = {name: (kind, shapes[name]) for name, kind in types.items() if name in shapes}
        try:
            return dict(zip(layout, inflate(packed, layout.values()), strict=True))
        except zlib.error:  # zlib checks its own checksum.
            cause = f"the bytes from {span.start} don't match their checksum"
            raise damaged(self.file, cause, LEAVE_IT_OUT) from None


def _pack(columns: Columns, types: Mapping[str, str]) -> bytes:
    return deflate(columns[name].astype(kind) for name, kind in types.items() if name in columns)


def read_frames(file: Path) -> Iterator[Frame]:
    """The whole frames. A last one that is cut short is usual, if the server runs or was killed."""
    size = file.stat().st_size
    start = 0
    with file.open("rb") as log:
        while start + HEAD.size <= size:
            log.seek(start)
            magic, checksum, notes_size, rounds_size, lattice_size = HEAD.unpack(log.read(HEAD.size))
            rounds_start = start + HEAD.size + notes_size
            lattice_start = rounds_start + rounds_size
            end = lattice_start + lattice_size
            if magic == MAGIC and end > size:
                return
            if magic != MAGIC or zlib.crc32(notes := log.read(notes_size)) != checksum:
                warnings.warn(
                    f"{file} is damaged at byte {start} of {size}; the rest is left out", stacklevel=2
                )
                return
            yield Frame(
                file,
                NOTES.validate_json(notes),
                range(rounds_start, lattice_start),
                range(lattice_start, end),
            )
            start = end
