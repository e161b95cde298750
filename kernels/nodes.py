"""What every kernel needs to know about one pass, prepared once and shared by all layers.

Shapes in this folder: B requests, N nodes each (the root included), P the longest path,
H query heads, G KV heads, D head size.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(eq=False)
class Nodes:
    """Node i of request b has position context[b] + depth[b, i] and KV slot context[b] + i.

    A KV cache is [pages, G, page size, D] with any strides. Without a block table, request b owns
    page b alone.
    """

    parent: Tensor  # [B, N] int64, below the node's own index; -1 for the root and for padding
    depth: Tensor  # [B, N] int64
    # [B, N, N] bool: [b, i, j] says that node i sees node j, and every node sees itself. None is a chain.
    visible: Tensor | None
    context: Tensor  # [B] committed tokens
    max_context: int  # a bound on `context`, known on the host
    table: Tensor | None = None  # [B, pages per request]
    window: int = 0  # if set, a node sees only tokens and nodes that are less than this many positions away

    @classmethod
    def chain(
        cls, context: Tensor, size: int, max_context: int, table: Tensor | None = None, window: int = 0
    ) -> "Nodes":
        """`size` nodes in a row after each context [B]. Attention over them needs no mask."""
        depth = torch.arange(size, device=context.device).repeat(len(context), 1)
        return cls(depth - 1, depth, None, context, max_context, table, window)

    @cached_property
    def mask(self) -> Tensor:
        """`visible` [B, N, N], written out for a chain too."""
        if self.visible is not None:
            return self.visible
        return self.depth[:, :, None] >= self.depth[:, None]

    @cached_property
    def slots(self) -> Tensor:
        """[B, N]"""
        return self.context[:, None] + torch.arange(self.parent.shape[1], device=self.parent.device)

    @cached_property
    def requests(self) -> Tensor:
        """[B, 1]: 0, 1, 2, ... for advanced indexing."""
        return torch.arange(len(self.parent), device=self.parent.device)[:, None]

    def locate(self, slots: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
        """The page and the offset in it of each of `slots` [B, n]."""
        if self.table is None:
            return self.requests, slots
        column = (slots // page_size).clamp(max=self.table.shape[1] - 1)
        return self.table.gather(1, column).long(), slots % page_size

    @cached_property
    def mask_in_window(self) -> Tensor:
        """`mask` [B, N, N], without the pairs of nodes that the window parts."""
        if not self.window:
            return self.mask
        distance = (self.depth[:, :, None] - self.depth[:, None]).abs()
        return self.mask & (distance < self.window)

    @cached_property
    def bias(self) -> Tensor:
        """[B, 1, N, max_context + N]: 0 where a node sees a slot, else -inf. Only references need it."""
        batch, size = self.parent.shape
        slot = torch.arange(self.max_context + size, device=self.parent.device)
        seen = (slot < self.context[:, None, None]).repeat(1, size, 1)
        if self.window:
            position = self.context[:, None] + self.depth
            seen &= position[..., None] - slot < self.window
        seen.scatter_(2, self.slots[:, None].expand(batch, size, size), self.mask_in_window)
        return torch.where(seen, 0.0, -torch.inf)[:, None]
