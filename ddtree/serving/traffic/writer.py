"""The thread that turns a server's steps into frames, and the queue to it, which never blocks."""

import queue
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from ddtree.recordings.served.format import Columns

from .log import LimitReached, LiveRequest, Log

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
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        # Each of these counters has one thread that writes it, so neither needs a lock.
        self._queued_bytes = 0
        self._handled_bytes = 0
        self._requests: dict[str, LiveRequest] = {}
        self._numbers = count()
        self._thread = threading.Thread(target=self._run, args=[prepare_thread], name="record", daemon=True)
        self._thread.start()

    def admit(self, request_id: str, request: LiveRequest) -> None:
        self.leave(request_id)
        if self._keeps_up():
            self.recorded.add(request_id)
            size = BYTES_PER_ITEM + BYTES_PER_PROMPT_TOKEN * len(request.tokens)
            self._send(partial(self._begin, request_id, request), size)

    def step(self, step: Stepped) -> None:
        """Only after `has_room`, so that nothing is copied in vain."""
        size = sum(array.nbytes for array in (step.sampled, *step.drafts.values()))
        self._send(partial(self._take_step, step), size + BYTES_PER_ITEM * (1 + len(step.rows)))

    def leave(self, request_id: str) -> None:
        if request_id in self.recorded:
            self.recorded.remove(request_id)
            self._send(partial(self._finish, request_id), 0)  # It frees memory, so it is never refused.

    def has_room(self) -> bool:
        return not self._is_full and self._keeps_up()

    def close(self) -> None:
        """Write what is left. A disk that hangs doesn't keep the server from ending."""
        for request_id in list(self.recorded):
            self.leave(request_id)
        self._tasks.put(None)
        self._thread.join(CLOSING_SECONDS)

    def stop(self, error: Exception) -> None:
        """For a fault of the recording's own, which must not reach the requests."""
        self._is_stopped = True
        self._say_once("fault", f"Recording has stopped on {error!r}.")

    def _keeps_up(self) -> bool:
        if is_behind := self._queued_bytes - self._handled_bytes >= MAX_BACKLOG_BYTES:
            self._say_once("slow", f"Writing to {self._folder} is too slow, so some requests are left out.")
        return not (is_behind or self._is_stopped)

    def _send(self, task: Callable[[], None], size: int) -> None:
        self._queued_bytes += size
        self._tasks.put((task, size))

    def _say_once(self, cause: str, text: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            self._warn(f"{text} Serving goes on, and this is said once.")

    def _run(self, prepare_thread: Callable[[], None]) -> None:
        prepare_thread()
        while queued := self._tasks.get():
            task, size = queued
            try:
                task()
            except Exception as error:
                self.stop(error)
                self._requests.clear()
            self._handled_bytes += size

    def _begin(self, request_id: str, request: LiveRequest) -> None:
        self._is_full = self._is_full and not self.log.has_room_again()
        request.number = next(self._numbers)
        self._requests[request_id] = request

    def _take_step(self, step: Stepped) -> None:
        step.wait()
        for index, (request_id, row) in enumerate(step.rows.items()):
            request = self._requests.get(request_id)
            if request is None or not step.counts[row]:
                continue
            tokens = step.sampled[row, : step.counts[row]].tolist()
            nodes = int(step.nodes[row]) if row < len(step.nodes) else None
            has_ended = request.take(tokens, nodes, load=len(step.counts))
            # A copy lets go of the step's pinned memory.
            request.draft = {name: column[index].copy() for name, column in step.drafts.items()}
            if has_ended:
                self._finish(request_id)
            elif len(request.rounds) == FRAME_ROUNDS and not self._write(request):
                del self._requests[request_id]

    def _finish(self, request_id: str) -> None:
        request = self._requests.pop(request_id, None)
        if request and request.written < len(request.tokens):
            self._write(request)

    def _write(self, request: LiveRequest) -> bool:
        try:
            if not (self._is_stopped or self._is_full):
                self.log.append(request)
                return True
        except LimitReached:
            self._is_full = True
            cause = f'{self._folder} is at "record_max_gb"'
            self._say_once("limit", f"{cause}, so nothing is recorded until some of it is moved out.")
        except OSError as error:
            cause = f"{self._folder} can't be written ({error.strerror})"
            self._say_once("disk", f"{cause}, so requests aren't recorded while that lasts.")
        return False
