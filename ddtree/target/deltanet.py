"""The core of a Gated DeltaNet layer, between its projections. The engine and the vLLM plugin share it.

raw [..., C], a and b [..., Hv] are the input projection's outputs, with [R] or [B, N] for the dots. tail
[state slots, C, W - 1] and state [state slots, Hv, K, V] are one layer's, and slots [B] says where each
request's are.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.deltanet.replay import DeltaWeights, Replay
from ..kernels.layered import Layered
from ..kernels.nodes import Nodes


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
    """Every node's output [..., Hv, V]. It fills the layer's `replay`, and only reads tail and state."""
    out = raw.new_empty(*a.shape, state.shape[3]) if out is None else out
    raw, a, b = (x.flatten(0, -2) for x in (raw, a, b))
    replay = replay.select(slice(len(raw)))
    kernels.tree_conv(raw, a, b, weights, tail, slots, nodes, replay)
    kernels.tree_delta(replay, state, slots, nodes, out.flatten(0, -3))
    return out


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
    out = raw.new_empty(*a.shape, state.shape[3])
    raw, a, b = (x.flatten(0, 1) for x in (raw, a, b))
    mixed = replace(Replay.empty(1, len(raw), weights, raw.dtype, raw.device).select(0), raw=raw)
    kernels.tree_conv(raw, a, b, weights, tail, slots, chain, mixed)
    count = torch.full_like(slots, chain.size)
    kernels.commit_tails(raw[None], tail[None], slots[None], chain, chain.depth, count)
    kernels.chain_delta(mixed, state, slots, chain, out.flatten(0, 1))
    return out
