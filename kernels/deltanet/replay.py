"""What verifying a tree keeps of the DeltaNet layers, so that a commit can replay the accepted path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


def split_heads(
    mixed: Tensor, key_heads: int, key_dim: int, value_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution's output [..., C] as views q [..., Hk, K], k [..., Hk, K] and v [..., Hv, V]."""
    keys = key_heads * key_dim
    q, k, v = mixed.split([keys, keys, mixed.shape[-1] - 2 * keys], -1)
    return (
        q.unflatten(-1, (key_heads, -1)),
        k.unflatten(-1, (key_heads, -1)),
        v.unflatten(-1, (value_heads, -1)),
    )


@dataclass(frozen=True)
class Replay:
    """Buffers for L layers, or for one without the first dimension. They may have any strides.

    Everything that depends on a layer's weights is already applied, so a commit reads no weights.
    """

    raw: Tensor  # [L, B, N, C]: the convolution's input
    mixed: Tensor  # [L, B, N, C]: its output
    log_decay: Tensor  # [L, B, N, Hv] float32
    beta: Tensor  # [L, B, N, Hv] float32
    key_heads: int
    key_dim: int

    @classmethod
    def empty(
        cls,
        layers: int,
        requests: int,
        nodes: int,
        channels: int,
        value_heads: int,
        key_heads: int,
        key_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Replay":
        rows = (layers, requests, nodes)
        return cls(
            raw=torch.empty(*rows, channels, dtype=dtype, device=device),
            mixed=torch.empty(*rows, channels, dtype=dtype, device=device),
            log_decay=torch.empty(*rows, value_heads, dtype=torch.float32, device=device),
            beta=torch.empty(*rows, value_heads, dtype=torch.float32, device=device),
            key_heads=key_heads,
            key_dim=key_dim,
        )

    def select(self, index: Any) -> "Replay":
        """Every buffer, indexed alike."""
        return self._map(lambda buffer: buffer[index])

    def reshaped(self, requests: int, nodes: int, first_row: int = 0) -> "Replay":
        """Some rows of each layer as a view [L, requests, nodes, ...], so that all sizes share buffers."""
        rows = slice(first_row, first_row + requests * nodes)
        return self._map(lambda buffer: _flat(buffer)[:, rows].unflatten(1, (requests, nodes)))

    def by_row(self, requests: int) -> "Replay":
        """A view [L, requests, all rows, ...], for a commit whose paths name rows and not nodes."""
        return self._map(lambda buffer: _flat(buffer)[:, None].expand(-1, requests, -1, -1))

    def heads(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v."""
        return split_heads(self.mixed, self.key_heads, self.key_dim, self.beta.shape[-1])

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Replay":
        return replace(
            self,
            raw=change(self.raw),
            mixed=change(self.mixed),
            log_decay=change(self.log_decay),
            beta=change(self.beta),
        )


def _flat(buffer: Tensor) -> Tensor:
    return buffer.view(len(buffer), -1, buffer.shape[-1])
