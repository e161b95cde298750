"""Reading the folder of one start of a server: all that is sound in it, with a warning of what is not."""

import hashlib
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from ddtree.builders.adaptive import HEAD_FILE, VLLM_NOISE
from ddtree.errors import DDTreeError
from ddtree.files import NewerFormat, read_stored

from ..earlier import goes_on_from
from .format import FORMAT, LOG_FILE, SERVER_FILE, SPARE_FILE, Opening, Server, from_stored
from .frames import Columns, Frame, read_log
from .trace import ServedTrace

KEPT_PIECES = 1024  # Each turn of a conversation reads the pieces of all turns before it.
_warn = partial(warnings.warn, stacklevel=1)


@dataclass(frozen=True)
class LoggedRequest:
    """Where a request lies in a log."""

    server: Server
    opening: Opening
    frames: list[Frame]
    pieces: Mapping[int, Frame] = field(repr=False)  # all of its start's

    @property
    def identity(self) -> int:
        """63 bits that tell it from any other request, wherever it is kept. They say nothing of its text."""
        name = f"{self.server.started} {self.frames[0].notes.request}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") >> 1

    @property
    def length(self) -> int:
        return self.frames[0].notes.start + sum(frame.length for frame in self.frames)

    @property
    def output_length(self) -> int:
        return self.length - self.opening.prompt_length

    def rounds(self) -> Columns:
        """The arrays of ROUND_TYPES, without reading the candidates or the prompt's pieces."""
        return joined([frame.rounds() for frame in self.frames])

    def tokens(self) -> torch.Tensor:
        """[S]"""
        parts = [self.rounds()["text"]]
        later = self.frames[0].notes
        while later.after is not None:
            piece = self.pieces[later.after]
            parts.append(_text_of(piece)[: later.start - piece.notes.start])
            later = piece.notes
        return torch.from_numpy(np.concatenate(parts[::-1])).long()

    def read(self, width: int) -> ServedTrace:
        opening = self.opening
        columns = self.rounds()
        lattice = from_stored(joined([frame.lattice() for frame in self.frames]))
        return ServedTrace(
            source="server",
            tokens=self.tokens(),
            prompt_length=opening.prompt_length,
            seed=opening.seed,
            temperature=opening.temperature,
            lattice=lattice.narrow(width),
            starts=torch.from_numpy(columns["position"]).long() - (opening.prompt_length - 1),
            emitted=columns["emitted"].astype(int),
            nodes=columns["nodes"].astype(int),
            load=columns["load"].astype(int),
            noise=VLLM_NOISE[self.server.fp64_noise],
            has_grammar=opening.has_grammar,
            sampling=opening.sampling,
            stop_ids=opening.stop_ids,
        )


@lru_cache(KEPT_PIECES)
def _text_of(piece: Frame) -> np.ndarray:
    return piece.rounds()["text"]


def joined(parts: Sequence[Columns]) -> Columns:
    """The arrays end to end. A request's first frame has every array, and its last may have only text."""
    return {name: np.concatenate([part[name] for part in parts if name in part]) for name in parts[0]}


@dataclass(frozen=True)
class Start:
    folder: Path
    server: Server
    requests: list[LoggedRequest]

    @classmethod
    def read(cls, folder: Path) -> "Start | None":
        """None if nothing says any more which server it was."""
        frames = read_log(folder / LOG_FILE, "the requests there are left out, or end before them")
        # A log of format 1 has no spare, and its frames have no checksum in their notes.
        has_spare = (folder / SPARE_FILE).exists() or any(each.notes.checksum is not None for each in frames)
        spare = read_log(folder / SPARE_FILE, f"it only repeats parts of {LOG_FILE}") if has_spare else []
        server = _server(folder, frames + spare)
        if server is None:
            return None
        requests = _requests(server, frames, _pieces(frames + spare))
        if lost := len({frame.notes.request for frame in frames} - {None}) - len(requests):
            _warn(f"{folder} has lost the beginnings of {lost:,} requests, so their rest is left out too")
        return cls(folder, server, requests)

    def head(self) -> Path | None:
        """The copy of the server's head, if it had one and that is sound."""
        file = self.folder / HEAD_FILE
        checksum = zlib.crc32(file.read_bytes()) if file.exists() else None
        if self.server.head_checksum not in (None, checksum):
            _warn(f"{file} is damaged or missing, so the server's head is left out")
            return None
        return file if file.exists() else None


def _server(folder: Path, frames: Sequence[Frame]) -> Server | None:
    """The logs' description comes before server.json, which has no checksum."""
    file = folder / SERVER_FILE
    try:
        listed = read_stored(file, Server, FORMAT)
    except NewerFormat:
        raise
    except (FileNotFoundError, DDTreeError):
        listed = None
    server = next((frame.notes.server for frame in frames if frame.notes.server), listed)
    if server is None:
        count = sum(frame.notes.opening is not None for frame in frames)
        _warn(f"{file} is damaged or missing, so the {count:,} requests beside it are left out")
    elif server != listed:
        _warn(f"{file} is damaged, changed or missing; the copy in the log is used")
    return server


def _pieces(frames: Sequence[Frame]) -> dict[int, Frame]:
    """By their numbers, those that follow no piece that is lost."""
    by_number = {frame.notes.piece: frame for frame in frames if frame.notes.piece is not None}
    pieces: dict[int, Frame] = {}
    for number, frame in sorted(by_number.items()):
        if frame.notes.after is None or frame.notes.after in pieces:
            pieces[number] = frame
    return pieces


def _requests(server: Server, frames: Sequence[Frame], pieces: Mapping[int, Frame]) -> list[LoggedRequest]:
    """In the order in which they came. Each goes as far as its first frame that is lost."""
    requests: dict[int, LoggedRequest] = {}
    ended = set()
    for frame in frames:
        notes = frame.notes
        if notes.request is None or notes.request in ended:
            continue
        if notes.opening and (notes.after is None or notes.after in pieces):
            requests[notes.request] = LoggedRequest(server, notes.opening, [frame], pieces)
        elif (request := requests.get(notes.request)) and _is_next(frame, request):
            request.frames.append(frame)
        else:
            ended.add(notes.request)
    return [requests[number] for number in sorted(requests)]


def _is_next(frame: Frame, request: LoggedRequest) -> bool:
    """Whether no frame of the request is lost before this one."""
    if frame.notes.checksum is not None:
        return frame.notes.start == request.length
    is_unbroken = frame.unread_before == request.frames[-1].unread_before
    return is_unbroken or goes_on_from(frame.rounds(), request.length)
