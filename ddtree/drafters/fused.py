"""The backbone's weights in the target's own layers, which use its kernels and a KV cache."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ..kernels.attention.store_ref import HeadNorms
from ..kernels.backend import Kernels
from ..target.attention import Attention
from ..target.layers import MLP
from ..target.projection import Projection
from ..target.step import Pass
from .backbone import Backbone, within


class FusedBackbone:
    """It shares the backbone's memory. Activations are [B, rows, hidden]."""

    def __init__(self, backbone: Backbone, kernels: Kernels) -> None:
        self.backbone = backbone
        self.eps = backbone.config.eps
        self.fc = Projection(backbone.fc, kernels=kernels)
        self.mlps = [MLP(layer.mlp, kernels) for layer in backbone.each_layer]
        self.attentions = []
        for index, layer in enumerate(backbone.each_layer):
            module = layer.self_attn
            norms = HeadNorms(module.q_norm.weight, module.k_norm.weight, self.eps)
            attention = Attention.of(module, kernels, backbone.rope, norms=norms, window=module.window)
            self.attentions.append(replace(attention, as_chain=module.causal, cache_index=(0, index)))
        self.keys_and_values = [attention.inputs.without_first() for attention in self.attentions]

    def store_context(self, taps: Tensor, step: Pass) -> None:
        """Cache the K and V of committed tokens, from their taps [B, n, taps x hidden]."""
        _, features = step.kernels.add_norm(self.fc(taps), None, self.backbone.hidden_norm.weight, self.eps)
        angles = step.angles(self.backbone.rope)
        for attention, inputs, cache in zip(
            self.attentions, self.keys_and_values, step.cache.kv[0], strict=True
        ):
            k, v = (part.unflatten(-1, (-1, attention.head_dim)) for part in inputs.split(features))
            step.kernels.rotate_and_store(k[:, :, :0], k, v, attention.norms, angles, cache, step.nodes)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        """From a block's embeddings to its hidden states. The pass's nodes all see each other."""
        add_norm = step.kernels.add_norm
        if (scale := self.backbone.config.embedding_scale) != 1:
            x = x * scale
        update: Tensor | None = None
        for layer, attention, mlp in zip(self.backbone.each_layer, self.attentions, self.mlps, strict=True):
            x, normed = add_norm(x, update, layer.input_layernorm.weight, self.eps)
            update = within(layer.attention_conv, partial(attention, step=step), normed)
            x, normed = add_norm(x, update, layer.post_attention_layernorm.weight, self.eps)
            update = within(layer.mlp_conv, partial(mlp, step=step), normed)
        return add_norm(x, update, self.backbone.norm.weight, self.eps)[1]
