"""Checkpoints that both the engine and the plugin must refuse, each with what the refusal names."""

import torch

from tests.drafters.common import DFLASH2, dspark, in_layout, random_tensors
from tests.tiny import HIDDEN, drafter_config, save_drafter

ONE = torch.ones(1)
Q_PROJ = "layers.1.self_attn.q_proj.weight"


def labelled(*architectures, **keys):
    return dict(architectures=list(architectures), **keys)


# The keys of a sound drafter; the keys and tensors that are then changed, or removed by None; the message
FAULTY = {
    "lilicorr": ({}, labelled("LiLiCorrDraftModel"), {}, "LiLiCorr family"),
    "lilicorr by its keys": ({}, dict(lilicorr_candidate_topk=8), {}, "LiLiCorr family"),
    "lilicorr by its tensors": ({}, {}, {"lilicorr.slot_embedding": ONE}, "LiLiCorr family"),
    "dspine": (DFLASH2, labelled("DSpineDraftModel"), {}, "DSpine family"),
    "dspine of speculators": ({}, dict(speculators_model_type="dspine"), {}, "DSpine family"),
    "dspine by its keys": ({}, dict(selected_prefix_code_bridge={"rank": 4}), {}, "DSpine family"),
    "xpress": ({}, labelled("Qwen3XPressModel", dflash_config=None), {}, "XPress family"),
    "xpress by its tensors": ({}, {}, {"xpress_head.w1.weight": ONE}, "XPress family"),
    "dfly": ({}, labelled("HYV4DFlyModel", dflash_config=None), {}, "DFly family"),
    "dfly in its target": ({}, dict(dflash_config=None, architectures=None, dfly_block_size=8), {}, "DFly"),
    "a later family": ({}, labelled("DFlash3DraftModel"), {}, "is a DFlash3DraftModel"),
    "a later family by its tensors": ({}, {}, {"refiner.weight": ONE}, "unknown tensors: refiner.weight"),
    "twice the rows": ({}, {}, {Q_PROJ: torch.ones(128, HIDDEN)}, r"q_proj.weight is \[128, \d+\], not \[64"),
    "a layer too many": ({}, dict(num_hidden_layers=1), {}, "unknown tensors: layers.1"),
    "a missing norm": ({}, {}, {"hidden_norm.weight": None}, "missing tensors: hidden_norm.weight"),
    "a missing head": (dspark(), {}, {"markov_head.markov_w2.weight": None}, "missing tensors: markov_head"),
    "no map of tokens": (dict(draft_vocab_size=16), {}, {"d2t": None}, "missing tensors: d2t"),
    "fp8 with no scales": ({}, {}, {Q_PROJ: torch.ones(64, HIDDEN).to(torch.float8_e4m3fn)}, "mistyped"),
    "no base of the angles": ({}, dict(rope_theta=None), {}, "has no `rope_theta`"),
    "a setting that vllm ignores": ({}, dict(attn_logit_softcapping=30), {}, "attn_logit_softcapping"),
    "another target's width": ({}, dict(target_hidden_size=8), {}, "target_hidden_size"),
    "text for a flag": ({}, dict(sample_from_anchor="false"), {}, "`sample_from_anchor` must be true or"),
    "another projector": ({}, dict(projector_type="other"), {}, "projector_type"),
    "another target": ({}, dict(hidden_size=64), {}, "for another target"),
}
# Checkpoints that leave something to be guessed: their keys, their layout, and the warning
GUESSED = {
    "anchor-first": (dspark(), "z-lab", r"no sample_from_anchor, so true \(anchor-first\)"),
    "fill-in": (dspark(), "speculators", r"no sample_from_anchor, so false \(fill-in\)"),
    "taps": (dict(dflash_config={"mask_token_id": 3}), "z-lab", "no target_layer_ids"),
}


def save_faulty(folder, name):
    """Returns what the refusal must say."""
    keys, changed_keys, changed_tensors, message = FAULTY[name]
    raw = drafter_config(**keys)
    tensors = random_tensors(raw) | changed_tensors
    raw = {key: value for key, value in (raw | changed_keys).items() if value is not None}
    save_drafter(folder, raw, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    return message


def save_guessed(folder, name):
    """Returns what the warning must say."""
    keys, layout, message = GUESSED[name]
    raw = drafter_config(**keys)
    config, tensors = in_layout(layout, raw, random_tensors(raw))
    if layout == "speculators":
        del config["sample_from_anchor"]
        config["speculators_config"] = {}  # vLLM tells the layout by this key.
    save_drafter(folder, config, tensors)
    return message
