"""A drafter's candidates at every position of a text, in about the memory that live decoding takes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..target import Target
from ..tree import Lattice
from .backbone import LayerContext
from .base import Drafter
from .block import BlockDrafter
from .heads import MARKOV_STATES

CHUNK = 256  # tokens in one pass of the target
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
        contexts: list[LayerContext] = []
        start = 0
        for chunk in taps:
            contexts = _contexts_after(drafter, contexts, chunk, start)
            span = range(max(start, first), start + len(chunk))
            yield from _block_lattices(drafter, tokens, contexts, span, block_size, width)
            start += len(chunk)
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


@dataclass(frozen=True)
class Turn:
    """A text to draft along. It starts with `shared` tokens of the text before it, and `tokens` follow."""

    tokens: Tensor
    first: int  # the position of the first anchor, which is `shared` or later
    widths: Mapping[int, int]  # candidates per state, for each block size
    shared: int = 0


def candidates_by_turn(
    target: Target, drafter: Drafter, turns: Sequence[Turn]
) -> Iterator[dict[int, Lattice]]:
    """Each turn's lattices by block size, on the host. The target reads what the turns share only once.

    Keys and values stay in the cache. Recurrent states can't be wound back, so they are saved at each
    position that a later turn goes on from, with what the drafter has read.
    """
    cache = target.new_cache(1, max(turn.shared + len(turn.tokens) for turn in turns) if drafter.taps else 1)
    saved: dict[int, tuple[Tensor, Tensor, list[Any]]] = {}
    text = turns[0].tokens[:0].to(target.device)
    for index, turn in enumerate(turns):
        text = torch.cat([text[: turn.shared], turn.tokens.to(target.device)])
        read: list[Any] = []  # a block drafter's context for each layer, or any other's chunks of taps
        if turn.shared in saved:
            conv, state, read = saved[turn.shared]
            cache.conv.copy_(conv)
            cache.state.copy_(state)
        else:
            cache.clear()
        forks = set(accumulate((later.shared for later in turns[index + 1 :]), min))
        saved = {position: kept for position, kept in saved.items() if position in forks}
        edges = {*range(turn.shared, len(text), CHUNK), *(fork for fork in forks if fork > turn.shared)}

        parts: dict[int, list[Lattice]] = {size: [] for size in turn.widths}
        for start, end in pairwise(sorted({*edges, len(text)}) if drafter.taps else ()):
            taps = target.prefill(text[None, start:end], cache, start, drafter.taps).taps[0]
            if not isinstance(drafter, BlockDrafter):
                read = [*read, taps]
            else:
                read = _contexts_after(drafter, read, taps, start)
                anchors = range(max(start, turn.first), end)
                for size, width in turn.widths.items() if anchors else ():
                    parts[size].append(
                        joined_on_cpu(_block_lattices(drafter, text, read, anchors, size, width))
                    )
            if end in forks:
                saved[end] = cache.conv.clone(), cache.state.clone(), read
        yield {
            size: joined_on_cpu(parts[size] or candidates_along(drafter, text, read, turn.first, size, width))
            for size, width in turn.widths.items()
        }


def _contexts_after(
    drafter: BlockDrafter, contexts: list[LayerContext], taps: Tensor, start: int
) -> list[LayerContext]:
    """Each layer's context with the taps [n, width] from `start`, less what its window has passed."""
    added = drafter.backbone.contexts(taps, start)
    if not contexts:
        return added
    layers = zip(drafter.backbone.each_layer, contexts, added, strict=True)
    return [old.between(layer.self_attn.first_seen(start), start).then(new) for layer, old, new in layers]


def _block_lattices(
    drafter: BlockDrafter,
    tokens: Tensor,
    contexts: list[LayerContext],
    span: range,
    block_size: int,
    width: int,
) -> Iterator[Lattice]:
    config = drafter.config
    rows = block_size + (MARKOV_STATES if config.markov_rank else 0)
    columns = config.lm_head_rows if drafter.draft_heads.d2t is None else len(drafter.draft_heads.d2t)
    anchors_per_lattice = max(1, (CPU_LOGITS if tokens.is_cpu else GPU_LOGITS) // (rows * columns))
    for lowest in span[::ANCHORS_PER_PASS]:
        anchors = torch.arange(lowest, min(lowest + ANCHORS_PER_PASS, span.stop), device=tokens.device)
        anchor_tokens = tokens[anchors]
        blocks = drafter.backbone(drafter.blocks(anchor_tokens, block_size), contexts, anchors)
        for index in range(0, len(anchors), anchors_per_lattice):
            part = slice(index, index + anchors_per_lattice)
            yield drafter.lattice(blocks[part], anchor_tokens[part], width)
