"""The accept walk in plain torch."""

import torch
from torch import Tensor


def accept_walk(tokens: Tensor, parent: Tensor, drawn: Tensor, max_depth: int) -> tuple[Tensor, Tensor]:
    """From the root, step to the first child that holds the token drawn at the current node.

    The inputs are [B, N], and a node that the step did not verify has the token -1.
    Returns the path [B, max_depth + 1], which starts at node 0 and is padded with 0, and its length [B].
    """
    size = parent.shape[1]
    node = torch.arange(size, device=parent.device)
    valid_parent = parent.clamp(min=0)
    matching = torch.where((parent >= 0) & (tokens == drawn.gather(1, valid_parent)), node, size)
    # Node `size` stands for "no child", and leads to itself.
    child = parent.new_full((len(parent), size + 1), size).scatter_reduce(1, valid_parent, matching, "amin")
    steps = [torch.zeros_like(parent[:, :1])]
    for _ in range(max_depth):
        steps.append(child.gather(1, steps[-1]))
    path = torch.cat(steps, 1)
    return path % size, (path < size).sum(1)
