"""A server's recording, which has a folder for each time that it was started."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from operator import attrgetter
from pathlib import Path

from ddtree.builders.adaptive import AdaptiveHead
from ddtree.errors import DDTreeError

from ..conversations import conversations
from ..lazy import LazyTraces
from ..splits import Markers
from .format import LOG_FILE, SPARE_FILE, Server
from .frames import Columns
from .start import LoggedRequest, Start, joined
from .trace import ServedTrace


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
        return joined([{name: part[name] for name in ("emitted", "nodes", "load")} for part in each])

    def conversations(self) -> list[list[LoggedRequest]]:
        """The requests, each with the retries and the other turns of its conversation."""
        groups = conversations(self.requests, lambda each: (each.tokens(), each.opening.prompt_length))
        return [[self.requests[index] for index in group] for group in groups]

    def was_seen_by(self, head: AdaptiveHead) -> bool:
        """Whether the head was fitted on any of the requests."""
        return any(request.identity in head.fitted_on for request in self.requests)

    def unseen_by(self, head: AdaptiveHead | str | Path | None) -> "ServedRecording":
        """Without the conversations that a head was fitted on, which would flatter it."""
        if head is None or head == "unfitted":
            return self
        if not isinstance(head, AdaptiveHead):
            head = AdaptiveHead.load(Path(head).expanduser())
        if not self.was_seen_by(head):
            return self
        groups = ({request.identity for request in group} for group in self.conversations())
        unseen = {identity for group in groups if head.fitted_on.isdisjoint(group) for identity in group}
        return replace(self, requests=[request for request in self.requests if request.identity in unseen])


def is_served(folder: Path) -> bool:
    return bool(_start_folders(folder))


def served_recording(folder: Path, block_size: int | None = None) -> ServedRecording:
    """`folder` is the recording, or one start's folder in it. `block_size` chooses among its starts."""
    starts = [start for start in map(Start.read, _start_folders(folder)) if start and start.requests]
    if not starts:
        raise DDTreeError(f"{folder} holds no whole round that can be read; send the server some requests")
    sizes = sorted({start.server.drafter.block_size for start in starts})
    if block_size not in (None, *sizes):
        raise DDTreeError(f"{folder} was recorded at block sizes {sizes}, not at {block_size!r}")
    starts = [start for start in starts if block_size in (None, start.server.drafter.block_size)]
    starts.sort(key=lambda start: start.server.started)
    for earlier, later in combinations(starts, 2):
        if not _are_alike(earlier.server, later.server):
            raise DDTreeError(
                f"{earlier.folder} and {later.folder} were recorded with different targets, drafters, "
                "weights or block sizes; give one of them, or move the other out"
            )
    # A copy of a start's folder repeats its requests, some perhaps only in part.
    longest: dict[tuple[int, int | None], LoggedRequest] = {}
    for request in (request for start in starts for request in start.requests):
        key = request.identity, request.frames[0].notes.checksum
        longest[key] = max(longest.get(key, request), request, key=lambda each: each.length)
    latest = starts[-1]
    return ServedRecording(
        list(longest.values()),
        width=min(start.server.drafted_width for start in starts),
        facts=latest.server.drafter,
        markers=Markers.in_vocabulary(latest.server.markers),
        servers=[start.server for start in starts],
        head=latest.head(),
    )


def _start_folders(folder: Path) -> list[Path]:
    """Unlike a glob, this doesn't pass over a folder that belongs to another user."""
    try:
        inside = sorted(folder.iterdir()) if folder.is_dir() else []
        # A disk that is kept for recordings has a lost+found, which only root can read.
        # A hidden folder is one that a server is still making.
        inside = [each for each in inside if each.name != "lost+found" and not each.name.startswith(".")]
        folders = filter(Path.is_dir, [folder, *inside])
        return [each for each in folders if {LOG_FILE, SPARE_FILE}.intersection(os.listdir(each))]
    except PermissionError as error:
        raise DDTreeError(f"{error.filename} can't be read: only the server's user may") from None


def _are_alike(one: Server, other: Server) -> bool:
    """Whether two starts ran the same models. Weights count where both starts have a digest of them."""
    names = attrgetter("target", "vocab_size", "drafter.path", "drafter.revision", "drafter.block_size")
    has_same_weights = all(other.weights.get(role, digest) == digest for role, digest in one.weights.items())
    return names(one) == names(other) and has_same_weights
