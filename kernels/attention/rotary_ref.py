"""Head norms, rotary embedding and the KV write in plain torch."""

import torch
from torch import Tensor

from ..nodes import Nodes
from ..pointwise.norm_ref import rms_norm


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the first R dimensions of x [..., heads, D], pairing i with i + R/2. cos, sin: [..., R/2]."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos = cos[..., None, :]
    sin = sin[..., None, :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


def norm_heads(
    q: Tensor, k: Tensor, v: Tensor, norms: tuple[Tensor, Tensor, float] | None, v_norm: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if norms is None:
        return q, k, v
    q_weight, k_weight, eps = norms
    if v_norm:
        v = rms_norm(v, torch.ones_like(k_weight), eps)
    return rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps), v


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
    v_norm: bool = False,
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the nodes' slots, and return q.

    q: [B, N, H, D], where H may be 0; k, v: [B, N, G, D]; cos, sin: [B, N, R/2] float32.
    norms: q's weight, k's weight, and eps. With `v_norm` they extend to v, with a weight of 1.
    """
    q, k, v = norm_heads(q, k, v, norms, v_norm)
    q, k = rotate(torch.cat([q, k], 2), cos, sin).split([q.shape[2], k.shape[2]], 2)
    page, offset = nodes.locate(nodes.slots, k_cache.shape[2])
    k_cache[page, :, offset] = k
    v_cache[page, :, offset] = v
    return q
