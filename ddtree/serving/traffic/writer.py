"""The thread that turns a server's steps into frames, and the queue to it, which never blocks."""

import queue
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ddtree.recordings.served.format import Columns, Opening

from .log import Entry, LimitReached, Log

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
    admitted: Admitted
    entry: Entry
    draft: Columns = field(default_factory=dict)  # the lattice at the last token

    def take(self, tokens: list[int], nodes: int, load: int) -> bool:
        """Add a step's tokens, and say whether the request has ended.

        The worker may sample past the end, since only the scheduler looks for it, and a step late.
        """
        text = self.entry.tokens
        tokens = tokens[: self.admitted.max_length - len(text)]
        stop = next((index for index, token in enumerate(tokens) if token in self.admitted.stop_ids), None)
        if stop is not None:
            tokens = tokens[: stop + 1]
        if self.draft and nodes and tokens:
            facts = {"position": len(text) - 1, "emitted": len(tokens), "nodes": nodes, "load": load}
            self.entry.rounds.append({**self.draft, **{name: np.array(fact) for name, fact in facts.items()}})
        text += tokens
        return stop is not None or len(text) >= self.admitted.max_length


class Writer:
    """`admit`, `step` and `leave` are for the serving thread, and only queue a message.

    A request that loses a step or a frame is recorded no further, so the log holds a true start of each.
    """

    def __init__(
        self, log: Log, warn: Callable[[str], None], prepare_thread: Callable[[], None] = lambda: None
    ) -> None:
        self.log = log
        self.recorded: set[str] = set()  # the serving thread's view
        self._folder = log.options.folder
        self._warn = warn
        self._said: set[str] = set()
        self._is_stopped = False
        self._is_full = False  # The writing thread looks again with each new request.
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
        if self._keeps_up():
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
        return not self._is_full and self._keeps_up()

    def _keeps_up(self) -> bool:
        if self._is_stopped:
            return False
        if self._queued_bytes - self._handled_bytes < MAX_BACKLOG_BYTES:
            return True
        self._say_once("slow", f"Writing to {self._folder} is too slow, so some requests aren't recorded.")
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
            self._is_full = self._is_full and not self.log.has_room_again()
            entry = Entry(self._admitted_count, message.opening, [*message.tokens])
            self._requests[message.request_id] = _Request(message, entry)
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
            elif len(request.entry.rounds) == FRAME_ROUNDS and not self._write(request.entry):
                del self._requests[request_id]

    def _finish(self, request_id: str) -> None:
        request = self._requests.pop(request_id, None)
        if request and request.entry.written < len(request.entry.tokens):
            self._write(request.entry)

    def _write(self, entry: Entry) -> bool:
        if self._is_stopped or self._is_full:
            return False
        try:
            self.log.append(entry)
        except LimitReached:
            self._is_full = True
            cause = f'{self._folder} is at "record_max_gb"'
            self._say_once("limit", f"{cause}, so nothing is recorded until some of it is moved out.")
            return False
        except OSError as error:
            cause = f"{self._folder} can't be written ({error.strerror})"
            self._say_once("disk", f"{cause}, so requests aren't recorded while that lasts.")
            return False
        return True
