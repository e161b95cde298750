# mypy: allow-untyped-defs
"""The accept walk in Triton, one program a request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, padded


@triton.jit(do_not_specialize=["tokens", "parent", "drawn", "size", "longest"])
def _walk(tokens, parent, drawn, path, count, size, longest, NODES: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    own = tl.arange(0, NODES)
    above = tl.load(parent + request * size + own, own < size, -1).to(tl.int32)
    token = tl.load(tokens + request * size + own, own < size, 0)
    wanted = tl.load(drawn + request * size + above, above >= 0, 0)
    above = tl.where(token == wanted, above, -1)  # only matching nodes can be stepped to
    visited = tl.zeros((NODES,), tl.int32)
    length = tl.full((), 1, tl.int32)
    child = tl.min(tl.where(above == 0, own, NODES))
    while (child < NODES) & (length < longest):
        visited = tl.where(own == length, child, visited)
        length += 1
        child = tl.min(tl.where(above == child, own, NODES))
    tl.store(path + request * longest + own, visited, own < longest)
    tl.store(count + request, length)


def accept_walk(tokens: Tensor, parent: Tensor, drawn: Tensor, max_depth: int) -> tuple[Tensor, Tensor]:
    """path[j + 1] is the first node i with parent[i] = path[j] and tokens[i] = drawn[path[j]].

    The inputs are [B, N]. Returns the path [B, max_depth + 1], which starts at node 0 and is padded with
    0, and its length [B].
    """
    batch, size = parent.shape
    path, count = parent.new_empty(batch, max_depth + 1), parent.new_empty(batch, dtype=torch.int64)
    block = padded(max(size, max_depth + 1), 128)
    launch(
        _walk, (batch,), tokens.contiguous(), parent.contiguous(), drawn.contiguous(), path, count,
        size, max_depth + 1, NODES=block, num_warps=1 if block <= 256 else 4,
    )  # fmt: skip
    return path, count
