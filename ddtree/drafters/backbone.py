"""The DFlash network, under z-lab's tensor names. Attention is supplied by the caller, so that the
cached pass and the pass over many anchors share everything else."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.norm_ref import rms_norm
from ..kernels.rotary_ref import rotate
from .config import DraftConfig

# (layer, q [B, rows, H, D], k, v [B, rows, G, D]) -> [B, rows, H, D]; q and k are not yet normed or rotated
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def rope_frequencies(config: DraftConfig) -> tuple[Tensor, float]:
    """The angle per position [D/2], and the factor on cos and sin."""
    dim, yarn = config.head_dim, config.yarn
    pair = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
    frequencies = 1.0 / config.rope_theta ** (2 * pair / dim)
    if yarn is None:
        return frequencies, 1.0
    low, high = (
        dim * math.log(yarn.original_length / (2 * math.pi * turns)) / (2 * math.log(config.rope_theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    ramp = ((pair - low) / max(high - low, 1e-3)).clamp(0, 1)
    gain = yarn.attention_factor or 1 + 0.1 * math.log(max(yarn.factor, 1))
    return frequencies * (1 - ramp + ramp / yarn.factor), gain


class Norm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.head_dim = c.head_dim
        self.q_proj = nn.Linear(c.hidden_size, c.heads * c.head_dim, c.attention_bias)
        self.k_proj = nn.Linear(c.hidden_size, c.kv_heads * c.head_dim, c.attention_bias)
        self.v_proj = nn.Linear(c.hidden_size, c.kv_heads * c.head_dim, c.attention_bias)
        self.o_proj = nn.Linear(c.heads * c.head_dim, c.hidden_size, c.attention_bias)
        self.q_norm, self.k_norm = Norm(c.head_dim, c.eps), Norm(c.head_dim, c.eps)

    def heads(self, projection: nn.Linear, x: Tensor) -> Tensor:
        return projection(x).unflatten(-1, (-1, self.head_dim))

    def forward(self, x: Tensor, index: int, attend: Attend) -> Tensor:
        q, k, v = (self.heads(p, x) for p in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(attend(index, q, k, v).flatten(-2))


class MLP(nn.Module):
    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(c.hidden_size, c.mlp_size, bias=False)
        self.up_proj = nn.Linear(c.hidden_size, c.mlp_size, bias=False)
        self.down_proj = nn.Linear(c.mlp_size, c.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Convolution(nn.Module):
    """DFlash2's two causal convolutions along a block, one before a sublayer and one after it."""

    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, c.conv_kernel, c.hidden_size))
        groups = c.hidden_size // c.conv_group
        self.kernel_projection = nn.Linear(c.hidden_size, 2 * c.conv_kernel * groups, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """x is [B, rows, hidden]. Each row's own input shifts both of its kernels, a group at a time."""
        shift = self.kernel_projection(x).unflatten(-1, (*self.base_kernel.shape[:2], -1, 1))
        kernels = (self.base_kernel.unflatten(-1, (shift.shape[-2], -1)) + shift).flatten(-2)
        before, after = kernels.unbind(2)  # [B, rows, taps, hidden]
        return self._convolve(sublayer(self._convolve(x, before)), after)

    @staticmethod
    def _convolve(x: Tensor, kernel: Tensor) -> Tensor:
        earlier = [F.pad(x, (0, 0, back, 0))[:, : x.shape[1]] for back in range(kernel.shape[2])]
        return (kernel * torch.stack(earlier, 2)).sum(2)


class Layer(nn.Module):
    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(c.hidden_size, c.eps), Attention(c)
        self.post_attention_layernorm, self.mlp = Norm(c.hidden_size, c.eps), MLP(c)
        self.convolves = c.conv_kernel > 0
        if self.convolves:
            self.attention_conv, self.mlp_conv = Convolution(c), Convolution(c)

    def forward(self, x: Tensor, index: int, attend: Attend) -> Tensor:
        if self.convolves:
            x = x + self.attention_conv(self.input_layernorm(x), lambda u: self.self_attn(u, index, attend))
            return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)
        x = x + self.self_attn(self.input_layernorm(x), index, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = Norm(config.hidden_size, config.eps)
        self.layers = nn.ModuleList(Layer(config) for _ in config.windows)
        self.norm = Norm(config.hidden_size, config.eps)
        # Not a buffer, which a cast of the module would round to bfloat16.
        self.frequencies, self.rope_gain = rope_frequencies(config)

    def attention(self, index: int) -> Attention:
        layer = self.layers[index]
        assert isinstance(layer, Layer)
        return layer.self_attn

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [..., D/2] float32."""
        self.frequencies = self.frequencies.to(positions.device)
        angle = positions[..., None] * self.frequencies
        return angle.cos() * self.rope_gain, angle.sin() * self.rope_gain

    def context(self, taps: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's K and V [..., G, D] for committed tokens, from their taps [..., taps x hidden]."""
        features, angles = self.hidden_norm(self.fc(taps)), self.angles(positions)
        return [
            (rotate(a.k_norm(a.heads(a.k_proj, features)), *angles), a.heads(a.v_proj, features))
            for a in map(self.attention, range(len(self.layers)))
        ]

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        """From a block's embeddings to its final hidden states, both [B, rows, hidden]."""
        x = x * self.config.embedding_scale
        for index, layer in enumerate(self.layers):
            x = layer(x, index, attend)
        return self.norm(x)

    def by_depth(self, hidden: Tensor) -> Tensor:
        """Of a block's rows [B, rows, hidden], those that predict depths 1, 2, ..."""
        return hidden if self.config.anchor_first else hidden[:, 1:]

    def block_mask(self, index: int, rows: int, device: torch.device) -> Tensor:
        """[rows, rows] bool: which rows of its own block a row sees in a layer."""
        row = torch.arange(rows, device=device)
        back = row[:, None] - row
        seen = back.abs() < (self.config.windows[index] or rows)
        return seen & (back >= 0) if self.config.causal[index] else seen

    def at_anchors(self, x: Tensor, taps: Tensor, anchors: Tensor) -> Tensor:
        """`forward` for many blocks [A, rows, hidden] of one text, with no cache: training and recording.

        The block at anchors[a] sees the taps [S, taps x hidden] of the positions before it.
        """
        c, rows = self.config, x.shape[1]
        past = torch.arange(len(taps), device=x.device)
        positions = anchors[:, None] + torch.arange(rows, device=x.device)  # [A, rows]
        context, angles = self.context(taps, past), self.angles(positions)

        def attend(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            attention, (past_k, past_v) = self.attention(index), context[index]
            q = rotate(attention.q_norm(q), *angles).unflatten(2, (c.kv_heads, -1)) * c.head_dim**-0.5
            k = rotate(attention.k_norm(k), *angles)
            seen = (past < anchors[:, None, None]).expand(-1, rows, -1)
            if c.windows[index]:
                seen = seen & (positions[..., None] - past < c.windows[index])
            seen = torch.cat([seen, self.block_mask(index, rows, x.device).expand(len(x), -1, -1)], -1)
            scores = torch.cat(
                [torch.einsum("arghd,sgd->garhs", q, past_k), torch.einsum("arghd,asgd->garhs", q, k)], -1
            )
            weights = (scores + torch.where(seen, 0.0, -torch.inf)[:, :, None]).softmax(-1).to(v.dtype)
            on_past, on_block = weights.split([len(past), rows], -1)
            out = torch.einsum("garhs,sgd->arghd", on_past, past_v)
            return (out + torch.einsum("garhs,asgd->arghd", on_block, v)).flatten(2, 3)

        return self(x, attend)
