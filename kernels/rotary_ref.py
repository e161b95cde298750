"""Head norms, rotary embedding and the KV write in plain torch."""

import torch
from torch import Tensor

from .nodes import Nodes
from .norm_ref import rms_norm


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the first R dimensions of x [..., heads, D], pairing i with i + R/2. cos, sin: [..., R/2]."""
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    nodes: Nodes,
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the nodes' slots, and return q.

    q: [B, N, H, D]; k, v: [B, N, G, D]; norms: q's weight, k's weight, eps; cos, sin: [B, N, R/2] float32.
    """
    if norms is not None:
        q, k = rms_norm(q, norms[0], norms[2]), rms_norm(k, norms[1], norms[2])
    q, k = rotate(torch.cat([q, k], 2), cos, sin).split([q.shape[2], k.shape[2]], 2)
    page, offset = nodes.locate(nodes.slots, k_cache.shape[2])
    k_cache[page, :, offset] = k
    v_cache[page, :, offset] = v
    return q
