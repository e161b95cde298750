"""One request of a server, which has candidates only where its R rounds began.

Another tree's rounds begin elsewhere. So a walk along the text uses the real candidates wherever it meets a
recorded start, and in between borrows a like round of that request. docs/recording.md has the errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddtree.builders.adaptive import ENGINE_NOISE, Noise
from ddtree.errors import DDTreeError

from ..trace import Rounds, Trace
from .format import from_stored, to_stored

# These were chosen on training prompts.
FRESH_REACH = 2 / 3  # A fresh draft sees further than the old one, by this share of what lies behind it.
REPEAT_WEIGHT = 2  # of a difference in repeated text, against one in length
LONGEST_REPEAT = 16


@dataclass(frozen=True)
class ServedRounds(Rounds):
    rows: np.ndarray  # for each round, the row of the lattice that decided it


@dataclass(frozen=True)
class ServedTrace(Trace):
    """Its lattice is [R, depth, M, K]. Tokens that were decoded with no draft belong to no round."""

    starts: Tensor  # [R]: the anchors, rising
    emitted: np.ndarray  # [R]
    nodes: np.ndarray  # [R]: how many the server verified
    load: np.ndarray  # [R]: the requests in that step
    noise: Noise = ENGINE_NOISE  # the sampler's
    has_grammar: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def thinned(cls, trace: Trace, rounds: Rounds, nodes: int) -> "ServedTrace":
        """What a server that ran these rounds alone would have kept of a sweep's trace, with its rounding."""
        starts = torch.from_numpy(rounds.anchors)
        lattice = from_stored({name: column[starts] for name, column in to_stored(trace.lattice).items()})
        ones = np.ones_like(rounds.emitted)
        kept: dict[str, Any] = vars(trace) | {"lattice": lattice}
        return cls(**kept, starts=starts, emitted=rounds.emitted, nodes=nodes * ones, load=ones)

    @property
    def anchors(self) -> Tensor:
        return self.starts

    def rows_of(self, anchors: Tensor) -> Tensor:
        rows = torch.searchsorted(self.starts, anchors).clamp(max=len(self.starts) - 1)
        if not torch.equal(self.starts[rows], anchors):
            raise DDTreeError("a server's trace has candidates only at its `anchors`")
        return rows

    @property
    def served(self) -> ServedRounds:
        """The rounds that the server ran."""
        return ServedRounds(self.emitted, np.arange(len(self.emitted)))

    def walk(self, matched: Sequence[int] | np.ndarray) -> ServedRounds:
        """An estimate of the rounds of a tree that accepts matched [R] drafted tokens at the starts."""
        lenders = self._lenders
        rounds = Rounds.walk(np.asarray(matched)[lenders].tolist().__getitem__, len(lenders))
        return ServedRounds(rounds.emitted, lenders[rounds.anchors])

    @cached_property
    def _lenders(self) -> np.ndarray:
        """For each token of the rounds, the row that stands in for a draft there. All trees share them."""
        emitted = self.emitted
        round_of = np.repeat(np.arange(len(emitted)), emitted)
        behind = np.arange(len(round_of)) - (emitted.cumsum() - emitted)[round_of]
        repeats = _repeats(self.tokens.numpy())[self.prompt_length + self.starts.numpy()[round_of] + behind]
        # Text is easy for the drafter where a long round is left, and for the adaptive tree where it repeats.
        length = emitted[round_of] - behind + FRESH_REACH * behind
        features = np.stack([np.log(length), REPEAT_WEIGHT * np.log1p(repeats)], 1)
        kinds, kind = np.unique(features, return_inverse=True, axis=0)
        kind = kind.ravel()  # NumPy 2.0 gives it a second axis.

        lending = kind[behind == 0][: max(len(emitted) - 1, 1)]  # The text's end cut the last round short.
        likeness = np.exp(-np.square(kinds[:, None] - kinds[lending]).sum(2))  # [kinds, lending rounds]
        shares = (likeness / likeness.sum(1, keepdims=True)).cumsum(1)
        # With each kind's shares raised by its number, one search draws for all tokens.
        drawn = kind + np.random.default_rng(emitted.tolist()).random(len(round_of))
        lender = (shares + np.arange(len(kinds))[:, None]).ravel().searchsorted(drawn) - kind * len(lending)
        return np.where(behind == 0, round_of, lender.clip(0, len(lending) - 1))


def _repeats(tokens: np.ndarray) -> np.ndarray:
    """[S]: how many tokens in a row, from each one on, follow a token that they have followed before."""
    positions = np.arange(len(tokens))
    _, first_seen = np.unique(tokens[:-1] << 32 | tokens[1:], return_index=True)
    new = np.sort([0, *(first_seen + 1), len(tokens)])
    return np.minimum(new[new.searchsorted(positions)] - positions, LONGEST_REPEAT)
