"""The sort-free draw against the sort, on vocabularies that end inside a block and inside a span."""

import pytest
import torch

from ddtree import SamplingParams
from ddtree.kernels.nodes import Nodes
from ddtree.kernels.sampling import draw_ref
from ddtree.kernels.tree.build_ref import ancestor_mask
from ddtree.sampling import Stages
from ddtree.target.sampler import Sampler

draw = pytest.importorskip("ddtree.kernels.sampling.draw", reason="needs Triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PARENT, DEPTH = [-1, 0, 0, 2, 3, -1], [0, 1, 1, 2, 3, 0]  # the last node is padding
TOKENS = [9, 1, 2, 2, 3, 0]


def drawn(kernel, logits, params, device):
    """logits: [requests, nodes, vocabulary], with one of `params` for each request."""
    batch, _, vocab = logits.shape
    sampler = Sampler(batch, vocab, Stages.needed_by(params), device)
    for slot, settings in enumerate(params):
        sampler.admit(slot, settings, 2**62 - 5 * slot, torch.tensor([4, 9], device=device), stop_ids=[5])
    sampler.record(torch.full((batch, 2), 6, device=device), torch.ones(batch, 2, device=device).bool())
    parent, depth, tokens = (torch.tensor([row] * batch, device=device) for row in (PARENT, DEPTH, TOKENS))
    nodes = Nodes(parent, depth, ancestor_mask(parent, 3), torch.ones_like(parent[:, 0]), 1)
    return [result.cpu() for result in kernel.draw_tokens(logits.to(device), sampler.settings, tokens, nodes)]


def assert_same_draws(logits, *settings):
    params = [SamplingParams(**one) for one in settings]
    tokens, logprobs = drawn(draw, logits, params, DEVICE)
    expected_tokens, expected_logprobs = drawn(draw_ref, logits, params, torch.device("cpu"))
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-5, rtol=1e-5)
    return tokens


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "settings",
    [
        [{"temperature": 0}, {"temperature": 1.5}],
        [{"temperature": 0.6, "top_k": 20, "top_p": 0.95}, {"top_k": 1}, {"temperature": 0, "top_k": 3}],
        [{"top_p": 0.05}, {"top_p": 1e-50}, {"temperature": 3}],
        [{"min_p": 0.3, "top_p": 0.4}, {"min_p": 1}, {"top_k": 3000, "top_p": 0.3}],
    ],
)
def test_a_seed_gives_the_tokens_of_the_sort(settings):
    assert_same_draws(normal(len(settings), 6, 4300), *settings)


def test_top_k_is_exact_when_the_best_tokens_share_a_block():
    logits = normal(2, 6, 2500) / 100
    logits[..., 130:160] += 0.1
    tokens = assert_same_draws(logits, {"top_k": 4}, {"top_k": 30, "top_p": 0.5})
    assert ((tokens >= 130) & (tokens < 160)).all()


def test_ties_at_a_filters_edge_all_stay():
    logits = (normal(3, 6, 300) / 2).round().clamp(max=1).half()
    tokens = assert_same_draws(logits, {"top_k": 2}, {"top_p": 0.01}, {"temperature": 0})
    assert all(len(row.unique()) > 2 for row in tokens[:2])


@pytest.mark.parametrize("temperature", [0, 0.05])
def test_penalties_and_biases_follow_each_nodes_path(temperature):
    logits = torch.full((4, 6, 200), -9.0)
    logits[..., :8] = torch.tensor([0.0, 2.6, 2.8, 2.4, 2.2, 1.0, 3.0, 2.0])
    common = {"temperature": temperature, "top_k": 3}
    tokens = assert_same_draws(
        logits,
        common | {"presence_penalty": 2},
        common | {"frequency_penalty": 0.3},
        common | {"repetition_penalty": 2},
        common | {"logit_bias": {5: 9.0, 6: -torch.inf}, "min_tokens": 2},
    )
    assert tokens[0].tolist() == [2, 2, 1, 1, 1, 2]
    assert tokens[3].tolist() == [2, 2, 2, 5, 5, 2]


def test_fewer_finite_logits_than_top_k():
    logits = torch.full((1, 6, 2100), -torch.inf)
    logits[..., [3, 2099]] = torch.tensor([-40.0, -40.5])
    assert set(assert_same_draws(logits, {"top_k": 10, "top_p": 0.99})[0].tolist()) == {3, 2099}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_end_the_search_and_show_in_the_logprob(bad):
    logits = normal(2, 6, 300)
    logits[:, 1, 7] = bad
    logits[:, 2] = bad
    params = [SamplingParams(top_k=5, top_p=0.5), SamplingParams(top_p=0.5)]
    tokens, logprobs = drawn(draw, logits, params, DEVICE)
    assert ((tokens >= 0) & (tokens < 300)).all()
    assert logprobs.isfinite().tolist() == [[True, False, False, True, True, True]] * 2
