"""Qwen3 and Qwen3-MoE: Llama's layer, with a norm on each head's query and key."""

from typing import Any

from ...kernels.backend import Kernels
from ..attention import Attention
from ..experts import qwen_feed_forward
from ..family import Decoder, Family
from ..layers import Layer
from ..step import Rope


def describe(decoder: Any, config: Any, kernels: Kernels) -> Decoder:
    rope = Rope.of(decoder.rotary_emb)

    def attention(module: Any) -> Attention:
        norms = (module.q_norm.weight, module.k_norm.weight, config.rms_norm_eps)
        return Attention.of(module, kernels, rope, window=module.sliding_window or 0, norms=norms)

    layers = [
        Layer(
            mixer_norm=layer.input_layernorm.weight,
            mixer=attention(layer.self_attn),
            mlp_norm=layer.post_attention_layernorm.weight,
            mlp=qwen_feed_forward(layer.mlp, config, kernels),
            eps=config.rms_norm_eps,
        )
        for layer in decoder.layers
    ]
    return Decoder(layers, decoder.norm.weight)


FAMILY = Family(
    model_types=("qwen3", "qwen3_moe"),
    describe=describe,
    assumes={"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "qk_norm": (True,)},
)
