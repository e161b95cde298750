import json
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4 import modeling_gemma4

from ddtree import DDTreeError
from ddtree.hub import read_json
from ddtree.target import load_target
from ddtree.target.config import check_architecture, max_length
from tests.target.quantise import change_config
from tests.tiny import EOS, save_target, target_config

TEXT = torch.arange(10, 30)


def test_a_head_that_is_tied_at_the_top_of_the_config_alone(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5", True)[0], tmp_path / "target")
    text = read_json(folder / "config.json")["text_config"]
    del text["tie_word_embeddings"]
    change_config(folder, tie_word_embeddings=True, text_config=text)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    del tensors["lm_head.weight"]
    save_file(tensors | {"mtp.fc.weight": torch.ones(2)}, folder / "model.safetensors", {"format": "pt"})
    embedding = tensors["model.language_model.embed_tokens.weight"]
    assert torch.equal(load_target(folder, "cpu").lm_head.matrix, embedding)


@pytest.fixture
def llama(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama")[0], tmp_path / "target")


def change(file, **changes):
    file.write_text(json.dumps(read_json(file) | changes))


def test_the_generation_config_and_the_tokenizer_both_end_a_turn(llama):
    change(llama / "tokenizer_config.json", eos_token="t9")
    change(llama / "generation_config.json", eos_token_id=[7, 8])
    assert load_target(llama, "cpu").stop_ids == (7, 8, 9)
    (llama / "generation_config.json").unlink()
    assert load_target(llama, "cpu").stop_ids == (EOS, 9)


@pytest.mark.parametrize(
    ("file", "alone", "message"),
    [
        ("adapter_config.json", False, "adapter"),
        ("adapter_config.json", True, "adapter"),
        ("adapter_model.safetensors", False, "adapter"),
        ("hf_quant_config.json", False, "quantised as its hf_quant_config.json"),
        ("generation_config.json", False, "generation_config.json must hold a JSON object"),
    ],
)
def test_a_file_beside_the_weights_is_not_ignored(llama, file, alone, message):
    (llama / file).write_text("[]")
    if alone:
        (llama / "config.json").unlink()
    with pytest.raises(DDTreeError, match=message):
        load_target(llama, "cpu")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "is_causal", False),
        ("llama", "logit_scale", 0.5),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_act", "gelu"),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("qwen3", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_next", "attn_output_gate", False),
        ("qwen3_next", "linear_allow_neg_eigval", True),
        ("gemma4", "use_bidirectional_attention", "all"),
    ],
)
def test_a_key_that_a_server_would_act_on_is_refused_by_name(family, key, value):
    text = target_config(family).to_dict()
    check_architecture("model", text)
    nested = {"model_type": text["model_type"], "text_config": text | {key: value}}
    for raw in [text | {key: value}] if key == "architectures" else [text | {key: value}, nested]:
        with pytest.raises(DDTreeError, match=key):
            check_architecture("model", raw)


def test_default_penalties_and_custom_code_draw_warnings(llama):
    change(llama / "generation_config.json", repetition_penalty=1.05, presence_penalty=0)
    change_config(llama, auto_map={"AutoModelForCausalLM": "modeling.Mine"})
    with pytest.warns(UserWarning) as caught:
        load_target(llama, "cpu")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "sets repetition_penalty=1.05. " in messages and "auto_map" in messages


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (dict(rope_scaling={"type": "linear", "factor": 2.5}), 250),
        (dict(rope_parameters={"rope_type": "yarn", "factor": 4}), 100),
        (dict(seq_length=60), 60),
        (dict(seq_length=60, model_max_length=300), 300),
    ],
)
def test_the_length_limit_is_vllms(keys, expected):
    assert max_length({"max_position_embeddings": 100} | keys) == expected


def logits(folder):
    target = load_target(folder, "cpu")
    return target.lm_head(target.read(TEXT)[0])


def test_a_llama_with_a_window_runs_as_mistral_does(llama, checkpoint):
    change_config(llama, sliding_window=4)
    mistral = transformers.MistralForCausalLM(target_config("mistral", sliding_window=4)).eval()
    mistral.load_state_dict(checkpoint("llama")[1].state_dict())
    torch.testing.assert_close(logits(llama), mistral(TEXT[None]).logits[0], atol=1e-4, rtol=0)


def test_gemmas_capped_scores_and_suppressed_tokens(tmp_path, monkeypatch):
    oracle = save_target(tmp_path, "gemma4")
    change_config(tmp_path, attn_logit_softcapping=2.0)
    change(tmp_path / "generation_config.json", suppress_tokens=[5, 6])
    capped = partial(modeling_gemma4.eager_attention_forward, softcap=2.0)
    monkeypatch.setattr(modeling_gemma4, "eager_attention_forward", capped)
    oracle.set_attn_implementation("eager")
    expected = oracle(TEXT[None]).logits[0]
    expected[:, 5:7] = -torch.inf
    torch.testing.assert_close(logits(tmp_path), expected, atol=1e-4, rtol=0)


def test_no_kernel_is_taken_from_the_hub(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("qwen3_moe")[0], tmp_path / "target")
    change_config(folder, attn_implementation="some/kernel", experts_implementation="sonicmoe")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with mock.patch("transformers.modeling_utils.kernelize", create=True) as kernelize:
        config = load_target(folder, "cpu").config
    assert not kernelize.called
    assert config._attn_implementation == "sdpa" and config._experts_implementation != "sonicmoe"
