"""Storing the text that prompts share only once.

Each turn of an agent repeats its whole conversation, which would fill the disk with the square of its length.
So a prompt's whole blocks are kept in pieces, and a later prompt names the piece where it parts from them.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from ddtree.recordings.served.format import Notes
from ddtree.recordings.served.frames import encode_frame

BLOCK_TOKENS = 256
MOST_BLOCKS = 2**18  # These take about 30 MB. Past them all are forgotten, and text is stored anew.


@dataclass(frozen=True)
class Prefix:
    """The whole blocks of one prompt."""

    length: int
    last_piece: int | None  # in which they end
    frame: bytes  # a new piece, with the blocks that the log lacks; empty if it has them all
    new_blocks: dict[bytes, int]  # for `Pieces.add`


class Pieces:
    """Which blocks one start's log has."""

    def __init__(self) -> None:
        self._count = 0
        self._piece_of: dict[bytes, int] = {}  # by a digest of a block and of all before it

    def prefix_of(self, prompt: np.ndarray) -> Prefix:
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
            return Prefix(length, after, b"", {})
        # A number is never used again, since a write that fails may have reached one of the two logs.
        self._count += 1
        start = known * BLOCK_TOKENS
        frame = encode_frame(
            Notes(piece=self._count, start=start, after=after), {"text": prompt[start:length]}
        )
        return Prefix(length, self._count, frame, dict.fromkeys(digests[known:], self._count))

    def add(self, prefix: Prefix) -> None:
        """Once its frame is in both logs."""
        self._piece_of |= prefix.new_blocks
        if len(self._piece_of) > MOST_BLOCKS:
            self._piece_of.clear()
