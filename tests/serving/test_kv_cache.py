"""An FP8 KV cache, against transformers with keys, values and the prompt's queries rounded the same way."""

import copy

import torch
from transformers import AttentionInterface

from tests.serving.harness import prompt

SCALES = dict(q=0.3, k=0.07, v=0.02)
PROMPT = 6
CAP = 2.0


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def fp8_attention(module, query, key, value, mask, scaling, **options):
    """Each is [1, heads, tokens, D]. The backend quantises its queries, and a tree doesn't."""
    query = torch.cat([rounded(query[:, :, :PROMPT], SCALES["q"]), query[:, :, PROMPT:]], 2)
    key, value = rounded(key, SCALES["k"]), rounded(value, SCALES["v"])
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    scores = CAP * torch.tanh(scaling * query @ key.mT / CAP)
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1) @ value).transpose(1, 2), None


def test_branches_read_and_move_scaled_fp8_rows_under_capped_scores(models):
    AttentionInterface.register("fp8", fp8_attention)
    speculation = dict(speculator_options=dict(kernels="triton"))
    with models.serve("dense", "dflash", speculation, kv_cache_dtype="fp8") as served:
        for attention in served.runner.verifier.attentions.values():
            assert attention.layer.kv_cache.element_size() == 1
            attention.layer.impl.logits_soft_cap = CAP  # No family that is tested here has a cap.
            for name, scale in SCALES.items():  # as a calibrated checkpoint would
                getattr(attention.layer, f"_{name}_scale").fill_(scale)
                setattr(attention.layer, f"_{name}_scale_float", scale)
        served.model = copy.deepcopy(served.model)
        served.model.set_attn_implementation("fp8")
        served.check_greedy([prompt(PROMPT)], 12)
        assert sum(r.branched for r in served.rounds) >= 2
