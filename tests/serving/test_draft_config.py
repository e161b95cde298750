"""What the plugin makes of a drafter's checkpoint before any weights load."""

import re

import pytest
import torch

from ddtree import DDTreeError
from ddtree.drafters.config import parse_config
from ddtree.drafters.families import ARCHITECTURES
from ddtree.drafters.shortlist import save_shortlist
from tests import tiny
from tests.drafters.common import DFLASH2, dspark, in_layout, random_tensors, save_random
from tests.drafters.faulty import FAULTY, GUESSED, Q_PROJ, save_faulty, save_guessed
from tests.serving.harness import SETTINGS, vllm


def configure(models, drafter, settings=None, **options):
    """The speculative config."""
    speculation = dict(model=str(drafter), speculator_options=options)
    arguments = models.arguments("dense", speculation=speculation, **settings or {})
    return vllm.EngineArgs(**arguments).create_engine_config().speculative_config


@pytest.fixture
def warnings(monkeypatch):
    from ddtree.serving.startup import config, draft_config

    said = []
    for logger, level in ((draft_config.logger, "warning"), (config.logger, "warning_once")):
        monkeypatch.setattr(logger, level, lambda message, *args: said.append(message % args))
    return said


@pytest.mark.parametrize("name", FAULTY)
def test_what_the_engine_refuses_is_refused_alike(models, tmp_path, name):
    with pytest.raises(ValueError, match=save_faulty(tmp_path, name)):
        configure(models, tmp_path)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({}, {Q_PROJ: torch.ones(128, tiny.HIDDEN)}, "wrong shapes"),
        (dict(draft_vocab_size=16), {"d2t": torch.arange(16)}, "d2t must hold offsets"),
    ],
)
def test_what_no_header_told_is_refused_as_the_weights_load(
    models, tmp_path, monkeypatch, keys, changes, message
):
    """As with a checkpoint in object storage."""
    monkeypatch.setattr("ddtree.serving.startup.draft_config.read_headers", lambda *args: {})
    raw = tiny.drafter_config(**keys)
    speculation = dict(model=str(tiny.save_drafter(tmp_path, raw, random_tensors(raw) | changes)))
    with pytest.raises(DDTreeError, match=message), models.serve("dense", speculation=speculation):
        pytest.fail("the engine started")


def test_only_architectures_that_vllm_runs_as_the_three_families_are_let_in():
    """This fails when a release gives one of our names to another model."""
    from vllm.model_executor.models.registry import _SPECULATIVE_DECODING_MODELS

    ours = {"qwen3_dflash", "qwen3_dflash2", "qwen3_dspark"}
    for name, (module, _) in _SPECULATIVE_DECODING_MODELS.items():
        # SpecForge and speculators give this name to Qwen3's layers, and vLLM to DeepSeek's.
        if module in ours or name == "DSparkDraftModel":
            assert name in ARCHITECTURES
        else:
            with pytest.raises(DDTreeError, match=name):
                parse_config(tiny.drafter_config(architectures=[name]), {}, tiny.LAYERS)


@pytest.mark.parametrize("rows", [64, 128])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_quantised_drafter_is_let_in_if_its_rows_are_right(models, tmp_path, is_packed, rows):
    from ddtree.serving.startup.draft_config import draft_config
    from ddtree.serving.startup.draft_tensors import check_tensors

    spec = configure(models, models.drafter("dflash"))
    spec.draft_model_config.quantization = "compressed-tensors"
    tensors = random_tensors(tiny.drafter_config())
    tensors |= {f"{Q_PROJ}_scale": torch.ones(rows, 1), "layers.0.self_attn.k_scale": torch.ones(1)}
    tensors[Q_PROJ] = torch.ones(rows, tiny.HIDDEN).to(torch.float8_e4m3fn)
    if is_packed:
        tensors[f"{Q_PROJ}_packed"] = tensors.pop(Q_PROJ)[:, ::8].float().int()
        tensors[f"{Q_PROJ}_shape"] = torch.tensor([rows, tiny.HIDDEN])
    if rows == 64:
        check_tensors(tensors, draft_config(spec), spec.draft_model_config)
    else:
        with pytest.raises(DDTreeError, match=r"q_proj\.weight is \[128"):
            check_tensors(tensors, draft_config(spec), spec.draft_model_config)


def test_settings_that_only_vllms_layers_implement_reach_them(models, tmp_path):
    scaling = dict(rope_type="linear", factor=2.0)
    raw = tiny.drafter_config()
    sinks = {f"layers.{layer}.self_attn.attention_sink_bias": torch.ones(4) for layer in range(2)}
    tensors = random_tensors(raw) | sinks
    raw |= dict(attention_sink_bias=True, attention_value_scale=0.5, rope_scaling=scaling)
    raw["dflash_config"]["is_neox_style"] = False
    given = configure(models, tiny.save_drafter(tmp_path, raw, tensors)).draft_model_config.hf_config
    assert given.dflash_config["attention_sink_bias"] and given.dflash_config["attention_value_scale"] == 0.5
    assert given.is_neox_style is False and given.rope_parameters == scaling | {"rope_theta": 1e4}


def test_a_backbone_under_text_config_keeps_its_rotation(models, tmp_path):
    flat = tiny.drafter_config()
    tensors = random_tensors(flat)
    flat["rope_theta"] = 5e5
    nested = {key: flat.pop(key) for key in ("dflash_config", "architectures")}
    nested |= {"model_type": "wrapped", "text_config": flat}
    given = configure(models, tiny.save_drafter(tmp_path, nested, tensors)).draft_model_config.hf_config
    assert given.rope_parameters == {"rope_type": "default", "rope_theta": 5e5}


def test_dflash2_under_model_optimizers_label_is_dflash2(models, tmp_path, warnings):
    drafting = tiny.drafter_config()["dflash_config"] | DFLASH2 | {"projector_type": "dflash2"}
    spec = configure(models, save_random(tmp_path, dflash_config=drafting))
    assert spec.draft_model_config.architectures == ["DFlash2ForTrees"] and not warnings


@pytest.mark.parametrize("name", GUESSED)
def test_a_guess_names_the_key_that_would_settle_it(models, tmp_path, warnings, name):
    message = save_guessed(tmp_path, name)
    configure(models, tmp_path)
    assert [warning for warning in warnings if re.search(message, warning)]


@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_only_a_bfloat16_drafter_leaves_a_float16_targets_dtype(models, tmp_path, stored):
    spec = configure(models, save_random(tmp_path, dtype=stored), dict(dtype="float16"))
    assert spec.draft_model_config.dtype == torch.float16


@pytest.fixture
def names_its_target(models, tmp_path, monkeypatch):
    """Saves a drafter in the speculators layout. vLLM takes only a hub id as its target."""
    target_id = f"someone/{tmp_path.name}"
    (tmp_path / "redirects").write_text(f"{target_id} {models.target('dense')[0]}")
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", str(tmp_path / "redirects"))

    def save(family):
        raw = tiny.drafter_config(**dspark() if family == "dspark" else {})
        config, tensors = in_layout("speculators", raw, random_tensors(raw))
        proposals = [dict(proposal_type="greedy", speculative_tokens=4)]
        config["speculators_model_type"] = family
        config["speculators_config"] = dict(proposal_methods=proposals, verifier=dict(name_or_path=target_id))
        return str(tiny.save_drafter(tmp_path / "drafter", config, tensors))

    return save


def configure_from(drafter, **speculation):
    settings = SETTINGS | dict(max_num_batched_tokens=256)
    return vllm.EngineArgs(model=drafter, speculative_config=speculation, **settings).create_engine_config()


@pytest.mark.parametrize("family", ["dflash", "dspark"])
def test_a_checkpoint_that_names_its_target_gets_the_default_budget(
    models, names_its_target, warnings, family
):
    drafter = names_its_target(family)
    config = configure_from(drafter, method="ddtree")
    assert config.model_config.model == str(models.target("dense")[0])
    assert (config.speculative_config.model, config.num_speculative_tokens) == (drafter, 63)
    assert not warnings


def test_with_such_a_checkpoint_a_given_budget_and_vllms_own_method_are_kept(names_its_target):
    drafter = names_its_target("dflash")
    assert configure_from(drafter, method="ddtree", num_speculative_tokens=20).num_speculative_tokens == 20
    stock = configure_from(drafter, method="dflash").speculative_config
    assert (stock.custom_method, stock.num_speculative_tokens) == (None, 4)


def test_an_rnn_head_that_needs_the_anchors_row_is_refused(models, tmp_path):
    with pytest.raises(ValueError, match="rnn Markov head with fill-in alignment"):
        configure(models, save_random(tmp_path, **dspark("rnn", sample_from_anchor=False)))


def test_a_mask_embedding_that_vllm_would_ignore_is_refused(models, tmp_path):
    (save_random(tmp_path, **dspark()) / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match="mask_embedding"):
        configure(models, tmp_path)


def test_the_shortlist_beside_the_drafter_can_be_turned_off(models, tmp_path):
    from ddtree.serving.startup.draft_config import shortlist_ids

    save_shortlist(save_random(tmp_path) / "shortlist.json", torch.tensor([7, 3]))
    assert shortlist_ids(configure(models, tmp_path)).tolist() == [3, 7]
    assert shortlist_ids(configure(models, tmp_path, shortlist=False)) is None


def test_a_shortlist_that_cannot_be_used_is_refused(models, tmp_path):
    file = tmp_path / "shortlist.json"
    with pytest.raises(ValueError, match=r"shortlist\.json"):
        configure(models, models.drafter("dflash"), shortlist=str(file))
    save_shortlist(file, torch.tensor([3, tiny.VOCAB]))
    with pytest.raises(ValueError, match=f"from 0 to {tiny.VOCAB - 1}"):
        configure(models, models.drafter("dflash"), shortlist=str(file))

    raw = tiny.drafter_config()
    tensors = random_tensors(raw) | {"lm_head.weight": torch.ones(tiny.VOCAB, tiny.HIDDEN)}
    for drafter in (models.drafter("dspark"), tiny.save_drafter(tmp_path / "with an lm_head", raw, tensors)):
        with pytest.raises(ValueError, match="is for a plain DFlash drafter"):
            configure(models, drafter, shortlist=str(file))
