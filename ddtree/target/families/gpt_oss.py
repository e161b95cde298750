"""gpt-oss: attention with sinks, every other layer in a window, and experts with biases and clamps."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.experts.experts_ref import Activation, ExpertWeights
from ..attention import Attention
from ..experts import Experts
from ..family import Decoder, Family, llama_layout
from ..projection import Projection
from ..step import Rope


def describe(decoder: Any, config: Any, kernels: Kernels) -> Decoder:
    rope = Rope.of(decoder.rotary_emb)
    modules = [layer.self_attn for layer in decoder.layers]
    mixers = [Attention.of(module, kernels, rope, window=module.sliding_window or 0) for module in modules]
    return llama_layout(decoder, config, kernels, mixers, mlp=_experts)


def _experts(module: Any, config: Any, kernels: Kernels) -> Experts:
    stored = module.experts  # [E, inputs, outputs], with gate and up columns by turns
    del module.experts  # so that the weights are not held twice
    router = Projection.of(module.router.weight, kernels, module.router.bias)
    dtype = router.matrix.dtype  # MXFP4 weights are always unpacked to bfloat16
    weights = ExpertWeights(
        gate_up=_gate_first(stored.gate_up_proj.mT).to(dtype),
        down=stored.down_proj.mT.contiguous().to(dtype),
        activation=Activation("clamped", slope=stored.alpha, limit=float(stored.limit)),
        gate_up_bias=_gate_first(stored.gate_up_proj_bias).to(dtype),
        down_bias=stored.down_proj_bias.to(dtype),
    )
    return Experts(router, weights, config.num_experts_per_tok)


def _gate_first(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1).contiguous()


FAMILY = Family(model_types=("gpt_oss",), describe=describe, assumes={"hidden_act": ("silu", "swish")})
