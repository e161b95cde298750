"""`passages_ref` for one request, compiled by numba."""

import numpy as np
from numba import njit

from ..compiling import cached
from .grow_inputs import (
    BROKEN,
    EDIT,
    FOLLOWING,
    LONGEST_MATCH,
    PASSAGE,
    PASSAGES,
    POSITION_BITS,
    RECENT,
    RESUMED,
    STRETCH,
    WINDOW,
)

# numba's cache holds these values too, and only a change to this file renews it.
assert (LONGEST_MATCH, BROKEN, EDIT, RESUMED) == (32, 24, 16, 6)
assert (PASSAGE, PASSAGES, POSITION_BITS, STRETCH, WINDOW) == (80, 8, 25, 256, 2048)

Array = np.ndarray
compiled = cached(njit)


@compiled
def searched_text(tokens: Array) -> tuple[Array, Array, Array]:
    """The fields of a `SearchedText`, from a request's tokens, whose last is the anchor."""
    positions = len(tokens) - 1 - np.arange(min(len(tokens), WINDOW))
    if len(tokens) > WINDOW:
        for rank, match in enumerate(_best_matches(tokens)):
            if match:
                last = max(match % 2**POSITION_BITS + FOLLOWING, PASSAGE - 1)
                positions[RECENT + rank * PASSAGE :][:PASSAGE] = last - np.arange(PASSAGE)
    text = tokens[positions].astype(np.int64)
    return text, positions, _root_matches(text)


@compiled
def _agreement(tokens: Array, first: int, stop: int) -> tuple[Array, Array]:
    """For each end from `first`: its match with the last tokens, and how many agree behind it."""
    length = np.zeros(stop - first, np.int32)
    agreeing = np.zeros(stop - first, np.int32)
    for back in range(min(LONGEST_MATCH, stop)):
        wanted = tokens[-1 - back]
        skipped = max(back - first, 0)  # the ends that have no token so far back
        earlier = tokens[first + skipped - back : stop - back]
        lengths, counts = length[skipped:], agreeing[skipped:]
        for index in range(len(earlier)):  # With no branch, this runs in vector registers.
            equal = earlier[index] == wanted
            lengths[index] += equal & (lengths[index] == back)
            counts[index] += equal
    return length, agreeing - length


@compiled
def _best_matches(tokens: Array) -> Array:
    stop = len(tokens) - RECENT
    best = np.zeros(stop // STRETCH + 1, np.int64)
    for stretch, first in enumerate(range(0, stop, STRETCH)):
        lengths, behind = _agreement(tokens, first, min(first + STRETCH, stop))
        for index in range(len(lengths)):
            length = lengths[index] + RESUMED * (behind[index] >= BROKEN)
            if length:
                best[stretch] = max(best[stretch], length << POSITION_BITS | first + index)
    return np.sort(best)[::-1][:PASSAGES]


@compiled
def _root_matches(text: Array) -> Array:
    matches = np.zeros(len(text), np.int8)
    lengths, behind = _agreement(text[::-1].copy(), 0, len(text) - 1)
    matches[:-1] = lengths[::-1]
    if len(text) == 1 or behind.max() < BROKEN:
        return matches
    broken = behind[::-1].argmax()
    edited = 0
    while text[broken + 1 + edited] != text[edited]:
        edited += 1
    for index in range(len(text)):
        shift = index - broken
        if shift == 0 or shift == edited or (abs(shift) <= EDIT and matches[index]):
            matches[index] = min(matches[index] + RESUMED, LONGEST_MATCH)
    return matches
