"""What the layers of one forward pass share."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ddtree.kernels.deltanet.replay import Replay

from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from .cache import Cache


@dataclass(frozen=True, eq=False)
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


@dataclass
class Pass:
    kernels: Kernels
    cache: Cache
    nodes: Nodes
    tokens: Tensor  # [B, N]
    embedded: Tensor  # [B, N, hidden]
    # Where DeltaNet layers save what the commit needs. A prefill has none, and they commit as they go.
    replay: Replay | None = None
    _turns: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _windowed: dict[int, Nodes] = field(default_factory=dict)

    @property
    def slots(self) -> Tensor:
        """[B]: where each request's recurrent state is."""
        return self.nodes.requests[:, 0]

    def turns(self, rope: Rope) -> tuple[Tensor, Tensor]:
        """cos and sin [B, N, R / 2] at each node's position."""
        if rope not in self._turns:
            angle = (self.nodes.context[:, None] + self.nodes.depth)[..., None] * rope.frequencies
            cos, sin = angle.cos(), angle.sin()
            self._turns[rope] = (cos, sin) if rope.gain == 1 else (cos * rope.gain, sin * rope.gain)
        return self._turns[rope]

    def within(self, window: int) -> Nodes:
        """The nodes as a layer with this window sees them; 0 is no window."""
        if window not in self._windowed:
            self._windowed[window] = replace(self.nodes, window=window) if window else self.nodes
        return self._windowed[window]
