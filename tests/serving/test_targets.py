"""Other targets, drafters and settings. Each test starts an engine, so it covers several at once."""

import pytest
import torch

from ddtree.drafters.shortlist import save_shortlist
from tests import tiny
from tests.drafters.common import save_random
from tests.serving.harness import TARGETS, greedy, prompt

SHARED_KV = dict(
    num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2
)
YARN = tiny.target_config("gpt_oss").rope_parameters | dict(beta_fast=32.0, beta_slow=1.0)
AS_GPT_OSS_IS_RELEASED = dict(swiglu_limit=7.0, rope_parameters=YARN)  # vLLM assumes both.
FAMILIES = {
    "qwen3_next": dict(family="qwen3_next"),
    "gpt_oss": dict(family="gpt_oss", **AS_GPT_OSS_IS_RELEASED),
    "gemma4": dict(family="gemma4", **tiny.GEMMA4_EXPERTS, **SHARED_KV, hidden_size_per_layer_input=8),
}


def test_qwen3_with_dspark_and_synchronous_scheduling(models):
    """The drafter has a reduced vocabulary, and blocks of 4 that start predicting at the anchor."""
    from tests.serving.extensions import NoEcho

    options = dict(draft_sample_method="probabilistic")
    settings = dict(async_scheduling=False, logits_processors=[NoEcho])
    with models.serve("dense", "dspark", options, **settings) as served:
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

        # A custom processor takes the row before a draft for the token before it, so it gets a chain.
        text = [7, 8, 9, 7, 8, 9, 7, 8, 9]
        served.expect([text])
        (output,) = served.generate([text[:2]], greedy(7, allowed_token_ids=[7, 8, 9], extra_args=NoEcho.ON))
        assert list(output.outputs[0].token_ids) == text[2:]
        assert any(len(r.path) > 1 for r in served.rounds) and not any(r.branched for r in served.rounds)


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


def test_preempted_requests_resume_on_a_target_with_packed_weights(models, tmp_path):
    """Its lm_head is packed too, and the drafter's shortlist is copied out of that."""
    from tests.serving.extensions import Packed

    drafter = save_random(tmp_path)
    save_shortlist(drafter / "shortlist.json", torch.arange(1, tiny.VOCAB, 3))
    settings = dict(max_model_len=48, num_gpu_blocks_override=14, quantization=Packed.get_name())
    with models.serve("hybrid", speculation=dict(model=str(drafter)), **settings) as served:
        served.drafter = drafter
        projections = [served.runner.model.lm_head]
        for layer in served.runner.verifier.deltanets.values():
            projections += [layer.in_proj_qkvz, layer.out_proj]
        assert not any(hasattr(projection, "weight") for projection in projections)
        served.check_greedy([prompt(4), prompt(5)], 26)
        assert served.counter("num_preemptions") > 0
        assert any(r.branched for r in served.rounds)
        served.check_drafts()


@pytest.mark.parametrize("name", FAMILIES)
def test_other_families_with_trees_deeper_than_their_windows(models, monkeypatch, name):
    """The longer prompt is prefilled beside the other's trees, and leaves whole pages behind its window."""
    monkeypatch.setitem(TARGETS, name, FAMILIES[name])
    with models.serve(name, attention_backend="flash_attn") as served:
        served.check_greedy([prompt(5), prompt(42)], 10)
        assert any(r.branched and len(r.path) > tiny.WINDOW for r in served.rounds)
        assert any(r.mixed for r in served.rounds)
        served.check_drafts()
