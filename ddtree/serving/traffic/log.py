"""Writing one server's files, privately and within a limit."""

import errno
import os
import secrets
import shutil
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ddtree.builders.adaptive import HEAD_FILE
from ddtree.errors import DDTreeError
from ddtree.files import stored_json
from ddtree.recordings.served.format import (
    FORMAT,
    LOG_FILE,
    SERVER_FILE,
    SPARE_FILE,
    Columns,
    Notes,
    Opening,
    Server,
)
from ddtree.recordings.served.frames import encode_frame

from .options import RecordOptions
from .pieces import Pieces

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600
# Other servers may write to the folder too, so it is measured this often, and before each write once it is
# closer to its limit than they could come meanwhile.
MEASURING_SECONDS = 1
NEAR_BYTES = 2**28


class LimitReached(Exception):
    pass


def check_folder(folder: Path, create: bool = True) -> None:
    """A wrong path stops the start. A full disk doesn't, since it may have room later."""
    while not create and not folder.exists():  # It can be made if the nearest one that exists allows it.
        folder = folder.parent
    try:
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return
        raise DDTreeError(f'"record": the folder {folder} can\'t be made: {error.strerror}') from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise DDTreeError(f'"record": this user can\'t write in {folder}')


@dataclass
class LiveRequest:
    """A running request, with what of it the log has. Once it is admitted, only the writing thread has it."""

    opening: Opening
    tokens: list[int]  # the prompt, and the output so far
    max_length: int
    stop_ids: frozenset[int]
    number: int = 0
    draft: Columns = field(default_factory=dict)  # the lattice at the last token
    rounds: list[Columns] = field(default_factory=list)  # those that aren't written yet
    written: int = 0  # tokens
    folder: Path | None = None  # of the start that they are in

    def take(self, tokens: list[int], nodes: int | None, load: int) -> bool:
        """Add a step's tokens, and say whether the request has ended. With no tree, `nodes` is None.

        The worker may sample past the end, since only the scheduler looks for it, and a step late.
        """
        tokens = tokens[: self.max_length - len(self.tokens)]
        stop = next((index for index, token in enumerate(tokens) if token in self.stop_ids), None)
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
        self._pieces = Pieces()
        self._room = 0
        self._measured_at = 0.0
        self._refused_bytes = 0

    def append(self, request: LiveRequest) -> None:
        """Write what is new in `request`. If this raises, the log has none of that."""
        if not self._is_intact():
            self.folder = None
            self._pieces.forget()
        if self.folder and request.folder == self.folder:
            self._add(request, Notes(request=request.number, start=request.written))
        elif request.rounds:
            # What an earlier start has of the request is its prompt in this one, as after a preemption.
            opening = replace(request.opening, prompt_length=request.written or request.opening.prompt_length)
            start, after, piece = self._pieces.add(np.array(request.tokens[: opening.prompt_length], "i4"))
            notes = Notes(request=request.number, opening=opening, start=start, after=after)
            try:
                self._add(request, notes, piece)
            except Exception:
                self._pieces.forget()
                raise

    def has_room_again(self) -> bool:
        """For the write that reached the limit."""
        return self._has_room(self._refused_bytes)

    def _add(self, request: LiveRequest, notes: Notes, piece: bytes = b"") -> None:
        names = request.rounds[0] if request.rounds else ()
        rounds = {name: np.stack([each[name] for each in request.rounds]) for name in names}
        frame = encode_frame(notes, {"text": np.array(request.tokens[notes.start :]), **rounds})
        size = len(frame) + 2 * len(piece)
        if not self.folder:
            size += sum(map(len, self._first_files.values()))
        if not self._has_room(size):
            self._refused_bytes = size
            raise LimitReached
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
        # It gets its name only when it is whole, so that a reader doesn't take it for a damaged one.
        partial = folder.with_name(f".{folder.name}")
        partial.mkdir(PRIVATE_FOLDER)
        try:
            for name, content in self._first_files.items():
                (partial / name).touch(PRIVATE_FILE)
                (partial / name).write_bytes(content)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._lengths = {folder / name: len(self._first_files[name]) for name in (LOG_FILE, SPARE_FILE)}
        self.folder = folder
        return folder

    def _write(self, file: Path, content: bytes) -> None:
        # It is opened each time, so that deleting the folder frees the disk while the server runs.
        with file.open("r+b", buffering=0) as log:
            try:
                log.seek(self._lengths[file])
                unwritten = memoryview(content)
                while unwritten:
                    unwritten = unwritten[log.write(unwritten) :]
            except OSError:
                log.truncate(self._lengths[file])
                raise
        self._lengths[file] += len(content)


def _bytes_in(recording: Path) -> int:
    """Of the servers' files alone."""
    total = 0
    for file in recording.glob("*/*"):
        if file.name in (LOG_FILE, SPARE_FILE, HEAD_FILE, SERVER_FILE):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
    return total
