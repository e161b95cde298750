"""`best_prefixes` as a numba loop. The reference sorts every level's edges, too slow for a million tokens."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ..compiling import cached
from . import build_ref

Array = np.ndarray


def best_prefixes(
    tokens: Tensor, logq: Tensor, next_state: Tensor, anchor: Tensor, budget: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `build_ref.best_prefixes`, which gets any lattice that the loop would misread."""
    if not _is_regular(tokens, logq, next_state):
        return build_ref.best_prefixes(tokens, logq, next_state, anchor, budget)
    nodes = torch.zeros(3, len(tokens), budget + 1, dtype=torch.int64)
    node_tokens, parent, depth = nodes
    node_tokens[:, 0] = anchor
    parent.fill_(-1)
    score = torch.full(parent.shape, -torch.inf)
    _grow(tokens.numpy(), logq.numpy(), next_state.numpy(), nodes.numpy(), score.numpy())
    return node_tokens, parent, depth, score


def _is_regular(tokens: Tensor, logq: Tensor, next_state: Tensor) -> bool:
    """A user may make traces by hand, and the loop checks no index and no order."""
    if (tokens.dtype, logq.dtype, next_state.dtype) != (torch.int64, torch.float32, torch.int64):
        return False
    is_sorted = (logq[..., 1:] <= logq[..., :-1]).all()
    return bool(is_sorted and next_state.min() >= 0 and next_state.max() < tokens.shape[2])


# The signature allows any strides, so that it compiles once and a narrowed lattice isn't copied.
@cached(njit, "void(i8[:,:,:,:],f4[:,:,:,:],i8[:,:,:,:],i8[:,:,:],f4[:,:])")
def _grow(tokens: Array, logq: Array, next_state: Array, nodes: Array, scores: Array) -> None:
    """Fill nodes [3, B, N] and scores [B, N]. Each node offers its best edge that isn't yet taken."""
    _, levels, _, width = tokens.shape
    size = scores.shape[1]
    for request in range(len(tokens)):
        node_tokens, parent, depth = nodes[:, request]
        score = scores[request]
        state = np.zeros(size, np.int64)
        taken = np.zeros(size, np.int64)
        offer = np.full(size, -np.inf, np.float32)
        score[0] = 0
        offer[0] = logq[request, 0, 0, 0]
        for child in range(1, size):
            best = 0
            for node in range(1, child):
                if offer[node] > offer[best] or (offer[node] == offer[best] and depth[node] < depth[best]):
                    best = node
            if offer[best] == -np.inf:
                break
            edge = request, depth[best], state[best], taken[best]
            node_tokens[child] = tokens[edge]
            state[child] = next_state[edge]
            parent[child] = best
            depth[child] = depth[best] + 1
            score[child] = offer[best]
            taken[best] += 1
            for node in (best, child):
                offer[node] = -np.inf
                if depth[node] < levels and taken[node] < width:
                    offer[node] = score[node] + logq[request, depth[node], state[node], taken[node]]
