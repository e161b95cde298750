"""Counting the adaptive tree's table, and choosing its rows."""

import pytest
import torch

from ddtree.builders.adaptive.table import NGramTable, keys_of

VOCAB = 50


def counted(texts, contexts=1000):
    """Only what follows the first three tokens of a text is counted."""
    written = [(text, text[3:, None], torch.ones(len(text) - 3, 1)) for text in map(torch.tensor, texts)]
    return NGramTable.count(written, VOCAB, contexts)


def rows_after(table, last):
    """For the last 1, 2 and 3 tokens: the followers' shares, and how many texts had the context."""
    tokens, probs, seen = (column[0, 0].tolist() for column in table.look_up(keys_of(torch.tensor([[last]]))))
    shares = [
        {token: share for token, share in zip(*row, strict=True) if share}
        for row in zip(tokens, probs, strict=True)
    ]
    return shares, seen


def test_a_text_that_loops_has_no_more_say_than_another():
    table = counted([[1, 2, 3, 4] * 20, [1, 2, 3, 5], [9, 2, 3, 5]])
    shares, seen = rows_after(table, [1, 2, 3])
    assert seen == [3, 3, 2]
    assert shares[0] == shares[1] == pytest.approx({4: 1 / 3, 5: 2 / 3})
    assert shares[2] == pytest.approx({4: 0.5, 5: 0.5})


def test_a_rarer_row_that_corrects_the_shorter_context_is_kept_before_one_that_repeats_it():
    table = counted([[1, 2, 3, 4]] * 12 + [[9, 2, 3, 5]] * 3, contexts=2)
    assert rows_after(table, [9, 2, 3]) == ([pytest.approx({4: 0.8, 5: 0.2}), {}, {5: 1}], [15, 0, 3])
    assert rows_after(table, [1, 2, 3])[1] == [15, 0, 0]


def test_pooling_keeps_a_sure_row_before_a_commoner_one_that_says_little():
    unsure = counted([[1, 2, 3, follower] for follower in range(10, 18)])
    pooled = unsure.pooled(counted([[7, 8, 9, 5]] * 4), VOCAB, 3)
    assert rows_after(pooled, [7, 8, 9]) == ([{5: 1}] * 3, [4] * 3)
