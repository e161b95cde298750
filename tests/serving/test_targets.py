"""Other targets, drafters and settings. Each test starts an engine, so it covers several at once."""

import pytest
import torch

from tests.serving.harness import greedy, prompt


def test_qwen3_with_dspark_and_synchronous_scheduling(models):
    """The drafter has a reduced vocabulary, and blocks of 4 that start predicting at the anchor."""
    options = dict(draft_sample_method="probabilistic")
    with models.serve("dense", "dspark", options, async_scheduling=False) as served:
        served.check_greedy([prompt(5), prompt(19)], 10)
        assert any(r.branched for r in served.rounds)
        served.check_drafts()

        # Unsteered, the first level of each tree is the best of the anchor's own biased candidates.
        served.expect([])
        served.generate([prompt(5)], greedy(4))
        drafts = served.llm.collective_rpc(lambda worker: worker.probe.drafts)[0]
        for done, (_, lattice) in zip(served.rounds, drafts, strict=False):
            children = [
                token for token, parent in zip(done.tokens, done.parent[1:], strict=True) if parent == 0
            ]
            assert children == lattice.tokens[0, 0, 0, : len(children)].tolist() != []


def test_moe_in_its_multimodal_wrapper_with_a_budget_below_the_block(models):
    options = dict(num_speculative_tokens=3)
    settings = dict(language_model_only=True, enable_prefix_caching=False)
    with models.serve("moe", "dflash", options, **settings) as served:
        assert served.runner.model_config.uses_mrope
        served.check_greedy([prompt(5), prompt(6)], 10)
        assert any(r.branched for r in served.rounds)
        served.check_drafts()  # which runs the checkpoint's whole block


def test_triton_kernels_on_the_triton_backend(models):
    options = dict(speculator_options=dict(kernels="triton", block_size=4, width=3))
    with models.serve("hybrid", "dflash", options, attention_backend="triton_attn", max_num_seqs=2) as served:
        assert served.runner.verifier.kernels.name == "triton"
        (first,) = served.check_greedy([prompt(12)], 9)
        assert any(r.branched for r in served.rounds)
        served.check_drafts(block_size=4)
        (second,) = served.check_greedy([first.prompt_token_ids + list(first.outputs[0].token_ids)], 1)
        assert second.num_cached_tokens == 16


def test_preempted_requests_resume(models):
    with models.serve("hybrid", max_model_len=48, num_gpu_blocks_override=14) as served:
        served.check_greedy([prompt(4), prompt(5)], 26)
        assert served.counter("num_preemptions") > 0
        assert any(r.branched for r in served.rounds)
        served.check_drafts()


def test_the_adaptive_tree_copies_from_the_history_past_the_block(models):
    options = dict(speculator_options=dict(tree="adaptive", block_size=2))
    with models.serve("hybrid", "dflash", options) as served:
        (output,) = served.generate([[7] * 12], greedy(14, allowed_token_ids=[7]))
        served.check_logprobs(output)
        assert max(len(r.path) for r in served.rounds) > 3


@pytest.mark.parametrize("fp64", [False, True])
def test_the_noise_given_to_builders_predicts_the_sampler(fp64):
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    from ddtree.serving.noise import vllm_noise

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
