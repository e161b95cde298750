"""Qwen3 and Qwen3-MoE: Llama's layer, with a norm on each head's query and key."""

from typing import Any

from ...kernels.attention.store_ref import HeadNorms
from ...kernels.backend import Kernels
from ..attention import Attention
from ..family import Decoder, Family, llama_layout
from ..step import Rope


def describe(decoder: Any, config: Any, kernels: Kernels) -> Decoder:
    rope = Rope.of(decoder.rotary_emb)

    def attention(module: Any) -> Attention:
        norms = HeadNorms(module.q_norm.weight, module.k_norm.weight, config.rms_norm_eps)
        return Attention.of(module, kernels, rope, window=module.sliding_window or 0, norms=norms)

    return llama_layout(decoder, config, kernels, [attention(layer.self_attn) for layer in decoder.layers])


FAMILY = Family(
    model_types=("qwen3", "qwen3_moe"),
    describe=describe,
    assumes={"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "qk_norm": (True,)},
)
