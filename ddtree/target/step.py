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
    inputs: tuple[Tensor, Tensor] | None = None  # in a target: tokens [B, N] and embeddings [B, N, hidden]
    # Where DeltaNet layers save what the commit needs. A prefill has none, and they commit as they go.
    replay: Replay | None = None
    _angles: dict[Rope, Angles] = field(default_factory=dict)
    _seen: dict[tuple[int, bool], Nodes] = field(default_factory=dict)

    @property
    def slots(self) -> Tensor:
        """[B]: where each request's recurrent state is."""
        return self.nodes.requests[:, 0]

    def angles(self, rope: Rope) -> Angles:
        """[B, N, R / 2], at each node's position."""
        if rope not in self._angles:
            self._angles[rope] = rope.angles(self.nodes.context[:, None] + self.nodes.depth)
        return self._angles[rope]

    def within(self, window: int, as_chain: bool) -> Nodes:
        """The nodes as a layer with these settings sees them; a window of 0 is none."""
        if not (window or as_chain):
            return self.nodes
        if (window, as_chain) not in self._seen:
            visible = None if as_chain else self.nodes.visible
            self._seen[window, as_chain] = replace(self.nodes, visible=visible, window=window)
        return self._seen[window, as_chain]
