"""The thread that turns a server's steps into frames, and the queue to it, which never blocks."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from ddtree.recordings.served.frames import Columns

from .log import LiveRequest, Log

FRAME_ROUNDS = 32  # A kill loses at most this many of each running request.
MAX_BACKLOG_BYTES = 2**27
BYTES_PER_ITEM = 1024  # a bound on what Python needs for a task, and for each request in it
BYTES_PER_PROMPT_TOKEN = 40
CLOSING_SECONDS = 5


@dataclass(frozen=True)
class Stepped:
    """One step of B requests, of which n are recorded. The arrays are valid once `wait` returns."""

    rows: Mapping[str, int]  # the n requests' rows among the B
    nodes: np.ndarray  # how many each verified, for the leading requests that had a tree
    sampled: np.ndarray  # [B, most]
    counts: np.ndarray  # [B]: of `sampled`; 0 in the middle of a prompt
    drafts: Columns  # the n lattices that were drafted after these tokens; empty if none were
    wait: Callable[[], None]


class Writer:
    """`admit`, `step` and `leave` are for the serving thread, and only queue a task.

    A request that loses a step or a frame is recorded no further, so the log holds a true start of each.
    """

    def __init__(self, log: Log, warn: Callable[[str], None]) -> None:
        self.log = log
        self.recorded: dict[str, LiveRequest] = {}  # Only the serving thread adds and removes them.
        self._warn = warn
        self._said: set[str] = set()
        self._is_stopped = False
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        # Each of these counters has one thread that writes it, so neither needs a lock.
        self._queued_bytes = 0
        self._handled_bytes = 0
        self._numbers = count()
        self._thread = threading.Thread(target=self._run, name="record", daemon=True)
        self._thread.start()

    def admit(self, request_id: str, request: LiveRequest) -> None:
        self.leave(request_id)
        if self._keeps_up():
            request.number = next(self._numbers)
            self.recorded[request_id] = request
            self.send(self.log.look_for_room, BYTES_PER_ITEM + BYTES_PER_PROMPT_TOKEN * len(request.tokens))

    def step(self, step: Stepped) -> None:
        """Only after `has_room`, so that nothing is copied in vain."""
        requests = {row: self.recorded[request_id] for request_id, row in step.rows.items()}
        size = sum(array.nbytes for array in (step.sampled, *step.drafts.values()))
        self.send(partial(self._take_step, step, requests), size + BYTES_PER_ITEM * (1 + len(requests)))

    def leave(self, request_id: str) -> None:
        if request := self.recorded.pop(request_id, None):
            self.send(partial(self._write, request, is_last=True))  # It frees memory, so it is never refused.

    def send(self, task: Callable[[], None], size: int = 0) -> None:
        """Queue a task for the writing thread, which holds `size` bytes until it is done."""
        self._queued_bytes += size
        self._tasks.put((task, size))

    def has_room(self) -> bool:
        return not self.log.refused_bytes and self._keeps_up()

    def close(self) -> None:
        """Write what is left. A disk that hangs doesn't keep the server from ending."""
        for request_id in list(self.recorded):
            self.leave(request_id)
        self._tasks.put(None)
        self._thread.join(CLOSING_SECONDS)

    @contextmanager
    def containing_faults(self) -> Iterator[None]:
        """A fault in here, such as a lack of memory for a copy, ends the recording and not the server."""
        try:
            yield
        except Exception as error:
            if not self._is_stopped:
                self._is_stopped = True
                self._say_once(f"Recording has stopped on {error!r}.")

    def _keeps_up(self) -> bool:
        if is_behind := self._queued_bytes - self._handled_bytes >= MAX_BACKLOG_BYTES:
            self._say_once(f"{self.log.options.folder} is too slow to write, so some requests are left out.")
        return not (is_behind or self._is_stopped)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._warn(f"{text} Serving goes on, and this is said once.")

    def _run(self) -> None:
        for task, size in iter(self._tasks.get, None):
            with self.containing_faults():
                task()
            self._handled_bytes += size

    def _take_step(self, step: Stepped, requests: Mapping[int, LiveRequest]) -> None:
        step.wait()
        for index, (row, request) in enumerate(requests.items()):
            if request.is_closed or not step.counts[row]:
                continue
            tokens = step.sampled[row, : step.counts[row]].tolist()
            nodes = int(step.nodes[row]) if row < len(step.nodes) else None
            has_ended = request.take(tokens, nodes, load=len(step.counts))
            # A copy lets go of the step's pinned memory.
            request.draft = {name: column[index].copy() for name, column in step.drafts.items()}
            if has_ended or len(request.rounds) == FRAME_ROUNDS:
                self._write(request, is_last=has_ended)

    def _write(self, request: LiveRequest, is_last: bool) -> None:
        has_news = not request.is_closed and request.written < len(request.tokens)
        request.is_closed = True  # unless this frame is written, and more are to come
        if has_news and not self._is_stopped and not self.log.refused_bytes:
            try:
                self.log.append(request)
                request.is_closed = is_last
            except OSError as error:
                cause = f"{self.log.options.folder} can't be written ({error.strerror})"
                self._say_once(f"{cause}, so requests aren't recorded while that lasts.")
