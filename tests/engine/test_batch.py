"""A round on the meta device, which rejects every host sync and data-dependent shape."""

import gc
import warnings
from unittest import mock

import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

from ddtree import graphs
from ddtree.builders import TREES, TreeSpec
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
    drafter = BlockDrafter(backbone, target.embed, target.lm_head, TORCH)
    speculation = tree and Speculation(drafter, TreeSpec(tree, 64).builder(15), 16)
    batch = Batch(target, speculation, 2, 4096, Stages(random=True, filters=True, penalties=True))
    buffers = {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}
    batch.round(4096)
    assert all(getattr(batch, name) is buffer for name, buffer in buffers.items())  # a graph needs them fixed
    return batch


def test_a_round_at_the_shapes_of_qwen36_27b():
    batch = meta_round(tf.Qwen3_5TextConfig(**QWEN36_27B), QWEN36_27B_DRAFTER, "ddtree")
    assert batch.cache.state.shape == (48, 2, 48, 128, 128)  # one state a request, whatever the budget
    assert batch.cache.kv[0].shape == (16, 2, 2 * 131, 4, 32, 256)  # 131 pages hold the text and a tree


@pytest.mark.parametrize("tree", [None, *TREES])
def test_no_builder_syncs(tree):
    assert meta_round(target_config("qwen3_5_moe"), drafter_config(), tree).last_round.accepted.tokens.is_meta


def test_the_bookkeeping_of_a_round_is_a_few_launches(monkeypatch):
    batch = meta_round(target_config("qwen3_5"), drafter_config(), "ddtree")
    last, launches = batch.last_round, []
    verified = batch.target.verify(last.tree, batch.cache, batch.position, 4096, batch.taps)
    monkeypatch.setattr(batch.draft_state, "draft", lambda *_: last.lattice)
    monkeypatch.setattr(type(batch.speculation.builder), "__call__", lambda *_: last.tree)
    monkeypatch.setattr(batch.target, "verify", lambda *_: verified)
    monkeypatch.setattr("ddtree.engine.batch.accept", lambda *_: last.accepted)
    for model in (batch.target, batch.draft_state):
        monkeypatch.setattr(model, "commit", lambda *_, **__: None)

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            launches.extend([] if op.is_view else [op])
            return op(*args, **(kwargs or {}))

    with Count():
        batch.round(4096)
    assert 0 < len(launches) <= 12


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    collecting = []
    graphs.capture(lambda: collecting.append(gc.isenabled()), torch.device("cuda"))
    assert collecting == [True, True, False] and gc.isenabled()


def test_the_trial_before_a_capture_hides_torchs_warning(monkeypatch, recwarn):
    modes = []

    def set_mode(mode):
        modes.append(mode)
        warnings.warn("Synchronization debug mode is a prototype feature and does not yet", stacklevel=1)

    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", set_mode)
    assert not graphs._syncs(lambda: None)
    assert modes == ["error", 0] and not recwarn
