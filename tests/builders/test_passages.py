"""Which text a round searches, when the request is longer than the window."""

import pytest
import torch

from ddtree.analysis.replay import replay
from ddtree.builders import TreeSpec
from ddtree.kernels.adaptive import passages_cpu, passages_ref
from ddtree.kernels.adaptive.grow_inputs import RECENT, WINDOW
from ddtree.recordings import Trace
from ddtree.tree import Lattice

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_text(vocab_size, *shape):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("vocab_size", [1, 3, 40, 900])  # from matches everywhere to hardly any
def test_the_three_forms_choose_the_same_text(vocab_size):
    passages = pytest.importorskip("ddtree.kernels.adaptive.passages", reason="needs Triton")
    tokens, position = random_text(vocab_size, 4, 6000), torch.tensor([5999, 4100, WINDOW, WINDOW - 1])
    expected = passages_ref.searched_text(tokens, position, 5999, vocab_size)
    in_triton = passages.searched_text(tokens.int().to(DEVICE), position.to(DEVICE), 5999, vocab_size)
    assert torch.equal(in_triton.cpu(), expected)
    for row, anchor in enumerate(position.tolist()):
        assert (
            passages_cpu.searched_text(tokens[row, : anchor + 1].numpy()).tolist() == expected[row].tolist()
        )
        assert torch.equal(expected[row, :RECENT], tokens[row, : anchor + 1].flip(0)[:RECENT])
    assert torch.equal(expected[3], tokens[3, :WINDOW].flip(0))


def test_a_repeat_from_far_back_is_accepted_as_well_as_a_near_one():
    def accept_length(distance):
        tokens = random_text(500, 31_200)
        tokens[31_000:] = tokens[31_000 - distance :][:200]
        no_draft = Lattice.from_logits(torch.zeros(200, 3, 500), 1)
        (rounds,) = replay(
            Trace("test", tokens, 31_000, 0, 0.0, no_draft), [TreeSpec("adaptive", 16).builder(3)]
        )
        return rounds.emitted.mean()

    assert accept_length(30_000) >= 0.95 * accept_length(500) > 7
