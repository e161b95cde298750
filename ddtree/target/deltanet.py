"""The core of a Gated DeltaNet layer, between its projections. The engine and the vLLM plugin share it.

raw [B, N, C], a and b [B, N, Hv] are the input projection's outputs. tail [state slots, C, W - 1] and
state [state slots, Hv, K, V] are one layer's, and slots [B] says where each request's are.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddtree.kernels.deltanet.conv_ref import Saving
from ddtree.kernels.deltanet.delta_ref import DeltaInputs
from ddtree.kernels.deltanet.replay import Replay, split_heads

from ..kernels.backend import Kernels
from ..kernels.layered import Layered
from ..kernels.nodes import Nodes


@dataclass(frozen=True)
class DeltaWeights:
    conv: Tensor  # [C, W]
    a_log: Tensor  # [Hv]
    dt_bias: Tensor  # [Hv]
    key_heads: int
    key_dim: int

    def inputs(self, mixed: Tensor, a: Tensor, b: Tensor) -> DeltaInputs:
        """The recurrence's inputs, from the convolution's output [B, N, C]."""
        q, k, v = split_heads(mixed, self.key_heads, self.key_dim, len(self.a_log))
        return DeltaInputs(q, k, v, a, b, self.a_log, self.dt_bias)


def verify_deltanet(
    kernels: Kernels,
    weights: DeltaWeights,
    raw: Tensor,
    a: Tensor,
    b: Tensor,
    tail: Tensor,
    state: Tensor,
    slots: Tensor,
    nodes: Nodes,
    replay: Replay,
    out: Tensor | None = None,
) -> Tensor:
    """Every node's output [B, N, Hv, V]. It fills the layer's `replay`, and only reads tail and state."""
    saving = Saving(replay, a, b, weights.a_log, weights.dt_bias)
    mixed = kernels.tree_conv(raw, weights.conv, tail, slots, nodes.parent, saving)
    return kernels.tree_delta(weights.inputs(mixed, a, b), state, slots, nodes, out)


def commit_deltanet(
    kernels: Kernels,
    replay: Replay,
    tails: Layered,
    states: Layered,
    slots: Layered,
    path: Tensor,
    count: Tensor,
) -> None:
    """Advance all layers' tails and states by the first count[b] nodes of path [B, P]."""
    kernels.commit_tails(replay.raw, tails, slots, path, count)
    kernels.commit_states(replay, states, slots, path, count)


def prefill_deltanet(
    kernels: Kernels,
    weights: DeltaWeights,
    raw: Tensor,
    a: Tensor,
    b: Tensor,
    tail: Tensor,
    state: Tensor,
    slots: Tensor,
    chain: Nodes,
) -> Tensor:
    """Every output [B, N, Hv, V] of a chain that is kept whole. The tail and state advance to its end."""
    mixed = kernels.tree_conv(raw, weights.conv, tail, slots, chain.parent)
    count = torch.full_like(slots, raw.shape[1])
    kernels.commit_tails(raw[None], tail[None], slots[None], chain.depth, count)
    return kernels.chain_delta(weights.inputs(mixed, a, b), state, slots)
