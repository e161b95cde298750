"""Gated DeltaNet over a tree with no state per node, in plain torch.

With S0 the committed state, G_i the sum of log-decays from the root to node i and D_ij = exp(G_i - G_j):

    A_ij = beta_i D_ij (k_i·k_j)  for strict ancestors j
    (I + A) U = beta (V - exp(G) K S0)
    o_i = exp(G_i) S0ᵀq_i + sum of D_ij (q_i·k_j) u_j  over i and its ancestors

Shapes: Hk key heads of size K, Hv value heads of size V. The state is [state slots, Hv, K, V] with any
strides, so a [V, K] layout is passed transposed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nodes import Nodes

CHUNK = 64  # tokens of a chain that are solved at once


class DeltaInputs(NamedTuple):
    """One layer's inputs. The kernels normalise q and k and derive the decay and beta themselves."""

    q: Tensor  # [B, N, Hk, K], after the convolution
    k: Tensor  # [B, N, Hk, K]
    v: Tensor  # [B, N, Hv, V]
    a: Tensor  # [B, N, Hv]: the log-decay is -exp(a_log) softplus(a + dt_bias)
    b: Tensor  # [B, N, Hv]: beta is sigmoid(b)
    a_log: Tensor  # [Hv]
    dt_bias: Tensor  # [Hv]


class Steps(NamedTuple):
    """What the recurrence takes at each node, in float32 and by value head."""

    k: Tensor  # [B, Hv, N, K], of length 1
    v: Tensor  # [B, Hv, N, V]
    log_decay: Tensor  # [B, Hv, N, 1]
    beta: Tensor  # [B, Hv, N, 1]

    @classmethod
    def of(cls, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> "Steps":
        """From tensors [B, N, heads, ...]."""
        return cls(
            _unit(k, v.shape[2]), v.float().transpose(1, 2), log_decay.mT[..., None], beta.mT[..., None]
        )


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


def gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The log-decay and beta, in float32."""
    return -a_log.float().exp() * F.softplus(a.float() + dt_bias.float()), b.float().sigmoid()


def solve(steps: Steps, start: Tensor, visible: Tensor | None = None) -> Solution:
    """From the state `start` [B, Hv, K, V], over the tree `visible` [B, N, N], or else a chain."""
    k, v, log_decay, beta = steps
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


def tree_delta(
    x: DeltaInputs, state: Tensor, slots: Tensor, nodes: Nodes, out: Tensor | None = None
) -> Tensor:
    """Every node's output [B, N, Hv, V], written to `out` if given. The state of slots [B] is only read."""
    q, steps = _by_head(x)
    start = state[slots].float()
    result = solve(steps, start, nodes.visible).outputs(q, steps.k, start).transpose(1, 2)
    return result.to(x.v.dtype) if out is None else out.copy_(result)


def chain_delta(x: DeltaInputs, state: Tensor, slots: Tensor) -> Tensor:
    """Every output [B, N, Hv, V] of a chain. The state of slots [B] advances to its end."""
    q, steps = _by_head(x)
    current = state[slots].float()
    outputs = []
    for first in range(0, q.shape[2], CHUNK):
        tokens = slice(first, first + CHUNK)
        chunk = Steps(*(term[:, :, tokens] for term in steps))
        solution = solve(chunk, current)
        outputs.append(solution.outputs(q[:, :, tokens], chunk.k, current))
        current = solution.last_state(chunk.k, current)
    state[slots] = current.to(state.dtype)
    return torch.cat(outputs, 2).transpose(1, 2).to(x.v.dtype)


def _by_head(x: DeltaInputs) -> tuple[Tensor, Steps]:
    """The scaled queries [B, Hv, N, K], and the steps."""
    q = _unit(x.q, x.v.shape[2]) * x.q.shape[3] ** -0.5
    return q, Steps.of(x.k, x.v, *gates(x.a, x.b, x.a_log, x.dt_bias))


def _unit(x: Tensor, value_heads: int) -> Tensor:
    """From [B, N, Hk, K] to vectors of length 1 for each value head, [B, Hv, N, K]."""
    x = x.float()
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    return x.repeat_interleave(value_heads // x.shape[2], 2).transpose(1, 2)
