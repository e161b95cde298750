from dataclasses import replace

import numpy as np
import pytest
import torch

import ddtree
from ddtree import diagnose
from ddtree.analysis.diagnosis import judge, summarise, tally
from ddtree.analysis.diagnosis.simulation import SimulatedDrafter, false_alarms, outcomes, steps_found
from ddtree.analysis.diagnosis.verdict import judge_chain, judge_counters
from ddtree.analysis.replay import replay
from ddtree.analysis.stand_in import StandIn
from ddtree.analysis.statistics import Bootstrap, Estimate
from ddtree.builders import TreeSpec
from ddtree.recordings import DrafterFacts, Trace
from ddtree.recordings.splits import Markers
from ddtree.tree import Lattice
from tests.analysis.constructed import END_THINK, PROMPT, THINK, constructed
from tests.analysis.real_curves import BROKEN, WORKING

FACTS = DrafterFacts("constructed", 16, 16, 15, window=0)
MARKERS = Markers(reasoning=(THINK, END_THINK))


def count(trace, builder, window=0, markers=MARKERS):
    return tally(trace, builder, replay(trace, [builder])[0], window, markers)


def study(right, stated, budget=16, prompts=8, facts=FACTS, tree="ddtree", markers=MARKERS, **text):
    builder = TreeSpec(tree, budget, 4).builder(15)
    traces = [constructed(right, stated, seed, **text) for seed in range(prompts)]
    found = summarise([count(trace, builder, facts.window, markers) for trace in traces], facts.window)
    return found, judge(found, facts)


def fails_at(depth):
    return lambda position, d: np.where(d < depth, 0.9, 0.15)


@pytest.mark.parametrize(("chance", "budget"), [(0.5, 16), (0.7, 16), (0.7, 64), (0.8, 32), (0.9, 32)])
def test_constant_acceptance_is_no_cliff(chance, budget):
    found, verdict = study(lambda *_: chance, chance, budget, facts=replace(FACTS, window=100), thinking=90)
    assert verdict.name == "no cliff" and found.trend.fall is None
    for row in found.depths[:3]:
        assert row.first_choice.value == pytest.approx(chance, abs=0.08)
        assert row.recall["2"].value == pytest.approx(chance + 0.4 * (1 - chance), abs=0.05)
    # The guide is a fit to the whole curve, so it gives about the same tokens per round.
    guide = 1 + sum(row.constant for row in found.depths)
    assert guide == pytest.approx(found.accept_length.value, rel=0.08)
    assert [b.stated for b in found.calibration] == [pytest.approx(chance)]


@pytest.mark.parametrize(("depth", "stated"), [(7, 0.9), (7, 0.6), (4, 0.9)])
def test_a_drafter_that_fails_is_blamed_at_that_depth(depth, stated):
    _, verdict = study(fails_at(depth), stated)
    assert (verdict.name, verdict.depth) == ("drafter cliff", depth)
    assert "block_size" not in verdict.next_step


def test_an_underconfident_drafter_makes_a_budget_cliff():
    found, verdict = study(lambda *_: 0.9, 0.6)
    deepest = max(row.depth for row in found.depths if row.accepted)
    assert (verdict.name, verdict.depth) == ("budget cliff", deepest + 1)
    assert "under-confident" in verdict.evidence[2] and "tree=chain" in verdict.next_step
    chain, same_drafter = study(lambda *_: 0.9, 0.6, tree="chain")
    assert chain.accept_length == found.ceilings["1"]
    assert chain.accept_length.low > found.accept_length.high
    assert same_drafter.name == "no cliff"


def test_a_budget_cliff_is_where_the_chain_is_cut_and_not_where_side_branches_end():
    found, verdict = study(lambda *_: 0.8, 0.7, budget=12, prompts=24)
    deepest = max(row.depth for row in found.depths if row.accepted)
    assert (verdict.name, verdict.depth) == ("budget cliff", deepest + 1)


def test_the_shallower_of_two_cliffs_is_the_verdict():
    _, verdict = study(fails_at(9), 0.9, budget=3, tree="chain")
    assert (verdict.name, verdict.depth) == ("budget cliff", 4)
    assert any(line.startswith("Also: At depth 9") for line in verdict.evidence)


@pytest.mark.parametrize(
    ("right", "changes", "thinking", "advice"),
    [
        (lambda p, d: np.where(p < 100, 0.85, 0.3), {"window": 100}, 0, "sliding_window"),
        (lambda p, d: np.where(p < PROMPT + 90, 0.4, 0.85), {}, 90, "enable_thinking=false"),
        (fails_at(8), {"trained_block_size": 8}, 0, "block_size=8"),
        (lambda *_: 0.01, {}, 0, "trained for this target"),
    ],
)
def test_misconfigurations_are_named(right, changes, thinking, advice):
    _, verdict = study(right, 0.85, facts=replace(FACTS, **changes), thinking=thinking)
    assert verdict.name == "suspected misconfiguration"
    assert advice in verdict.next_step


def test_a_language_model_has_no_trained_block_to_exceed():
    _, verdict = study(fails_at(8), 0.85, facts=replace(FACTS, trained_block_size=5, reads_target=False))
    assert (verdict.name, verdict.depth) == ("drafter cliff", 8)


def test_a_longer_block_is_advised_only_where_the_drafter_can_run_one():
    found, verdict = study(lambda *_: 0.97, 0.97)
    assert "trained on longer blocks" in verdict.next_step
    assert "up to the 32" in judge(found, replace(FACTS, trained_block_size=32)).next_step
    assert "larger drafter.block_size would" in judge(found, replace(FACTS, reads_target=False)).next_step


def test_splits_share_out_the_rounds():
    facts = replace(FACTS, window=100)
    found, _ = study(lambda p, d: np.where(p < PROMPT + 90, 0.4, 0.85), 0.8, facts=facts, thinking=90)
    assert list(found.splits["context"]) == ["0 to 49", "50 to 99", "100 to 199", "200 or more"]
    assert [part.prompts for part in found.splits["data set"].values()] == [4, 4]
    for parts in found.splits.values():
        assert sum(part.rounds for part in parts.values()) == found.rounds
    shares = {name: part.first_choice.value for name, part in found.splits["phase"].items()}
    assert shares == pytest.approx({"reasoning": 0.4, "answer": 0.85}, abs=0.04)


@pytest.mark.parametrize("size", [{"prompts": 2, "length": 600}, {"length": 20}])
def test_too_few_rounds_get_no_verdict(size):
    assert study(fails_at(7), 0.9, **size)[1].name == "too few rounds"


def test_a_drafter_that_offers_nothing_is_suspected():
    trace = constructed(lambda *_: 0.9, 0.9, 0, length=40)
    trace = replace(trace, lattice=replace(trace.lattice, logq=trace.lattice.logq - torch.inf))
    assert diagnose([trace] * 4, "ddtree", 8, 4).verdict.name == "suspected misconfiguration"


def test_each_cause_of_a_stop_is_counted_along_the_states_of_the_true_path():
    """Two depths of two states; a token's rank picks the next state, and state 1 holds the wrong tokens."""
    text = torch.arange(10, 20)
    tokens = torch.zeros(9, 2, 2, 2, dtype=torch.int64)
    tokens[..., 1] = 1
    for anchor, depth, state, rank in [(0, 0, 0, 0), (0, 1, 0, 0), (3, 0, 0, 1), (3, 1, 1, 1), (5, 0, 0, 1)]:
        tokens[anchor, depth, state, rank] = text[anchor + 1 + depth]
    tokens[5, 1, 0, 0], tokens[7, 0, 0, 0] = text[7], text[8]  # the first is in a state that isn't reached
    lattice = Lattice(
        tokens, torch.tensor([0.6, 0.3]).log().expand(9, 2, 2, 2), torch.arange(2).expand(9, 2, 2, 2)
    )
    counts = count(Trace("", text, 1, 0, 0.0, lattice), TreeSpec("ddtree", 3, 2).builder(2))
    # Rounds at anchors 0 (whole block), 3 (a second choice twice), 5 (then a miss) and 7 (to the end).
    assert counts.stops == [[0, 1, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert (counts.rounds, counts.accepted) == (4, [4, 1])
    assert counts.ceiling_rounds.pop(0) == 4


def test_intervals_come_from_prompts_and_not_from_rounds():
    totals = Bootstrap(4).totals
    tries = totals(np.array([1000] * 4))
    alike, unlike = (Estimate.share(totals(np.array(hits)), tries) for hits in ([500] * 4, [0, 1000] * 2))
    assert (alike.low, alike.high) == pytest.approx((0.4845, 0.5155))  # as sure as 4,000 coins, and no surer
    assert unlike == Estimate(0.5, 0.0, 1.0)


def test_two_rounds_give_a_wide_interval_or_none():
    totals = Bootstrap(2).totals
    tries = totals(np.array([1, 1]))
    assert f"{Estimate.share(tries, tries):.0%}" == "100% (34% to 100%)"
    assert str(Estimate.of(tries / tries)) == "1.00"


def test_a_drop_from_85_to_55_is_a_cliff_with_its_cost():
    _, verdict = study(lambda _, depth: np.where(depth < 7, 0.85, 0.55), 0.85, tree="chain", length=500)
    assert verdict.headline == "drafter cliff at depth 7"
    lost = 0.85**6 * sum(0.85**d - 0.55**d for d in range(1, 10))
    assert verdict.tokens_lost.low < lost < verdict.tokens_lost.high < 1.5 * lost
    assert f"{verdict.tokens_lost.value:.2f}" in verdict.evidence[0]


def test_a_drafter_that_is_rarely_right_is_weak():
    _, verdict = study(lambda *_: 0.07, 0.07)
    assert verdict.name == "weak drafter" and "another model or fine-tune" in verdict.next_step


def test_a_steady_decline_is_not_taken_for_a_cliff():
    _, verdict = study(lambda _, depth: 0.93 - 0.03 * depth, 0.8, tree="chain", length=500)
    assert (verdict.name, verdict.depth) == ("drafter decline", None)
    assert verdict.tokens_lost.value == pytest.approx(7.9 - 4.9, abs=0.8)


def test_no_cliff_is_said_only_of_depths_that_the_data_reaches():
    _, verdict = study(lambda _, depth: np.where(depth < 10, 0.5, 0.0), 0.5, tree="chain")
    assert verdict.name == "no cliff" and 2 <= verdict.judged_depth <= 6
    assert verdict.headline == f"no cliff down to depth {verdict.judged_depth}"
    assert f"down to depth {verdict.judged_depth} of 15" in verdict.evidence[-1]


def test_a_significant_fall_that_costs_next_to_nothing_is_only_mentioned():
    found, _ = study(lambda _, depth: np.where(depth < 7, 0.85, 0.55), 0.85, tree="chain", length=500)
    cheap = replace(found.trend, fall=replace(found.trend.fall, share_lost=0.0001))
    verdict = judge(replace(found, trend=cheap), FACTS)
    assert verdict.name == "no cliff" and "too cheap to matter" in verdict.evidence[1]


def test_tool_calls_are_split_from_prose():
    markers = Markers(tool_call=(THINK, END_THINK))
    found, _ = study(lambda p, d: np.where(p < PROMPT + 90, 0.9, 0.5), 0.7, markers=markers, thinking=90)
    shares = {name: part.first_choice.value for name, part in found.splits["content"].items()}
    assert shares == pytest.approx({"tool call": 0.9, "prose": 0.5}, abs=0.04)


@pytest.mark.parametrize(("rate", "spread"), [(0.7, 0.0), (0.85, 0.1)])
def test_simulated_steps_are_found_and_constant_drafters_are_left_alone(rate, spread):
    rng = np.random.default_rng(1)
    assert np.mean(steps_found(rate, spread, 0.15, 4, rng)) >= 0.9
    assert false_alarms(rate, spread, 40, rng) <= 0.05
    assert outcomes(SimulatedDrafter(rate, spread, decline=0.04), 5, rng)["drafter decline", None] >= 4


def counted(survival, rounds):
    return judge_counters(rounds, [round(share * rounds) for share in survival], is_tree=False)


@pytest.mark.parametrize("rounds", [1000, 1_000_000])
def test_real_drafters_have_no_cliff_and_the_broken_one_is_called_broken(rounds):
    assert {name: counted(curve, rounds).name for name, curve in WORKING.items()} == dict.fromkeys(
        WORKING, "no cliff"
    )
    broken = counted(BROKEN, rounds)
    assert broken.name == "suspected misconfiguration" and "is broken" in broken.evidence[1]


@pytest.mark.parametrize("depth", [2, 3, 4, 7])
@pytest.mark.parametrize("rounds", [5000, 1_000_000])
def test_a_real_cliff_is_found_after_the_usual_first_step(depth, rounds):
    rates = np.array([0.91] + [0.82] * 14) - 0.15 * (np.arange(1, 16) >= depth)
    assert counted(rates.cumprod(), rounds).headline == f"drafter cliff at depth {depth}"


def test_a_chains_rounds_show_its_cliff_and_the_end_of_short_texts_is_none():
    traces = [constructed(fails_at(7), 0.9, seed) for seed in range(8)]
    assert (
        judge_chain(ddtree.replay(traces, "chain").accept_lengths, 15).headline == "drafter cliff at depth 7"
    )
    short = [constructed(lambda *_: 0.9, 0.9, seed, length=7) for seed in range(300)]
    assert judge_chain(ddtree.replay(short, "chain").accept_lengths, 15).name == "no cliff"


def test_two_judged_depths_are_too_little_data():
    verdict = counted(0.45 ** np.arange(1, 16), 150)
    assert (verdict.name, verdict.judged_depth) == ("too little data", 2)


def test_each_advised_tree_gains_what_is_said_and_none_is_advised_where_all_lose():
    rng = np.random.default_rng(0)
    drafter = StandIn.fitted(np.cumprod([0.85] * 5 + [0.3] * 10))
    traces = [drafter.trace(400, rng) for _ in range(8)]
    verdict = diagnose(traces, "chain").verdict
    assert verdict.headline == "drafter cliff at depth 6" and "block_size" not in verdict.next_step
    chain, tree = ddtree.replay(traces, "chain"), ddtree.replay(traces, "ddtree", 63, 32)
    advice = (
        f"tree.budget=63 takes the accept length from {chain.accept_length:.2f} to {tree.accept_length:.2f}"
    )
    assert (
        verdict.next_step.startswith(f"With 1 at once, tree=ddtree {advice}") and "H200" in verdict.next_step
    )
    assert verdict.next_step.count("tree.budget=63") == 1  # Under load it loses.
    assert "64 at once" not in verdict.next_step  # There a tree of 15 beats this chain, and not a short one.
    assert "tree=" not in diagnose(traces, "ddtree", 63, 32).verdict.next_step
