"""One request of a server, which has candidates only where its R rounds began.

Another tree's rounds begin elsewhere. So a walk along the text uses the real candidates wherever it meets a
recorded start, and in between borrows a round of the same request. docs/recording.md has the errors.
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

from ..recordings import Rounds, Trace

# Text inside a long round is easy, so a start there borrows from a round about as long as what is left of
# it. A fresh draft sees further than the old one did, so this share of what lies behind is added.
FRESH_REACH = 2 / 3
# The other starts borrow from any round, since a round's length is also luck. Both values were chosen on
# training prompts.
MATCHED_SHARE = 0.5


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
        own = np.repeat(np.arange(len(emitted)), emitted)
        behind = np.arange(len(own)) - (emitted.cumsum() - emitted)[own]
        rounding, choice, side, kind = np.random.default_rng(emitted.tolist()).random((4, len(own)))

        by_length = emitted[: max(len(emitted) - 1, 1)].argsort(kind="stable")  # The text cut the last short.
        wanted = np.floor(emitted[own] - behind + FRESH_REACH * behind + rounding)
        first = emitted[by_length].searchsorted(wanted, "left")
        count = emitted[by_length].searchsorted(wanted, "right") - first
        # Where no round has that length, the next shorter or longer one is taken.
        matched = np.where(count > 0, first + choice * count, first - (side < 0.5))
        place = np.where(kind < MATCHED_SHARE, matched, choice * len(by_length))
        return np.where(behind == 0, own, by_length[place.astype(int).clip(0, len(by_length) - 1)])
