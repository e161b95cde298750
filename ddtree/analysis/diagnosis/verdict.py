"""What a verdict says, and the verdicts that rest on the drafter's first choices alone.

A server's counters and the main job's chain give no more than those. docs/cliff.md explains the rules.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..acceptance import histogram, reach_counts
from ..statistics import DRAWS, Bootstrap, Estimate
from .trend import VISIBLE_STEP, Fall, FirstChoices, Trend

TOO_FEW = "too few rounds"
TOO_LITTLE = "too little data"
MISCONFIGURED = "suspected misconfiguration"
WEAK = "weak drafter"
DRAFTER_CLIFF = "drafter cliff"
BUDGET_CLIFF = "budget cliff"
DECLINE = "drafter decline"
NO_CLIFF = "no cliff"
NOT_JUDGED = "not judged"

MIN_ROUNDS = 100
MIN_PROMPTS = 4
MIN_JUDGED = 3  # "No cliff" is said only of this many depths, or of the whole block.
BROKEN = 0.05  # No working drafter's first token is right less often.
WEAK_BELOW = 0.25
SURELY_WEAK_BELOW = 0.35  # for the top of its interval
COSTLY = 0.03  # Any fall that takes this share of the tokens per round is reported.
NEGLIGIBLE = 0.0005  # So is a step, unless it takes less than this share.

SWEEP = "+experiment=sweep on the same pair tells the drafter from the budget, and says why rounds stop."
MORE_REQUESTS = "Send more requests, or raise server.seconds."
MORE_PROMPTS = "Raise data.limit or sampling.max_tokens."
POOLED = "Counters don't tell requests apart, so the intervals are too narrow for a few requests."
CHECK_THE_PAIR = (
    "Check that the drafter was trained for this target, that its taps, mask token and alignment are those "
    "of its training, and that it doesn't overflow (try float32)."
)
LIKELY_CAUSES = (
    "Likely causes: the drafter was trained for another model or fine-tune; its taps, mask token or "
    "alignment are not those of its training; it was trained on another kind of text, chat template or "
    "thinking mode; or the temperature is high. Compare the splits, try greedy decoding, and then train it "
    "on text like this."
)


@dataclass(frozen=True)
class Verdict:
    name: str
    evidence: list[str]
    next_step: str
    depth: int | None = None  # of a cliff
    judged_depth: int | None = None  # Nothing is claimed of deeper positions.
    tokens_lost: Estimate | None = None  # by each round, to a cliff or a decline

    @property
    def headline(self) -> str:
        if self.depth:
            return f"{self.name} at depth {self.depth}"
        if self.name == NO_CLIFF and self.judged_depth:
            return f"{self.name} down to depth {self.judged_depth}"
        return self.name

    @property
    def trusts_the_curve(self) -> bool:
        """Whether the rounds are those of a working drafter's chain, and enough to forecast from."""
        return self.name not in (TOO_FEW, NOT_JUDGED, MISCONFIGURED)


def conclude(findings: Iterable[Verdict | None], otherwise: Verdict, trend: Trend, block: int) -> Verdict:
    """The gravest finding, with the others in its evidence, and how deep that holds of `block` positions."""
    first, *others = sorted(filter(None, findings), key=_precedence) or [otherwise]
    evidence = [*first.evidence, *(f"Also: {other.evidence[0]}" for other in others)]
    if trend.judged_depth < block:
        evidence.append(
            f"The data can judge the drafter down to depth {trend.judged_depth} of {block}. Too few drafts "
            f"get further to show a fall, or to rule out one of {100 * VISIBLE_STEP:.0f} points."
        )
    return replace(first, evidence=evidence, judged_depth=trend.judged_depth)


def _precedence(finding: Verdict) -> tuple[int, int]:
    """A misconfiguration first, then a weak drafter, the shallower cliff and a decline."""
    if finding.name in (MISCONFIGURED, WEAK):
        return (finding.name == WEAK), 0
    return (2, finding.depth) if finding.depth else (3, 0)


def poor_start(first: Estimate) -> Verdict | None:
    """From how often the first choice is right at depth 1."""
    evidence = [f"Even at depth 1, the drafter's first choice is right in only {first:.0%} of drafts."]
    if first.high < BROKEN:
        return Verdict(MISCONFIGURED, [*evidence, "The drafter is broken."], CHECK_THE_PAIR)
    if first.value < WEAK_BELOW and first.high < SURELY_WEAK_BELOW:
        evidence.append(
            f"At that rate a chain of any length emits {1 / (1 - first.value):.2f} tokens a round."
        )
        return Verdict(WEAK, evidence, LIKELY_CAUSES)
    return None


def costly_fall(fall: Fall | None) -> Verdict | None:
    """The verdict on a fall of the first choice, unless it is too cheap to matter."""
    if fall is None or fall.share_lost < (NEGLIGIBLE if fall.depth else COSTLY):
        return None
    evidence = [describe_fall(fall)]
    if fall.depth == 2 and fall.after.high < BROKEN:
        evidence.append("The drafter is broken: it drafts nothing of use past its first position.")
        return Verdict(MISCONFIGURED, evidence, CHECK_THE_PAIR, fall.depth, tokens_lost=fall.tokens_lost)
    step = (
        f"Mending the fall would add up to {fall.share_lost / (1 - fall.share_lost):.1%} to a chain at any "
        "load, and takes training on text like this, or a drafter that reads each token's parent."
    )
    return Verdict(
        DRAFTER_CLIFF if fall.depth else DECLINE, evidence, step, fall.depth, None, fall.tokens_lost
    )


def describe_fall(fall: Fall) -> str:
    if fall.depth is None:
        shape = f"The drafter's first choice declines steadily, from {fall.before:.0%} right at depth 1"
        shape += f" to {fall.after:.0%} at the last depths that can be judged."
    else:
        shape = f"At depth {fall.depth} the drafter's first choice falls from {fall.before:.0%} right"
        shape += f" to {fall.after:.0%}, given that the ones before were right."
    return (
        f"{shape} That costs a chain {fall.tokens_lost:.2f} tokens a round, "
        f"{fall.share_lost:.1%} of what it would emit if the rate held."
    )


def no_fall(rates: Sequence[float], trend: Trend, more_data: str) -> Verdict:
    """The verdict where nothing was found. `rates` are the first choice's, at each depth of the block."""
    if trend.judged_depth < min(MIN_JUDGED, len(rates)):
        return Verdict(
            TOO_LITTLE, [f"The first choice is right {rates[0]:.0%} of the time at depth 1."], more_data
        )
    judged = rates[: trend.judged_depth]
    span = " to ".join(dict.fromkeys([f"{min(judged):.0%}", f"{max(judged):.0%}"]))
    evidence = [
        f"Down to depth {trend.judged_depth}, the drafter's first choice is right {span} of the time, given "
        "the ones before. The curve falls because that compounds."
    ]
    if len(judged) > 1 and judged[0] > judged[1] + 0.02:
        evidence.append("It steps down a little after depth 1, as working drafters do.")
    if trend.fall:
        evidence.append(f"There is a fall that is too cheap to matter. {describe_fall(trend.fall)}")
    return Verdict(NO_CLIFF, evidence, "The drafter needs no repair.")


def judge_counters(rounds: int, reached: Sequence[int], is_tree: bool) -> Verdict:
    """Item d - 1 of `reached` counts the rounds that accepted depth d, as far as all rounds drafted."""
    if rounds < MIN_ROUNDS:
        return _too_few(rounds, MORE_REQUESTS)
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
    verdict = _judge(FirstChoices(right=counts[:, 1:], tried=counts[:, :-1], clusters=rounds), MORE_REQUESTS)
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
    return conclude([start, costly_fall(trend.fall)], no_fall(rates, trend, more_data), trend, len(rates))


def _resampled(rounds: int, reached: Sequence[int]) -> np.ndarray:
    """[1 + DRAWS, 1 + depths]: the rounds and how many reach each depth, then the same in resamples."""
    # A page can be read while the server counts, which leaves a depth ahead of the one before it.
    counts = np.minimum.accumulate([rounds, *reached])
    stopped = -np.diff(counts, append=0)
    drawn = np.random.default_rng(0).multinomial(rounds, stopped / rounds, DRAWS)
    return np.vstack([counts, drawn[:, ::-1].cumsum(1)[:, ::-1]])
