"""From a diagnosis to its verdict. docs/cliff.md explains the rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from ddtree.recordings import DrafterFacts

from ..acceptance import AcceptCurve
from ..prices import CLEAR_GAIN, H200, Prices, Size
from ..statistics import Estimate
from .summary import Diagnosis, summarise
from .tally import Tally
from .trend import MIN_TRIED, Trend
from .verdict import (
    BUDGET_CLIFF,
    MIN_PROMPTS,
    MIN_ROUNDS,
    MISCONFIGURED,
    NO_CLIFF,
    TOO_FEW,
    Verdict,
    conclude,
    costly_fall,
    no_fall,
    poor_start,
)

COLLAPSE, SURE_COLLAPSE = 0.6, 0.8  # A collapse keeps less than the first, its interval less than the second.
MIN_BUDGET_LOSS = 0.1  # A budget's cliff matters if it costs this share of the tokens per round.
UNDER_CONFIDENT = 0.1  # between the stated probability and the share that is right
OFTEN = 0.2  # of rounds that accept the whole block
MORE_DATA = "Raise data.limit or sampling.max_tokens, or let a server record more."
CHECK_THE_WINDOW = (
    "Check sliding_window and layer_types in the drafter's config.json against its training. If they are "
    "right, it was not trained on contexts this long."
)
CHECK_THINKING = (
    "The drafter may have been trained with thinking off. Compare a run with "
    "data.chat_template_kwargs.enable_thinking=false, or use a drafter trained on reasoning."
)


@dataclass(frozen=True)
class Findings:
    """What is known of one tree on one recording."""

    verdict: Verdict
    diagnosis: Diagnosis = field(repr=False)
    acceptance: AcceptCurve = field(repr=False)
    is_estimate: bool = False

    @classmethod
    def of(
        cls,
        tallies: Sequence[Tally],
        facts: DrafterFacts,
        conversations: Sequence[int],
        prices: Prices = H200,
    ) -> "Findings":
        diagnosis = summarise(tallies, facts.window, conversations)
        curve = AcceptCurve.of([each.histogram for each in tallies], 0, conversations)
        return cls(judge(diagnosis, facts, prices), diagnosis, curve)


def judge(diagnosis: Diagnosis, facts: DrafterFacts, prices: Prices = H200) -> Verdict:
    """The verdict. Each change of tree that it advises was replayed, and is given with its price."""
    trend = diagnosis.trend
    assert trend is not None
    rows = diagnosis.drafted
    if diagnosis.rounds < MIN_ROUNDS or diagnosis.prompts < MIN_PROMPTS or rows[0].tried < MIN_TRIED:
        evidence = (
            f"There are {diagnosis.rounds} rounds from {diagnosis.prompts} prompts, and {rows[0].tried} had "
            f"a token to draft. A verdict needs {MIN_ROUNDS} rounds, {MIN_PROMPTS} prompts and {MIN_TRIED} "
            "drafts."
        )
        return Verdict(TOO_FEW, [evidence], MORE_DATA, judged_depth=0)
    findings = [
        poor_start(rows[0].first_choice),
        *_collapsed_parts(diagnosis, facts),
        _drafter_fall(trend, facts),
        _budget_cliff(diagnosis),
    ]
    verdict = conclude(findings, _nothing_found(diagnosis, trend, facts), trend, len(rows))
    if verdict.name == MISCONFIGURED:
        return verdict
    return replace(verdict, next_step=" ".join([*_priced_steps(diagnosis, prices), verdict.next_step]))


def _collapses(kept: Estimate, count: int) -> bool:
    """A share of 0 in every resample has no interval, and is a collapse."""
    return count >= MIN_TRIED and kept.value < COLLAPSE and not kept.high >= SURE_COLLAPSE


def _collapsed_parts(diagnosis: Diagnosis, facts: DrafterFacts) -> Iterator[Verdict]:
    if (past := diagnosis.past_window) and _collapses(past.kept, past.rounds):
        evidence = (
            f"Past the drafter's window of {facts.window} tokens its first choice is right "
            f"{past.here:.0%} of the time, against {past.elsewhere:.0%} within it."
        )
        yield Verdict(MISCONFIGURED, [evidence], CHECK_THE_WINDOW)
    if (inside := diagnosis.in_reasoning) and _collapses(inside.kept, inside.rounds):
        evidence = (
            f"In reasoning the drafter's first choice is right {inside.here:.0%} of the time, "
            f"against {inside.elsewhere:.0%} in answers."
        )
        yield Verdict(MISCONFIGURED, [evidence], CHECK_THINKING)


def _drafter_fall(trend: Trend, facts: DrafterFacts) -> Verdict | None:
    verdict = costly_fall(trend.fall)
    if verdict is None:
        return None
    verdict.evidence.append("That is measured on the drafts alone, with no tree, so no budget changes it.")
    trained = facts.trained_block_size
    # Only drafters that read the target are trained on blocks.
    if verdict.depth and facts.reads_target and verdict.depth > facts.at(trained).depth:
        verdict.evidence.append(f"It runs at block size {facts.block_size}, but was trained at {trained}.")
        step = f"Compare a run with drafter.block_size={trained}."
        return replace(verdict, name=MISCONFIGURED, next_step=step)
    return verdict


def _budget_cliff(diagnosis: Diagnosis) -> Verdict | None:
    """The tree falls where the drafter still offers the right token as its top candidate."""
    rows = diagnosis.drafted
    cuts = [
        row
        for row in rows
        if _collapses(row.fall, row.tried)
        and row.offered.low > row.given.high
        and row.lost.value >= MIN_BUDGET_LOSS
    ]
    if not cuts:
        return None
    # `lost` covers a depth and all deeper ones. The cliff is the depth that loses most by itself.
    lost_deeper = [row.lost.value for row in rows[1:]] + [0.0]
    row = max(cuts, key=lambda row: row.lost.value - lost_deeper[row.depth - 1])
    accept_length = diagnosis.accept_length.value
    chain_length = diagnosis.ceilings["1"].value
    tokens_lost = row.lost.times(accept_length)
    evidence = [
        f"At depth {row.depth} the tree accepts in {row.given:.0%} of {row.tried} rounds, though the top "
        f"candidate is right in {row.offered:.0%} of them: the budget ran out. That costs {tokens_lost:.2f} "
        "tokens a round.",
        f"Accept length is {accept_length:.2f}; a chain through the whole block has {chain_length:.2f}.",
    ]
    stated = rows[0].stated.value
    right = rows[0].first_choice.value
    if stated < right - UNDER_CONFIDENT:
        evidence.append(
            f"The drafter is under-confident, which keeps a best-first tree shallow: at depth 1 it states "
            f"{stated:.0%} and is right {right:.0%} of the time."
        )
    return Verdict(
        BUDGET_CLIFF, evidence, "The drafter needs no repair there.", row.depth, tokens_lost=tokens_lost
    )


def _nothing_found(diagnosis: Diagnosis, trend: Trend, facts: DrafterFacts) -> Verdict:
    rows = diagnosis.drafted
    verdict = no_fall([row.first_choice.value for row in rows], trend, MORE_DATA)
    if verdict.name != NO_CLIFF:
        return verdict
    evidence, step = list(verdict.evidence), verdict.next_step
    if thin := next((row for row in rows if _collapses(row.fall, row.tried)), None):
        evidence.append(
            f"The tree thins out at depth {thin.depth}. Keeping the chain of first choices from there on "
            f"would add {thin.lost:.0%} to each round."
        )
    whole_blocks = sum(diagnosis.stops["end of block"]) / diagnosis.rounds
    if whole_blocks >= OFTEN:
        evidence.append(f"{whole_blocks:.0%} of rounds accept the whole block.")
        # Another block size is another pass of the drafter, which only a sweep can price.
        if not facts.reads_target:
            step = "Sweep whether a larger drafter.block_size would pay."
        elif facts.block_size < facts.trained_block_size:
            step = f"Sweep larger block sizes, up to the {facts.trained_block_size} it was trained at."
        else:
            step = "Going deeper takes a drafter trained on longer blocks."
    if trend.judged_depth < len(rows):
        step += " To judge deeper, raise data.limit or sampling.max_tokens."
    return replace(verdict, evidence=evidence, next_step=step)


def _priced_steps(diagnosis: Diagnosis, prices: Prices) -> list[str]:
    """For each load, the fastest of the usual sizes that surely accept more and are surely faster."""
    if diagnosis.priced_as is None or not diagnosis.gains:
        return []
    tree, nodes = diagnosis.priced_as
    length = diagnosis.accept_length.value
    lengths = {size: length * np.array([gain.value, gain.low, gain.high]) for size, gain in diagnosis.gains}
    longer = {size: each for size, each in lengths.items() if each[1] > length}
    best: dict[int, Size] = {}
    gains: dict[int, np.ndarray] = {}
    for requests in prices.loads:
        now = length / prices.steps(tree).at(nodes, requests)
        # Under load a step can beat the present one and still lose to a short chain, or to no speculation.
        least = max(CLEAR_GAIN * now, prices.fastest(lengths, "chain", requests)[1][0])
        speeds = prices.speeds(longer, requests)
        if paying := [size for size, speed in speeds.items() if speed[0] >= least and speed[1] > now]:
            best[requests] = max(paying, key=lambda size: speeds[size][0])
            gains[requests] = speeds[best[requests]] / now

    steps = []
    for size, group in groupby(prices.loads, best.get):
        if size is None:
            continue
        loads = list(group)
        slowest = min((gains[requests] for requests in loads), key=lambda gain: gain[0])
        at = " to ".join(map(str, sorted({loads[0], loads[-1]})))
        steps.append(
            f"With {at} at once, tree={size[0]} tree.budget={size[1]} takes the accept length from "
            f"{length:.2f} to {lengths[size][0]:.2f}, and is {Estimate(*slowest)} times as fast."
        )
    steps = steps or ["No chain or ddtree of a usual size both accepts more and pays for its steps."]
    return [*steps, f"That is by replay, priced with {prices.source}."]
