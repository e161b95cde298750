"""What a server counts of its rounds. It needs no vLLM."""

from types import SimpleNamespace

import torch

from ddtree.builders import TreeSpec
from ddtree.kernels.backend import TORCH
from ddtree.serving.scheduling.tally import RoundTally, Serving
from ddtree.serving.series import ACCEPTED, CHAIN_ACCEPTED, FALLBACKS, ROUNDS
from ddtree.tree import Lattice


def by_depth(counts, series):
    return [count for (name, *_), count in counts.items() if name == series.name]


def started(log=print):
    tally = RoundTally(log)
    tally.begin(Serving("ddtree", 7, "none", "triton", max_depth=3, block_depth=4))
    return tally


def test_a_chain_is_followed_past_its_round_and_through_plain_steps():
    tally = started()
    tally.count_tokens("a", [1, 2], chain=[1, 2, 3, 4])  # The tree was cut short of the chain.
    tally.count_tokens("b", [5, 6, 7], chain=[9, 6, 7, 8])  # A branch won.
    tally.count_tokens("a", [3], chain=None)
    tally.count_tokens("a", [9, 4], chain=[9, 8, 8, 8])
    counts = tally.take_unsent()
    assert counts[ROUNDS.name,] == 3 and by_depth(counts, ACCEPTED) == [3, 1, 0]
    assert by_depth(counts, CHAIN_ACCEPTED) == [2, 1, 1, 0]
    assert not tally.open_chains and not tally.take_unsent()


def test_the_log_gives_the_gain_and_the_fall_backs(monkeypatch):
    monkeypatch.setattr("ddtree.serving.scheduling.tally.REPORT_SECONDS", 0)
    lines = []
    tally = started(lines.append)
    for totals in ({"grammar": 1, "kernel": 0}, {"grammar": 3, "kernel": 0}):
        tally.count_fallbacks(totals)
    for _ in range(150):
        tally.count_tokens("a", [1, 2, 3], chain=[1, 9, 9, 9])
        tally.log_when_due()
    assert lines == [
        "ddtree gave 3.00 tokens a round over the last 100 rounds, 1.50 times the 2.00 of the drafter's "
        "whole chain. Fall-backs since the start: grammar 3."
    ]
    assert by_depth(tally.take_unsent(), FALLBACKS) == [3, 0]


def test_first_choices_are_the_chain_also_where_they_depend_on_the_parent():
    generator = torch.manual_seed(0)
    tokens, following = torch.randint(3, (2, 5, 4, 3, 2), generator=generator)
    lattice = Lattice(tokens, torch.tensor([-0.1, -3.0]).expand(5, 4, 3, 2), following)
    chain = TreeSpec("chain", 4).builder(4)(lattice, SimpleNamespace(anchor=tokens[:, 0, 0, 0]), TORCH)
    assert torch.equal(lattice.first_choices(), chain.tokens[:, 1:])
