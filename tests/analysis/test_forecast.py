"""The stand-in drafter against a real one's statistics, and the forecast against gains that were measured."""

import json
from pathlib import Path

import numpy as np
import pytest

from ddtree.analysis.diagnosis.tally import true_ranks
from ddtree.analysis.forecast import accept_gains, forecast, sharing_gains
from ddtree.analysis.prices import H200, Cost, Prices
from ddtree.analysis.replay import build_at, build_everywhere
from ddtree.analysis.stand_in import StandIn
from ddtree.analysis.statistics import Estimate
from ddtree.builders import TreeSpec
from ddtree.recordings import Rounds, Trace
from tests.analysis.real_curves import WORKING

GSM8K = np.array(WORKING["4B, GSM8K"])


def test_the_stand_in_has_its_curve_and_a_real_drafters_statistics():
    """The figures are of z-lab's drafter for Qwen3-4B, from github.com/tranphuc15122004/Guided-DFlash."""
    rank, stated = true_ranks(StandIn.fitted(GSM8K).trace(16000, np.random.default_rng(5)))
    matched = (rank == 0).cumprod(1).sum(1)
    starts = Rounds.walk(matched.tolist().__getitem__, len(matched)).anchors
    rank, stated, matched = rank[starts], stated[starts], matched[starts]
    assert (matched[:, None] > np.arange(15)).mean(0) == pytest.approx(GSM8K, abs=0.03)
    assert np.corrcoef(matched[1:], matched[:-1])[0, 1] == pytest.approx(0.3, abs=0.12)
    assert (stated >= 0.9).mean() == pytest.approx(1 / 3, abs=0.05)
    rejected = rank[matched < 15, matched[matched < 15]] + 1
    assert [(rejected <= k).mean() for k in (5, 10)] == pytest.approx([0.83, 0.92], abs=0.04)
    known = np.pad(
        rank[:, :-1] < 32, ((0, 0), (1, 0)), constant_values=True
    )  # Ranks end after a missing token.
    right = [(rank == 0)[known & (abs(stated - chance) < 0.05)].mean() for chance in (0.25, 0.55, 0.85)]
    assert right == pytest.approx([0.19, 0.44, 0.73], abs=0.08)


def replayed(name):
    """The chain's curve and the trees' gains over it, from a stored sweep at its largest block."""
    points = json.loads((Path(__file__).parents[2] / "paper_figures" / name / "sweep.json").read_text())[
        "points"
    ]
    block = max(point["block_size"] for point in points)
    points = [point for point in points if point["block_size"] == block and point["width"] is None]
    chain = max((point for point in points if point["tree"] == "chain"), key=lambda point: point["nodes"])
    trees = [point for point in points if point["tree"] == "ddtree" and point["nodes"] in (3, 7, 15, 31, 63)]
    return chain["survival"], {
        tree["nodes"]: tree["accept_length"] / chain["accept_length"] for tree in trees
    }


def with_accept_length(length):
    """Papers give no curve, so a real one is bent to their accept length."""
    return min(
        (GSM8K**power for power in np.linspace(0.3, 3, 636)), key=lambda curve: abs(1 + curve.sum() - length)
    )


CASES = {
    "the shipped pair": replayed("smollm2_135m"),
    "SmolLM2-360M with 135M": replayed("smollm2_360m"),
    # By the command in docs/cliff.md.
    "SmolLM2-1.7B with 135M": (
        [0.72, 0.5365, 0.4376, 0.3388, 0.2824, 0.2494, 0.2259, 0.1906],
        {3: 0.7228, 7: 1.0216, 15: 1.1708, 31: 1.204, 63: 1.2178},
    ),
    # arXiv 2604.12989, whose budgets are one larger. The curve is another Qwen's on the same prompts.
    "Qwen3-8B on MATH-500": (WORKING["27B, MATH-500"], {15: 1.11, 31: 1.19, 63: 1.25, 127: 1.31}),
    # arXiv 2611.13017, at a budget of 64
    "Qwen3.6-27B, greedy": (with_accept_length(5.81), {63: 1.31}),
    "Qwen3.6-27B at temperature 1": (with_accept_length(5.04), {63: 1.36}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_range_from_the_chains_curve_holds_the_measured_gain(case):
    survival, measured = CASES[case]
    gains = accept_gains(survival)
    for budget, gain in measured.items():
        _, low, high = gains["ddtree", budget]
        assert low <= gain <= high <= 1.25 * low, budget


def test_measured_steps_keep_their_cost_and_the_others_are_estimated():
    chains, trees = H200.chains, H200.trees
    assert [chains.at(7, 8), chains.at(15, 16), chains.at(0, 1)] == pytest.approx([0.0213, 0.0396, 0.0148])
    assert [trees.at(15, 1), trees.at(63, 4)] == pytest.approx([0.0193, 0.0343])  # with the cost of sharing
    # 64 requests of 8 rows take twice the products of 256 rows, and the rest grows by 0.525 ms a request.
    assert chains.at(7, 64) == pytest.approx((2 * 21.6 + 11.7 + 48 * 0.525) / 1000)
    assert all(trees.at(size, n) > chains.at(size, n) for size in range(1, 15) for n in H200.loads)
    added = [1000 * (trees.at(size, 1, 101_024) - trees.at(size, 1)) for size in (15, 63, 127)]
    assert added == pytest.approx([1.5, 3.6, 7.1], rel=0.05)
    assert trees.covers(31, 64) and not trees.covers(127, 1) and not trees.covers(7, 65)


def test_a_users_own_steps_price_a_long_context():
    short = {("plain", 0): 10, ("chain", 3): 11, ("ddtree", 3): 12, ("ddtree", 7): 13}
    costs = [Cost(2, 1000, *size, None, Estimate(ms)) for size, ms in short.items()]
    costs.append(Cost(2, 9000, "ddtree", 3, None, Estimate(20)))
    trees = Prices.of(costs, "mine").trees
    assert [trees.at(3, 2, context) for context in (1000, 9000, 17000)] == pytest.approx([0.012, 0.02, 0.028])
    assert 0.013 < trees.at(7, 2, 9000) < 0.014  # It was not timed there, so it keeps the estimate.


@pytest.mark.parametrize("length", [3, 7])
def test_the_forecast_is_never_slower_than_the_best_chain(length):
    assert min(round(row.value, 2) for row in forecast(with_accept_length(length), H200).speed) >= 0.99


def test_sharing_is_forecast_without_a_copy_of_the_text_for_each_anchor(monkeypatch):
    trace = StandIn.fitted(GSM8K).trace(100, np.random.default_rng(0))
    builder = TreeSpec("ddtree", 15).builder(15)
    expected = build_at(trace, builder, trace.anchors)
    monkeypatch.delattr(Trace, "at")
    assert build_everywhere(trace, builder).tokens.equal(expected.tokens)
    assert sharing_gains(trace, "chain", [1])[("chain", 3), 1] == 1


def test_under_load_the_chain_to_beat_shares_its_rows_and_so_do_the_trees(monkeypatch):
    monkeypatch.setattr("ddtree.analysis.forecast.TEXTS", 3)
    curve = with_accept_length(4.5)
    assert min(row.value for row in forecast(curve, H200).speed) > 0.98

    def only_for_chains(trace, tree, loads):
        return sharing_gains(trace, tree, loads) if tree == "chain" else {}

    monkeypatch.setattr("ddtree.analysis.forecast.sharing_gains", only_for_chains)
    assert min(row.value for row in forecast(curve, H200).speed) < 0.94
