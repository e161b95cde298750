"""One forward pass for Llama, Qwen3, Qwen3-MoE and the Qwen3.5 hybrids: verify a tree, then commit a path."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from ..tree import Tree
from .cache import Cache
from .layers import MLP, Attention, DeltaNet, Layer, Pass, norm_weight
from .pages import Pages
from .projection import Projection


@dataclass(frozen=True)
class Verified:
    hidden: Tensor  # [B, N, hidden], after the final norm
    taps: Tensor  # [B, N, taps x hidden]
    step: Pass


class Target:
    """Holds weights only. Each engine brings its own cache."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        """`model` is a transformers causal LM. Its projections are fused in place, and it still works."""
        model.requires_grad_(False)
        self.kernels, self.config = kernels, model.config.get_text_config()
        decoder, config = model.get_decoder(), self.config
        self.embed, self.head = decoder.embed_tokens, Projection(model.lm_head, kernels=kernels)
        self.lm_head = self.head
        self.device: torch.device = self.embed.weight.device
        self.dtype: torch.dtype = self.embed.weight.dtype
        self.hidden_size: int = config.hidden_size
        self.vocab_size: int = config.vocab_size
        self.max_length: int = config.max_position_embeddings
        self.eps: float = config.rms_norm_eps
        self.window: int = getattr(config, "sliding_window", None) or 0
        self.frequencies = decoder.rotary_emb.inv_freq.float()
        self.rope_gain = decoder.rotary_emb.attention_scaling
        stop = model.generation_config.eos_token_id
        self.stop_ids: tuple[int, ...] = (stop,) if isinstance(stop, int) else tuple(stop or ())

        hybrid = config.model_type.startswith("qwen3_5")
        self.norm = norm_weight(decoder.norm, hybrid)
        self.layers: list[Layer] = []
        self.counts: Counter[type] = Counter()
        for layer in decoder.layers:
            mixer: Attention | DeltaNet
            if hasattr(layer, "linear_attn"):
                mixer = DeltaNet(layer.linear_attn, self.counts[DeltaNet], self.eps, kernels)
            else:
                sliding = bool(getattr(layer.self_attn, "sliding_window", None))
                mixer = Attention(layer.self_attn, self.counts[Attention], hybrid, sliding, self.eps, kernels)
            self.counts[type(mixer)] += 1
            mlp = layer.mlp if hasattr(layer.mlp, "experts") else MLP(layer.mlp, kernels)
            before, after = layer.input_layernorm, layer.post_attention_layernorm
            self.layers.append(Layer(norm_weight(before, hybrid), mixer, norm_weight(after, hybrid), mlp))

    def new_cache(self, batch: int, capacity: int) -> Cache:
        """`capacity` counts the context and the nodes of the largest tree after it."""
        return self.new_paged_cache(Pages.dense(batch, capacity, self.device))

    def new_paged_cache(self, pages: Pages) -> Cache:
        c = self.config
        kv_shapes = [(self.counts[Attention], c.num_key_value_heads, c.head_dim)]
        if not (layers := self.counts[DeltaNet]):
            return Cache.allocate(pages, self.dtype, kv_shapes)
        heads, key_dim, value_dim = c.linear_num_value_heads, c.linear_key_head_dim, c.linear_value_head_dim
        channels = 2 * c.linear_num_key_heads * key_dim + heads * value_dim
        conv_shape = (layers, channels, c.linear_conv_kernel_dim - 1)
        return Cache.allocate(pages, self.dtype, kv_shapes, conv_shape, (layers, heads, key_dim, value_dim))

    def verify(
        self, tree: Tree, cache: Cache, context: Tensor, max_context: int, taps: tuple[int, ...] = ()
    ) -> Verified:
        """Run every node after `context` [B] committed tokens. Nothing that is committed changes.

        Tap i is the residual stream leaving layer i, with no norm; -1 is the embedding.
        """
        kernels = self.kernels
        visible = kernels.ancestor_mask(tree.parent, tree.max_depth)
        windowed = nodes = Nodes(tree.parent, tree.depth, visible, context, max_context, cache.table)
        if self.window:
            near = tree.depth[:, :, None] - tree.depth[:, None] < self.window
            windowed = replace(nodes, visible=visible & near, window=self.window)
        angle = (context[:, None] + tree.depth)[..., None] * self.frequencies
        step = Pass(
            kernels, cache, nodes, windowed, angle.cos() * self.rope_gain, angle.sin() * self.rope_gain
        )

        x, update, tapped = self.embed(tree.tokens), None, {}
        for index, layer in enumerate(self.layers):
            x, normed = kernels.add_norm(x, update, layer.mixer_norm, self.eps)
            if index - 1 in taps:
                tapped[index - 1] = x
            x, normed = kernels.add_norm(x, layer.mixer(normed, step), layer.mlp_norm, self.eps)
            update = layer.mlp(normed)
        tapped[len(self.layers) - 1], hidden = kernels.add_norm(x, update, self.norm, self.eps)
        return Verified(hidden, torch.cat([tapped[i] for i in taps], -1) if taps else x[..., :0], step)

    def commit(self, verified: Verified, path: Tensor, count: Tensor, in_place: bool = False) -> None:
        """Keep the first count[b] nodes of path [B, P]. `in_place` promises that path[b, j] is j."""
        step, cache = verified.step, verified.step.cache
        if not in_place and self.counts[Attention]:
            self.kernels.move_kv(cache.kv[0].flatten(0, 1), step.nodes, path, count)
        slots = step.nodes.requests[:, 0]
        for index, (raw, inputs) in enumerate(step.replay):
            self.kernels.commit_conv(raw, cache.conv[index], slots, path, count)
            self.kernels.commit_delta(inputs, cache.state[index], slots, path, count)

    def prefill(self, tokens: Tensor, cache: Cache, start: int, taps: tuple[int, ...] = ()) -> Verified:
        """Consume one chunk of text [B, n] from position `start`: a chain that is accepted whole."""
        chain, context = Tree.chain(tokens), torch.full_like(tokens[:, 0], start)
        verified = self.verify(chain, cache, context, start, taps)
        self.commit(verified, chain.depth, torch.full_like(context, tokens.shape[1]), in_place=True)
        return verified

    def read(self, tokens: Tensor, taps: tuple[int, ...] = (), chunk: int = 256) -> tuple[Tensor, Tensor]:
        """The final hidden states [S, hidden] and the taps [S, taps x hidden] of a whole text [S]."""
        cache, hidden, tapped = self.new_cache(1, len(tokens)), [], []
        for start in range(0, len(tokens), chunk):
            verified = self.prefill(tokens[None, start : start + chunk], cache, start, taps)
            hidden.append(verified.hidden[0])
            tapped.append(verified.taps[0])
        return torch.cat(hidden), torch.cat(tapped)
