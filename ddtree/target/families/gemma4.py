"""Gemma 4: windowed and global layers with different heads, and a norm on both sides of every branch.

Some sizes add experts beside the MLP. The small ones add an embedding for each layer, and their last layers
read the keys and values of earlier ones.
"""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...kernels.attention.store_ref import HeadNorms
from ...kernels.backend import Kernels
from ...kernels.experts.experts_ref import Activation, ExpertWeights
from ..attention import Attention
from ..family import Decoder, Family
from ..layers import MLP, Layer
from ..step import Pass, Rope


@dataclass(frozen=True)
class GemmaLayer(Layer):
    module: Any  # transformers' layer, for its other norms and its optional branches
    decoder: Any
    index: int

    def __call__(self, x: Tensor, normed: Tensor, step: Pass) -> tuple[Tensor, None]:
        module = self.module
        attended = self._norm(self.mixer(normed, step), module.post_attention_layernorm.weight, step)
        x, normed = step.kernels.add_norm(x, attended, self.mlp_norm, self.eps)
        update = self.mlp(normed, step)
        if hasattr(module, "experts"):
            update = self._norm(update, module.post_feedforward_layernorm_1.weight, step)
            update += self._norm(self._experts(x, step), module.post_feedforward_layernorm_2.weight, step)
        x = x + self._norm(update, module.post_feedforward_layernorm.weight, step)
        if hasattr(module, "per_layer_projection"):
            gated = step.kernels.gelu_gate(self._layer_input(step), module.per_layer_input_gate(x))
            x += self._norm(module.per_layer_projection(gated), module.post_per_layer_input_norm.weight, step)
        return x.mul_(module.layer_scalar), None

    def _experts(self, x: Tensor, step: Pass) -> Tensor:
        router, experts = self.module.router, self.module.experts
        logits = router.proj(self._norm(x, router.scale, step) * x.shape[-1] ** -0.5)
        chosen, shares = step.kernels.route(logits, self.decoder.config.top_k_experts, True)
        normed = self._norm(x, self.module.pre_feedforward_layernorm_2.weight, step)
        weights = ExpertWeights(experts.gate_up_proj, experts.down_proj, Activation("gelu"))
        return step.kernels.mix_experts(normed, weights, chosen, shares * router.per_expert_scale[chosen])

    def _layer_input(self, step: Pass) -> Tensor:
        """This layer's own embedding of each token, mixed with a projection of the model's."""
        assert step.inputs is not None
        tokens, embedded = step.inputs
        decoder = self.decoder
        size = decoder.hidden_size_per_layer_input
        part = slice(self.index * size, (self.index + 1) * size)
        projected = F.linear(embedded, decoder.per_layer_model_projection.weight[part])
        projected *= decoder.per_layer_model_projection_scale
        projected = self._norm(projected, decoder.per_layer_projection_norm.weight, step)
        looked_up = decoder.embed_tokens_per_layer.weight[tokens, part] * size**0.5
        return (projected + looked_up) * decoder.per_layer_input_scale

    def _norm(self, x: Tensor, weight: Tensor, step: Pass) -> Tensor:
        return step.kernels.add_norm(x, None, weight, self.eps)[1]


def describe(decoder: Any, config: Any, kernels: Kernels) -> Decoder:
    ropes = {kind: Rope.of(decoder.rotary_emb, prefix=f"{kind}_") for kind in config.layer_types}
    stores: dict[str, Attention] = {}  # the last layer of each type that has keys and values of its own
    layers = []
    for index, (layer, kind) in enumerate(zip(decoder.layers, config.layer_types, strict=True)):
        module = layer.self_attn
        source = stores[kind] if module.is_kv_shared_layer else None
        k_norm = module.q_norm if source else module.k_norm  # a layer with a source has no keys to normalise
        attention = Attention.of(
            module,
            kernels,
            ropes[kind],
            window=module.sliding_window or 0,
            norms=HeadNorms(module.q_norm.weight, k_norm.weight, config.rms_norm_eps, of_v=True),
            softcap=getattr(config, "attn_logit_softcapping", None) or 0.0,  # only vLLM reads this key
            source=source,
        )
        stores[kind] = source or attention
        layers.append(
            GemmaLayer(
                mixer_norm=layer.input_layernorm.weight,
                mixer=attention,
                mlp_norm=layer.pre_feedforward_layernorm.weight,
                mlp=MLP(layer.mlp, kernels, kernels.gelu_gate),
                eps=config.rms_norm_eps,
                module=layer,
                decoder=decoder,
                index=index,
            )
        )
    return Decoder(layers, decoder.norm.weight, config.final_logit_softcapping or 0.0)


FAMILY = Family(
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    describe=describe,
    assumes={"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": ("vision", False)},
    skips=("vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio"),
    text_prefix="model.language_model.",
    suppresses_tokens=True,
)
