"""Each request's pending tree and last accepted path, on the device, by vLLM's request slot."""

import numpy as np
import torch
from torch import Tensor


class Trees:
    """S slots, trees of N nodes, paths of up to P. The tokens are vLLM's `draft_tokens`, -1 for padding.

    One further slot, `spare`, has an empty tree and an empty path. Rows that hold no tree point at it.
    """

    def __init__(self, slots: int, size: int, max_depth: int, block_depth: int, device: torch.device) -> None:
        self.spare = slots
        self.size = size
        self.max_depth = max_depth
        self.chain_only = np.zeros(slots, dtype=bool)  # on the host, which builds chains only when needed
        with device:
            self.parent = torch.full((slots + 1, size), -1)
            self.depth = torch.zeros_like(self.parent)
            self.chance = torch.zeros_like(self.parent, dtype=torch.float64)  # of being accepted
            self.path = torch.zeros(slots + 1, max_depth + 1, dtype=torch.int64)
            self.first_choices = torch.zeros(slots, block_depth, dtype=torch.int64)  # the drafter's chain
            self.count = torch.zeros(slots + 1, dtype=torch.int64)

    def moves(self, slots: Tensor, starts: Tensor, ends: Tensor, most_nodes: int) -> tuple[Tensor, Tensor]:
        """Source and destination rows [B, n] that put each accepted path first, as if it had been a chain.

        Request b, in slots[b], has the rows from starts[b] up to ends[b]: its root, which stays, and at most
        `most_nodes` more.
        """
        first = starts[:, None]
        last = ends[:, None] - 1
        longest = min(self.max_depth, most_nodes)
        steps = torch.arange(1, longest + 1, device=slots.device)
        nodes = torch.where(steps < self.count[slots, None], self.path[slots, 1 : longest + 1], steps)
        return (first + nodes).minimum(last), (first + steps).minimum(last)
