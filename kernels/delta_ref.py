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

from .nodes import Nodes


class DeltaInputs(NamedTuple):
    """One layer's inputs. The kernels normalise q and k and derive the decay and beta themselves."""

    q: Tensor  # [B, N, Hk, K], after the convolution
    k: Tensor  # [B, N, Hk, K]
    v: Tensor  # [B, N, Hv, V]
    a: Tensor  # [B, N, Hv]: the log-decay is -exp(a_log) softplus(a + dt_bias)
    b: Tensor  # [B, N, Hv]: beta is sigmoid(b)
    a_log: Tensor  # [Hv]
    dt_bias: Tensor  # [Hv]


def tree_delta(x: DeltaInputs, state: Tensor, slots: Tensor, nodes: Nodes) -> Tensor:
    """Every node's output [B, N, Hv, V]. The state of slots [B] is only read."""
    q, k, v, log_decay, beta = _per_head(x)
    start = state[slots].float()
    u, total, decay = _solve(k, v, log_decay, beta, start, nodes.visible)
    out = total.exp() * (q @ start) + (decay * (q @ k.mT)) @ u
    return out.transpose(1, 2).to(x.v.dtype)


def commit_delta(x: DeltaInputs, state: Tensor, slots: Tensor, path: Tensor, count: Tensor) -> None:
    """Advance the state along the first count[b] nodes of path [B, P], in float32."""
    steps = torch.arange(path.shape[1], device=path.device)
    taken = (steps < count[:, None])[:, None, :, None]
    # A step with no decay and beta = 0 leaves the state as it is.
    k, v, log_decay, beta = (
        torch.where(taken, t.take_along_dim(path[:, None, :, None], 2), 0.0) for t in _per_head(x)[1:]
    )
    start = state[slots].float()
    u, total, decay = _solve(k, v, log_decay, beta, start, (steps <= steps[:, None])[None])
    state[slots] = (total[:, :, -1:].exp() * start + (k * decay[:, :, -1, :, None]).mT @ u).to(state.dtype)


def _per_head(x: DeltaInputs) -> tuple[Tensor, ...]:
    """q, k, v, log-decay and beta in float32, each [B, Hv, N, size or 1]."""

    def unit(t: Tensor) -> Tensor:
        t = t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6)
        return t.repeat_interleave(x.v.shape[2] // t.shape[2], 2)

    q, k = unit(x.q.float()) * x.q.shape[-1] ** -0.5, unit(x.k.float())
    log_decay = -x.a_log.float().exp() * F.softplus(x.a.float() + x.dt_bias.float())
    parts = q, k, x.v.float(), log_decay[..., None], x.b.float().sigmoid()[..., None]
    return tuple(t.transpose(1, 2) for t in parts)


def _solve(
    k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, start: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """U [B, Hv, N, V], G [B, Hv, N, 1] and the masked D [B, Hv, N, N]."""
    visible = visible[:, None]
    total = visible.double() @ log_decay.double()  # float32 would lose G_i - G_j on long chains
    decay = torch.where(visible, (total - total.mT).float(), -torch.inf).exp()
    total = total.float()
    rhs = beta * (v - total.exp() * (k @ start))
    u = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), rhs, upper=False, unitriangular=True)
    return u, total, decay
