"""What a verdict says, and the verdicts that rest on the drafter's first choices alone.

A server's counters give no more than those, so they are judged here too. docs/cliff.md explains the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..statistics import Estimate
from .trend import VISIBLE_STEP, Fall, Trend

TOO_FEW = "too few rounds"
TOO_LITTLE = "too little data"
MISCONFIGURED = "suspected misconfiguration"
WEAK = "weak drafter"
DRAFTER_CLIFF = "drafter cliff"
BUDGET_CLIFF = "budget cliff"
DECLINE = "drafter decline"
NO_CLIFF = "no cliff"

MIN_ROUNDS = 100
MIN_PROMPTS = 4
MIN_JUDGED = 3  # "No cliff" is said only of this many depths, or of the whole block.
BROKEN = 0.05  # No working drafter's first token is right less often.
WEAK_BELOW = 0.25
SURELY_WEAK_BELOW = 0.35  # for the top of its interval
COSTLY = 0.03  # Any fall that takes this share of the tokens per round is reported.
NEGLIGIBLE = 0.0005  # So is a step, unless it takes less than this share.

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


def conclude(findings: Sequence[Verdict], trend: Trend, block: int) -> Verdict:
    """The first finding, with the others in its evidence, and how deep that holds of `block` positions."""
    first, *others = findings
    evidence = [*first.evidence, *(f"Also: {other.evidence[0]}" for other in others)]
    if trend.judged_depth < block:
        evidence.append(
            f"The data can judge the drafter down to depth {trend.judged_depth} of {block}. Too few drafts "
            f"get further to show a fall, or to rule out one of {100 * VISIBLE_STEP:.0f} points."
        )
    return replace(first, evidence=evidence, judged_depth=trend.judged_depth)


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
