"""The context search and the table, against direct counts."""

import random
from collections import Counter, defaultdict

import pytest
import torch

from ddtree.builders.adaptive.context import Context
from ddtree.builders.adaptive.counting import RAREST_FOLLOWER
from ddtree.builders.adaptive.table import NGramTable, keys_of
from ddtree.kernels.adaptive.grow_inputs import FOLLOWERS, LONGEST_MATCH, ORDERS, WINDOW
from ddtree.tree import History


def history_of(texts, capacity=80):
    tokens = torch.tensor([text + [1] * (capacity - len(text)) for text in texts])
    position = torch.tensor([len(text) - 1 for text in texts])
    return History(tokens, position, capacity - 1, torch.zeros_like(position), torch.zeros(len(texts)))


def longest_matches(text, branch):
    """For each token of the text, the longest end of text + branch that it ever follows."""
    whole, longest = text + branch, Counter()
    for at, token in enumerate(text):
        for length in range(1, min(at, LONGEST_MATCH) + 1):
            if text[at - length : at] == whole[-length:]:
                longest[token] = max(longest[token], length)
    return longest


@pytest.mark.parametrize("seed", range(5))
def test_matches_follow_each_branch(seed, monkeypatch):
    monkeypatch.setattr("ddtree.kernels.adaptive.passages_ref.RESUMED", 0)  # Edits have their own tests.
    rng = random.Random(seed)
    texts = [rng.choices(range(4), k=60), [0], rng.choices(range(3), k=5) * 9]
    context, branches = Context(history_of(texts), 6), [[] for _ in texts]
    matches = context.searched.matches[:, None]
    for _ in range(6):
        votes = context.vote(matches)
        share, best, count = context.look_up(votes, torch.arange(6).expand(3, 1, 6))
        proposed, strength = context.propose(votes)
        for b, text in enumerate(texts):
            expected = longest_matches(text, branches[b])
            assert (best[b, 0] // WINDOW).tolist() == [expected[token] for token in range(6)]
            assert count[b, 0].tolist() == [text.count(token) for token in range(6)]
            assert set(proposed[b, 0][strength[b, 0] > 0].tolist()) == set(expected)
            assert share[b].sum() == pytest.approx(1 if expected else 0)
        tokens = [rng.randrange(3) for _ in texts]
        branches = [[*branch, token] for branch, token in zip(branches, tokens, strict=True)]
        matches = context.extend(matches, torch.tensor(tokens)[:, None])


def test_the_table_averages_the_targets_predictions():
    torch.manual_seed(0)
    texts = [
        (torch.randint(4, (40,)), torch.rand(30, 12).argsort()[:, :2], torch.rand(30, 2) / 2) for _ in "ab"
    ]
    mass, seen = defaultdict(Counter), Counter()
    for tokens, top, probs in texts:
        places = defaultdict(list)
        for at in range(30):
            for order in range(1, ORDERS + 1):
                places[tuple(tokens[10 + at - order : 10 + at].tolist())].append(at)
        for before, own in places.items():  # Each text counts once.
            seen[before] += 1
            for at in own:
                mass[before].update(dict(zip(top[at].tolist(), (probs[at] / len(own)).tolist(), strict=True)))

    table = NGramTable.unpack(NGramTable.count(texts, 12, 1000).pack())
    for last in ([0, 1, 2], [3, 3, 1], [9, 9, 2]):
        found = table.look_up(keys_of(torch.tensor([[last]])))
        for order, (tokens, probs, count) in enumerate(zip(*(t[0, 0] for t in found), strict=True), 1):
            before = tuple(last[-order:])
            expected = {t: m / seen[before] for t, m in mass[before].most_common(FOLLOWERS)}
            assert count == seen[before]
            assert dict(
                zip(tokens[probs > 0].tolist(), probs[probs > 0].tolist(), strict=True)
            ) == pytest.approx(
                {token: share for token, share in expected.items() if share >= RAREST_FOLLOWER}, abs=0.005
            )
    assert len(NGramTable.count(texts, 12, 4).keys) == 4 + 1
