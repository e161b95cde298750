"""A block drafter: the backbone between the target's embedding and head, with a KV cache of its own."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from ..target.projection import Projection
from ..tree import History, Lattice
from .backbone import Backbone
from .heads import Heads

Module = Callable[[Tensor], Tensor]


class BlockDrafter:
    def __init__(
        self, backbone: Backbone, embed: Module, head: Module, kernels: Kernels, heads: Heads | None = None
    ) -> None:
        self.backbone, self.embed, self.head, self.kernels = backbone, embed, head, kernels
        self.config = backbone.config
        for module in backbone.modules():
            if isinstance(module, nn.Linear) and (projection := Projection(module)).kernel:
                module.forward = projection  # type: ignore[assignment]
        self.heads = heads or Heads(self.config)
        self.taps, self.block_size = self.config.taps, self.config.block_size

    def depth(self, block_size: int) -> int:
        return block_size if self.config.anchor_first else block_size - 1

    def describe(self) -> str:
        c = self.config
        parts = [
            c.family,
            f"taps {list(c.taps)}",
            f"block {c.block_size}",
            f"windows {[window or 'full' for window in c.windows]}",
            f"{sum(c.causal)} of {len(c.causal)} layers causal",
            f"{'anchor-first' if c.anchor_first else 'fill-in'} alignment",
            f"{c.markov_kind} Markov head of rank {c.markov_rank}" if c.markov_rank else "",
            "confidence head" if c.confidence_inputs else "",
            "" if self.heads.d2t is None else f"vocabulary of {len(self.heads.d2t)} in {c.vocab_size}",
        ]
        return ", ".join(filter(None, parts))

    def new_state(self, batch: int, capacity: int, block_size: int) -> "BlockState":
        return BlockState(self, batch, capacity, block_size)

    def blocks(self, anchor: Tensor, block_size: int) -> Tensor:
        """The embeddings [B, rows, hidden] of each anchor token [B] and the masks after it."""
        return self.embed(F.pad(anchor[:, None], (0, block_size - 1), value=self.config.mask_id))

    def logits(self, hidden: Tensor) -> Tensor:
        c, logits = self.config, self.head(hidden).float()
        if c.output_multiplier != 1:
            logits = logits * c.output_multiplier
        return c.softcap * torch.tanh(logits / c.softcap) if c.softcap > 0 else logits

    def lattice(self, block: Tensor, anchor: Tensor, width: int) -> Lattice:
        """Candidates from all rows of the backbone's output [B, rows, hidden], after the anchors [B]."""
        hidden = self.backbone.by_depth(block)
        return self.heads(hidden, self.logits(hidden), anchor, width, block[:, 0])

    def hidden_at(self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int) -> Tensor:
        """The backbone's output [A, depth, hidden] at positions `anchors` [A] of one text, tokens [S]."""
        return self.backbone.by_depth(self._block_at(tokens, taps, anchors, block_size))

    def lattices_at(
        self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int, width: int
    ) -> Lattice:
        return self.lattice(self._block_at(tokens, taps, anchors, block_size), tokens[anchors], width)

    def _block_at(self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int) -> Tensor:
        return self.backbone.at_anchors(self.blocks(tokens[anchors], block_size), taps, anchors)


class BlockState:
    """The context's K and V. A block's own are written past the context, where the next commit lands."""

    def __init__(self, drafter: BlockDrafter, batch: int, capacity: int, block_size: int) -> None:
        self.drafter, self.backbone, self.block_size = drafter, drafter.backbone, block_size
        c, weight = drafter.config, drafter.backbone.norm.weight
        self.kv = weight.new_zeros(len(c.windows), 2, batch, c.kv_heads, capacity, c.head_dim)
        self.requests = torch.arange(batch, device=weight.device)[:, None]
        self.rows = torch.arange(block_size, device=weight.device).repeat(batch, 1)
        self.masks = [
            self.backbone.block_mask(i, block_size, weight.device).repeat(batch, 1, 1)
            for i in range(len(c.windows))
        ]

    def reset(self, slot: int) -> None:
        self.kv[:, :, slot] = 0  # masking doesn't stop a NaN that the last request left

    def prefill(self, slot: int, start: int, tokens: Tensor, taps: Tensor) -> None:
        positions = torch.arange(start, start + tokens.shape[1], device=taps.device)
        self._store(self.requests[slot : slot + 1], positions[None], taps)

    def commit(self, history: History, tokens: Tensor, taps: Tensor, count: Tensor) -> None:
        # Rows past `count` land beyond the context, and are overwritten before they are seen.
        positions = history.position[:, None] + torch.arange(tokens.shape[1], device=taps.device)
        self._store(self.requests, positions, taps)

    def _store(self, requests: Tensor, positions: Tensor, taps: Tensor) -> None:
        for cache, (k, v) in zip(self.kv, self.backbone.context(taps, positions), strict=True):
            cache[0][requests, :, positions] = k
            cache[1][requests, :, positions] = v

    def hidden(self, history: History) -> Tensor:
        """The backbone's output [B, depth, hidden] at each anchor."""
        return self.backbone.by_depth(self._block(history))

    def _block(self, history: History) -> Tensor:
        c, kernels, rows = self.drafter.config, self.drafter.kernels, self.rows
        cos, sin = self.backbone.angles(history.position[:, None] + rows)
        parent = rows - 1

        def attend(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            attention, (k_cache, v_cache) = self.backbone.attention(index), self.kv[index]
            nodes = Nodes(
                parent,
                rows,
                self.masks[index],
                history.position,
                history.max_position,
                window=c.windows[index],
            )
            norms = attention.q_norm.weight, attention.k_norm.weight, c.eps
            q = kernels.rotate_and_store(q, k, v, norms, cos, sin, k_cache, v_cache, nodes)
            return kernels.tree_attention(q, k_cache, v_cache, nodes, c.head_dim**-0.5)

        blocks = self.drafter.blocks(history.anchor, self.block_size)
        return self.backbone(blocks, attend)

    def draft(self, history: History, width: int) -> Lattice:
        return self.drafter.lattice(self._block(history), history.anchor, width)
