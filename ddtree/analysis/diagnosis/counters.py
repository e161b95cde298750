"""What verdict a server's counters allow. They count the rounds that got to each depth, and nothing else."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..statistics import DRAWS, Estimate
from .trend import FirstChoices, Trend
from .verdict import MIN_ROUNDS, NO_CLIFF, TOO_FEW, Verdict, conclude, costly_fall, level_evidence, poor_start

NOT_JUDGED = "not judged"
SWEEP = "+experiment=sweep on the same pair tells the drafter from the budget, and says why rounds stop."
AS_A_CHAIN = (
    "This takes the server to draft chains; if it drafts trees, set server.tree=true. Counters don't tell "
    "requests apart, so the intervals take rounds as independent, and are too narrow for a few requests."
)


def judge_counters(rounds: int, reached: Sequence[int], is_tree: bool) -> Verdict:
    """Item d - 1 of `reached` counts the rounds that accepted depth d, as far as all rounds drafted."""
    if rounds < MIN_ROUNDS:
        evidence = f"There are {rounds} rounds, and a verdict needs {MIN_ROUNDS}."
        return Verdict(TOO_FEW, [evidence], "Send more requests, or raise server.seconds.", judged_depth=0)
    if not reached:
        return Verdict(NOT_JUDGED, ["Many rounds had no draft at all."], SWEEP, judged_depth=0)
    # A tree does at least as well as its first choice, so a poor start is the drafter's in both cases.
    start = poor_start(Estimate.binomial(reached[0], rounds))
    if is_tree:
        evidence = (
            "The server drafts trees, or server.tree=false should say that it doesn't. A tree narrows with "
            "depth, so its acceptance falls even with a sound drafter."
        )
        return (
            replace(start, judged_depth=1)
            if start
            else Verdict(NOT_JUDGED, [evidence], SWEEP, judged_depth=1)
        )

    counts = _resampled(rounds, reached)
    trend = FirstChoices(right=counts[:, 1:], tried=counts[:, :-1], clusters=rounds).trend()
    depth = trend.fall and trend.fall.depth
    fall = costly_fall(trend.fall, f"Set num_speculative_tokens to {depth - 1}." if depth else "")
    findings = [finding for finding in (start, fall) if finding]
    verdict = conclude(findings or [_nothing_found(counts[0], trend)], trend, len(reached))
    return replace(verdict, evidence=[*verdict.evidence, AS_A_CHAIN])


def _resampled(rounds: int, reached: Sequence[int]) -> np.ndarray:
    """[1 + DRAWS, 1 + depths]: the rounds and how many reach each depth, then the same in resamples."""
    # A page can be read while the server counts, which leaves a depth ahead of the one before it.
    counts = np.minimum.accumulate([rounds, *reached])
    stopped = -np.diff(counts, append=0)
    drawn = np.random.default_rng(0).multinomial(rounds, stopped / rounds, DRAWS)
    return np.vstack([counts, drawn[:, ::-1].cumsum(1)[:, ::-1]])


def _nothing_found(counts: np.ndarray, trend: Trend) -> Verdict:
    if trend.judged_depth < min(2, len(counts) - 1):
        return Verdict(TOO_FEW, ["The rounds are too few to compare two depths."], "Send more requests.")
    rates = counts[1:] / np.maximum(counts[:-1], 1)
    return Verdict(NO_CLIFF, level_evidence(rates.tolist(), trend), "Choose num_speculative_tokens by speed.")
