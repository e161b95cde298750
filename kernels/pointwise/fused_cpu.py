"""The norm and the rotary step as single numba loops, for float32 on a CPU.

Their references take some 30 small tensor operations a layer, a quarter of a small model's step.
"""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ..attention.store_ref import Angles, HeadNorms, norm_heads
from ..compiling import cached
from ..nodes import Nodes
from . import rows_ref

Array = np.ndarray
compiled = cached(njit, fastmath={"contract", "reassoc"})
NO_TABLE = np.empty((0, 0), np.int32)


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if update is None:
        return rows_ref.add_norm(x, update, weight, eps)
    rows = np.ascontiguousarray(x.numpy())
    total, normed = _add_norm(rows, np.ascontiguousarray(update.numpy()), weight.numpy(), eps)
    return torch.from_numpy(total), torch.from_numpy(normed)


@compiled
def _add_norm(x: Array, update: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    total = np.empty_like(x)
    normed = np.empty_like(x)
    for request, node in np.ndindex(x.shape[:2]):
        squares = np.float32(0)
        for i in range(len(weight)):
            value = x[request, node, i] + update[request, node, i]
            total[request, node, i] = value
            squares += value * value
        scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
        for i in range(len(weight)):
            normed[request, node, i] = total[request, node, i] * scale * weight[i]
    return total, normed


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, angles: Angles, cache: Tensor, nodes: Nodes
) -> Tensor:
    q, k, v = norm_heads(q, k, v, norms)
    arrays = [tensor.numpy() for tensor in (q, k, v, *angles, cache, nodes.context.long())]
    table = NO_TABLE if nodes.table is None else nodes.table.int().numpy()
    return torch.from_numpy(_rotate_and_store(*arrays, table))


# The signature allows any strides, so that it compiles once.
@cached(njit, "f4[:,:,:,::1](" + "f4[:,:,:,:]," * 3 + "f4[:,:,:]," * 2 + "f4[:,:,:,:,:],i8[:],i4[:,:])")
def _rotate_and_store(
    q: Array, k: Array, v: Array, cos: Array, sin: Array, cache: Array, context: Array, table: Array
) -> Array:
    k_cache, v_cache = cache[0], cache[1]
    out = np.empty(q.shape, np.float32)
    heads = q.shape[2]
    half = cos.shape[2]
    for request, node in np.ndindex(k.shape[:2]):
        column, offset = divmod(context[request] + node, k_cache.shape[2])
        if not 0 <= column < max(table.shape[1], 1):
            raise IndexError("a node lies past the end of the cache")
        page = table[request, column] if table.size else request
        if not 0 <= page < len(k_cache):
            raise IndexError("a node lies in a page that the cache does not have")
        for head in range(heads + k.shape[2]):
            x = q[request, node, head] if head < heads else k[request, node, head - heads]
            rotated = out[request, node, head] if head < heads else k_cache[page, head - heads, offset]
            for i in range(half):
                rotated[i] = x[i] * cos[request, node, i] - x[i + half] * sin[request, node, i]
                rotated[i + half] = x[i + half] * cos[request, node, i] + x[i] * sin[request, node, i]
            for i in range(2 * half, len(x)):
                rotated[i] = x[i]
        for head, i in np.ndindex(v.shape[2:]):
            v_cache[page, head, offset, i] = v[request, node, head, i]
    return out
