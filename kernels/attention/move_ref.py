"""The KV half of a commit in plain torch."""

import torch
from torch import Tensor

from ..layered import Layered, stacks
from ..nodes import Nodes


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
