import pytest
import torch
import transformers as tf
from scipy.stats import chisquare

from ddtree import SamplingParams
from ddtree.kernels.sampling.draw_ref import draw_at
from ddtree.sampling import Stages
from ddtree.target.sampler import Sampler


def sampler_for(params, vocab, prompt=(0,)):
    sampler = Sampler(1, vocab, Stages.needed_by([params]), torch.device("cpu"))
    sampler.admit(0, params, 0, torch.tensor(prompt))
    return sampler


def frequencies(logits, params, draws=20_000):
    root, positions = torch.zeros(1, 1).long(), torch.arange(draws)[None]
    sampler = sampler_for(params, len(logits))
    paths = torch.ones(1, draws, 1).bool()
    drawn, _ = draw_at(logits.expand(1, draws, -1), sampler.settings, root, positions, paths)
    return drawn[0].bincount(minlength=len(logits))


def assert_follows(counts, probs):
    kept = probs > 0
    assert counts[~kept].sum() == 0
    expected = probs[kept].double() / probs.double().sum() * counts.sum()
    assert chisquare(counts[kept], expected).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.1}, {"top_k": 8, "top_p": 0.8, "min_p": 0.02}]
)
def test_draws_follow_the_filtered_distribution(settings):
    logits = torch.randn(16, generator=torch.Generator().manual_seed(0))
    expected = logits[None] / 0.8
    for name, warper in (
        ("min_p", tf.MinPLogitsWarper),
        ("top_k", tf.TopKLogitsWarper),
        ("top_p", tf.TopPLogitsWarper),
    ):
        if name in settings:
            expected = warper(settings[name])(None, expected)
    assert_follows(frequencies(logits, SamplingParams(temperature=0.8, **settings)), expected[0].softmax(-1))


def test_min_p_removes_unlikely_tokens():
    counts = frequencies(torch.tensor([0.6, 0.3, 0.06, 0.04]).log(), SamplingParams(min_p=0.2))
    assert_follows(counts, torch.tensor([2.0, 1, 0, 0]))


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 1}, {"frequency_penalty": 1}, {"repetition_penalty": 2}]
)
def test_penalties_follow_each_nodes_own_path(penalty):
    root, a, b, other = range(4)
    tokens, visible = torch.tensor([[root, a, b]]), torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]]).bool()
    logits = torch.tensor([0.0, 1.0, 0.0, 0.7]).expand(1, 3, 4)
    sampler = sampler_for(SamplingParams(temperature=0, **penalty), 4)
    drawn, _ = draw_at(logits, sampler.settings, tokens, torch.tensor([[0, 1, 1]]), visible)
    assert drawn.tolist() == [[a, other, a]]
