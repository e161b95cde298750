"""A drafter's candidates at every position of a text, in about the memory that live decoding takes."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..tree import Lattice
from .base import Drafter
from .block import BlockDrafter
from .heads import MARKOV_STATES

ANCHORS_PER_PASS = 64
# A pass holds a few float32 copies of this many logits.
CPU_LOGITS = 1 << 22
GPU_LOGITS = 1 << 27


def candidates_along(
    drafter: Drafter, tokens: Tensor, taps: Iterable[Tensor], first: int, block_size: int, width: int
) -> Iterator[Lattice]:
    """The lattices with the anchor at each position from `first` to the end of tokens [S], a few at a time.

    `taps` are the target's for the same S positions, in chunks [n, width]. A block drafter reads a chunk only
    when it needs it, and keeps only the keys and values that its windows reach.
    """
    if isinstance(drafter, BlockDrafter):
        yield from _block_candidates(drafter, tokens, taps, first, block_size, width)
        return
    whole = torch.cat(list(taps)) if drafter.taps else tokens.new_zeros(len(tokens), 0)
    for anchors in torch.arange(first, len(tokens), device=tokens.device).split(ANCHORS_PER_PASS):
        yield drafter.lattices_at(tokens, whole, anchors, block_size, width)


def joined_on_cpu(parts: Iterable[Lattice]) -> Lattice:
    columns: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, column in vars(part).items():
            if column is not None:
                columns.setdefault(name, []).append(column.cpu())
    return Lattice(**{name: torch.cat(pieces) for name, pieces in columns.items()})


def _block_candidates(
    drafter: BlockDrafter, tokens: Tensor, taps: Iterable[Tensor], first: int, block_size: int, width: int
) -> Iterator[Lattice]:
    backbone = drafter.backbone
    config = drafter.config
    rows = block_size + (MARKOV_STATES if config.markov_rank else 0)
    columns = config.lm_head_rows if drafter.draft_heads.d2t is None else len(drafter.draft_heads.d2t)
    anchors_per_lattice = max(1, (CPU_LOGITS if tokens.is_cpu else GPU_LOGITS) // (rows * columns))

    contexts = []
    start = 0
    for chunk in taps:
        end = start + len(chunk)
        for index, added in enumerate(backbone.contexts(chunk, start)):
            if start == 0:
                contexts.append(added)
            else:
                first_seen = backbone.each_layer[index].self_attn.first_seen(start)
                contexts[index] = contexts[index].between(first_seen, start).then(added)
        for lowest in range(max(start, first), end, ANCHORS_PER_PASS):
            anchors = torch.arange(lowest, min(lowest + ANCHORS_PER_PASS, end), device=tokens.device)
            anchor_tokens = tokens[anchors]
            blocks = backbone(drafter.blocks(anchor_tokens, block_size), contexts, anchors)
            for index in range(0, len(anchors), anchors_per_lattice):
                part = slice(index, index + anchors_per_lattice)
                yield drafter.lattice(blocks[part], anchor_tokens[part], width)
        start = end
