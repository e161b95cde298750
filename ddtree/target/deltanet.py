"""The core of a Gated DeltaNet layer, between its projections. The engine and the vLLM plugin share it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.deltanet.replay import DeltaWeights, Projected, Replay
from ..kernels.layered import Layered
from ..kernels.nodes import Nodes


@dataclass(frozen=True)
class DeltaCore:
    """One layer in one pass. Its methods write every node's output to `out` [R, Hv, V]."""

    kernels: Kernels
    weights: DeltaWeights
    tail: Tensor  # [state slots, C, W - 1]
    state: Tensor  # [state slots, Hv, K, V]
    slots: Tensor  # [B]: where each request's are

    def verify(self, projected: Projected, nodes: Nodes, replay: Replay, out: Tensor) -> None:
        """Run trees. It fills the layer's `replay`, and only reads the tail and the state."""
        replay = replay.select(slice(len(out)))
        self.kernels.tree_conv(projected, self.weights, self.tail, self.slots, nodes, replay)
        self.kernels.tree_delta(replay, self.state, self.slots, nodes, out)

    def prefill(self, projected: Projected, chain: Nodes, out: Tensor) -> None:
        """Run chains that are kept whole. The tail and the state advance to their ends."""
        raw = projected[0]
        mixed = replace(Replay.empty(1, len(raw), self.weights, raw.dtype, raw.device).select(0), raw=raw)
        self.kernels.tree_conv(projected, self.weights, self.tail, self.slots, chain, mixed)
        count = torch.full_like(self.slots, chain.size)
        self.kernels.commit_tails(raw[None], self.tail[None], self.slots[None], chain, chain.depth, count)
        self.kernels.chain_delta(mixed, self.state, self.slots, chain, out)


def commit_deltanet(
    kernels: Kernels,
    replay: Replay,
    tails: Layered,
    states: Layered,
    slots: Layered,
    nodes: Nodes,
    path: Tensor,
    count: Tensor,
) -> None:
    """Advance all layers' tails and states by the first count[b] nodes of path [B, P]."""
    kernels.commit_tails(replay.raw, tails, slots, nodes, path, count)
    kernels.commit_states(replay, states, slots, nodes, path, count)
