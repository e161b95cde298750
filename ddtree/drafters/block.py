"""A block drafter: the backbone between the target's embedding and lm_head, with a KV cache of its own."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from ..target import Cache
from ..target.pages import Pages
from ..target.projection import Projection
from ..target.step import Pass
from ..tree import History, Lattice
from .backbone import Backbone
from .fused import FusedBackbone
from .heads import DraftHeads

TensorMap = Callable[[Tensor], Tensor]


class BlockDrafter:
    def __init__(
        self,
        backbone: Backbone,
        embed: nn.Embedding | TensorMap,
        lm_head: TensorMap,
        kernels: Kernels,
        draft_heads: DraftHeads | None = None,
    ) -> None:
        """The embedding and the lm_head count as plain matrices. The config says how to scale them."""
        self.config = backbone.config
        self.backbone = backbone
        self.kernels = kernels
        self.fused = FusedBackbone(backbone, kernels)
        self.embed = embed
        self.lm_head = lm_head.product if isinstance(lm_head, Projection) else lm_head
        self.draft_heads = draft_heads or DraftHeads(self.config, kernels=kernels)
        self.taps = self.config.taps
        self.block_size = self.config.block_size

    def depth(self, block_size: int) -> int:
        return block_size if self.config.anchor_first else block_size - 1

    @property
    def takes_shortlist(self) -> bool:
        return self.config.family == "DFlash" and not hasattr(self.backbone, "lm_head")

    def describe(self) -> str:
        config = self.config
        offsets = self.draft_heads.d2t
        parts = [
            config.family,
            f"taps {list(config.taps)}",
            f"block {config.block_size}",
            f"windows {[window or 'full' for window in config.windows]}",
            f"{sum(config.causal)} of {len(config.causal)} layers causal",
            f"{'anchor-first' if config.anchor_first else 'fill-in'} alignment",
            f"embeddings times {config.embedding_scale:.3g}" if config.embedding_scale != 1 else "",
            f"{config.markov_kind} Markov head of rank {config.markov_rank}" if config.markov_rank else "",
            "confidence head" if config.confidence_inputs else "",
            "" if offsets is None else f"vocabulary of {len(offsets)} in {config.vocab_size}",
        ]
        return ", ".join(filter(None, parts))

    def new_state(self, batch: int, capacity: int, block_size: int) -> "BlockState":
        device = self.backbone.norm.weight.device
        return self.new_paged_state(Pages.dense(batch, capacity, device), block_size)

    def new_paged_state(self, pages: Pages, block_size: int) -> "BlockState":
        return BlockState(self, pages, block_size)

    def blocks(self, anchor: Tensor, block_size: int) -> Tensor:
        """The embeddings [B, rows, hidden] of each anchor token [B] and the masks after it."""
        tokens = F.pad(anchor[:, None], (0, block_size - 1), value=self.config.mask_id)
        if isinstance(self.embed, nn.Embedding):  # Calling Gemma's would scale it.
            return F.embedding(tokens, self.embed.weight)
        return self.embed(tokens)

    def lattice(self, block: Tensor, anchor: Tensor, width: int) -> Lattice:
        """Candidates from all rows of the backbone's output [B, rows, hidden], after the anchors [B]."""
        hidden = self.backbone.by_depth(block)
        # The target's lm_head may have rows of padding that the drafter doesn't count.
        logits = self.lm_head(hidden)[..., : self.config.lm_head_rows]
        return self.draft_heads(hidden, logits, anchor, width, block[:, 0])

    def lattices_at(
        self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int, width: int
    ) -> Lattice:
        block = self.backbone.at_anchors(self.blocks(tokens[anchors], block_size), taps, anchors)
        return self.lattice(block, tokens[anchors], width)


class BlockState:
    """The context's K and V. A block's own are written past the context, where the next commit lands."""

    def __init__(self, drafter: BlockDrafter, pages: Pages, block_size: int) -> None:
        config = drafter.config
        batch = len(pages.held)
        self.drafter = drafter
        self.block_size = block_size
        kv_shape = (len(config.windows), config.kv_heads, config.head_dim)
        self.cache = Cache.allocate(pages, drafter.backbone.norm.weight.dtype, [kv_shape])
        self.depth = torch.arange(block_size, device=pages.device).repeat(batch, 1)
        self.parent = self.depth - 1
        self.all_visible = self.depth.new_ones(batch, block_size, block_size, dtype=torch.bool)

    def reset(self, slot: int) -> None:
        self.cache.slot(slot).clear()  # Masking doesn't stop a NaN that the last request left.

    def prefill(self, slot: int, start: int, tokens: Tensor, taps: Tensor) -> None:
        cache = self.cache.slot(slot)
        chain = Nodes.chain(tokens.new_full((1,), start), tokens.shape[1], start, cache.table)
        self.drafter.fused.store_context(taps, Pass(self.drafter.kernels, cache, chain))

    def commit(self, history: History, tokens: Tensor, taps: Tensor, count: Tensor) -> None:
        # Rows past `count` land beyond the context, and are overwritten before they are seen.
        chain = Nodes.chain(history.position, tokens.shape[1], history.max_position, self.cache.table)
        self.drafter.fused.store_context(taps, Pass(self.drafter.kernels, self.cache, chain))

    def draft(self, history: History, width: int) -> Lattice:
        drafter = self.drafter
        anchor = history.anchor
        nodes = Nodes(
            parent=self.parent,
            depth=self.depth,
            visible=self.all_visible,
            context=history.position,
            max_context=history.max_position,
            table=self.cache.table,
        )
        block = drafter.fused(
            drafter.blocks(anchor, self.block_size), Pass(drafter.kernels, self.cache, nodes)
        )
        return drafter.lattice(block, anchor, width)
