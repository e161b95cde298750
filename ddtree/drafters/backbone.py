"""The DFlash network under z-lab's tensor names, and its pass over many anchors of one text.

That pass serves training and recording, so it is plain torch, with gradients. `fused.py` runs the same
weights through the kernels for live decoding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.attention.store_ref import Angles, rotate
from ..kernels.pointwise.rows_ref import rms_norm
from .config import DraftConfig
from .rope import make_rope

Sublayer = Callable[[Tensor], Tensor]

# Anchors attend in groups, so that memory doesn't grow with their number times the context.
CPU_SCORES = 1 << 22
GPU_SCORES = 1 << 26


@dataclass(frozen=True)
class LayerContext:
    """One layer's K and V [S, G, D] for the S positions from `start`."""

    k: Tensor
    v: Tensor
    start: int

    def between(self, start: int, end: int) -> "LayerContext":
        start = max(start, self.start)
        rows = slice(start - self.start, end - self.start)
        return LayerContext(self.k[rows], self.v[rows], start)

    def then(self, later: "LayerContext") -> "LayerContext":
        return LayerContext(torch.cat([self.k, later.k]), torch.cat([self.v, later.v]), self.start)


class Norm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class DraftAttention(nn.Module):
    def __init__(self, config: DraftConfig, index: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.scaling = config.head_dim**-0.5
        self.window = config.windows[index]
        self.causal = config.causal[index]
        self.q_proj = nn.Linear(config.hidden_size, config.heads * config.head_dim, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, config.kv_heads * config.head_dim, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, config.kv_heads * config.head_dim, config.attention_bias)
        self.o_proj = nn.Linear(config.heads * config.head_dim, config.hidden_size, config.attention_bias)
        self.q_norm = Norm(config.head_dim, config.eps)
        self.k_norm = Norm(config.head_dim, config.eps)

    def first_seen(self, anchor: int) -> int:
        """The first position that the block at `anchor` sees."""
        return max(anchor - self.window + 1, 0) if self.window else 0

    def keys_and_values(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """Both [..., G, D], from x [..., hidden]."""
        k = self.k_proj(x).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        return rotate(self.k_norm(k), *angles), v

    def forward(self, x: Tensor, context: LayerContext, anchors: Tensor, angles: Angles) -> Tensor:
        """x is [A, rows, hidden]: a block at each of `anchors` [A], which sees the context before it."""
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))
        q = rotate(self.q_norm(q), *angles) * self.scaling
        k, v = self.keys_and_values(x, angles)
        scores_per_anchor = q.shape[1] * q.shape[2] * (len(context.k) + q.shape[1])
        together = max(1, (CPU_SCORES if x.is_cpu else GPU_SCORES) // scores_per_anchor)
        groups = zip(*(tensor.split(together) for tensor in (q, k, v, anchors)), strict=True)
        return self.o_proj(torch.cat([self._attend(context, *group) for group in groups]))

    def _attend(self, context: LayerContext, q: Tensor, k: Tensor, v: Tensor, anchors: Tensor) -> Tensor:
        """[A, rows, H x D]. In the products, g counts KV heads, h a group's heads, r rows, and s keys."""
        context = context.between(self.first_seen(int(anchors.min())), int(anchors.max()))
        row = torch.arange(q.shape[1], device=q.device)
        past = context.start + torch.arange(len(context.k), device=q.device)
        sees_past = (past < anchors[:, None, None]).expand(-1, len(row), -1)
        sees_block = (
            row[:, None] >= row if self.causal else row.new_ones(len(row), len(row), dtype=torch.bool)
        )
        if self.window:
            sees_past = sees_past & ((anchors[:, None] + row)[..., None] - past < self.window)
            sees_block = sees_block & ((row[:, None] - row).abs() < self.window)
        seen = torch.cat([sees_past, sees_block.expand(len(q), -1, -1)], -1)

        q = q.unflatten(2, (k.shape[2], -1))
        past_scores = torch.einsum("arghd,sgd->garhs", q, context.k)
        block_scores = torch.einsum("arghd,asgd->garhs", q, k)
        scores = torch.cat([past_scores, block_scores], -1) + torch.where(seen, 0.0, -torch.inf)[:, :, None]
        past_weights, block_weights = scores.softmax(-1).to(v.dtype).split([len(past), len(row)], -1)
        from_past = torch.einsum("garhs,sgd->arghd", past_weights, context.v)
        from_block = torch.einsum("garhs,asgd->arghd", block_weights, v)
        return (from_past + from_block).flatten(2)


class DraftMLP(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Convolution(nn.Module):
    """DFlash2's two causal convolutions along a block, one before a sublayer and one after it."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, config.conv_kernel, config.hidden_size))
        groups = config.hidden_size // config.conv_group
        self.kernel_projection = nn.Linear(config.hidden_size, 2 * config.conv_kernel * groups, bias=False)

    def forward(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        """x is [B, rows, hidden]. Each row's own input shifts both of its kernels, a group at a time."""
        shift = self.kernel_projection(x).unflatten(-1, (*self.base_kernel.shape[:2], -1, 1))
        kernels = (self.base_kernel.unflatten(-1, (shift.shape[-2], -1)) + shift).flatten(-2)
        before, after = kernels.unbind(2)  # [B, rows, kernel size, hidden]
        return self._convolve(sublayer(self._convolve(x, before)), after)

    @staticmethod
    def _convolve(x: Tensor, kernel: Tensor) -> Tensor:
        out = kernel[:, :, 0] * x
        for back in range(1, kernel.shape[2]):
            out[:, back:].addcmul_(kernel[:, back:, back], x[:, :-back])
        return out


def within(convolution: Convolution | None, sublayer: Sublayer, x: Tensor) -> Tensor:
    """`sublayer(x)`, between DFlash2's convolutions if the layer has them."""
    return sublayer(x) if convolution is None else convolution(x, sublayer)


class DraftLayer(nn.Module):
    def __init__(self, config: DraftConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config.eps)
        self.self_attn = DraftAttention(config, index)
        self.post_attention_layernorm = Norm(config.hidden_size, config.eps)
        self.mlp = DraftMLP(config)
        self.attention_conv = Convolution(config) if config.conv_kernel else None
        self.mlp_conv = Convolution(config) if config.conv_kernel else None

    def forward(self, x: Tensor, context: LayerContext, anchors: Tensor, angles: Angles) -> Tensor:
        attention = partial(self.self_attn, context=context, anchors=anchors, angles=angles)
        x = x + within(self.attention_conv, attention, self.input_layernorm(x))
        return x + within(self.mlp_conv, self.mlp, self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = Norm(config.hidden_size, config.eps)
        self.each_layer = [DraftLayer(config, index) for index in range(len(config.windows))]
        self.layers = nn.ModuleList(self.each_layer)
        self.norm = Norm(config.hidden_size, config.eps)
        # This is not a buffer, which a cast of the module would round to bfloat16.
        self.rope = make_rope(config.head_dim, config.rope_theta, config.yarn)

    def contexts(self, taps: Tensor, start: int) -> list[LayerContext]:
        """Each layer's context for the positions from `start`, given their taps [S, taps x hidden]."""
        features = self.hidden_norm(self.fc(taps))
        angles = self.rope.angles(start + torch.arange(len(taps), device=taps.device))
        return [
            LayerContext(*layer.self_attn.keys_and_values(features, angles), start)
            for layer in self.each_layer
        ]

    def forward(self, x: Tensor, contexts: list[LayerContext], anchors: Tensor) -> Tensor:
        """From the embeddings of blocks at `anchors` [A] to their hidden states, both [A, rows, hidden]."""
        angles = self.rope.angles(anchors[:, None] + torch.arange(x.shape[1], device=x.device))
        x = x * self.config.embedding_scale
        for layer, context in zip(self.each_layer, contexts, strict=True):
            x = layer(x, context, anchors, angles)
        return self.norm(x)

    def at_anchors(self, x: Tensor, taps: Tensor, anchors: Tensor) -> Tensor:
        """`forward`, given the text's taps [S, taps x hidden]. It reads only those that some block sees."""
        start = min(layer.self_attn.first_seen(int(anchors.min())) for layer in self.each_layer)
        return self(x, self.contexts(taps[start : int(anchors.max())], start), anchors)

    def by_depth(self, hidden: Tensor) -> Tensor:
        """Of a block's rows [B, rows, hidden], those that predict depths 1, 2, ..."""
        return hidden if self.config.anchor_first else hidden[:, 1:]
