import json
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from ddtree.analysis.points import Setting
from ddtree.analysis.recommendation import recommend
from ddtree.analysis.report.conclusion import recommendation_chapter
from ddtree.analysis.statistics import DRAWS, Estimate
from ddtree.experiments.sweep.speed import deployed
from tests.cli import settings

SETTINGS = settings().changed(drafter={"path": "/it's/a drafter", "head": "/my.head"})


def choose(lengths, times, drafter=None, own_error=0.0, timing_error=0.0):
    """`lengths` are by (tree, nodes, width). `times` has, by load, plain decoding's and then each point's."""
    points = [Setting(tree, nodes, width, 8, nodes) for tree, nodes, width in lengths]
    rng = np.random.default_rng(0)
    # Hard prompts lower every point alike, which pairing must take out.
    errors = rng.normal(0, 0.1, (1 + DRAWS, 1)) + rng.normal(0, own_error, (1 + DRAWS, len(points)))
    errors[0] = 0
    shapes = [("plain", 0, None), *(point.shape for point in points)]
    draws = dict(zip(points, (np.array(list(lengths.values())) * np.exp(errors)).T, strict=True))
    chosen = []
    for load, row in times.items():
        spreads = [Estimate(ms, ms * (1 - timing_error), ms * (1 + timing_error)) for ms in row]
        chosen.append(recommend(draws, (load, 99), dict(zip(shapes, spreads, strict=True)), points[0]))
    return [deployed(each, SETTINGS.changed(drafter=drafter or {}), True) for each in chosen]


def test_the_answer_moves_from_a_tree_to_the_chain_to_plain_decoding_as_load_grows():
    lengths = {
        ("chain", 7, None): 3.0,
        ("ddtree", 16, 2): 3.5,
        ("ddtree", 16, 4): 4.2,
        ("ddtree", 64, 4): 5.0,
    }
    times = {1: [10, 11, 12, 12, 20], 8: [10, 15, 25, 25, 80], 32: [10, 40, 80, 80, 300]}
    tree, chain, plain = choose(lengths, times)
    assert (tree.tokens_per_s, tree.speed_up) == pytest.approx((350, 3.5))
    assert tree.tokens_per_s_interval.low < 300 and tree.speed_up_interval.high > 4
    name, value = shlex.split(tree.flag)
    assert name == "--speculative-config"
    assert json.loads(value) == {
        "method": "ddtree",
        "model": "/it's/a drafter",
        "num_speculative_tokens": 16,
        "speculator_options": {"tree": "ddtree", "size": "fixed", "width": 4, "block_size": 8},
    }
    assert tree.runner_up.tree == "chain"  # and not the same tree at another width
    assert tree.served_chain.gain.value == pytest.approx(350 / (3000 / 11), abs=1e-4)
    assert (chain.tree, chain.tokens_per_s) == ("chain", pytest.approx(1600))
    assert plain.speculative_config is None and plain.flag.startswith("no speculation")
    text = " ".join(recommendation_chapter([tree], "a CPU").text)
    assert "1.28 times as fast as a chain of 7 tokens" in text and "the runner-up, chain" in text


@pytest.mark.parametrize(
    ("gain", "noise", "tree"),
    [
        (1.04, {}, "adaptive"),
        (1.04, {"own_error": 0.03}, "chain"),
        (1.04, {"timing_error": 0.06}, "chain"),
        (1.005, {}, "chain"),
        (1.5, {"timing_error": 0.9}, "adaptive"),
    ],
)
def test_the_simpler_setting_wins_where_the_difference_is_noise(gain, noise, tree):
    (chosen,) = choose({("chain", 7, None): 3.0, ("adaptive", 15, None): 3.0 * gain}, {1: [10] * 3}, **noise)
    assert chosen.tree == tree != chosen.runner_up.tree
    assert ("is noise" in recommendation_chapter([chosen], "").text[1]) == (tree == "chain")
    assert ('"head": "/my.head"' in chosen.flag) == (tree == "adaptive")


def test_no_flag_is_printed_that_the_plugin_would_not_honour(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my", SimpleNamespace(__file__=tmp_path / "my.py"))
    lengths, times = {("chain", 7, None): 2.0, ("my.Tree", 9, 4): 3.0}, {1: [10] * 3}
    (blocked,) = choose(lengths, times, {"min_confidence": 0.5})
    assert blocked.speculative_config is None and "no drafter.min_confidence" in blocked.flag
    assert "; in ddtree, use tree.name=my.Tree tree.budget=9" in blocked.flag
    (pinned,) = choose(lengths, times, {"path": "org/d", "revision": "v2"})
    assert pinned.speculative_config["revision"] == "v2"
    assert f"PYTHONPATH={tmp_path}" in recommendation_chapter([pinned], "").code[0]
