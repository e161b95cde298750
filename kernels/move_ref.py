"""The KV half of a commit in plain torch."""

import torch
from torch import Tensor

from .nodes import Nodes


def move_kv(cache: Tensor, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """Move the slot of node path[b, j] to that of node j, for j < count[b].

    cache: [stack, pages, G, page size, D], the stack being any layers' K and V; path: [B, P], P <= N.
    """
    steps = torch.arange(path.shape[1], device=path.device)
    source = torch.where(steps < count[:, None], path, steps)
    page, offset = nodes.locate(nodes.context[:, None] + source, cache.shape[3])
    rows = cache[:, page, :, offset]
    page, offset = nodes.locate(nodes.context[:, None] + steps, cache.shape[3])
    cache[:, page, :, offset] = rows
