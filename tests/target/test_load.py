import json
import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from ddtree.hub import read_json
from ddtree.target import load_target
from tests.target.quantise import change_config
from tests.tiny import EOS


def test_a_head_that_is_tied_at_the_top_of_the_config_alone(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5", True)[0], tmp_path / "target")
    text = read_json(folder / "config.json")["text_config"]
    del text["tie_word_embeddings"]
    change_config(folder, tie_word_embeddings=True, text_config=text)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    del tensors["lm_head.weight"]
    save_file(tensors | {"mtp.fc.weight": torch.ones(2)}, folder / "model.safetensors", {"format": "pt"})
    embedding = tensors["model.language_model.embed_tokens.weight"]
    assert torch.equal(load_target(folder, "cpu").head.matrix, embedding)


def test_without_a_generation_config_the_tokenizers_end_token_stops_too(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama")[0], tmp_path / "target")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(read_json(file) | {"eos_token": "t9"}))
    assert load_target(folder, "cpu").stop_ids == (EOS,)
    (folder / "generation_config.json").unlink()
    assert load_target(folder, "cpu").stop_ids == (EOS, 9)


def test_no_kernel_is_taken_from_the_hub(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("qwen3_moe")[0], tmp_path / "target")
    change_config(folder, attn_implementation="some/kernel", experts_implementation="sonicmoe")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with mock.patch("transformers.modeling_utils.kernelize", create=True) as kernelize:
        config = load_target(folder, "cpu").config
    assert not kernelize.called
    assert config._attn_implementation == "sdpa" and config._experts_implementation != "sonicmoe"
