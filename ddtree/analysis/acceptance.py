"""How many tokens rounds emit, and how deep they get. All of it comes from histograms of rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from .statistics import Bootstrap, Conversations, CountedShare, Estimate, Number

Histogram = Sequence[int]  # Item n - 1 counts the rounds of one prompt that emitted n tokens.
Histograms = Sequence[Histogram] | np.ndarray  # one for each prompt
ALL = "all"  # in place of a data set's name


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
    given: list[CountedShare]  # of the rounds that accepted the depth before, the share that accept this one
    # [prompts, 1 + depths], for paired gains. It is never stored.
    histograms: Annotated[Any, Field(exclude=True)] = field(default=None, repr=False, compare=False)

    @staticmethod
    def of(histograms: Histograms, depth: int = 0, conversations: Conversations = ()) -> "AcceptCurve":
        """Down to `depth`, or as deep as any round got."""
        reached = Bootstrap(len(histograms), conversations).totals(reach_counts(histograms, depth))
        rounds = reached[:, 0]
        tokens = reached.sum(1)
        depths = range(1, reached.shape[1])
        return AcceptCurve(
            rounds=int(rounds[0]),
            tokens=int(tokens[0]),
            accept_length=float(tokens[0] / rounds[0]),
            survival=(reached[0, 1:] / rounds[0]).tolist(),
            accept_length_interval=Estimate.of(tokens / rounds),
            survival_intervals=[Estimate.share(reached[:, d], rounds) for d in depths],
            given=given_shares(reached),
            histograms=stacked(histograms, depth),
        )

    @staticmethod
    def pooled(rounds: int, survival: Sequence[float]) -> "AcceptCurve":
        """From totals that don't tell prompts apart, so that its intervals take rounds as independent."""
        reached = np.rint(np.array([1, *survival]) * rounds).astype(int)
        return AcceptCurve.of(-np.diff([reached], append=0))


def given_shares(reached: np.ndarray) -> list[CountedShare]:
    """Acceptance at each depth given the one before, from the totals [1 + DRAWS, 1 + depths]."""
    return [
        CountedShare.from_share(Estimate.share(here, before), before[0])
        for before, here in zip(reached.T, reached.T[1:], strict=False)
    ]


def stacked(histograms: Histograms, depth: int = 0) -> np.ndarray:
    """[prompts, 1 + depths], down to at least `depth`."""
    counts = np.zeros((len(histograms), max(depth + 1, *map(len, histograms))), int)
    for row, of_prompt in zip(counts, histograms, strict=True):
        row[: len(of_prompt)] = of_prompt
    return counts


def reach_counts(histograms: Histograms, depth: int = 0) -> np.ndarray:
    """[prompts, 1 + depths]: item d counts the rounds that accepted at least d drafted tokens."""
    return stacked(histograms, depth)[:, ::-1].cumsum(1)[:, ::-1]


def accept_length_draws(histograms: Histograms, conversations: Conversations = ()) -> np.ndarray:
    """[1 + DRAWS]: the accept length of the prompts, and of each resample of them."""
    reached = reach_counts(histograms)
    totals = Bootstrap(len(reached), conversations).totals
    return totals(reached.sum(1)) / totals(reached[:, 0])


def paired_gain(ours: Histograms, theirs: Histograms, conversations: Conversations = ()) -> Estimate:
    """Our accept length over theirs, on the same prompts in the same order."""
    return Estimate.of(accept_length_draws(ours, conversations) / accept_length_draws(theirs, conversations))


@dataclass(frozen=True)
class Score:
    """One tree on one data set: a row of `ddtree.compare`, and of a result's `table`."""

    tree: str
    budget: int
    source: str
    accept_length: float
    gain: float  # over `baseline`, paired by prompt
    accept_length_low: Number
    accept_length_high: Number
    gain_low: Number
    gain_high: Number
    baseline: str
    prompts: int
    rounds: int


def scores(
    trees: Sequence[tuple[str, int, Histograms]], sources: Sequence[str], conversations: Conversations = ()
) -> list[Score]:
    """Of trees, each with its name and budget, over the first. `sources` has each prompt's data set."""
    names = np.array([f"{ALL} (data set)" if source == ALL else source for source in sources], object)
    parts = {name: names == name for name in dict.fromkeys(names)}
    if len(parts) > 1:
        parts[ALL] = np.ones(len(names), bool)
    rows = []
    for tree, budget, histograms in trees:
        baseline, _, theirs = trees[0]
        for source, chosen in parts.items():
            ours = stacked(histograms)[chosen]
            units = np.compress(chosen, conversations) if len(conversations) else ()
            draws = accept_length_draws(ours, units)
            length = Estimate.of(draws)
            gain = paired_gain(ours, stacked(theirs)[chosen], units)
            ends = length.low, length.high, gain.low, gain.high
            counts = len(ours), int(ours.sum())
            rows.append(Score(tree, budget, source, float(draws[0]), gain.value, *ends, baseline, *counts))
    return rows
