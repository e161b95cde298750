"""Which text a round searches, when the request is longer than the window."""

import pytest
import torch

from ddtree.kernels.adaptive import passages_cpu, passages_ref
from ddtree.kernels.adaptive.grow_inputs import RECENT, WINDOW

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_text(vocab_size, *shape):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("vocab_size", [1, 3, 40, 900])  # from matches everywhere to hardly any
def test_the_three_forms_choose_the_same_text(vocab_size):
    passages = pytest.importorskip("ddtree.kernels.adaptive.passages", reason="needs Triton")
    tokens, position = random_text(vocab_size, 4, 6000), torch.tensor([5999, 4100, WINDOW, WINDOW - 1])
    tokens[1, 4040:4095] = tokens[1, :55]  # a copy of the text's start, which the last six tokens broke
    expected = passages_ref.searched_text(tokens, position, 5999, vocab_size)
    in_triton = passages.searched_text(tokens.int().to(DEVICE), position.to(DEVICE), 5999, vocab_size)
    for field, wanted in zip(in_triton, expected, strict=True):
        assert torch.equal(field.cpu().long(), wanted)
    for row, anchor in enumerate(position.tolist()):
        in_numba = passages_cpu.searched_text(tokens[row, : anchor + 1].numpy())
        assert [field.tolist() for field in in_numba] == [field[row].tolist() for field in expected]
        assert torch.equal(expected.tokens[row, :RECENT], tokens[row, : anchor + 1].flip(0)[:RECENT])
    assert torch.equal(expected.tokens[3], tokens[3, :WINDOW].flip(0))
