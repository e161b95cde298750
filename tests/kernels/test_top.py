"""The candidates kernel on the inputs that its registered cases avoid."""

import pytest
import torch

from ddtree.kernels.sampling import top_ref

pytest.importorskip("triton")

from ddtree.kernels.sampling import top

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def logits(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize(("vocab", "width"), [(1, 1), (19, 19), (1025, 40)])
def test_ties_go_to_the_lower_token_and_no_token_comes_twice(vocab, width):
    rows = (2 * logits(2, vocab)).round().half() - 9
    logq, tokens, entropy = top.top_tokens(rows, width)
    assert torch.equal(tokens, rows.argsort(descending=True, stable=True)[:, :width])
    torch.testing.assert_close(logq, top_ref.top_tokens(rows, width)[0])
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=rows.float()).entropy())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_without_a_softmax_offer_nothing_and_masked_tokens_come_last():
    rows = logits(4, 1100)
    rows[0, 700] = torch.nan
    rows[1, 3] = torch.inf
    rows[2] = -torch.inf
    rows[3, 2:] = -torch.inf
    logq, tokens, entropy = top.top_tokens(rows, 4)
    torch.testing.assert_close((logq, entropy), top_ref.top_tokens(rows, 4)[::2])
    assert logq.isfinite().sum(1).tolist() == [0, 0, 0, 2]
    assert all(len(set(row)) == 4 and 0 <= min(row) <= max(row) < 1100 for row in tokens.tolist())
