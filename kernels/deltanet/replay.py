"""A DeltaNet layer's weights, and what its convolution leaves for the recurrence and for the commit.

Shapes: L layers, C channels, W taps, Hk key heads of size K, Hv value heads of size V.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Projected = tuple[Tensor, Tensor, Tensor]  # by the input projection: raw [R, C], and a and b [R, Hv]


@dataclass(frozen=True)
class DeltaWeights:
    conv: Tensor  # [C, W], the last tap being the node's own
    a_log: Tensor  # [Hv]
    dt_bias: Tensor  # [Hv]
    key_heads: int
    key_dim: int


@dataclass(frozen=True)
class Replay:
    """Buffers for L layers, or for one without the first dimension. They may have any strides.

    Everything that depends on a layer's weights is already applied, so a commit reads no weights.
    """

    raw: Tensor  # [L, R, C]: the convolution's input
    mixed: Tensor  # [L, R, C]: its output, which is q, k and v
    log_decay: Tensor  # [L, R, Hv] float32
    beta: Tensor  # [L, R, Hv] float32
    key_heads: int
    key_dim: int

    @classmethod
    def empty(
        cls, layers: int, rows: int, weights: DeltaWeights, dtype: torch.dtype, device: torch.device
    ) -> "Replay":
        """For layers that are shaped like `weights`."""
        raw = torch.empty(layers, rows, len(weights.conv), dtype=dtype, device=device)
        beta = raw.new_empty(layers, rows, len(weights.a_log), dtype=torch.float32)
        return cls(
            raw, torch.empty_like(raw), torch.empty_like(beta), beta, weights.key_heads, weights.key_dim
        )

    def select(self, index: Any) -> "Replay":
        """Every buffer, indexed alike."""
        raw, mixed, log_decay, beta = (x[index] for x in (self.raw, self.mixed, self.log_decay, self.beta))
        return Replay(raw, mixed, log_decay, beta, self.key_heads, self.key_dim)

    def heads(self) -> tuple[Tensor, Tensor, Tensor]:
        """`mixed` as views q [..., Hk, K], k [..., Hk, K] and v [..., Hv, V]. q and k are not normalised."""
        keys = 2 * self.key_heads * self.key_dim
        q, k = self.mixed[..., :keys].unflatten(-1, (2, self.key_heads, -1)).unbind(-3)
        return q, k, self.mixed[..., keys:].unflatten(-1, (self.beta.shape[-1], -1))
