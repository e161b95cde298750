"""`passages_ref` for one request, compiled by numba."""

import numpy as np
from numba import njit

from ..compiling import cached
from .grow_inputs import LEAD_IN, LONGEST_MATCH, PASSAGE, PASSAGES, POSITION_BITS, RECENT, STRETCH, WINDOW

# numba's cache holds these values too, and only a change to this file renews it.
assert (LEAD_IN, LONGEST_MATCH, PASSAGE, PASSAGES, POSITION_BITS) == (24, 16, 64, 8, 26)
assert (RECENT, STRETCH, WINDOW) == (1536, 256, 2048)

Array = np.ndarray
compiled = cached(njit)


@compiled
def searched_text(tokens: Array) -> Array:
    """From a request's tokens, whose last is the anchor. Nothing pads the result."""
    text = tokens[::-1][:WINDOW].astype(np.int64)
    if len(tokens) <= WINDOW:
        return text
    best = np.zeros(PASSAGES, np.int64)  # lowest first
    last_end = len(tokens) - 1 - RECENT
    for stretch in range(last_end // STRETCH, -1, -1):
        first = max(stretch * STRETCH, LEAD_IN)
        stop = min((stretch + 1) * STRETCH, last_end + 1)
        # Nearer stretches came first and win ties, so only a longer match counts.
        least_length = (best[0] >> POSITION_BITS) + 1
        if least_length <= LONGEST_MATCH and _may_match(tokens, first, stop, least_length):
            best[0] = max(best[0], _best_match(tokens, first, stop))
            best.sort()
    for rank, match in enumerate(best[::-1]):
        if match:
            last = match % 2**POSITION_BITS + PASSAGE - LEAD_IN
            start = RECENT + rank * PASSAGE
            text[start : start + PASSAGE] = tokens[last : last - PASSAGE : -1]
    return text


@compiled
def _may_match(tokens: Array, first: int, stop: int, length: int) -> bool:
    """A test of a match's two ends, with no branch, which rules out most stretches at the speed of memory."""
    ends = tokens[first:stop]
    starts = tokens[first - length + 1 : stop - length + 1]
    wanted_end = tokens[-1]
    wanted_start = tokens[-length]
    hits = 0
    for index in range(len(ends)):
        hits += (ends[index] == wanted_end) & (starts[index] == wanted_start)
    return hits > 0


@compiled
def _best_match(tokens: Array, first: int, stop: int) -> int:
    best = 0
    for end in range(first, stop):
        length = 0
        while length < LONGEST_MATCH and tokens[end - length] == tokens[-1 - length]:
            length += 1
        if length:
            best = max(best, length << POSITION_BITS | end)
    return best
