"""Reading a server's recording, which has a folder for each time that it was started."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ddtree.builders.adaptive import HEAD_FILE, VLLM_NOISE
from ddtree.errors import DDTreeError
from ddtree.files import read_stored

from ..lazy import LazyTraces
from ..splits import Markers
from .format import (
    FORMAT,
    LEAVE_IT_OUT,
    LOG_FILE,
    SERVER_FILE,
    Columns,
    Frame,
    Opening,
    Server,
    from_stored,
    read_frames,
)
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

    def read(self, width: int) -> ServedTrace:
        opening = self.opening
        columns = self.rounds()
        stored = _joined([frame.lattice() for frame in self.frames])
        lattice = from_stored({name: torch.from_numpy(column) for name, column in stored.items()})
        return ServedTrace(
            source=SOURCE,
            tokens=torch.from_numpy(columns["text"]).long(),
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
        )


def _joined(parts: Sequence[Columns]) -> Columns:
    """A request's first frame has every array, and its last may have only text."""
    return {name: np.concatenate([part[name] for part in parts if name in part]) for name in parts[0]}


@dataclass(frozen=True, kw_only=True)
class ServedRecording(LazyTraces[LoggedRequest, ServedTrace]):
    """A server's requests, oldest start first."""

    servers: Sequence[Server] = field(repr=False)  # oldest first
    head: Path | None  # a copy of the one that the latest start had

    @property
    def server(self) -> Server:
        """The latest start."""
        return self.servers[-1]

    @property
    def max_depth(self) -> int:
        """Of the trees that were served."""
        return max(server.max_depth for server in self.servers)

    def rounds(self) -> Columns:
        """`emitted`, `nodes` and `load` of all rounds."""
        each = (request.rounds() for request in self.requests)
        return _joined([{name: part[name] for name in ("emitted", "nodes", "load")} for part in each])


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
    return ServedRecording(
        requests,
        width=min(servers[start].drafted_width for start in starts),
        facts=servers[latest].drafter,
        markers=Markers.in_vocabulary(servers[latest].markers),
        servers=[servers[start] for start in starts],
        head=head if head.exists() else None,
    )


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
