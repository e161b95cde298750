"""The published models' sizes on the meta device, which rejects every wait for the host."""

import json
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from ddtree.kernels.backend import DELTANET_KERNELS, EXPERT_KERNELS, triton_kernels
from ddtree.target import Target
from ddtree.target.config import check_architecture, text_config
from ddtree.target.load import unused_kernels
from ddtree.tree import Tree

triton = pytest.importorskip("triton")


def gemma4(layers, **keys):
    text = dict(
        model_type="gemma4_text",
        num_hidden_layers=layers,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        head_dim=256,
        global_head_dim=512,
        attention_k_eq_v=True,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
        use_bidirectional_attention="vision",
    )
    return dict(model_type="gemma4", text_config=text | keys, tie_word_embeddings=True)


DELTANET = dict(head_dim=256, linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128)
CONFIGS = {
    "qwen3.6 and 3.8 27b": DELTANET
    | dict(
        model_type="qwen3_5_text",
        vocab_size=248320,
        hidden_size=5120,
        intermediate_size=17408,
        num_hidden_layers=64,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
    ),
    "qwen3-coder-next": DELTANET
    | dict(
        model_type="qwen3_next",
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
        num_experts=512,
        num_experts_per_tok=10,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        partial_rotary_factor=0.25,
        rope_theta=5000000,
        rope_scaling=None,
    ),
    "gpt-oss-20b": dict(
        model_type="gpt_oss",
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        head_dim=64,
        num_hidden_layers=24,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        swiglu_limit=7.0,
    ),
    "gemma-4-31b": gemma4(
        60,
        hidden_size=5376,
        intermediate_size=21504,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
    ),
    "gemma-4-26b-a4b": gemma4(
        30,
        hidden_size=2816,
        intermediate_size=2112,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
}


class Launches(TorchDispatchMode):
    """Counts Triton's launches in place of making them, and every torch operation that writes memory."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = Counter()

        def count(kernel, grid):
            return lambda *args, **keywords: self.counts.update([kernel.fn.__name__])

        monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", count)
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.__getitem__", count)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not any(word in str(op) for word in ("empty", "unsafe_view")):
            self.counts[str(op)] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "billions", "kv_shapes", "most_launches", "unused"),
    [
        ("qwen3.6 and 3.8 27b", 26.9, [(16, 4, 256)], 690, EXPERT_KERNELS),
        ("qwen3-coder-next", 79.7, [(12, 2, 256)], 800, frozenset()),
        ("gpt-oss-20b", 20.9, [(24, 8, 64)], 340, DELTANET_KERNELS),
        ("gemma-4-31b", 30.7, [(50, 16, 256), (10, 4, 512)], 900, DELTANET_KERNELS | EXPERT_KERNELS),
        ("gemma-4-26b-a4b", 25.2, [(25, 8, 256), (5, 2, 512)], 900, DELTANET_KERNELS),
    ],
)
def test_verify_and_commit(tmp_path, monkeypatch, name, billions, kv_shapes, most_launches, unused):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    check_architecture(name, CONFIGS[name])
    config = text_config(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
        target = Target(model, triton_kernels())
        cache = target.new_cache(1, 4160)
        nodes = torch.empty(1, 64, dtype=torch.int64)
    tree = Tree(nodes, nodes, nodes, nodes.float(), max_depth=15)
    one = nodes[:, 0]
    with Launches(monkeypatch) as launches:
        verified = target.verify(tree, cache, one, 4096, taps=(1, 8))
        target.commit(verified, nodes[:, :16], one)
    assert 10 * len(target.layers) < launches.counts.total() <= most_launches
    assert target.kv_shapes == kv_shapes
    assert unused_kernels(config) == unused
    assert ("_multiply_groups" in launches.counts) == unused.isdisjoint(EXPERT_KERNELS)
    assert target.prefill(nodes.new_empty(1, 2048), cache, 0).hidden.shape == (1, 2048, target.hidden_size)
