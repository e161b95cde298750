"""Config keys that servers and trainers act on, and vocabularies stated without their padding."""

import pytest
import torch
import transformers

from ddtree import DDTreeError, Engine, SamplingParams
from ddtree.drafters import load_drafter
from ddtree.drafters.config import parse_config
from ddtree.drafters.keys import BACKBONE_VALUES, FAMILY_VALUES, unknown_keys
from ddtree.target import load_target
from tests.drafters.common import (
    DFLASH2,
    dspark,
    hidden_at,
    history,
    logits_of,
    paths,
    random_tensors,
    random_text,
    save_random,
)
from tests.tiny import HIDDEN, LAYERS, MASK, VOCAB, drafter_config, drafter_tensors, save_drafter, save_target

ANCHOR = torch.tensor([8])


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


def config_with(drafting):
    return parse_config(drafter_config(dflash_config={"mask_token_id": MASK} | drafting), {}, LAYERS)


@pytest.mark.parametrize(
    ("other_name", "usual_name"),
    [
        ({"causal_head": True}, {"causal": True}),
        ({"dflash_query_causal": True}, {"causal": True}),
        ({"dspark_bonus_anchor": False}, {"sample_from_anchor": True}),
        ({"logit_scale": 0.5}, {"output_multiplier": 0.5}),
        ({"eagle_aux_hidden_state_layer_ids": [3, 1]}, {"target_layer_ids": [2, 0]}),
        ({"dspark_target_layer_ids": [2, 0]}, {"target_layer_ids": [2, 0]}),
        ({"layer_ids": [3, 1]}, {"target_layer_ids": [2, 0]}),
        (
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4},
        ),
    ],
)
def test_another_name_for_a_setting_is_honoured(other_name, usual_name):
    assert config_with(other_name) == config_with(usual_name) != config_with({})
    assert unknown_keys(other_name) == []


def test_a_backbone_under_text_config_is_read():
    flat = drafter_config()
    nested = {"dflash_config": flat.pop("dflash_config"), "text_config": flat}
    assert parse_config(nested, {}, LAYERS) == parse_config(drafter_config(), {}, LAYERS)


@pytest.mark.parametrize("key", [*FAMILY_VALUES, *BACKBONE_VALUES])
def test_a_setting_that_is_not_implemented_is_refused_by_name(key):
    with pytest.raises(DDTreeError, match=f"`{key}: 7`"):
        config_with({key: 7})


def test_settings_of_the_layers_are_left_to_vllm_when_it_runs_them():
    raw = drafter_config(attention_sink_bias=True, rope_scaling={"rope_type": "llama3"})
    assert parse_config(raw, {}, LAYERS, own_backbone=False).block_size == 5


def test_a_drafter_of_a_newer_format_is_refused():
    with pytest.raises(DDTreeError, match="format 2"):
        parse_config(drafter_config(ddtree_format=2), {}, LAYERS)


def test_lists_of_taps_that_disagree_are_refused():
    with pytest.raises(DDTreeError, match="target_layer_ids and eagle_aux_hidden_state_layer_ids"):
        config_with({"target_layer_ids": [0, 1], "eagle_aux_hidden_state_layer_ids": [0, 1]})


def test_unknown_keys_are_named_in_one_warning(tmp_path, target):
    raw = drafter_config(twist=2, unset=None)
    raw["dflash_config"]["noise_scale"] = 0.1
    with pytest.warns(UserWarning, match=r"ignores them: dflash_config\.noise_scale, twist\. ") as caught:
        load_drafter(save_drafter(tmp_path, raw), target)
    assert len(caught) == 1


def test_a_markov_head_chooses_among_the_backbones_top_k(tmp_path, target):
    drafter = load_drafter(save_random(tmp_path, **dspark(dspark_draft_topk=3)), target)
    tokens, taps = random_text(9)
    best = logits_of(drafter, hidden_at(drafter, tokens, taps, ANCHOR, 2))[0].topk(3).indices
    offered = {path for path in paths(drafter.lattices_at(tokens, taps, ANCHOR, 2, 16)) if len(path) == 2}
    assert offered == set(map(tuple, torch.cartesian_prod(*best).tolist()))


@pytest.mark.parametrize(
    ("family", "stated", "scale"),
    [("gemma4", {}, HIDDEN**0.5), ("gemma4", {"input_embedding_scale": 2.0}, 2.0), ("gpt_oss", {}, 1.0)],
)
def test_embeddings_take_the_targets_scale_and_logits_only_the_drafters_cap(
    tmp_path, checkpoint, family, stated, scale
):
    reference = pytest.importorskip("dflash.model")
    folder, model = checkpoint(family)
    raw = drafter_config(final_logit_softcapping=3.0, **stated)
    drafter = load_drafter(save_drafter(tmp_path, raw), load_target(folder, "cpu"))
    oracle = reference.DFlashDraftModel(transformers.Qwen3Config.from_pretrained(tmp_path)).eval()
    oracle.requires_grad_(False).load_state_dict(drafter_tensors(raw))

    tokens, taps = random_text(9)
    block = scale * model.get_input_embeddings().weight[torch.tensor([[tokens[8], *[MASK] * 4]])]
    hidden = oracle(position_ids=torch.arange(13)[None], noise_embedding=block, target_hidden=taps[None, :8])
    expected = oracle.compute_logits(hidden, model.lm_head)[:, 1:].log_softmax(-1).topk(3).values
    state = drafter.new_state(1, 16, 5)
    state.prefill(0, 0, tokens[None, :8], taps[None, :8])
    torch.testing.assert_close(state.draft(history(tokens, 8), 3).logq[:, :, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["dflash", "own tables", "dspark", "dflash2", "language model"])
def test_a_drafter_may_state_the_unpadded_vocabulary(tmp_path, target, family):
    unpadded = VOCAB - 6
    if family == "language model":
        save_target(tmp_path, "qwen3", vocab_size=unpadded)
    else:
        raw = drafter_config(vocab_size=unpadded, **{"dspark": dspark(), "dflash2": DFLASH2}.get(family, {}))
        raw["dflash_config"]["mask_token_id"] = unpadded  # the first row of padding, as in z-lab's drafters
        tables = ("embed_tokens.weight", "lm_head.weight") if family == "own tables" else ()
        save_drafter(tmp_path, raw, random_tensors(raw) | {n: torch.randn(unpadded, HIDDEN) for n in tables})
    drafter = load_drafter(tmp_path, target)

    prompt = [5, VOCAB - 2, VOCAB - 1]
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
    (output,) = Engine(target, None, drafter, "ddtree", 6).generate(prompt, params)
    assert output.token_ids == Engine(target).generate(prompt, params)[0].token_ids
    tokens = torch.tensor(prompt)
    lattice = drafter.lattices_at(tokens, target.read(tokens, drafter.taps)[1], torch.tensor([2]), 3, VOCAB)
    assert lattice.tokens.max() < unpadded and lattice.logq[0, 0, 0, 0].isfinite()


def test_a_much_smaller_vocabulary_is_another_targets(tmp_path, target):
    with pytest.raises(DDTreeError, match="its vocabulary is 64"):
        load_drafter(save_random(tmp_path, vocab_size=64), target)
