"""What is recorded for one prompt."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ddtree.tree import History, Lattice, stop_row


@dataclass(frozen=True)
class Trace:
    """A text of S tokens, whose last A are the target's.

    Anchor a is the token at position prompt_length - 1 + a, so it is followed by output token a.
    """

    source: str  # the data set's name
    tokens: Tensor  # [S] int64
    prompt_length: int
    seed: int
    temperature: float  # 0 for greedy
    lattice: Lattice  # [A, depth, M, K]: the candidates after each anchor
    stop_ids: tuple[int, ...] = field(default=(), kw_only=True)  # the tokens that would end the request

    @property
    def output(self) -> Tensor:
        """[A]"""
        return self.tokens[self.prompt_length :]

    @property
    def anchors(self) -> Tensor:
        """The anchor of each row of the lattice. A server's trace has only some."""
        return torch.arange(len(self.output))

    def rows_of(self, anchors: Tensor) -> Tensor:
        return anchors

    def future(self, anchors: Tensor, depth: int) -> Tensor:
        """[n, depth]: the tokens that follow anchors [n], and -1 past the end of the text."""
        padded = torch.cat([self.output, self.tokens.new_full((depth,), -1)])
        return padded[anchors[:, None] + torch.arange(depth)]

    def at(self, anchors: Tensor, room: int = 0) -> tuple[Lattice, History]:
        """What a builder is given at anchors [n], with `room` spare positions. The future is blanked."""
        position = anchors + self.prompt_length - 1
        tokens = torch.cat([self.tokens, self.tokens.new_zeros(room)])
        history = History(
            tokens=tokens * (torch.arange(len(tokens)) <= position[:, None]),
            position=position,
            max_position=int(position.max()),
            seed=torch.full_like(position, self.seed),
            temperature=torch.full(position.shape, float(self.temperature)),
            stop_tokens=torch.tensor([stop_row(self.stop_ids)]).expand(len(position), -1),
        )
        rows = self.rows_of(anchors)
        columns = {name: column[rows] for name, column in vars(self.lattice).items() if column is not None}
        return Lattice(**columns), history


@dataclass(frozen=True)
class Rounds:
    """The R rounds of one request."""

    emitted: np.ndarray  # [R], as `Output.accept_lengths`

    @classmethod
    def walk(cls, matched: Callable[[int], int], length: int) -> "Rounds":
        """Through `length` tokens, where a round at anchor a accepts matched(a) drafted ones."""
        emitted = []
        anchor = 0
        while anchor < length:
            emitted.append(min(matched(anchor) + 1, length - anchor))
            anchor += emitted[-1]
        return cls(np.array(emitted))

    @property
    def anchors(self) -> np.ndarray:
        """[R]: where each starts, which is the number of tokens emitted before it."""
        return self.emitted.cumsum() - self.emitted
