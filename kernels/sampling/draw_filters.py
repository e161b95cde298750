# mypy: allow-untyped-defs
"""top-k, min-p and top-p for one node, with no sort.

`peaks` holds the highest score of each block of the vocabulary. Whatever is asked about the scores above
some value, only the blocks whose peak is above it need to be read, and those are few.
"""

import triton
import triton.language as tl

from .draw_scores import LARGEST, has_floor, load_logits, position_of, scores_of, shift_for, winner_of
from .noise import gumbel_noise

BLOCK = tl.constexpr(128)  # tokens
TILE = tl.constexpr(16)  # blocks that are read at once


@triton.jit
def _list_blocks(list_ptr, chosen):
    """Write the indices of the chosen blocks in order, and return how many there are."""
    tl.debug_barrier()  # Other warps may still be reading the last list.
    entry = tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(list_ptr + entry, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(chosen.to(tl.int32))


@triton.jit
def _listed_scores(list_ptr, first, listed, tree, settings, request, row, size):
    """Tokens and scores [TILE, BLOCK] of the listed blocks from `first`. Past the list, scores are -inf."""
    entry = first + tl.arange(0, TILE)
    block = tl.load(list_ptr + entry, entry < listed, tl.cdiv(tree.vocab_size, BLOCK))
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return token, scores_of(load_logits(tree, row, token), token, tree, settings, request, row, size)


@triton.jit
def _kth_score(peaks, top_k, floor, list_ptr, tree, settings, request, row, size):
    """The k-th highest score, or `floor` if that is higher.

    This is a bisection whose ends move to scores that occur, so each step rules out at least one score.
    """
    low = floor
    high = tl.max(peaks)
    reach = tl.full((), 8.0, tl.float32)  # The answer is usually near the top, and `low` may be far below.
    while low < high:
        middle = tl.maximum(low / 2 + high / 2, high - reach)
        middle = tl.where((low < middle) & (middle < high), middle, low)
        reach *= 2
        is_higher = peaks > middle
        higher = tl.sum(is_higher.to(tl.int32))
        next_above = tl.min(tl.where(is_higher, peaks, float("inf")))
        next_below = tl.max(tl.where(is_higher, float("-inf"), peaks))
        if higher < top_k:  # Otherwise the peaks alone settle it.
            listed = _list_blocks(list_ptr, is_higher)
            higher = tl.full((), 0, tl.int32)
            for first in range(0, listed, TILE):
                _, scores = _listed_scores(list_ptr, first, listed, tree, settings, request, row, size)
                higher += tl.sum((scores > middle).to(tl.int32))
                next_above = tl.minimum(next_above, tl.min(tl.where(scores > middle, scores, float("inf"))))
                next_below = tl.maximum(next_below, tl.max(tl.where(scores > middle, float("-inf"), scores)))
        low = tl.where(higher < top_k, low, next_above)
        high = tl.where(higher < top_k, next_below, high)
    return tl.maximum(high, floor)


@triton.jit
def _draw_above(bound, INCLUSIVE: tl.constexpr, peaks, list_ptr, tree, settings, request, row, size):
    """Among the scores above `bound`: their mass relative to the top score, the winner, and its score."""
    seed = tl.load(settings.randomness.seed + request)
    position = position_of(tree, request, row)
    top = shift_for(tl.max(peaks))
    mass = tl.full((), 0.0, tl.float32)
    best = tl.full((), float("-inf"), tl.float32)
    winner = tl.full((), 0, tl.int32)
    winner_score = best
    listed = _list_blocks(list_ptr, peaks >= bound if INCLUSIVE else peaks > bound)
    for first in range(0, listed, TILE):
        token, scores = _listed_scores(list_ptr, first, listed, tree, settings, request, row, size)
        scores = tl.where(scores >= bound if INCLUSIVE else scores > bound, scores, float("-inf"))
        mass += tl.sum(tl.exp(scores - top))
        noised = scores + gumbel_noise(seed, position, token)
        tile_best, tile_winner, tile_score = winner_of(noised, scores, token)
        winner = tl.where(tile_best > best, tile_winner, winner)
        winner_score = tl.where(tile_best > best, tile_score, winner_score)
        best = tl.maximum(best, tile_best)
    return mass, winner, winner_score


@triton.jit
def filtered_winner(mass, winner, winner_score, peaks, list_ptr, tree, settings, request, row, size):
    """The draw among the tokens that the filters keep.

    For a request with no floor, the first three arguments are `_draw_above` of the whole vocabulary.
    """
    filters = settings.filters
    if has_floor(filters, request, tree.vocab_size):
        floor = tl.full((), -LARGEST, tl.float32)
        min_p = tl.load(filters.min_p + request)
        if min_p > 0:
            floor = tl.maximum(tl.max(peaks) + tl.log(min_p), floor)
        top_k = tl.load(filters.top_k + request).to(tl.int32)
        if top_k < tree.vocab_size:
            floor = _kth_score(peaks, top_k, floor, list_ptr, tree, settings, request, row, size)
        mass, winner, winner_score = _draw_above(
            floor, True, peaks, list_ptr, tree, settings, request, row, size
        )

    # A token is in the nucleus if those above it hold less than top_p. If the winner is not, nothing
    # below it is either, so the winner among those above takes its place.
    top_p = tl.load(filters.top_p + request)
    undecided = top_p < 1
    while undecided:
        mass_above, rival, rival_score = _draw_above(
            winner_score, False, peaks, list_ptr, tree, settings, request, row, size
        )
        undecided = (mass_above >= top_p * mass) & (mass_above > 0) & (rival_score > winner_score)
        winner = tl.where(undecided, rival, winner)
        winner_score = tl.where(undecided, rival_score, winner_score)
    return winner
