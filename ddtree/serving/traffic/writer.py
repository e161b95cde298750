"""The thread that turns a server's steps into frames, and the queue to it, which never blocks."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ddtree.recordings.served.format import Columns, Opening, encode_frame

from .log import LimitReached, Log

FRAME_ROUNDS = 32  # A kill loses at most this many of each running request.
MAX_BACKLOG_BYTES = 2**27
BYTES_PER_ITEM = 1024  # a bound on what Python needs for a message, and for each request in it
BYTES_PER_PROMPT_TOKEN = 40
CLOSING_SECONDS = 5


@dataclass(frozen=True)
class Admitted:
    request_id: str
    tokens: list[int]  # the prompt, and after a preemption the output so far
    opening: Opening
    max_length: int
    stop_ids: frozenset[int]

    @property
    def size(self) -> int:
        return BYTES_PER_ITEM + BYTES_PER_PROMPT_TOKEN * len(self.tokens)


@dataclass(frozen=True)
class Stepped:
    """One step of B requests, of which n are recorded. The arrays are valid once `wait` returns."""

    rows: Mapping[str, int]  # the n requests' rows among the B
    nodes: np.ndarray  # [B]: how many each verified
    sampled: np.ndarray  # [B, most]
    counts: np.ndarray  # [B]: of `sampled`; 0 in the middle of a prompt
    drafts: Columns  # the n lattices that were drafted after these tokens; empty if none were
    wait: Callable[[], None]

    @property
    def size(self) -> int:
        arrays = (self.sampled, *self.drafts.values())
        return BYTES_PER_ITEM * (1 + len(self.rows)) + sum(array.nbytes for array in arrays)


@dataclass(frozen=True)
class Left:
    request_id: str
    size = 0  # It frees memory, so it is never refused.


@dataclass
class _Request:
    number: int
    admitted: Admitted
    unwritten: list[int]  # tokens
    length: int
    draft: Columns = field(default_factory=dict)  # the lattice at the last token
    rounds: list[Columns] = field(default_factory=list)  # those that are unwritten
    is_in_log: bool = False

    def take(self, tokens: list[int], nodes: int, load: int) -> bool:
        """Add a step's tokens, and say whether the request has ended.

        The worker may sample past the end, since only the scheduler looks for it, and a step late.
        """
        tokens = tokens[: self.admitted.max_length - self.length]
        stop = next((index for index, token in enumerate(tokens) if token in self.admitted.stop_ids), None)
        if stop is not None:
            tokens = tokens[: stop + 1]
        if self.draft and nodes and tokens:
            facts = {"position": self.length - 1, "emitted": len(tokens), "nodes": nodes, "load": load}
            self.rounds.append({**self.draft, **{name: np.array(fact) for name, fact in facts.items()}})
        self.unwritten += tokens
        self.length += len(tokens)
        return stop is not None or self.length >= self.admitted.max_length


class Writer:
    """`admit`, `step` and `leave` are for the serving thread, and only queue a message.

    A request that loses a step or a frame is recorded no further, so the log holds a true start of each.
    """

    def __init__(
        self, log: Log, warn: Callable[[str], None], prepare_thread: Callable[[], None] = lambda: None
    ) -> None:
        self.log = log
        self.recorded: set[str] = set()  # the serving thread's view
        self._warn = warn
        self._said: set[str] = set()
        self._is_stopped = False
        self._messages: queue.SimpleQueue[Admitted | Stepped | Left | None] = queue.SimpleQueue()
        # Each of these counters has one thread that writes it, so neither needs a lock.
        self._queued_bytes = 0
        self._handled_bytes = 0
        self._requests: dict[str, _Request] = {}
        self._admitted_count = 0
        self._thread = threading.Thread(target=self._run, args=[prepare_thread], name="record", daemon=True)
        self._thread.start()

    def admit(self, request: Admitted) -> None:
        self.leave(request.request_id)
        if self.has_room():
            self.recorded.add(request.request_id)
            self._send(request)

    def step(self, step: Stepped) -> None:
        """Only after `has_room`, so that nothing is copied in vain."""
        self._send(step)

    def leave(self, request_id: str) -> None:
        if request_id in self.recorded:
            self.recorded.remove(request_id)
            self._send(Left(request_id))

    def has_room(self) -> bool:
        if self._is_stopped:
            return False
        if self._queued_bytes - self._handled_bytes < MAX_BACKLOG_BYTES:
            return True
        self._say_once("slow", f"Writing to {self.log.folder} is too slow, so some requests aren't recorded.")
        return False

    def close(self) -> None:
        """Write what is left. A disk that hangs doesn't keep the server from ending."""
        for request_id in list(self.recorded):
            self.leave(request_id)
        self._messages.put(None)
        self._thread.join(CLOSING_SECONDS)

    def stop(self, error: Exception) -> None:
        """For a fault of the recording's own, which must not reach the requests."""
        self._is_stopped = True
        self._say_once("fault", f"Recording has stopped on {error!r}.")

    def _send(self, message: Admitted | Stepped | Left) -> None:
        self._queued_bytes += message.size
        self._messages.put(message)

    def _say_once(self, cause: str, text: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            self._warn(f"{text} Serving goes on, and this is said once.")

    def _run(self, prepare_thread: Callable[[], None]) -> None:
        prepare_thread()
        while (message := self._messages.get()) is not None:
            try:
                self._handle(message)
            except Exception as error:
                self.stop(error)
                self._requests.clear()
            self._handled_bytes += message.size

    def _handle(self, message: Admitted | Stepped | Left) -> None:
        if isinstance(message, Stepped):
            self._take_step(message)
        elif isinstance(message, Left):
            self._finish(message.request_id)
        elif not self._is_stopped:
            tokens = message.tokens
            self._requests[message.request_id] = _Request(
                self._admitted_count, message, [*tokens], len(tokens)
            )
            self._admitted_count += 1

    def _take_step(self, step: Stepped) -> None:
        step.wait()
        for index, (request_id, row) in enumerate(step.rows.items()):
            request = self._requests.get(request_id)
            if request is None or not step.counts[row]:
                continue
            tokens = step.sampled[row, : step.counts[row]].tolist()
            has_ended = request.take(tokens, int(step.nodes[row]), load=len(step.counts))
            # A copy lets go of the step's pinned memory.
            request.draft = {name: column[index].copy() for name, column in step.drafts.items()}
            if has_ended:
                self._finish(request_id)
            elif len(request.rounds) == FRAME_ROUNDS and not self._write(request):
                del self._requests[request_id]

    def _finish(self, request_id: str) -> None:
        request = self._requests.pop(request_id, None)
        if request and request.unwritten and (request.rounds or request.is_in_log):
            self._write(request)

    def _write(self, request: _Request) -> bool:
        if self._is_stopped:
            return False
        opening = None if request.is_in_log else request.admitted.opening
        columns = {"text": np.array(request.unwritten), **_stacked(request.rounds)}
        try:
            self.log.append(encode_frame(request.number, opening, columns))
        except LimitReached:
            self._is_stopped = True
            self._say_once("limit", f'Recording has stopped: {self.log.folder.parent} is at "record_max_gb".')
            return False
        except OSError as error:
            cause = f"{self.log.folder} can't be written ({error.strerror})"
            self._say_once("disk", f"{cause}, so requests aren't recorded while that lasts.")
            return False
        request.is_in_log = True
        request.unwritten = []
        request.rounds = []
        return True


def _stacked(rounds: Sequence[Columns]) -> Columns:
    return {name: np.stack([each[name] for each in rounds]) for name in rounds[0]} if rounds else {}
