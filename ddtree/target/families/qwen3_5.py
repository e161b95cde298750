"""Qwen3.5, 3.6 and 3.8, dense or MoE: Gated DeltaNet layers, with gated attention in some places."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...kernels.attention.store_ref import HeadNorms
from ...kernels.backend import Kernels
from ..attention import Attention
from ..family import Decoder, Family, llama_layout
from ..layers import DeltaNet
from ..projection import Projection
from ..step import Rope


def separate_inputs(module: Any, kernels: Kernels) -> Projection:
    return Projection(
        module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b, kernels=kernels
    )


def describe(
    decoder: Any,
    config: Any,
    kernels: Kernels,
    inputs: Callable[[Any, Kernels], Projection] = separate_inputs,
) -> Decoder:
    """`inputs` gives the input projection of a DeltaNet module."""
    rope = Rope.of(decoder.rotary_emb)

    def mixer(layer: Any) -> Attention | DeltaNet:
        if hasattr(layer, "linear_attn"):
            return DeltaNet.of(layer.linear_attn, kernels, inputs(layer.linear_attn, kernels))
        module = layer.self_attn
        norms = HeadNorms(_zero_centred(module.q_norm), _zero_centred(module.k_norm), config.rms_norm_eps)
        return Attention.of(module, kernels, rope, norms=norms, gated=True)

    mixers = [mixer(layer) for layer in decoder.layers]
    return llama_layout(decoder, config, kernels, mixers, weight=_zero_centred)


def _zero_centred(norm: Any) -> Tensor:
    return norm.weight.float() + 1


FAMILY = Family(
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    describe=describe,
    assumes={
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
        "linear_allow_neg_eigval": (False,),
        "layer_scale": (False,),
        "qkv_bias": (False,),
    },
)
