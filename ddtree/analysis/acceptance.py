"""How many tokens rounds emit, and how deep they get. All of it comes from histograms of rounds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .statistics import Bootstrap, CountedShare, Estimate

Histogram = Sequence[int]  # Item n - 1 counts the rounds of one prompt that emitted n tokens.


def histogram(accept_lengths: Sequence[int] | np.ndarray) -> list[int]:
    return np.bincount(accept_lengths)[1:].tolist()


@dataclass(frozen=True)
class AcceptCurve:
    """Item d - 1 of a list is depth d. A round's last token is the target's own, and has no depth."""

    rounds: int
    tokens: int
    accept_length: float  # tokens over rounds
    survival: list[float]  # the share of rounds that accept at least d drafted tokens
    accept_length_interval: Estimate
    survival_intervals: list[Estimate]
    given: list[CountedShare]  # acceptance at a depth, given the depth before

    @staticmethod
    def of(
        histograms: Sequence[Histogram], depth: int = 0, conversations: Sequence[int] = ()
    ) -> "AcceptCurve":
        """From a histogram for each prompt, down to at least `depth`."""
        reached = Bootstrap(len(histograms), conversations).totals(reach_counts(histograms, depth))
        rounds = reached[:, 0]
        tokens = reached.sum(1)
        depths = range(1, reached.shape[1])
        given = [Estimate.share(reached[:, d], reached[:, d - 1]) for d in depths]
        return AcceptCurve(
            rounds=int(rounds[0]),
            tokens=int(tokens[0]),
            accept_length=float(tokens[0] / rounds[0]),
            survival=(reached[0, 1:] / rounds[0]).tolist(),
            accept_length_interval=Estimate.of(tokens / rounds),
            survival_intervals=[Estimate.share(reached[:, d], rounds) for d in depths],
            given=[CountedShare.from_share(*pair) for pair in zip(given, reached[0], strict=False)],
        )

    @staticmethod
    def pooled(rounds: int, survival: Sequence[float]) -> "AcceptCurve":
        """From totals that don't tell prompts apart, so that its intervals take rounds as independent."""
        reached = np.rint(np.array([1, *survival]) * rounds).astype(int)
        return AcceptCurve.of([(-np.diff(reached, append=0)).tolist()])


def reach_counts(histograms: Sequence[Histogram], depth: int = 0) -> np.ndarray:
    """[prompts, 1 + depths]: item d counts the rounds that accepted at least d drafted tokens."""
    counts = np.zeros((len(histograms), max(depth + 1, *map(len, histograms))), int)
    for row, own in zip(counts, histograms, strict=True):
        row[: len(own)] = own
    return counts[:, ::-1].cumsum(1)[:, ::-1]


def accept_length_draws(histograms: Sequence[Histogram]) -> np.ndarray:
    """[1 + DRAWS]: the accept length of the prompts, and of each resample of them."""
    reached = Bootstrap(len(histograms)).totals(reach_counts(histograms))
    return reached.sum(1) / reached[:, 0]


def paired_gain(ours: Sequence[Histogram], theirs: Sequence[Histogram]) -> Estimate:
    """Our accept length over theirs, on the same prompts in the same order."""
    return Estimate.of(accept_length_draws(ours) / accept_length_draws(theirs))
