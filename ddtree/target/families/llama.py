"""Llama, and the models that share its layout, such as SmolLM2."""

from typing import Any

from ...kernels.backend import Kernels
from ..attention import Attention
from ..family import Decoder, Family, llama_layout
from ..step import Rope


def describe(decoder: Any, config: Any, kernels: Kernels) -> Decoder:
    rope = Rope.of(decoder.rotary_emb)
    # transformers' Llama has no windows, but vLLM's applies these two keys.
    window = getattr(config, "sliding_window", None) or 0
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(decoder.layers)
    mixers = [
        Attention.of(layer.self_attn, kernels, rope, window=window if kind == "sliding_attention" else 0)
        for layer, kind in zip(decoder.layers, layer_types, strict=True)
    ]
    return llama_layout(decoder, config, kernels, mixers)


FAMILY = Family(
    model_types=("llama",),
    describe=describe,
    assumes={"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,)},
)
