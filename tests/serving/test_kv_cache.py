"""An FP8 KV cache, against transformers with keys, values and the prompt's queries rounded the same way."""

import copy

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.serving.harness import prompt

SCALES = dict(q=0.3, k=0.07, v=0.02)
PROMPT = 6


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def fp8_attention(module, query, key, value, mask, **options):
    """Each is [1, heads, tokens, D]. The backend quantises its queries, and a tree doesn't."""
    query = torch.cat([rounded(query[:, :, :PROMPT], SCALES["q"]), query[:, :, PROMPT:]], 2)
    key, value = rounded(key, SCALES["k"]), rounded(value, SCALES["v"])
    return sdpa_attention_forward(module, query, key, value, mask, **options)


@pytest.mark.parametrize(("target", "kernels"), [("dense", "torch"), ("hybrid", "triton")])
def test_branches_read_and_move_scaled_fp8_rows(models, target, kernels):
    AttentionInterface.register("fp8", fp8_attention)
    speculation = dict(speculator_options=dict(kernels=kernels))
    with models.serve(target, "dflash", speculation, kv_cache_dtype="fp8") as served:
        for attention in served.runner.verifier.attentions.values():
            assert attention.layer.kv_cache.element_size() == 1
            for name, scale in SCALES.items():  # as a calibrated checkpoint would
                getattr(attention.layer, f"_{name}_scale").fill_(scale)
                setattr(attention.layer, f"_{name}_scale_float", scale)
        unrounded = served.logprobs(prompt(PROMPT))
        served.model = copy.deepcopy(served.model)
        served.model.set_attn_implementation("fp8")
        assert (served.logprobs(prompt(PROMPT)) - unrounded).abs().max() > 1e-2

        served.check_greedy([prompt(PROMPT)], 12)
        assert sum(r.branched for r in served.rounds) >= 2
