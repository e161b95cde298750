"""The rule that sizes trees, on an H200's step costs. It needs no vLLM."""

from functools import cache
from itertools import cycle, islice

import pytest
import torch

from ddtree.builders import TreeSpec
from ddtree.kernels.backend import TORCH
from ddtree.recordings import Trace
from ddtree.serving.scheduling.sizing import HALF_LIFE_STEPS, Ladder, Sizer, StepCosts
from ddtree.tree import Lattice

# Milliseconds of a step in vLLM on an H200, at Qwen3.6-27B's shapes, with version 0.1.0.
REQUESTS = (1, 2, 4, 8, 16)
PLAIN = (14.8, 15.0, 15.4, 15.8, 16.4)
CHAINS = {7: (17.8, 18.2, 19.2, 21.3, 26.3), 15: (18.2, 19.2, 21.6, 25.8, 39.6)}  # vLLM's own `dflash`
TREES = {15: (19.2, 19.9, 21.8, 26.1, 39.0), 63: (20.7, 23.8, 34.2, 60.2, 146.9)}
# A tree of 7 was not timed. It is charged the chain of 7, and all that a tree of 15 cost over its chain.
TREES[7] = tuple(
    short + max(tree - long, 0) for short, long, tree in zip(*CHAINS.values(), TREES[15], strict=True)
)
H200 = StepCosts(
    {
        size: {n: ms / 1000 for n, ms in zip(REQUESTS, row, strict=True)}
        for size, row in {0: PLAIN, **TREES}.items()
    }
)
LADDER = Ladder.automatic(budget=63, depth=15, block_size=16, max_requests=512, max_tokens=8192)
DEPTH, VOCAB = 15, 16


# How many positions a drafter is sure of, on average. Their chains accept about 3, 5 and 9 tokens a round,
# and trees of 15 nodes 1.24, 1.11 and 1.03 times as many. The DDTree paper has 1.11 at 16 nodes.
WEAK, MIDDLING, STRONG = 0.3, 2.5, 9


@cache
def recording(reach, length=600):
    """A drafter whose stated chances are true. After each anchor it is sure for a while, and then guesses."""
    generator = torch.manual_seed(0)
    text = torch.randint(VOCAB, (1 + length + DEPTH,), generator=generator)
    sure = torch.arange(1, DEPTH + 1) < torch.empty(length, 1).exponential_(1 / reach, generator=generator)
    slope = torch.where(sure, 8.0, 1 + 2 * torch.rand(length, DEPTH, generator=generator))
    logq = (-slope[..., None] * torch.arange(1.0, VOCAB + 1).log()).log_softmax(-1)
    true_rank = logq.exp().flatten(0, 1).multinomial(1, generator=generator).view(length, DEPTH, 1)
    tokens = (text[1:].unfold(0, DEPTH, 1)[:length, :, None] + torch.arange(VOCAB) - true_rank) % VOCAB
    lattice = Lattice(tokens[:, :, None], logq[:, :, None], torch.zeros_like(tokens)[:, :, None])
    return Trace("made up", text[: 1 + length], 1, 0, 0.0, lattice)


def accepted_paths(trace, builder):
    """The nodes that the text follows, from the root, at each anchor."""
    anchors = torch.arange(len(trace.output))
    tree = builder(*trace.at(anchors), TORCH)
    futures = trace.future(anchors, builder.max_depth)
    paths = []
    for tokens, parents, future in zip(
        tree.tokens.tolist(), tree.parent.tolist(), futures.tolist(), strict=True
    ):
        children = {edge: node for node, edge in enumerate(zip(parents, tokens, strict=True))}
        path = [0]
        for token in future:
            if (path[-1], token) not in children:
                break
            path.append(children[path[-1], token])
        paths.append(path)
    return paths


@cache
def paths_of(reach, tree):
    return accepted_paths(
        recording(reach), TreeSpec(tree, 63, width=VOCAB if tree == "ddtree" else None).builder(DEPTH)
    )


def serve(paths, requests, sizer, costs, steps):
    """Tokens per second, and each step's size. Rounds start at each anchor in turn, the same for any tree."""
    rounds = cycle(paths)
    tokens, sizes = 0, []
    for _ in range(steps):
        size = sizer.choose(requests)
        for whole_path in islice(rounds, requests):
            path = [node for node in whole_path if node <= size]
            sizer.trees.observe(size, path)
            tokens += len(path)
        sizer.fade()
        sizes.append(size)
    return tokens / sum(costs.at(size, requests) for size in sizes), sizes


def best_chain(paths, requests, steps):
    speeds = []
    for size, row in CHAINS.items():
        always = Sizer(Ladder.from_table([size] * 17, DEPTH, 8192))
        costs = StepCosts({size: {n: ms / 1000 for n, ms in zip(REQUESTS, row, strict=True)}})
        speeds.append(serve(paths, requests, always, costs, steps)[0])
    return max(speeds)


@pytest.mark.parametrize(("reach", "least"), [(WEAK, 1), (MIDDLING, 1), (STRONG, 0.99)])
@pytest.mark.parametrize("requests", REQUESTS)
def test_the_chosen_size_is_at_least_as_fast_as_the_best_chain(reach, least, requests):
    """The rule starts knowing nothing, and pays for what it tries. The chain's length is chosen afterwards.

    The strong drafter's trees gain no more than their steps cost over a chain's, so it only draws level.
    """
    speed, _ = serve(paths_of(reach, "ddtree"), requests, Sizer(LADDER, H200), H200, steps=600)
    chain = best_chain(paths_of(reach, "chain"), requests, steps=600)
    assert speed >= least * chain


def test_the_size_falls_as_requests_are_added():
    paths = paths_of(MIDDLING, "ddtree")
    settled = [serve(paths, requests, Sizer(LADDER, H200), H200, steps=300)[1][-1] for requests in REQUESTS]
    assert settled == sorted(settled, reverse=True) and (settled[0], settled[-1]) == (63, 7)


def test_drafting_stops_while_nothing_is_accepted_and_comes_back():
    sizer = Sizer(LADDER, H200)
    speed, sizes = serve([[0]], 16, sizer, H200, steps=4 * HALF_LIFE_STEPS)
    assert sizes[-1] == 0 and speed > 0.98 * 16 / H200.at(0, 16)
    _, sizes = serve(paths_of(STRONG, "ddtree"), 16, sizer, H200, steps=4 * HALF_LIFE_STEPS)
    assert all(sizes[-HALF_LIFE_STEPS:])


def test_chains_take_a_chains_rows_and_count_for_less_beside_trees():
    sizer = Sizer(LADDER, H200)
    for tree, chain in zip(paths_of(MIDDLING, "ddtree"), paths_of(STRONG, "chain"), strict=True):
        sizer.trees.observe(63, tree)
        sizer.chains.observe(DEPTH, chain)
    assert [sizer.choose(2, chains) for chains in range(3)] == [63, 15, 15]
    fixed = Sizer(Ladder.from_table([63] * 3, DEPTH, 8192))
    assert [fixed.choose(2, chains) for chains in range(3)] == [63, 63, 15]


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


def test_costs_between_and_past_the_measured_loads():
    assert [H200.at(63, requests) for requests in (3, 32)] == pytest.approx([0.029, 2 * 0.1469])
    assert str(StepCosts({7: {1: 0.0178}, 0: {1: 0.0148, 2: 0.015}})).splitlines() == [
        "requests         1       2",
        "   0 nodes    14.8    15.0",
        "   7 nodes    17.8",
    ]
