"""Storing the text that prompts share only once.

Each turn of an agent repeats its whole conversation, which would fill the disk with the square of its length.
So a prompt's whole blocks are kept in pieces, and a later prompt names the piece where it parts from them.
"""

import hashlib

import numpy as np

from ddtree.recordings.served.format import Notes
from ddtree.recordings.served.frames import encode_frame

BLOCK_TOKENS = 256
MOST_BLOCKS = 2**18  # These take about 30 MB. Past them all are forgotten, and text is stored anew.


class Pieces:
    """Which blocks one start's log has."""

    def __init__(self) -> None:
        self._count = 0  # A number is never used again, since a write that fails may reach one of the logs.
        self._piece_of: dict[bytes, int] = {}  # by a digest of a block and of all before it

    def add(self, prompt: np.ndarray) -> tuple[int, int | None, bytes]:
        """The length of the prompt's whole blocks, the piece that they end in, and its frame if it is new."""
        if len(self._piece_of) > MOST_BLOCKS:
            self.forget()
        length = len(prompt) // BLOCK_TOKENS * BLOCK_TOKENS
        running = hashlib.sha256()
        digests = []
        for block in prompt[:length].reshape(-1, BLOCK_TOKENS):
            running.update(block.tobytes())
            digests.append(running.digest()[:16])
        # A digest covers the blocks before its own, so those that are known come first.
        known = sum(digest in self._piece_of for digest in digests)
        after = self._piece_of[digests[known - 1]] if known else None
        if known == len(digests):
            return length, after, b""
        self._count += 1
        self._piece_of |= dict.fromkeys(digests[known:], self._count)
        notes = Notes(piece=self._count, start=known * BLOCK_TOKENS, after=after)
        return length, self._count, encode_frame(notes, {"text": prompt[notes.start : length]})

    def forget(self) -> None:
        """For when the log may lack a piece. All text is then stored anew."""
        self._piece_of.clear()
