"""What the layers of one forward pass share."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..kernels.attention.store_ref import Angles
from ..kernels.backend import Kernels
from ..kernels.deltanet.replay import Replay
from ..kernels.nodes import Nodes
from .cache import Cache


@dataclass(eq=False)
class Rope:
    """A rotary embedding that turns the first R dimensions of a head."""

    frequencies: Tensor  # [R / 2] float32
    gain: float

    @classmethod
    def of(cls, module: Any, prefix: str = "") -> "Rope":
        """From transformers' module, which prefixes its attributes if it has one for each type of layer."""
        return cls(
            getattr(module, f"{prefix}inv_freq").float(), getattr(module, f"{prefix}attention_scaling")
        )

    def angles(self, positions: Tensor) -> Angles:
        self.frequencies = self.frequencies.to(positions.device)  # A drafter's are made before it is moved.
        angle = positions[..., None] * self.frequencies
        cos, sin = angle.cos(), angle.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


@dataclass
class Pass:
    kernels: Kernels
    cache: Cache
    nodes: Nodes
    tokens: Tensor  # [B, N]
    embedded: Tensor  # [B, N, hidden]
    # Where DeltaNet layers save what the commit needs. A prefill has none, and they commit as they go.
    replay: Replay | None = None
    _angles: dict[Rope, Angles] = field(default_factory=dict)
    _windowed: dict[int, Nodes] = field(default_factory=dict)

    @property
    def slots(self) -> Tensor:
        """[B]: where each request's recurrent state is."""
        return self.nodes.requests[:, 0]

    def angles(self, rope: Rope) -> Angles:
        """[B, N, R / 2], at each node's position."""
        if rope not in self._angles:
            self._angles[rope] = rope.angles(self.nodes.context[:, None] + self.nodes.depth)
        return self._angles[rope]

    def within(self, window: int) -> Nodes:
        """The nodes as a layer with this window sees them; 0 is no window."""
        if window not in self._windowed:
            self._windowed[window] = replace(self.nodes, window=window) if window else self.nodes
        return self._windowed[window]
