"""What verdict a server's counters allow. They count the rounds that got to each depth, and nothing else."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..statistics import DRAWS, Estimate
from .trend import FirstChoices
from .verdict import MIN_ROUNDS, MISCONFIGURED, TOO_FEW, Verdict, conclude, costly_fall, no_fall, poor_start

NOT_JUDGED = "not judged"
SWEEP = "+experiment=sweep on the same pair tells the drafter from the budget, and says why rounds stop."
MORE_DATA = "Send more requests, or raise server.seconds."
POOLED = "Counters don't tell requests apart, so the intervals are too narrow for a few requests."


def judge_counters(rounds: int, reached: Sequence[int], is_tree: bool) -> Verdict:
    """Item d - 1 of `reached` counts the rounds that accepted depth d, as far as all rounds drafted."""
    if rounds < MIN_ROUNDS:
        evidence = f"There are {rounds} rounds, and a verdict needs {MIN_ROUNDS - rounds} more."
        return Verdict(TOO_FEW, [evidence], MORE_DATA, judged_depth=0)
    if not reached:
        return Verdict(
            NOT_JUDGED,
            ["Many drafts were cut short, which would look like rejections."],
            SWEEP,
            judged_depth=0,
        )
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
    rates = (counts[0, 1:] / counts[0, :-1].clip(1)).tolist()
    findings = [finding for finding in (start, costly_fall(trend.fall)) if finding]
    findings.sort(key=lambda finding: finding.name != MISCONFIGURED)
    verdict = conclude(findings or [no_fall(rates, trend, MORE_DATA)], trend, len(reached))
    return replace(verdict, evidence=[*verdict.evidence, POOLED])


def _resampled(rounds: int, reached: Sequence[int]) -> np.ndarray:
    """[1 + DRAWS, 1 + depths]: the rounds and how many reach each depth, then the same in resamples."""
    # A page can be read while the server counts, which leaves a depth ahead of the one before it.
    counts = np.minimum.accumulate([rounds, *reached])
    stopped = -np.diff(counts, append=0)
    drawn = np.random.default_rng(0).multinomial(rounds, stopped / rounds, DRAWS)
    return np.vstack([counts, drawn[:, ::-1].cumsum(1)[:, ::-1]])
