"""A drafter's candidates at every position of a text, in about the memory that live decoding takes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..target import Target
from ..tree import Lattice
from .base import Drafter
from .block import BlockDrafter
from .heads import MARKOV_STATES

CHUNK = 256  # tokens in one pass of the target
ANCHORS_PER_PASS = 64
# A pass holds a few float32 copies of this many logits.
CPU_LOGITS = 1 << 22
GPU_LOGITS = 1 << 27


@dataclass(frozen=True)
class Turn:
    """A text to draft along. It starts with `shared` tokens of the text before it, and `tokens` follow."""

    tokens: Tensor
    first: int  # the position of the first anchor, which is `shared` or later
    widths: Mapping[int, int]  # candidates per state, for each block size
    shared: int = 0


def candidates_along(
    drafter: Drafter, tokens: Tensor, taps: Iterable[Tensor], first: int, block_size: int, width: int
) -> Iterator[Lattice]:
    """The lattices with the anchor at each position from `first` on in tokens [S], a few anchors at a time.

    `taps` gives the target's taps for the text in consecutive chunks [n, width], each when it is needed.
    """
    read: list[Any] = []
    end = 0
    for chunk in taps if drafter.taps else [tokens.new_zeros(len(tokens), 0)]:
        start, end = end, end + len(chunk)
        read = _read_on(drafter, read, chunk, start)
        yield from _lattices(drafter, tokens[:end], read, max(start, first), block_size, width)


def joined_on_cpu(parts: Iterable[Lattice]) -> Lattice:
    columns: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, column in vars(part).items():
            if column is not None:
                columns.setdefault(name, []).append(column.cpu())
    return Lattice(**{name: torch.cat(pieces) for name, pieces in columns.items()})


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
        if not drafter.taps:
            along = partial(candidates_along, drafter, text, (), turn.first)
            yield {size: joined_on_cpu(along(size, width)) for size, width in turn.widths.items()}
            continue
        read: list[Any] = []
        if turn.shared:
            conv, state, read = saved[turn.shared]
            cache.conv.copy_(conv)
            cache.state.copy_(state)
        else:
            cache.clear()
        forks = set(accumulate((later.shared for later in turns[index + 1 :]), min))
        saved = {position: kept for position, kept in saved.items() if position in forks}
        edges = {*range(turn.shared, len(text), CHUNK), *(fork for fork in forks if fork > turn.shared)}

        parts: dict[int, list[Lattice]] = {size: [] for size in turn.widths}
        for start, end in pairwise(sorted({*edges, len(text)})):
            taps = target.prefill(text[None, start:end], cache, start, drafter.taps).taps[0]
            read = _read_on(drafter, read, taps, start)
            for size, width in turn.widths.items() if end > turn.first else ():
                lattices = _lattices(drafter, text[:end], read, max(start, turn.first), size, width)
                parts[size].append(joined_on_cpu(lattices))
            if end in forks:
                saved[end] = cache.conv.clone(), cache.state.clone(), read
        yield {size: joined_on_cpu(lattices) for size, lattices in parts.items()}


def _read_on(drafter: Drafter, read: list[Any], taps: Tensor, start: int) -> list[Any]:
    """What a drafter keeps of a text, with the taps [n, width] from `start` added.

    A block drafter keeps each layer's context, as far back as its window reaches, and any other the taps.
    """
    if not isinstance(drafter, BlockDrafter):
        return [torch.cat([*read, taps])]
    added = drafter.backbone.contexts(taps, start)
    if not read:
        return added
    layers = zip(drafter.backbone.each_layer, read, added, strict=True)
    return [old.between(layer.self_attn.first_seen(start), start).then(new) for layer, old, new in layers]


def _lattices(
    drafter: Drafter, tokens: Tensor, read: list[Any], first: int, block_size: int, width: int
) -> Iterator[Lattice]:
    """At the anchors from `first` to the end of tokens [S], all of which the drafter has `read`."""
    for lowest in range(first, len(tokens), ANCHORS_PER_PASS):
        anchors = torch.arange(lowest, min(lowest + ANCHORS_PER_PASS, len(tokens)), device=tokens.device)
        if not isinstance(drafter, BlockDrafter):
            yield drafter.lattices_at(tokens, read[0], anchors, block_size, width)
            continue
        rows = block_size + (MARKOV_STATES if drafter.config.markov_rank else 0)
        shortlist = drafter.draft_heads.d2t
        columns = drafter.config.lm_head_rows if shortlist is None else len(shortlist)
        count = max(1, (CPU_LOGITS if tokens.is_cpu else GPU_LOGITS) // (rows * columns))
        blocks = drafter.backbone(drafter.blocks(tokens[anchors], block_size), read, anchors)
        for hidden, anchor_tokens in zip(blocks.split(count), tokens[anchors].split(count), strict=True):
            yield drafter.lattice(hidden, anchor_tokens, width)
