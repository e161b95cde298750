"""The norm and the rotary step as single numba loops, for float32 on a CPU.

Their references take some 30 small tensor operations a layer, a quarter of a small model's step.
"""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from . import norm_ref, rotary_ref
from .compiling import cached
from .nodes import Nodes

Array = np.ndarray
compiled = cached(njit, fastmath={"contract", "reassoc"})


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if update is None:
        return norm_ref.add_norm(x, update, weight, eps)
    rows, added = (np.ascontiguousarray(t.numpy()) for t in (x, update))
    total, normed = _add_norm(rows, added, weight.numpy(), eps)
    return torch.from_numpy(total), torch.from_numpy(normed)


@compiled
def _add_norm(x: Array, update: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    total, normed = np.empty_like(x), np.empty_like(x)
    for b, n in np.ndindex(x.shape[:2]):
        squares = np.float32(0)
        for i in range(len(weight)):
            total[b, n, i] = value = x[b, n, i] + update[b, n, i]
            squares += value * value
        scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
        for i in range(len(weight)):
            normed[b, n, i] = total[b, n, i] * scale * weight[i]
    return total, normed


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
    if nodes.table is not None:
        return rotary_ref.rotate_and_store(q, k, v, norms, cos, sin, k_cache, v_cache, nodes)
    if norms is not None:
        q, k = norm_ref.rms_norm(q, norms[0], norms[2]), norm_ref.rms_norm(k, norms[1], norms[2])
    tensors = q, k, v, cos, sin, k_cache, v_cache, nodes.context
    return torch.from_numpy(_rotate_and_store(*[t.numpy() for t in tensors]))


# Any strides, so that it compiles once.
@cached(njit, "f4[:,:,:,::1](" + "f4[:,:,:,:]," * 3 + "f4[:,:,:]," * 2 + "f4[:,:,:,:]," * 2 + "i8[:])")
def _rotate_and_store(
    q: Array, k: Array, v: Array, cos: Array, sin: Array, k_cache: Array, v_cache: Array, context: Array
) -> Array:
    out, half, heads = np.empty(q.shape, np.float32), cos.shape[2], q.shape[2]
    for b, n in np.ndindex(q.shape[:2]):
        slot = context[b] + n
        if not 0 <= slot < k_cache.shape[2]:
            raise IndexError("a node lies past the end of the cache")
        for head in range(heads + k.shape[2]):
            x = q[b, n, head] if head < heads else k[b, n, head - heads]
            turned = out[b, n, head] if head < heads else k_cache[b, head - heads, slot]
            for i in range(half):
                turned[i] = x[i] * cos[b, n, i] - x[i + half] * sin[b, n, i]
                turned[i + half] = x[i + half] * cos[b, n, i] + x[i] * sin[b, n, i]
            for i in range(2 * half, len(x)):
                turned[i] = x[i]
        for head, i in np.ndindex(v.shape[2:]):
            v_cache[b, head, slot, i] = v[b, n, head, i]
    return out
