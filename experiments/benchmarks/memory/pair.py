"""A small random target and a windowed drafter for it, as checkpoints."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from ddtree.drafters.backbone import Backbone
from ddtree.drafters.config import parse_config
from ddtree.files import write_json

VOCAB_SIZE = 1024
TARGET_LAYERS = 3
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2**20,
}
DRAFTER = SIZES | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 512,
    "block_size": 16,
    "rope_theta": 10_000,
    "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 1]},
}


def save_pair(target_folder: Path, drafter_folder: Path) -> None:
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=TARGET_LAYERS)).save_pretrained(target_folder)
    write_json(drafter_folder / "config.json", DRAFTER)
    backbone = Backbone(parse_config(DRAFTER, {}, TARGET_LAYERS))
    save_file(backbone.state_dict(), drafter_folder / "model.safetensors")
