"""Acceptance statistics, from the number of tokens that each round emitted."""

from collections.abc import Sequence

import numpy as np


def survival(accept_lengths: Sequence[int], depth: int) -> list[float]:
    """Item d - 1 is the share of rounds that accepted at least d drafted tokens.

    A round's last token is the target's own, so a round that emitted n accepted n - 1.
    """
    lengths = np.asarray(accept_lengths)
    return [float((lengths > d).mean()) for d in range(1, depth + 1)]


def conditional(shares: Sequence[float]) -> list[float]:
    """Acceptance at each depth given the depth before; NaN where no round got that far."""
    return [
        now / before if before else float("nan") for before, now in zip([1.0, *shares], shares, strict=False)
    ]
