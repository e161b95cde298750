# mypy: allow-untyped-defs
"""The accept walk in Triton, one program a request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, padded


@triton.jit(do_not_specialize=["tokens_ptr", "parent_ptr", "drawn_ptr", "size", "longest"])
def _walk(tokens_ptr, parent_ptr, drawn_ptr, path_ptr, count_ptr, size, longest, NODES: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, NODES)
    parent = tl.load(parent_ptr + request * size + node, node < size, -1).to(tl.int32)
    token = tl.load(tokens_ptr + request * size + node, node < size, 0)
    drawn_at_parent = tl.load(drawn_ptr + request * size + parent, parent >= 0, 0)
    parent = tl.where(token == drawn_at_parent, parent, -1)  # Only matching nodes can be stepped to.
    path = tl.zeros((NODES,), tl.int32)
    length = tl.full((), 1, tl.int32)
    child = tl.min(tl.where(parent == 0, node, NODES))
    while (child < NODES) & (length < longest):
        path = tl.where(node == length, child, path)
        length += 1
        child = tl.min(tl.where(parent == child, node, NODES))
    tl.store(path_ptr + request * longest + node, path, node < longest)
    tl.store(count_ptr + request, length)


def accept_walk(tokens: Tensor, parent: Tensor, drawn: Tensor, max_depth: int) -> tuple[Tensor, Tensor]:
    """path[j + 1] is the first node i with parent[i] = path[j] and tokens[i] = drawn[path[j]]."""
    batch, size = parent.shape
    path = parent.new_empty(batch, max_depth + 1)
    count = parent.new_empty(batch, dtype=torch.int64)
    nodes = padded(max(size, max_depth + 1), 128)
    launch(
        _walk,
        (batch,),
        tokens_ptr=tokens.contiguous(),
        parent_ptr=parent.contiguous(),
        drawn_ptr=drawn.contiguous(),
        path_ptr=path,
        count_ptr=count,
        size=size,
        longest=max_depth + 1,
        NODES=nodes,
        num_warps=1 if nodes <= 256 else 4,
    )
    return path, count
