"""The backbone's weights under the target's kernels: fused projections, norms and gates, and a KV cache."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ..kernels.attention.attention_ref import Scoring
from ..kernels.attention.store_ref import Angles, HeadNorms
from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from ..target.projection import Projection
from .backbone import Backbone, DraftLayer, within


class FusedLayer:
    """Activations are [B, rows, hidden], and `kv` is this layer's cache [2, pages, G, page size, D]."""

    def __init__(self, layer: DraftLayer, kernels: Kernels) -> None:
        attention = layer.self_attn
        self.layer = layer
        self.kernels = kernels
        self.head_dim = attention.head_dim
        self.head_norms = HeadNorms(attention.q_norm.weight, attention.k_norm.weight, attention.k_norm.eps)
        # The context needs only K and V, so they are fused without Q.
        self.q = Projection(attention.q_proj, kernels=kernels)
        self.k_and_v = Projection(attention.k_proj, attention.v_proj, kernels=kernels)
        self.attention_out = Projection(attention.o_proj, kernels=kernels)
        self.up_and_gate = Projection(layer.mlp.up_proj, layer.mlp.gate_proj, kernels=kernels)
        self.down = Projection(layer.mlp.down_proj, kernels=kernels)

    def store(self, x: Tensor, kv: Tensor, nodes: Nodes, angles: Angles, q: Tensor | None = None) -> Tensor:
        """Write the K and V of x to the nodes' slots, and return q [B, rows, H, D] normalised and rotated."""
        k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.k_and_v.split(x))
        if q is None:
            q = k[:, :, :0]
        return self.kernels.rotate_and_store(q, k, v, self.head_norms, angles, kv, nodes)

    def attention(self, x: Tensor, kv: Tensor, nodes: Nodes, angles: Angles) -> Tensor:
        q = self.store(x, kv, nodes, angles, self.q(x).unflatten(-1, (-1, self.head_dim)))
        out = self.kernels.tree_attention(q, kv[0], kv[1], nodes, Scoring(self.head_dim**-0.5))
        return self.attention_out(out.flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.silu_gate(*self.up_and_gate.split(x)))


class FusedBackbone:
    """It shares the backbone's memory. `kv` is the cache [layers, 2, pages, G, page size, D]."""

    def __init__(self, backbone: Backbone, kernels: Kernels) -> None:
        self.backbone = backbone
        self.config = backbone.config
        self.kernels = kernels
        self.fc = Projection(backbone.fc, kernels=kernels)
        self.layers = [FusedLayer(layer, kernels) for layer in backbone.each_layer]

    def store_context(self, taps: Tensor, kv: Tensor, chain: Nodes) -> None:
        """Cache the K and V of committed tokens, from their taps [B, n, taps x hidden]."""
        weight = self.backbone.hidden_norm.weight
        _, features = self.kernels.add_norm(self.fc(taps), None, weight, self.config.eps)
        angles = self.backbone.rope.angles(chain.slots)
        for layer, layer_kv in zip(self.layers, kv, strict=True):
            layer.store(features, layer_kv, chain, angles)

    def __call__(self, x: Tensor, kv: Tensor, block: Nodes) -> Tensor:
        """From a block's embeddings to its hidden states, both [B, rows, hidden]. `block` is two-way."""
        config = self.config
        add_norm = self.kernels.add_norm
        angles = self.backbone.rope.angles(block.context[:, None] + block.depth)
        kinds = list(zip(config.causal, config.windows, strict=True))
        nodes = {
            (causal, window): replace(block, visible=None if causal else block.visible, window=window)
            for causal, window in set(kinds)
        }
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        update: Tensor | None = None
        for fused, layer_kv, kind in zip(self.layers, kv, kinds, strict=True):
            layer = fused.layer
            attention = partial(fused.attention, kv=layer_kv, nodes=nodes[kind], angles=angles)
            x, normed = add_norm(x, update, layer.input_layernorm.weight, config.eps)
            update = within(layer.attention_conv, attention, normed)
            x, normed = add_norm(x, update, layer.post_attention_layernorm.weight, config.eps)
            update = within(layer.mlp_conv, fused.mlp, normed)
        return add_norm(x, update, self.backbone.norm.weight, config.eps)[1]
