"""Llama, and the models that share its layout, such as SmolLM2."""

from typing import Any

from ...kernels.backend import Kernels
from ..attention import Attention
from ..family import Decoder, Family
from ..layers import MLP, Layer
from ..step import Rope


def describe(decoder: Any, config: Any, kernels: Kernels) -> Decoder:
    rope = Rope.of(decoder.rotary_emb)
    # transformers' Llama has no windows, but vLLM's applies these two keys.
    window = getattr(config, "sliding_window", None) or 0
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(decoder.layers)
    layers = [
        Layer(
            mixer_norm=layer.input_layernorm.weight,
            mixer=Attention.of(
                layer.self_attn, kernels, rope, window=window if kind == "sliding_attention" else 0
            ),
            mlp_norm=layer.post_attention_layernorm.weight,
            mlp=MLP(layer.mlp, kernels),
            eps=config.rms_norm_eps,
        )
        for layer, kind in zip(decoder.layers, layer_types, strict=True)
    ]
    return Decoder(layers, decoder.norm.weight)


FAMILY = Family(
    model_types=("llama",),
    describe=describe,
    assumes={"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,)},
)
