"""What vLLM does only on a GPU: prefill checkpoints, its real start, images and compiling."""

import random

import numpy as np
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from tests import tiny
from tests.serving.harness import BUDGET, TARGETS, greedy, prompt

like_gpu = pytest.importorskip("tests.serving.cpu.like_gpu")

VISION_TOKENS = {92: "<|vision_start|>", 93: "<|image_pad|>", 94: "<|vision_end|>", 95: "<|video_pad|>"}


def test_prefills_beside_a_tree_save_their_own_checkpoints(models, monkeypatch):
    """Checkpoints are addressed by batch row, so a wrong row puts one request's state in another's cache."""
    like_gpu.save_prefill_checkpoints(monkeypatch)
    with models.serve("hybrid", "dflash", max_num_batched_tokens=80) as served:
        assert served.scheduler.mamba_has_prefill_checkpoint_blocks
        engine = served.llm.llm_engine
        engine.add_request("decoding", {"prompt_token_ids": prompt(3)}, greedy(5))
        engine.step()
        engine.step()
        prompts = [{"prompt_token_ids": prompt(20 + seed, seed), "cache_salt": str(seed)} for seed in (1, 2)]
        for salted in prompts:
            engine.add_request(salted["cache_salt"], salted, greedy(1))
        while engine.has_unfinished_requests():
            engine.step()
        assert any(r.mixed for r in served.rounds)

        for again in served.llm.generate(prompts, greedy(1), use_tqdm=False):
            assert again.num_cached_tokens == 16
            served.check_logprobs(again)


def test_the_real_start_and_then_any_order_of_sizes(models, monkeypatch):
    """A step that touched a block which is not yet committed would end this process."""
    from tests.serving.cpu.host import HostPlatform, constant

    like_gpu.save_prefill_checkpoints(monkeypatch)
    like_gpu.start_as_on_a_gpu(monkeypatch)
    like_gpu.use_nvidias_model(monkeypatch)
    monkeypatch.setattr(HostPlatform, "get_decode_cudagraph_capture_grid", constant([4]))
    monkeypatch.setattr("ddtree.serving.scheduling.sizing.SIZES", ())
    monkeypatch.setattr(
        "ddtree.serving.scheduling.sizing.MAX_TARGET_ROWS", 20
    )  # It cuts the warm-up's steps.
    monkeypatch.setattr("ddtree.serving.startup.costs._doubling_up_to", lambda most: [1])
    graphs = dict(cudagraph_mode="FULL_AND_PIECEWISE", prefill_cudagraph_capture_token_sizes=[32])
    settings = dict(enforce_eager=False, compilation_config=graphs, max_num_batched_tokens=48)
    settings |= dict(prefix_cache_retention_interval=None)  # It keeps the states that trees leave too.
    with models.serve("hybrid", "windowed", dict(speculator_options=dict(size="auto")), **settings) as served:
        assert served.runner.extensible_kv_cache.num_committed_blocks > 8
        assert set(served.runner.step_costs.seconds) == {0, 4, BUDGET}

        sizer, chance = served.scheduler.sizer, random.Random(0)
        sizer.choose = lambda requests, *_: chance.choice(sizer.ladder.sizes_for(requests))
        outputs = served.check_greedy([prompt(9), prompt(13), prompt(27)], 16)
        assert {sum(sizes) / len(sizes) for sizes in served.sizes_by_step()} == {4, BUDGET}
        assert any(r.branched for r in served.rounds)

        texts = [output.prompt_token_ids + list(output.outputs[0].token_ids) for output in outputs]
        cached = served.check_greedy(texts, 2)
        assert any(output.num_cached_tokens for output in cached)


def save_with_vision_tower(folder):
    torch.manual_seed(0)
    text = tiny.target_config(**TARGETS["hybrid"])
    text.rope_parameters["mrope_interleaved"] = True
    vision = dict(depth=1, hidden_size=32, intermediate_size=16, num_heads=2, patch_size=16)
    vision |= dict(out_hidden_size=tiny.HIDDEN, num_position_embeddings=16)
    ids = dict(vision_start_token_id=92, image_token_id=93, vision_end_token_id=94, video_token_id=95)
    config = tf.AutoConfig.for_model("qwen3_5", text_config=text.to_dict(), vision_config=vision, **ids)
    model = tf.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # slow decay, so that a wrong state shows
            weight.data.uniform_(-4, -2)
    model.save_pretrained(folder)

    words = Tokenizer(WordLevel({VISION_TOKENS.get(i, f"t{i}"): i for i in range(tiny.VOCAB)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = list(VISION_TOKENS.values())
    size = dict(shortest_edge=32 * 32, longest_edge=128 * 128)
    tf.Qwen3VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(
            patch_size=16, merge_size=2, temporal_patch_size=2, size=size
        ),
        tokenizer=tf.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=special),
        video_processor=tf.Qwen3VLVideoProcessor(size=size),
        chat_template=tiny.TEMPLATE,
    ).save_pretrained(folder)
    return folder, model


def test_a_tree_after_an_image_has_plain_decodings_log_probabilities(models, monkeypatch, tmp_path):
    """An image shifts the positions of all that follows it."""
    from PIL import Image

    like_gpu.use_nvidias_model(monkeypatch)
    saved = save_with_vision_tower(tmp_path)
    monkeypatch.setattr(models, "target", lambda name: saved)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 96, 3), dtype=np.uint8))
    with_image = "t5 t6 <|vision_start|><|image_pad|><|vision_end|> t7 t8"
    prompts = [{"prompt": with_image, "multi_modal_data": {"image": image}}, {"prompt_token_ids": [5, 9, 11]}]
    settings = dict(limit_mm_per_prompt=dict(image=1, video=0), mm_processor_cache_gb=0)
    params = greedy(8, logit_bias=dict.fromkeys(VISION_TOKENS, -100.0))

    with models.serve("vision", None, **settings) as plain:
        expected = plain.llm.generate(prompts, params, use_tqdm=False)
    with models.serve("vision", "dflash", **settings) as served:
        served.expect([output.prompt_token_ids + list(output.outputs[0].token_ids) for output in expected])
        outputs = served.llm.generate(prompts, params, use_tqdm=False)
        assert served.runner.model_state.rope_state.prefill_delta.np.any()
        assert len({r.request for r in served.rounds if r.branched}) == 2

    def logprobs(output):
        return [(token, x.logprob) for step in output.outputs[0].logprobs for token, x in step.items()]

    for output, reference in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(logprobs(output), logprobs(reference), atol=1e-4)


def test_trees_pass_through_a_compiled_model(models):
    """vLLM compiles every target but Qwen3.5 on a GPU. Dynamo traces it here, and the pieces run eagerly."""
    from vllm.compilation.counter import compilation_counter

    no_fusion = dict(fuse_norm_quant=False, fuse_act_quant=False, fuse_allreduce_rms=False)
    compiled = dict(mode=3, backend="eager", cudagraph_mode="NONE", pass_config=no_fusion)
    before = compilation_counter.num_piecewise_graphs_seen
    with models.serve("hybrid", "dflash", enforce_eager=False, compilation_config=compiled) as served:
        assert compilation_counter.num_piecewise_graphs_seen > before
        served.check_greedy([prompt(3), prompt(45)], 8)
        assert any(r.branched and r.mixed for r in served.rounds)
        served.check_drafts()
