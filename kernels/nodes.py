"""What every kernel needs to know about one pass, prepared once and shared by all layers.

Shapes in this folder: B requests, at most N nodes each (the root included), R rows for all their nodes,
P the longest path, H query heads, G KV heads, D head size.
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

    Request b has the rows from starts[b] up to starts[b + 1], for that many of its first nodes, or for none.
    Later rows are neither read nor written. Without `starts`, each request has N rows.
    """

    parent: Tensor  # [B, N] int64, below the node's own index; -1 for the root and for padding
    depth: Tensor  # [B, N] int64
    # [B, N, N] bool: [b, i, j] says that node i sees node j, and every node sees itself. None is a chain.
    visible: Tensor | None
    context: Tensor  # [B] committed tokens
    max_context: int  # a bound on `context`, known on the host
    table: Tensor | None = None  # [B, pages per request]
    window: int = 0  # if set, a node sees only tokens and nodes that are less than this many positions away
    starts: Tensor | None = None  # [B + 1], from 0

    @classmethod
    def chain(
        cls, context: Tensor, size: int, max_context: int, table: Tensor | None = None, window: int = 0
    ) -> "Nodes":
        """`size` nodes in a row after each context [B]. Attention over them needs no mask."""
        depth = torch.arange(size, device=context.device).repeat(len(context), 1)
        return cls(depth - 1, depth, None, context, max_context, table, window)

    @property
    def size(self) -> int:
        """N"""
        return self.parent.shape[1]

    def rows(self, node: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each of the nodes [B, n], and whether it has one. If not, its row is 0."""
        if self.starts is None:
            return self.requests * self.size + node, torch.ones_like(node, dtype=torch.bool)
        rows = self.starts[:-1, None] + node
        has_row = rows < self.starts[1:, None]
        return rows * has_row, has_row

    def by_request(self, x: Tensor) -> Tensor:
        """Rows [R, ...] as [B, N, ...], with zeros for the nodes that have no row."""
        if self.starts is None:
            return x.unflatten(0, self.parent.shape)
        rows, has_row = self.rows(self.slots - self.context[:, None])
        return torch.where(has_row.view(*rows.shape, *[1] * (x.dim() - 1)), x[rows], 0)

    def write_rows(self, out: Tensor, x: Tensor) -> Tensor:
        """The inverse: copy x [B, N, ...] to the nodes' rows of out [R, ...], and return `out`."""
        if self.starts is None:
            out.unflatten(0, self.parent.shape).copy_(x)
            return out
        row = torch.arange(len(out), device=out.device)
        request = (row[:, None] >= self.starts[1:-1]).sum(1)
        node = (row - self.starts[request]).clamp(max=self.size - 1)
        is_node = (row < self.starts[-1]).view(-1, *[1] * (out.dim() - 1))
        return out.copy_(torch.where(is_node, x[request, node], out))

    @cached_property
    def mask(self) -> Tensor:
        """`visible` [B, N, N], written out for a chain too."""
        if self.visible is not None:
            return self.visible
        return self.depth[:, :, None] >= self.depth[:, None]

    @cached_property
    def slots(self) -> Tensor:
        """[B, N]"""
        return self.context[:, None] + torch.arange(self.size, device=self.parent.device)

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
