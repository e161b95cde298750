"""The two writes to the KV cache in plain torch: a pass's rotated keys, and the move of a commit."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layered import Layered, stacks
from ..nodes import Nodes
from ..pointwise.rows_ref import rms_norm

Angles = tuple[Tensor, Tensor]  # cos and sin, [..., R / 2] float32


class HeadNorms(NamedTuple):
    """The RMS norms of each head."""

    q: Tensor  # [D]
    k: Tensor  # [D]
    eps: float
    of_v: bool = False  # v is normalised too, with a weight of 1


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the first R dimensions of x [..., heads, D], pairing i with i + R/2. cos, sin: [..., R/2]."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos = cos[..., None, :]
    sin = sin[..., None, :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


def norm_heads(q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None) -> tuple[Tensor, Tensor, Tensor]:
    if norms is None:
        return q, k, v
    if norms.of_v:
        v = rms_norm(v, torch.ones_like(norms.k), norms.eps)
    return rms_norm(q, norms.q, norms.eps), rms_norm(k, norms.k, norms.eps), v


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, angles: Angles, cache: Tensor, nodes: Nodes
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the nodes' slots, and return q.

    q: [B, N, H, D], where H may be 0; k, v: [B, N, G, D]; cache: [2, pages, G, page size, D], K before V.
    """
    q, k, v = norm_heads(q, k, v, norms)
    q, k = rotate(torch.cat([q, k], 2), *angles).split([q.shape[2], k.shape[2]], 2)
    k_cache, v_cache = cache
    page, offset = nodes.locate(nodes.slots, k_cache.shape[2])
    k_cache[page, :, offset] = k
    v_cache[page, :, offset] = v
    return q


def move_kv(cache: Layered, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """Move the slot of node path[b, j] to that of node j, for j < count[b].

    cache: [stack, pages, G, page size, D], the stack being any layers' K and V; path: [B, P], P <= N.
    """
    steps = torch.arange(path.shape[1], device=path.device)
    source = torch.where(steps < count[:, None], path, steps)
    for stack in stacks(cache):
        page, offset = nodes.locate(nodes.context[:, None] + source, stack.shape[3])
        rows = stack[:, page, :, offset]
        page, offset = nodes.locate(nodes.context[:, None] + steps, stack.shape[3])
        stack[:, page, :, offset] = rows
