"""Gated DeltaNet over a tree with no state per node, in plain torch.

With S0 the committed state, G_i the sum of log-decays from the root to node i and D_ij = exp(G_i - G_j):

    A_ij = beta_i D_ij (k_i·k_j)  for strict ancestors j
    (I + A) U = beta (V - exp(G) K S0)
    o_i = exp(G_i) S0ᵀq_i + sum of D_ij (q_i·k_j) u_j  over i and its ancestors

The state is [state slots, Hv, K, V] with any strides, so a [V, K] layout is passed transposed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..nodes import Nodes
from .replay import Replay

CHUNK = 64  # tokens of a chain that are solved at once


class Steps(NamedTuple):
    """What the recurrence takes at each node, in float32 and by value head."""

    q: Tensor  # [B, Hv, N, K], of length 1 / sqrt(K)
    k: Tensor  # [B, Hv, N, K], of length 1
    v: Tensor  # [B, Hv, N, V]
    log_decay: Tensor  # [B, Hv, N, 1]
    beta: Tensor  # [B, Hv, N, 1]

    @classmethod
    def of(cls, x: Replay, by_request: Callable[[Tensor], Tensor]) -> "Steps":
        """From one layer's rows, which `by_request` turns into [B, N, ...]."""
        terms = (*x.heads(), x.log_decay[..., None], x.beta[..., None])
        q, k, v, log_decay, beta = (by_request(term).float().transpose(1, 2) for term in terms)
        q, k = (_unit(vectors).repeat_interleave(v.shape[1] // x.key_heads, 1) for vectors in (q, k))
        return cls(q * x.key_dim**-0.5, k, v, log_decay, beta)


class Solution(NamedTuple):
    """The terms of the formulas above."""

    u: Tensor  # [B, Hv, N, V]
    from_root: Tensor  # [B, Hv, N, 1]: exp(G)
    decay: Tensor  # [B, Hv, N, N]: D where a node sees another, else 0

    def outputs(self, q: Tensor, k: Tensor, start: Tensor) -> Tensor:
        """[B, Hv, N, V]"""
        return self.from_root * (q @ start) + (self.decay * (q @ k.mT)) @ self.u

    def last_state(self, k: Tensor, start: Tensor) -> Tensor:
        """The state [B, Hv, K, V] after the last node."""
        return self.from_root[:, :, -1:] * start + (k * self.decay[:, :, -1, :, None]).mT @ self.u


def solve(steps: Steps, start: Tensor, visible: Tensor | None = None) -> Solution:
    """From the state `start` [B, Hv, K, V], over the tree `visible` [B, N, N], or else a chain."""
    _, k, v, log_decay, beta = steps
    if visible is None:
        visible = k.new_ones(1, k.shape[2], k.shape[2], dtype=torch.bool).tril()
    visible = visible[:, None]
    # A step of -100 already forgets everything, and float32 would lose G_i - G_j on long chains.
    total = visible.double() @ log_decay.clamp(min=-100).double()
    decay = torch.where(visible, (total - total.mT).float(), -torch.inf).exp()
    from_root = total.float().exp()
    right = beta * (v - from_root * (k @ start))
    u = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), right, upper=False, unitriangular=True)
    return Solution(u, from_root, decay)


def tree_delta(x: Replay, state: Tensor, slots: Tensor, nodes: Nodes, out: Tensor) -> None:
    """Write each node's output to `out` [R, Hv, V], from one layer's `x`. It only reads the states."""
    steps = Steps.of(x, nodes.by_request)
    start = state[slots].float()
    nodes.write_rows(out, solve(steps, start, nodes.visible).outputs(steps.q, steps.k, start).transpose(1, 2))


def chain_delta(x: Replay, state: Tensor, slots: Tensor, chain: Nodes, out: Tensor) -> None:
    """The same for chains of N rows each, but the state advances to their end."""
    steps = Steps.of(x, chain.by_request)
    current = state[slots].float()
    outputs = []
    for first in range(0, chain.size, CHUNK):
        chunk = Steps(*(term[:, :, first : first + CHUNK] for term in steps))
        solution = solve(chunk, current)
        outputs.append(solution.outputs(chunk.q, chunk.k, current))
        current = solution.last_state(chunk.k, current)
    state[slots] = current.to(state.dtype)
    chain.write_rows(out, torch.cat(outputs, 2).transpose(1, 2))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
