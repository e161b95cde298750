import json

import pytest
import torch
import transformers

from ddtree import DDTreeError
from ddtree.drafters import load_drafter
from ddtree.drafters.config import parse_config, to_zlab
from ddtree.drafters.shortlist import SHORTLIST_FILE, save_shortlist
from ddtree.target import load_target
from ddtree.tree import History
from tests.drafters.common import hidden_at, hidden_in, logits_of
from tests.tiny import HIDDEN, LAYERS, MASK, VOCAB, drafter_config, drafter_tensors, save_drafter

SLIDING = dict(
    layer_types=["sliding_attention", "full_attention"], sliding_window=16, use_sliding_window=True
)
VARIANTS = {
    "full": {},
    "sliding": SLIDING,
    "window below the block": SLIDING | dict(sliding_window=3),
    "two-way sliding": SLIDING | dict(is_causal=False, sliding_window=3),
    "forced causal": dict(is_causal=True),
    "yarn": dict(rope_scaling=dict(rope_type="yarn", factor=64.0, original_max_position_embeddings=16)),
    "scaled": dict(
        attention_bias=True, input_embedding_scale=2.0, output_multiplier=0.5, final_logit_softcapping=3.0
    ),
}


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


def text_and_taps(length):
    torch.manual_seed(length)
    return torch.randint(VOCAB, (length + 1,)), torch.randn(length, 2 * HIDDEN)


def cached_logits(drafter, tokens, taps):
    """As the engine gets them: some context by prefill, and the rest by a commit with rejected rows."""
    length = len(taps)
    state, split = drafter.new_state(1, length + 16, 5), length - 2

    def history(position):
        return History(
            tokens[None], torch.tensor([position]), position, torch.zeros(1).long(), torch.zeros(1)
        )

    state.prefill(0, 0, tokens[None, :split], taps[None, :split])
    hidden_in(drafter, state.draft, history(split))
    rows = torch.cat([taps[split:], torch.randn(3, taps.shape[1])])
    state.commit(history(split), torch.zeros(1, 5).long(), rows[None], torch.tensor([2]))
    return logits_of(drafter, hidden_in(drafter, state.draft, history(length)))[0]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("anchor_first", [False, True])
def test_logits_match_the_dflash_package(tmp_path, target, variant, anchor_first):
    reference = pytest.importorskip("dflash.model")
    config = drafter_config(**VARIANTS[variant], shift_label=anchor_first)
    drafter = load_drafter(save_drafter(tmp_path, config), target)
    oracle = reference.DFlashDraftModel(transformers.Qwen3Config.from_pretrained(tmp_path)).eval()
    oracle.load_state_dict(drafter_tensors(config))

    tokens, taps = text_and_taps(40)
    block = target.embed(torch.tensor([[tokens[-1], *[MASK] * 4]])) * config.get("input_embedding_scale", 1)
    with torch.no_grad():
        hidden = oracle(position_ids=torch.arange(45)[None], noise_embedding=block, target_hidden=taps[None])
    expected = oracle.compute_logits(hidden, target.lm_head)[0, 0 if anchor_first else 1 :]
    torch.testing.assert_close(cached_logits(drafter, tokens, taps), expected, atol=1e-4, rtol=0)


def test_rows_outside_the_window_do_not_move_the_logits(tmp_path, target):
    config = drafter_config(layer_types=["sliding_attention"] * 2, sliding_window=16)
    drafter = load_drafter(save_drafter(tmp_path, config), target)
    tokens, taps = text_and_taps(64)
    before = cached_logits(drafter, tokens, taps)
    taps[3] += 5
    assert torch.equal(cached_logits(drafter, tokens, taps), before)
    taps[55] += 5
    assert not torch.allclose(cached_logits(drafter, tokens, taps), before, atol=1e-3)


@pytest.mark.parametrize("length", [5, 50, 500])
@pytest.mark.parametrize("variant", ["sliding", "two-way sliding"])
def test_the_training_pass_equals_the_cached_pass(tmp_path, target, length, variant):
    drafter = load_drafter(save_drafter(tmp_path, drafter_config(**VARIANTS[variant])), target)
    tokens, taps = text_and_taps(length)
    tokens[-2] = tokens[-1]  # so that the shifted block differs in its place alone
    shifted, training = logits_of(
        drafter, hidden_at(drafter, tokens, taps, torch.tensor([length - 1, length]), 5)
    )
    cached = cached_logits(drafter, tokens, taps)
    torch.testing.assert_close(cached, training, atol=1e-4, rtol=0)
    assert (cached - shifted).abs().max() > 1e-2


def test_every_layout_gives_the_same_taps(tmp_path, target):
    bare = drafter_config(dflash_config=None)
    layouts = [
        drafter_config(dflash_config={"mask_token_id": MASK, "target_layer_ids": [1, 0]}),
        bare | {"mask_token_id": MASK, "target_layer_ids": [1, 0], "target_num_hidden_layers": LAYERS},
        {
            "speculators_model_type": "dflash",
            "transformer_layer_config": bare,
            "mask_token_id": MASK,
            "aux_hidden_state_layer_ids": [2, 1],
        },
    ]
    for index, layout in enumerate(layouts):
        drafter = load_drafter(save_drafter(tmp_path / str(index), layout), target)
        assert drafter.taps == (1, 0)
        assert "taps [1, 0]" in drafter.describe()


def test_default_taps_are_spread_over_the_target():
    config = drafter_config(num_hidden_layers=5, dflash_config={"mask_token_id": MASK})
    assert parse_config(config, {}, 36).taps == (1, 9, 17, 25, 33)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_config_survives_saving(variant):
    config = parse_config(drafter_config(**VARIANTS[variant]), {}, LAYERS)
    assert parse_config(json.loads(json.dumps(to_zlab(config, LAYERS))), {}, LAYERS) == config


def test_a_shipped_embedding_and_head_win(tmp_path, target):
    own = {"embed_tokens.weight": torch.randn(VOCAB, HIDDEN), "lm_head.weight": torch.randn(VOCAB, HIDDEN)}
    drafter = load_drafter(save_drafter(tmp_path, tensors=drafter_tensors(drafter_config()) | own), target)
    assert torch.equal(drafter.blocks(torch.tensor([7]), 2)[0], own["embed_tokens.weight"][[7, MASK]])
    torch.testing.assert_close(logits_of(drafter, torch.eye(HIDDEN)), own["lm_head.weight"].T)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(rope_theta=None), "rope_theta"),
        (dict(layer_types=["sliding_attention"] * 2), "sliding_window"),
        (dict(fc_norm=True), "fc_norm"),
        (dict(vocab_size=VOCAB + 1), "vocabulary"),
        (dict(intermediate_size=8), "wrong shapes"),
        (dict(num_hidden_layers=1), "unknown tensors: layers.1"),
        (dict(num_hidden_layers=3), "missing tensors: layers.2"),
        (dict(dflash_config={"target_layer_ids": [0, 1]}), "mask_token_id"),
        (dict(dflash_config={"target_layer_ids": [0, 9], "mask_token_id": MASK}), "taps layers"),
    ],
)
def test_a_wrong_checkpoint_is_refused(tmp_path, target, changes, message):
    save_drafter(tmp_path, drafter_config(**changes), drafter_tensors(drafter_config()))
    with pytest.raises(DDTreeError, match=message):
        load_drafter(tmp_path, target)


def test_a_shortlist_limits_the_candidates_and_keeps_their_order(tmp_path, target):
    tokens, taps = text_and_taps(10)
    full = load_drafter(save_drafter(tmp_path), target).lattices_at(tokens, taps, torch.tensor([9]), 5, VOCAB)
    save_shortlist(tmp_path / SHORTLIST_FILE, torch.arange(3, VOCAB, 5))
    short = load_drafter(tmp_path, target).lattices_at(tokens, taps, torch.tensor([9]), 5, VOCAB)
    assert short.tokens.flatten().tolist() == full.tokens[full.tokens % 5 == 3].tolist()
    save_shortlist(tmp_path / "other.json", torch.tensor([9, 4]))
    named = load_drafter(tmp_path, target, shortlist=tmp_path / "other.json")
    assert named.lattices_at(tokens, taps, torch.tensor([9]), 5, VOCAB).tokens.unique().tolist() == [4, 9]
    save_shortlist(tmp_path / SHORTLIST_FILE, torch.tensor([VOCAB]))
    with pytest.raises(DDTreeError, match="token_ids"):
        load_drafter(tmp_path, target)
