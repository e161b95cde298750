"""Writing one server's files, privately and within a limit.

Each turn of an agent repeats its whole conversation, which would fill the disk with the square of its length.
So a prompt's whole blocks are kept in pieces, and a later prompt names the piece where it parts from them.
"""

import errno
import hashlib
import os
import secrets
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ddtree.builders.adaptive import HEAD_FILE
from ddtree.files import stored_json
from ddtree.recordings.served.format import FORMAT, LOG_FILE, SERVER_FILE, SPARE_FILE, Opening, Server
from ddtree.recordings.served.frames import Columns, Notes, encode_frame

from .options import PRIVATE_FILE, PRIVATE_FOLDER, RecordOptions

BLOCK_TOKENS = 256
MOST_BLOCKS = 2**18  # These take about 30 MB. Past them all are forgotten, and text is stored anew.
# Other servers may write to the folder too, so it is measured this often, and before each write once it is
# closer to its limit than they could come meanwhile.
MEASURING_SECONDS = 1
NEAR_BYTES = 2**28


@dataclass
class LiveRequest:
    """A running request, with what of it the log has. Once it is admitted, only the writing thread has it."""

    opening: Opening
    tokens: list[int]  # the prompt, and the output so far
    max_length: int
    number: int = 0
    draft: Columns = field(default_factory=dict)  # the lattice at the last token
    rounds: list[Columns] = field(default_factory=list)  # those that aren't written yet
    written: int = 0  # tokens
    folder: Path | None = None  # of the start that they are in
    is_closed: bool = False  # It has ended, or lost a frame.

    def take(self, tokens: list[int], nodes: int | None, load: int) -> bool:
        """Add a step's tokens, and say whether the request has ended. With no tree, `nodes` is None.

        The worker may sample past the end, since only the scheduler looks for it, and a step late.
        """
        tokens = tokens[: self.max_length - len(self.tokens)]
        stop = next((index for index, token in enumerate(tokens) if token in self.opening.stop_ids), None)
        if stop is not None:
            tokens = tokens[: stop + 1]
        if self.draft and nodes is not None and tokens:
            facts = {"position": len(self.tokens) - 1, "emitted": len(tokens), "nodes": nodes, "load": load}
            self.rounds.append({**self.draft, **{name: np.array(fact) for name, fact in facts.items()}})
        self.tokens += tokens
        return stop is not None or len(self.tokens) >= self.max_length


class Log:
    """A start's folder in the recording.

    It is made with the first frame, so an idle server leaves nothing. If it is moved or deleted, or a log in
    it is truncated, the next frame begins another.
    """

    def __init__(self, options: RecordOptions, server: Server, head: Path | None) -> None:
        self.options = options
        self.folder: Path | None = None
        # The head is read now, since its file may be replaced while the server runs.
        self._first_files = {HEAD_FILE: head.read_bytes()} if head else {}
        if head:
            server = replace(server, head_checksum=zlib.crc32(self._first_files[HEAD_FILE]))
        description = encode_frame(Notes(server=server), {})
        self._first_files[SERVER_FILE] = stored_json(server, FORMAT).encode()
        self._first_files |= {SPARE_FILE: description, LOG_FILE: description}
        self._lengths: dict[Path, int] = {}  # of the two logs' whole frames
        self._piece_of: dict[bytes, int | None] = {}  # by a digest of a block and of all before it
        self._piece_numbers = count(1)  # None is used again, since a write that fails may reach one log.
        self._room = 0
        self._measured_at = 0.0
        self.refused_bytes = 0  # of the write that reached the limit, while there is no room for it

    def append(self, request: LiveRequest) -> None:
        """Write what is new in `request`. If this raises an OSError, the log has none of that."""
        if not self._is_intact():
            self.folder = None
            self._piece_of.clear()
        if self.folder and request.folder == self.folder:
            self._add(request, Notes(request=request.number, start=request.written))
        elif request.rounds:
            self._open(request)

    def look_for_room(self) -> None:
        if self.refused_bytes and self._has_room(self.refused_bytes):
            self.refused_bytes = 0

    def _open(self, request: LiveRequest) -> None:
        """Write a request's first frame, after a piece with the blocks of its prompt that are new."""
        # What an earlier start has of the request is its prompt in this one, as after a preemption.
        opening = replace(request.opening, prompt_length=request.written or request.opening.prompt_length)
        blocks = np.array(request.tokens[: opening.prompt_length // BLOCK_TOKENS * BLOCK_TOKENS], "i4")
        digests = _running_digests(blocks)
        if len(self._piece_of) > MOST_BLOCKS:
            self._piece_of.clear()
        known = sum(digest in self._piece_of for digest in digests)  # These are the first ones.
        after = self._piece_of[digests[known - 1]] if known else None
        piece = b""
        if known < len(digests):
            notes = Notes(piece=next(self._piece_numbers), start=known * BLOCK_TOKENS, after=after)
            piece = encode_frame(notes, {"text": blocks[notes.start :]})
            after = notes.piece
        notes = Notes(request=request.number, opening=opening, start=len(blocks), after=after)
        self._add(request, notes, piece)
        self._piece_of |= dict.fromkeys(digests[known:], after)

    def _add(self, request: LiveRequest, notes: Notes, piece: bytes = b"") -> None:
        names = request.rounds[0] if request.rounds else ()
        rounds = {name: np.stack([each[name] for each in request.rounds]) for name in names}
        frame = encode_frame(notes, {"text": np.array(request.tokens[notes.start :]), **rounds})
        size = len(frame) + 2 * len(piece)
        if not self.folder:
            size += sum(map(len, self._first_files.values()))
        if not self._has_room(size):
            self.refused_bytes = size
            raise OSError(errno.EDQUOT, 'it is at "record_max_gb"; move some of it out')
        self._room -= size

        folder = self.folder or self._begin()
        if piece:
            self._write(folder / SPARE_FILE, piece)
        self._write(folder / LOG_FILE, piece + frame)
        request.rounds = []
        request.written = len(request.tokens)
        request.folder = folder

    def _is_intact(self) -> bool:
        try:
            return all(file.stat().st_size == length for file, length in self._lengths.items())
        except FileNotFoundError:
            return False

    def _has_room(self, size: int) -> bool:
        if self._room < size + NEAR_BYTES or time.monotonic() > self._measured_at + MEASURING_SECONDS:
            self._room = self.options.max_bytes - _bytes_in(self.options.folder)
            self._measured_at = time.monotonic()
        return size <= self._room

    def _begin(self) -> Path:
        stamp = time.strftime("%Y-%m-%dT%H-%M-%S", time.gmtime())
        folder = self.options.folder / f"{stamp}-{secrets.token_hex(3)}"
        folder.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        # It is private, and gets its name only when it is whole, so that no reader takes it for damaged.
        with TemporaryDirectory(prefix=".", dir=folder.parent) as partial:
            for name, content in self._first_files.items():
                Path(partial, name).touch(PRIVATE_FILE)
                Path(partial, name).write_bytes(content)
            os.rename(partial, folder)
        self._lengths = {folder / name: len(self._first_files[name]) for name in (LOG_FILE, SPARE_FILE)}
        self.folder = folder
        return folder

    def _write(self, file: Path, content: bytes) -> None:
        try:  # It is opened each time, so that deleting the folder frees the disk while the server runs.
            with file.open("r+b") as log:
                log.seek(self._lengths[file])
                log.write(content)
        except OSError:
            os.truncate(file, self._lengths[file])
            raise
        self._lengths[file] += len(content)


def _running_digests(tokens: np.ndarray) -> list[bytes]:
    """For each block of the tokens, a digest of it and of all before it."""
    digests = [b""]
    for block in tokens.reshape(-1, BLOCK_TOKENS):
        digests.append(hashlib.sha256(digests[-1] + block.tobytes()).digest()[:16])
    return digests[1:]


def _bytes_in(recording: Path) -> int:
    """Of the servers' files alone."""
    total = 0
    for file in recording.glob("*/*"):
        if file.name in (LOG_FILE, SPARE_FILE, HEAD_FILE, SERVER_FILE):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
    return total
