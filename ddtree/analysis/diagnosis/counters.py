"""The verdict from nothing but how deep rounds got, as a server's counters or the main job give it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..acceptance import histogram, reach_counts
from ..statistics import DRAWS, Bootstrap, Estimate
from .trend import FirstChoices
from .verdict import MIN_ROUNDS, MISCONFIGURED, TOO_FEW, Verdict, conclude, costly_fall, no_fall, poor_start

NOT_JUDGED = "not judged"
SWEEP = "+experiment=sweep on the same pair tells the drafter from the budget, and says why rounds stop."
MORE_DATA = "Send more requests, or raise server.seconds."
MORE_PROMPTS = "Raise data.limit or sampling.max_tokens."
POOLED = "Counters don't tell requests apart, so the intervals are too narrow for a few requests."


def judge_counters(rounds: int, reached: Sequence[int], is_tree: bool) -> Verdict:
    """Item d - 1 of `reached` counts the rounds that accepted depth d, as far as all rounds drafted."""
    if rounds < MIN_ROUNDS:
        return _too_few(rounds, MORE_DATA)
    if not reached:
        evidence = "Many drafts were cut short, which would look like rejections."
        return Verdict(NOT_JUDGED, [evidence], SWEEP, judged_depth=0)
    if is_tree:
        evidence = (
            "The server drafts trees, or server.tree=false should say that it doesn't. A tree narrows with "
            "depth, so its acceptance falls even with a sound drafter. A ddtree server's /metrics page has "
            "what a verdict needs, and its log doesn't."
        )
        # A tree does at least as well as its first choice, so a poor start is the drafter's even so.
        verdict = poor_start(Estimate.binomial(reached[0], rounds)) or Verdict(NOT_JUDGED, [evidence], SWEEP)
        return replace(verdict, judged_depth=1)
    counts = _resampled(rounds, reached)
    verdict = _judge(FirstChoices(right=counts[:, 1:], tried=counts[:, :-1], clusters=rounds), MORE_DATA)
    return replace(verdict, evidence=[*verdict.evidence, POOLED])


def judge_chain(
    accept_lengths: Sequence[Sequence[int]], depth: int, conversations: Sequence[int] = ()
) -> Verdict:
    """From the tokens that each round of each prompt emitted, with a chain of `depth` drafted tokens."""
    if (rounds := sum(map(len, accept_lengths))) < MIN_ROUNDS:
        return _too_few(rounds, MORE_PROMPTS)
    reached = reach_counts(list(map(histogram, accept_lengths)), depth)
    # A text's last round stops because the text ends, which is no rejection.
    ends = np.array([lengths[-1] for lengths in accept_lengths])[:, None] == np.arange(1, depth + 1)
    bootstrap = Bootstrap(len(reached), conversations)
    right, tried = bootstrap.totals(reached[:, 1:]), bootstrap.totals(reached[:, :-1] - ends)
    return _judge(FirstChoices(right, tried, bootstrap.units), MORE_PROMPTS)


def _too_few(rounds: int, more_data: str) -> Verdict:
    evidence = f"There are {rounds} rounds, and a verdict needs {MIN_ROUNDS - rounds} more."
    return Verdict(TOO_FEW, [evidence], more_data, judged_depth=0)


def _judge(choices: FirstChoices, more_data: str) -> Verdict:
    trend = choices.trend()
    rates = (choices.right[0] / choices.tried[0].clip(1)).tolist()
    start = poor_start(Estimate.share(choices.right[:, 0], choices.tried[:, 0]))
    findings = [finding for finding in (start, costly_fall(trend.fall)) if finding]
    findings.sort(key=lambda finding: finding.name != MISCONFIGURED)
    return conclude(findings or [no_fall(rates, trend, more_data)], trend, len(rates))


def _resampled(rounds: int, reached: Sequence[int]) -> np.ndarray:
    """[1 + DRAWS, 1 + depths]: the rounds and how many reach each depth, then the same in resamples."""
    # A page can be read while the server counts, which leaves a depth ahead of the one before it.
    counts = np.minimum.accumulate([rounds, *reached])
    stopped = -np.diff(counts, append=0)
    drawn = np.random.default_rng(0).multinomial(rounds, stopped / rounds, DRAWS)
    return np.vstack([counts, drawn[:, ::-1].cumsum(1)[:, ::-1]])
