"""A target's preallocated state for a batch of requests."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Cache:
    kv: Tensor  # [attention layers, 2, B, KV heads, capacity, head size]
    conv: Tensor  # [DeltaNet layers, B, channels, taps - 1]
    state: Tensor  # [DeltaNet layers, B, value heads, key size, value size] float32

    def slot(self, index: int) -> "Cache":
        """A view of one request."""
        one = slice(index, index + 1)
        return Cache(self.kv[:, :, one], self.conv[:, one], self.state[:, one])

    def first(self, count: int) -> "Cache":
        """A view of the first requests."""
        return Cache(self.kv[:, :, :count], self.conv[:, :count], self.state[:, :count])

    def copy(self, source: int, slot: int) -> None:
        self.kv[:, :, slot] = self.kv[:, :, source]
        self.conv[:, slot], self.state[:, slot] = self.conv[:, source], self.state[:, source]

    def clear(self) -> None:
        for tensor in (self.kv, self.conv, self.state):
            tensor.zero_()
