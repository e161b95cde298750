"""The adaptive tree, with a head beside the drafter, on blocks that predict one position."""

import shutil

import pytest
import torch

from ddtree.builders.adaptive import ENGINE_NOISE, HEAD_FILE, AdaptiveHead
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.scorer import Scorer
from ddtree.builders.adaptive.table import ORDERS, NGramTable
from ddtree.serving.scheduling.sizing import Ladder
from tests import tiny
from tests.serving.cpu.syncs import watch
from tests.serving.harness import greedy, prompt

START = prompt(5)


def trusting_scorer():
    """Favours what the context or the table offers, or else the highest noise."""
    scorer = Scorer().requires_grad_(False)
    for parameter in scorer.parameters():
        parameter.zero_()
    scorer.direct.weight[0, [2, 2 + ORDERS, -1]] = torch.tensor([1.0, 4.0, 1.5])
    return scorer


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """The head's table knows the target's answer to START."""
    answer = models.target("hybrid")[1].generate(torch.tensor([START]), max_new_tokens=12, eos_token_id=None)[
        0
    ]
    top = answer[len(START) :, None]
    table = NGramTable.count([(answer, top, torch.ones_like(top).float())], tiny.VOCAB, 1000)
    drafter = shutil.copytree(models.drafter("dflash"), tmp_path_factory.mktemp("fitted") / "drafter")
    AdaptiveHead(Sources(tiny.VOCAB, table, noise=ENGINE_NOISE), trusting_scorer()).save(drafter / HEAD_FILE)
    options = dict(tree="adaptive", block_size=2, width=tiny.VOCAB, kernels="triton")
    with models.serve("hybrid", "dflash", dict(model=str(drafter), speculator_options=options)) as engine:
        yield engine


def depths(served, start, params):
    """Of the paths accepted with no steering."""
    served.expect([])
    (output,) = served.generate([start], params)
    served.check_logprobs(output)
    return [len(r.path) - 1 for r in served.rounds]


def test_the_table_drafts_past_the_block(served):
    assert max(depths(served, START, greedy(12))) > 3


def test_the_context_drafts_past_the_block(served):
    assert max(depths(served, [7] * 12, greedy(12, allowed_token_ids=[7]))) > 2


def test_candidates_are_ranked_with_the_samplers_noise(served):
    """At this temperature the noise mostly picks the token, and a blind tree hits in one round of ten."""
    accepted = depths(served, prompt(3), greedy(16, temperature=2.0, seed=3))
    assert accepted.count(0) <= len(accepted) / 2


def test_no_more_nodes_are_built_than_a_step_of_that_load_verifies(served, monkeypatch):
    speculator = served.runner.speculator
    compilation = speculator.vllm_config.compilation_config
    monkeypatch.setattr(speculator, "ladder", Ladder.from_table([0, 9, 9, 3, 3], depth=1, max_tokens=40))
    monkeypatch.setattr(compilation, "decode_cudagraph_capture_request_sizes", [1, 4])
    assert speculator._most_nodes(4) == 9  # The graph for four serves two.
    monkeypatch.setattr(compilation, "decode_cudagraph_capture_request_sizes", [1, 2, 4])
    assert [speculator._most_nodes(requests) for requests in (2, 4)] == [9, 3]

    monkeypatch.setattr(speculator, "_most_nodes", lambda requests: 3)
    assert max(depths(served, START, greedy(6))) == 3
    assert all(done.tokens[3:] == [-1] * 6 for done in served.rounds)


def test_the_builder_makes_no_host_sync(served):
    with watch() as seen:
        served.generate([prompt(3)], greedy(2, temperature=1.0))
    assert {"grow.py", "passages.py"} <= seen.files
    assert not seen.syncs


@pytest.mark.parametrize("fp64", [False, True])
def test_the_noise_given_to_builders_predicts_the_sampler(fp64):
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    from ddtree.serving.drafting.noise import vllm_noise

    torch.manual_seed(0)
    rows, logits = torch.arange(8), torch.randn(8, 300) / 10
    seeds, positions, tokens = (
        torch.randint(-(2**62), 2**62, (8,)),
        5 * rows,
        torch.randperm(300).repeat(8, 1),
    )
    drawn = gumbel_sample(logits, rows, torch.ones(8), seeds, positions, False, False, use_fp64=fp64)
    noise = vllm_noise(seeds[:, None], positions[:, None], tokens, fp64)
    assert torch.equal(tokens[rows, (logits.gather(1, tokens) + noise).argmax(1)], drawn)
