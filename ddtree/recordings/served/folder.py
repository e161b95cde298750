"""Reading a server's recording, which has a folder for each time that it was started."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import overload

import numpy as np
import torch

from ddtree.builders.adaptive import HEAD_FILE, VLLM_NOISE
from ddtree.errors import DDTreeError
from ddtree.files import read_stored
from ddtree.tree import Lattice

from .. import DrafterFacts
from ..splits import Markers
from .format import FORMAT, LEAVE_IT_OUT, LOG_FILE, SERVER_FILE, Columns, Frame, Opening, Server, read_frames
from .trace import ServedTrace

SOURCE = "server"


@dataclass(frozen=True)
class LoggedRequest:
    """Where a request lies in a log."""

    server: Server
    opening: Opening
    frames: list[Frame]

    @property
    def length(self) -> int:
        return sum(frame.notes.shapes["text"][0] for frame in self.frames)

    @property
    def output_length(self) -> int:
        return self.length - self.opening.prompt_length

    def rounds(self) -> Columns:
        """The arrays of ROUND_TYPES, without reading the candidates."""
        return _joined([frame.rounds() for frame in self.frames])

    def tokens(self) -> torch.Tensor:
        """[S]"""
        return torch.from_numpy(self.rounds()["text"]).long()

    def read(self) -> ServedTrace:
        opening = self.opening
        columns = self.rounds()
        return ServedTrace(
            source=SOURCE,
            tokens=torch.from_numpy(columns["text"]).long(),
            prompt_length=opening.prompt_length,
            seed=opening.seed,
            temperature=opening.temperature,
            lattice=_lattice(_joined([frame.lattice() for frame in self.frames])),
            starts=torch.from_numpy(columns["position"]).long() - (opening.prompt_length - 1),
            emitted=columns["emitted"].astype(int),
            nodes=columns["nodes"].astype(int),
            load=columns["load"].astype(int),
            noise=VLLM_NOISE[self.server.fp64_noise],
            has_grammar=opening.has_grammar,
            sampling=opening.sampling,
        )


def _joined(parts: Sequence[Columns]) -> Columns:
    """A request's first frame has every array, and its last may have only text."""
    return {name: np.concatenate([part[name] for part in parts if name in part]) for name in parts[0]}


def _lattice(columns: Columns) -> Lattice:
    stored = {name: torch.from_numpy(column) for name, column in columns.items()}
    tokens = stored["tokens"].long()
    next_state = stored["next"].long() if "next" in stored else torch.zeros_like(tokens)
    entropy = stored["entropy"].float() if "entropy" in stored else None
    return Lattice(tokens, stored["logq"].float(), next_state, entropy)


@dataclass(frozen=True)
class ServedRecording(Sequence[ServedTrace]):
    """The requests, oldest start first. A trace is read from disk when it is asked for."""

    requests: Sequence[LoggedRequest] = field(repr=False)
    servers: Sequence[Server] = field(repr=False)  # oldest first
    head: Path | None  # a copy of the one that the latest start had

    @property
    def server(self) -> Server:
        """The latest start."""
        return self.servers[-1]

    @property
    def facts(self) -> DrafterFacts:
        drafter = self.server.drafter
        return DrafterFacts(
            description=drafter.description,
            block_size=drafter.block_size,
            trained_block_size=drafter.trained_block_size,
            depth=drafter.depth,
            window=drafter.window,
            replayable=True,
        )

    @property
    def markers(self) -> Markers:
        return Markers.in_vocabulary(self.server.markers)

    @property
    def width(self) -> int:
        """The candidates per state that every start drafted."""
        return min(server.drafted_width for server in self.servers)

    @property
    def max_depth(self) -> int:
        """Of the trees that were served."""
        return max(server.max_depth for server in self.servers)

    def rounds(self) -> Columns:
        """`emitted`, `nodes` and `load` of all rounds."""
        each = (request.rounds() for request in self.requests)
        return _joined([{name: own[name] for name in ("emitted", "nodes", "load")} for own in each])

    def __len__(self) -> int:
        return len(self.requests)

    @overload
    def __getitem__(self, index: int) -> ServedTrace: ...

    @overload
    def __getitem__(self, index: slice) -> "ServedRecording": ...

    def __getitem__(self, index: int | slice) -> "ServedTrace | ServedRecording":
        if isinstance(index, slice):
            return replace(self, requests=self.requests[index])
        trace = self.requests[index].read()
        return replace(trace, lattice=trace.lattice.narrow(self.width))

    def __iter__(self) -> Iterator[ServedTrace]:
        return (self[index] for index in range(len(self)))


def is_served(folder: Path) -> bool:
    return bool(_starts(folder))


def served_recording(folder: Path, block_size: int | None = None) -> ServedRecording:
    """`folder` is the recording, or one start's folder in it. `block_size` chooses among its starts."""
    servers = {
        start: read_stored(start / SERVER_FILE, Server, FORMAT, LEAVE_IT_OUT) for start in _starts(folder)
    }
    sizes = sorted({server.drafter.block_size for server in servers.values()})
    if block_size not in (None, *sizes):
        raise DDTreeError(f"{folder} was recorded at block sizes {sizes}, not at {block_size!r}")
    starts = [start for start, server in servers.items() if block_size in (None, server.drafter.block_size)]
    starts.sort(key=lambda start: servers[start].started)
    latest = starts[-1]
    for start in starts:
        if _models(servers[start]) != _models(servers[latest]):
            raise DDTreeError(
                f"{start} and {latest} were recorded with different targets, drafters or block sizes; "
                "give one of them, or move the other out"
            )
    requests = [request for start in starts for request in _requests(start / LOG_FILE, servers[start])]
    if not requests:
        raise DDTreeError(f"{folder} holds no whole round yet; send the server some requests")
    head = latest / HEAD_FILE
    return ServedRecording(requests, [servers[start] for start in starts], head if head.exists() else None)


def _starts(folder: Path) -> list[Path]:
    """Unlike a glob, this doesn't pass over a folder that belongs to another user."""
    try:
        inside = sorted(folder.iterdir()) if folder.is_dir() else []
        # A disk that is kept for recordings has a lost+found, which only root can read.
        return [start for start in (folder, *inside) if start.name != "lost+found" and _is_start(start)]
    except PermissionError as error:
        raise DDTreeError(
            f"{error.filename} can't be read: a recording is private to the server's user"
        ) from None


def _is_start(folder: Path) -> bool:
    names = {file.name for file in folder.iterdir()} if folder.is_dir() else set()
    return {SERVER_FILE, LOG_FILE} <= names


def _models(server: Server) -> tuple[object, ...]:
    drafter = server.drafter
    return server.target, server.vocab_size, drafter.path, drafter.revision, drafter.block_size


def _requests(log: Path, server: Server) -> list[LoggedRequest]:
    requests: dict[int, LoggedRequest] = {}
    for frame in read_frames(log):
        if frame.notes.opening:
            requests[frame.notes.request] = LoggedRequest(server, frame.notes.opening, [])
        requests[frame.notes.request].frames.append(frame)
    return [requests[number] for number in sorted(requests)]
