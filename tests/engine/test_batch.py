"""A round on the meta device, which rejects every host sync and data-dependent shape."""

import pytest
import torch
import transformers as tf

from ddtree.builders import TREES, make_builder
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import parse_config
from ddtree.engine.batch import Batch, Speculation
from ddtree.kernels.backend import TORCH
from ddtree.sampling import Stages
from ddtree.target import Target
from tests.tiny import drafter_config, target_config

QWEN36_27B = dict(
    vocab_size=248320,
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
)
QWEN36_27B_DRAFTER = drafter_config(
    vocab_size=248320,
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=5,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    layer_types=["sliding_attention"] * 4 + ["full_attention"],
    sliding_window=2048,
    block_size=16,
    dflash_config={"mask_token_id": 248070, "target_layer_ids": [1, 16, 31, 46, 61]},
)


def meta_round(config, raw_drafter, tree):
    with torch.device("meta"):
        target = Target(tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), TORCH)
        backbone = (
            Backbone(parse_config(raw_drafter, {}, len(target.layers))).bfloat16().requires_grad_(False)
        )
    drafter = BlockDrafter(backbone, target.embed, target.head, TORCH)
    speculation = tree and Speculation(drafter, make_builder(tree, 15, 64, None), 16)
    batch = Batch(target, speculation, 2, 4096, Stages(random=True, filters=True, penalties=True))
    buffers = {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}
    batch.round(4096)
    assert all(getattr(batch, name) is buffer for name, buffer in buffers.items())  # a graph needs them fixed
    return batch


def test_a_round_at_the_shapes_of_qwen36_27b():
    batch = meta_round(tf.Qwen3_5TextConfig(**QWEN36_27B), QWEN36_27B_DRAFTER, "ddtree")
    assert batch.cache.state.shape == (48, 2, 48, 128, 128)  # one state a request, whatever the budget
    assert batch.cache.kv.shape == (16, 2, 2, 4, 4096 + 65, 256)


@pytest.mark.parametrize("tree", [None, *TREES])
def test_no_builder_syncs(tree):
    assert meta_round(target_config("qwen3_5_moe"), drafter_config(), tree).report.is_meta
