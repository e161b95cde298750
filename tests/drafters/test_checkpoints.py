"""Layouts, refusals, and the real configs at full size."""

import json

import pytest
import torch
import transformers as tf

from ddtree import DDTreeError
from ddtree.drafters import load_drafter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import parse_config
from ddtree.drafters.families import is_block_drafter
from ddtree.drafters.heads import DraftHeads
from ddtree.drafters.keys import unknown_keys
from ddtree.kernels.backend import TORCH
from ddtree.target import Target, load_target
from ddtree.target.config import check_architecture
from tests import published
from tests.drafters.common import (
    DFLASH2,
    dspark,
    history,
    in_layout,
    random_tensors,
    random_text,
    save_random,
)
from tests.drafters.faulty import FAULTY, GUESSED, save_faulty, save_guessed
from tests.tiny import HIDDEN, drafter_config, save_drafter

FULL, TWO_WAY, CAUSAL = (0,), (False,), (True,)
FIVE, EIGHT = (1, 9, 17, 25, 33), (1, 6, 11, 16, 22, 27, 32, 37)
# family, taps, block, windows, causal, anchor-first
DRAFTERS = {
    "incoai--Qwen3.6-35B-A3B-DFlash2": ("DFlash2", EIGHT, 8, (2048,) * 6, TWO_WAY * 6, False),
    "z-lab--Qwen3.5-4B-DFlash": (
        "DFlash",
        tuple(range(1, 30, 4)),
        16,
        (4096,) * 5 + FULL,
        CAUSAL * 5 + TWO_WAY,
        False,
    ),
    "z-lab--Qwen3.6-35B-A3B-DFlash.before-retrain": (
        "DFlash",
        (1, 10, 19, 28, 37),
        16,
        FULL * 8,
        TWO_WAY * 8,
        False,
    ),
    "z-lab--Qwen3.8-27B-DFlash2": ("DFlash2", (5, 19, 33, 47, 61), 8, (2048,) * 5, TWO_WAY * 5, False),
    "z-lab--Qwen3.6-35B-A3B-DFlash": (
        "DFlash",
        EIGHT,
        16,
        (4096,) * 5 + FULL,
        CAUSAL * 5 + TWO_WAY,
        False,
    ),
    "specforge--qwen3-8b-dflash": ("DFlash", FIVE, 16, FULL * 5, TWO_WAY * 5, False),
    "specforge--qwen3.6-27b-dflash": (
        "DFlash",
        (1, 16, 31, 46, 61),
        16,
        (2048,) * 4 + FULL,
        CAUSAL * 4 + TWO_WAY,
        False,
    ),
    "specforge--qwen3.6-27b-dspark": ("DSpark", (2, 17, 32, 47, 62), 16, FULL * 5, TWO_WAY * 5, True),
    "speculators--user-trained-dflash": ("DFlash", (0, 9, 18, 27, 36), 16, FULL * 8, TWO_WAY * 8, False),
    "torchspec--qwen3-8b-dspark": ("DSpark", FIVE, 15, FULL * 5, TWO_WAY * 5, True),
    "torchspec--qwen3.6-35b-a3b-dflash": ("DFlash", EIGHT, 16, FULL * 6, TWO_WAY * 6, False),
}
# layers, hidden size, and billions of parameters
TARGETS = {
    "Qwen--Qwen3-4B": (36, 2560, 4.0),
    "Qwen--Qwen3-8B": (36, 4096, 8.2),
    "Qwen--Qwen3.5-27B": (64, 5120, 26.9),
    "Qwen--Qwen3.6-27B": (64, 5120, 26.9),
    "Qwen--Qwen3.5-35B-A3B": (40, 2048, 34.7),
    "Qwen--Qwen3.6-35B-A3B": (40, 2048, 34.7),
}


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


@pytest.mark.parametrize("layout", ["specforge", "deepspec", "torchspec", "speculators", "model optimizer"])
def test_every_layout_gives_the_same_lattice(tmp_path, target, layout):
    raw, (tokens, taps) = drafter_config(**dspark("gated")), random_text(9)
    expected, ours = (
        load_drafter(
            save_drafter(tmp_path / name, *in_layout(name, raw, random_tensors(raw))), target, 5
        ).lattices_at(tokens, taps, torch.tensor([8]), 5, 4)
        for name in ("z-lab", layout)
    )
    torch.testing.assert_close(ours.logq, expected.logq)
    assert torch.equal(ours.tokens, expected.tokens)


@pytest.mark.filterwarnings("error")
def test_dflash2_under_model_optimizers_label_gives_the_same_lattice(tmp_path, target):
    drafting = drafter_config()["dflash_config"] | DFLASH2
    tokens, taps = random_text(9)
    expected, ours = (
        load_drafter(save_random(tmp_path / name, dflash_config=drafting | label), target).lattices_at(
            tokens, taps, torch.tensor([8]), 5, 4
        )
        for name, label in (("plain", {}), ("labelled", {"projector_type": "dflash2"}))
    )
    assert ours.logq.shape[2] > 1  # the selector's states
    assert torch.equal(ours.logq, expected.logq) and torch.equal(ours.tokens, expected.tokens)


@pytest.mark.parametrize("name", FAULTY)
def test_other_families_and_faulty_checkpoints_are_refused_by_name(tmp_path, target, name):
    with pytest.raises(DDTreeError, match=save_faulty(tmp_path, name)):
        load_drafter(tmp_path, target)


@pytest.mark.parametrize("name", GUESSED)
def test_a_guess_names_the_key_that_would_settle_it(tmp_path, target, name):
    with pytest.warns(UserWarning, match=save_guessed(tmp_path, name)):
        load_drafter(tmp_path, target)


@pytest.mark.filterwarnings("error")
def test_a_markov_head_on_a_backbone_that_is_stated_to_fill_in_draws_no_warning(tmp_path, target):
    drafter = load_drafter(save_random(tmp_path, **dspark(sample_from_anchor=False)), target)
    assert drafter.depth(5) == 4


def test_a_missing_block_size_warns_and_is_15_for_dspark(tmp_path, target):
    raw = drafter_config(**dspark())
    with pytest.warns(UserWarning, match="no block_size, so 15"):
        drafter = load_drafter(
            save_drafter(tmp_path, *in_layout("torchspec", raw, random_tensors(raw))), target
        )
    assert drafter.depth(drafter.block_size) == 15


def test_deepspec_files_are_anchor_first_without_a_head(tmp_path, target):
    raw = drafter_config(markov_rank=0)
    drafter = load_drafter(save_drafter(tmp_path, *in_layout("deepspec", raw, random_tensors(raw))), target)
    assert drafter.config.anchor_first and drafter.config.family == "DFlash"


REDUCED, ONE = dict(draft_vocab_size=16), torch.ones(1)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({}, {"fc.weight": None, "fc.weight_packed": ONE.int()}, "unknown tensors: fc.weight_packed"),
        ({}, {"norm.weight": torch.ones(HIDDEN).to(torch.float8_e4m3fn)}, "quantised .*norm.weight"),
        ({}, {"markov_head.other": ONE}, "unknown tensors: markov_head.other"),
        ({}, {"final_norm.weight": torch.ones(HIDDEN)}, "norm.weight twice"),
        ({}, {"candidate_selector.successor_codebook": ONE}, "conv_group_size"),
        (dspark(), {"markov_head.gate_proj.weight": ONE}, "unknown tensors: markov_head.gate_proj"),
        (dspark(), {"markov_head.markov_w2.weight": None}, "missing tensors: markov_head.markov_w2"),
        (DFLASH2, {"layers.1.mlp_conv.base_kernel": None}, "missing tensors: layers.1.mlp_conv"),
        (REDUCED, {"lm_head.weight": None}, "missing tensors: lm_head"),
        (REDUCED, {"d2t": None}, "missing tensors: d2t"),
        (REDUCED, {"d2t": torch.arange(16)}, "d2t must hold offsets"),
        (REDUCED, {"d2t": torch.full((16,), 90), "t2d": None}, "d2t must hold offsets"),
    ],
)
def test_tensors_that_would_be_dropped_stop_the_load(tmp_path, target, keys, changes, message):
    raw = drafter_config(**keys)
    tensors = {name: t for name, t in (random_tensors(raw) | changes).items() if t is not None}
    with pytest.raises(DDTreeError, match=message):
        load_drafter(save_drafter(tmp_path, raw, tensors), target)


@pytest.mark.parametrize(
    "changes",
    [
        dict(markov_head_type="lstm"),
        dict(num_attention_heads=0),
        dict(block_size="16"),
        dict(target_hidden_size=8),
        dict(num_key_value_heads=3),
        dict(rope_theta="1e4"),
        dict(rms_norm_eps=-1),
        dict(sliding_window=0, layer_types=["sliding_attention"] * 2),
        dict(layer_types=2),
        dict(shift_label="false"),
    ],
)
def test_a_bad_key_is_named(tmp_path, target, changes):
    (save_random(tmp_path) / "config.json").write_text(json.dumps(drafter_config(**changes)))
    with pytest.raises(DDTreeError, match=next(iter(changes))):
        load_drafter(tmp_path, target)


def test_a_mask_embedding_is_refused(tmp_path, target):
    (save_random(tmp_path) / "mask_embedding.pt").touch()
    with pytest.raises(DDTreeError, match="mask_embedding"):
        load_drafter(tmp_path, target)


def meta_shapes(config):
    with torch.device("meta"):
        return {
            name: list(t.shape)
            for name, t in (Backbone(config).state_dict() | DraftHeads(config).state_dict()).items()
        }


def documented_shapes(raw, family, taps):
    c = raw.get("transformer_layer_config", raw)
    hidden, mlp, vocab, size = (
        c["hidden_size"],
        c["intermediate_size"],
        c["vocab_size"],
        c.get("head_dim", 128),
    )
    queries, keys = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    top = {"fc.weight": [hidden, taps * hidden], "hidden_norm.weight": [hidden], "norm.weight": [hidden]}
    attention = dict(q_proj=[queries, hidden], k_proj=[keys, hidden], v_proj=[keys, hidden])
    attention |= dict(o_proj=[hidden, queries], q_norm=[size], k_norm=[size])
    layer = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    layer |= {f"mlp.{name}_proj.weight": [mlp, hidden] for name in ("gate", "up")}
    layer |= {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    layer["mlp.down_proj.weight"] = [hidden, mlp]
    if family == "DSpark":
        top |= {f"markov_head.markov_w{i}.weight": [vocab, 256] for i in (1, 2)}
        top |= {"confidence_head.proj.weight": [1, hidden + 256], "confidence_head.proj.bias": [1]}
    if family == "DFlash2":
        top |= {f"candidate_selector.{end}cessor_codebook": [vocab, 256] for end in ("prede", "suc")}
        top["candidate_selector.hidden_projection.weight"] = [256, hidden]
        for part in ("attention", "mlp"):
            layer[f"{part}_conv.base_kernel"] = [2, 2, hidden]
            layer[f"{part}_conv.kernel_projection.weight"] = [hidden // 4, hidden]
    return top | {f"layers.{i}.{name}": s for i in range(c["num_hidden_layers"]) for name, s in layer.items()}


@pytest.mark.parametrize("name", published.DRAFTERS)
def test_a_real_drafter_builds_at_full_size(name):
    raw = published.config(name)
    c = parse_config(raw, {}, 64)
    assert is_block_drafter(raw) and unknown_keys(raw) == []
    assert (c.family, c.taps, c.block_size, c.windows, c.causal, c.anchor_first) == DRAFTERS[name]
    assert (c.rope_theta, c.yarn is not None) == (1e6 if "qwen3-8b" in name else 1e7, "before" in name)
    assert meta_shapes(c) == documented_shapes(raw, c.family, len(c.taps))
    assert parse_config(raw, meta_shapes(c), 64) == c  # the tensors tell what the config told


@pytest.mark.parametrize("name", ["z-lab--Qwen3.8-27B-DFlash2", "specforge--qwen3.6-27b-dspark"])
def test_a_real_drafter_drafts_at_full_size(name):
    config = parse_config(published.config(name), {}, 64)
    with torch.device("meta"), torch.no_grad():
        embed = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        state = BlockDrafter(Backbone(config), embed, lm_head, TORCH).new_state(1, 64, 3)
        lattice = state.draft(history(torch.zeros(64, dtype=torch.int64), 40), 64)
    assert lattice.tokens.shape == {"DFlash2": (1, 2, 16, 16), "DSpark": (1, 3, 17, 16)}[config.family]


@pytest.mark.parametrize("name", published.TARGETS)
def test_a_real_target_builds_at_full_size(name):
    raw = published.config(name)
    check_architecture(name, raw)
    assert not is_block_drafter(raw)
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(**raw).get_text_config())
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    built = Target(model, TORCH)
    assert (len(built.layers), built.hidden_size, round(model.num_parameters() / 1e9, 1)) == TARGETS[name]
    assert not name.endswith("27B") or shapes == published.tensors_of_27b()
