"""The rule that sizes trees, on an H200's step costs. It needs no vLLM."""

from dataclasses import replace
from functools import cache
from itertools import cycle, islice

import numpy as np
import pytest
import torch

from ddtree.analysis import prices
from ddtree.analysis.replay import ABSENT, build_at, follow
from ddtree.analysis.stand_in import StandIn
from ddtree.builders import TreeSpec
from ddtree.costs import StepCosts
from ddtree.serving.scheduling.sizing import HALF_LIFE_STEPS, Ladder, Sizer

H200 = prices.H200.trees
REQUESTS = [1, 2, 4, 8, 16]
LADDER = Ladder.automatic(budget=63, depth=15, block_size=16, max_requests=512, max_tokens=8192)
DEPTH = 15
WEAK, MIDDLING, STRONG = 0.6, 0.78, 0.92  # how often a chain accepts each depth, given the one before


@cache
def paths_of(rate, tree):
    """The nodes that the text follows, from the root, at each anchor of a stand-in drafter."""
    trace = StandIn.fitted(rate ** np.arange(1, DEPTH + 1)).trace(600, np.random.default_rng(0))
    anchors = torch.randperm(600, generator=torch.manual_seed(0))
    built = build_at(trace, TreeSpec(tree, 63).builder(DEPTH), anchors)
    paths = follow(built, trace.future(anchors, DEPTH))
    return [[0, *path[path < ABSENT].tolist()] for path in paths]


def serve(paths, requests, sizer, costs, steps):
    """Tokens per second, and each step's size. Rounds start at each anchor in turn, the same for any tree."""
    rounds = cycle(paths)
    tokens, sizes = 0, []
    for _ in range(steps):
        size = sizer.choose(requests)
        for whole_path in islice(rounds, requests):
            path = [node for node in whole_path if node <= size]
            sizer.tiers.observe(size, path)
            tokens += len(path)
        sizer.tiers.fade()
        sizes.append(size)
    return tokens / sum(costs.at(size, requests) for size in sizes), sizes


@pytest.mark.parametrize("rate", [WEAK, MIDDLING, STRONG])
@pytest.mark.parametrize("requests", [1, 4, 16])
def test_the_rule_comes_close_to_the_best_size_in_hindsight(rate, requests):
    """It starts knowing nothing, and pays for what it tries."""
    paths = paths_of(rate, "ddtree")
    fixed = (Sizer(Ladder.from_table([size] * 17, DEPTH, 8192)) for size in (0, 3, 7, 15, 31, 63))
    best = max(serve(paths, requests, sizer, H200, steps=600)[0] for sizer in fixed)
    assert serve(paths, requests, Sizer(LADDER, H200), H200, steps=600)[0] >= 0.97 * best


def test_the_size_falls_as_requests_are_added():
    paths = paths_of(MIDDLING, "ddtree")
    settled = [serve(paths, requests, Sizer(LADDER, H200), H200, steps=300)[1][-1] for requests in REQUESTS]
    assert settled == sorted(settled, reverse=True) and settled[0] >= 31 and settled[-1] <= 7


def test_drafting_stops_while_nothing_is_accepted_and_comes_back():
    sizer = Sizer(LADDER, H200)
    speed, sizes = serve([[0]], 16, sizer, H200, steps=4 * HALF_LIFE_STEPS)
    assert sizes[-1] == 0 and speed > 0.98 * 16 / H200.at(0, 16)
    _, sizes = serve(paths_of(STRONG, "ddtree"), 16, sizer, H200, steps=4 * HALF_LIFE_STEPS)
    assert all(sizes[-HALF_LIFE_STEPS:])


def test_a_step_of_chains_takes_a_chains_rows():
    for sizer in (Sizer(LADDER, H200), Sizer(Ladder.from_table([63] * 3, DEPTH, 8192))):
        assert [sizer.choose(1, only_chains=flag) for flag in (False, True)] == [63, 15]


def test_trees_shrink_where_their_attention_was_timed_to_be_dear():
    """As without FlashAttention 3, where a row's cost at 100k is several times the estimate."""
    costs = replace(H200, per_token={size: 3e-9 * (size + 1) for size in H200.seconds})
    sizer = Sizer(LADDER, costs)
    for path in paths_of(MIDDLING, "ddtree"):
        sizer.tiers.observe(63, path)
    assert sizer.choose(1, context=1000) == 63 and 0 < sizer.choose(1, context=100_000) <= 15


def test_shared_trees_take_the_smallest_graph_that_holds_them():
    ladder = replace(LADDER, shared_up_to=63)
    assert [ladder.reach(size, requests=4) for size in (0, 3, 15, 31, 63)] == [0, 15, 15, 63, 63]
    assert [ladder.graph_size(4, nodes, most) for nodes, most in ((12, 9), (13, 9), (40, 20))] == [3, 4, 31]
    assert LADDER.graph_size(4, nodes=12, most_nodes=9) == 9 and ladder.graph_size(129, 129, 1) is None


def test_room_for_shared_rows_costs_prompts_no_block_that_they_need():
    ladder = replace(LADDER, shared_up_to=63)
    assert ladder.room(3, requests=64, tokens=8192, block_size=784) == 15
    assert ladder.room(3, requests=31, tokens=2048, block_size=1568) == 14  # One more would leave no block.
    assert ladder.room(3, requests=64, tokens=512, block_size=16) == 3


def test_a_table_is_followed_whatever_the_costs():
    table = [0, 31, 5, 5, 0, 20]
    sizer = Sizer(Ladder.from_table(table, DEPTH, 8192), H200)
    assert [sizer.choose(requests) for requests in range(1, 6)] == table[1:]
    assert sizer.ladder.most_requests == {31: 1, 5: 3, 0: 4, 20: 5, DEPTH: 5}
    assert (sizer.ladder.most_drafted, sizer.ladder.max_rows) == (5, 5 * 21)


def test_every_load_has_a_size_within_the_buffers():
    assert (LADDER.most_drafted, LADDER.max_rows) == (128, 1024)
    for requests in range(1, 513):
        size = LADDER.sizes_for(requests)[-1]
        assert (size > 0) == (requests <= LADDER.most_drafted)
        assert size == 0 or requests * (size + 1) <= LADDER.max_rows


def test_without_costs_trees_share_the_rows_that_are_nearly_free():
    assert [Sizer(LADDER).choose(requests) for requests in (1, 2, 3, 16, 32, 33)] == [63, 63, 31, 7, 3, 0]


def test_costs_are_logged_as_a_table():
    assert str(StepCosts({7: {1: 0.0178}, 0: {1: 0.0148, 2: 0.015}}, 4, {7: 1.5e-8})).splitlines() == [
        "requests         1       2  for 100k of context",
        "   0 nodes    14.8    15.0",
        "   7 nodes    17.8                         +1.5",
    ]
