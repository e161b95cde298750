# mypy: allow-untyped-defs
"""The proposals of one node of the adaptive tree, and what each source says of them, in Triton.

A node's proposals are COLUMNS wide: the drafter's, then the table's by order, then those from the text.
"""

import triton
import triton.language as tl

from . import grow_inputs

DRAFTED = tl.constexpr(grow_inputs.DRAFTED)
ORDERS = tl.constexpr(grow_inputs.ORDERS)
FOLLOWERS = tl.constexpr(grow_inputs.FOLLOWERS)
COPIED = tl.constexpr(grow_inputs.COPIED)
STOP_TOKENS = tl.constexpr(grow_inputs.STOP_TOKENS)
WINDOW = tl.constexpr(grow_inputs.WINDOW)
LONGEST_MATCH = tl.constexpr(grow_inputs.LONGEST_MATCH)
LONGEST_VOTE = tl.constexpr(grow_inputs.LONGEST_VOTE)
KEY_MASK = tl.constexpr(grow_inputs.KEY_MASK)
KEY_FACTOR = tl.constexpr(grow_inputs.KEY_FACTOR)
TOKEN_FACTOR = tl.constexpr(grow_inputs.TOKEN_FACTOR)

COLUMNS = tl.constexpr(64)
FIRST_COPIED = tl.constexpr(grow_inputs.DRAFTED + grow_inputs.ORDERS * grow_inputs.FOLLOWERS)
CHUNK = tl.constexpr(64)  # tokens that are compared with all proposals at once
PROBES = tl.constexpr(64)  # of the table, in each step of its search


@triton.jit
def next_key(shorter_key, token):
    """The hash of a context that ends in `token`, from the hash of the tokens before it."""
    return (shorter_key.to(tl.int64) * KEY_FACTOR + token.to(tl.int64) * TOKEN_FACTOR) & KEY_MASK


@triton.jit
def root_key(text_ptr, length, vocab_size, order):
    """For each `order` of a tile, the hash of the text's last order + 1 tokens."""
    key = tl.full(order.shape, 1, tl.int64)
    for back in tl.static_range(ORDERS - 1, -1, -1):
        token = tl.load(text_ptr + back, back < length, vocab_size)
        key = tl.where(back <= order, next_key(key, token), key)
    return key


@triton.jit
def child_matches(text_ptr, length, parent_matches_ptr, token):
    """[WINDOW]: a parent's matches, extended by its child's token."""
    before = tl.arange(0, WINDOW) + 1
    continues = tl.load(text_ptr + before, before < length, -1) == token
    shorter = tl.load(parent_matches_ptr + before, before < length, 0).to(tl.int32)
    return tl.where(continues, tl.minimum(shorter + 1, LONGEST_MATCH), 0)


@triton.jit
def is_stop(tokens, requests, request):
    stops = tl.load(requests.stop_tokens + request * STOP_TOKENS + tl.arange(0, STOP_TOKENS))
    return tl.max((tokens[:, None] == stops[None, :]).to(tl.int32), 1) > 0


@triton.jit
def table_rows(table, table_size, keys):
    """For each of a few keys, its row in the table, or the last row, which is empty.

    Each step probes many rows at once, since a binary search would wait for memory some 17 times.
    """
    first = tl.zeros(keys.shape, tl.int32)
    left = table_size
    while left > 1:
        left = tl.cdiv(left, PROBES)
        probe = first[:, None] + (tl.arange(0, PROBES)[None, :] + 1) * left - 1
        is_lower = tl.load(table.keys + tl.minimum(probe, table_size - 1)) < keys[:, None]
        first += tl.sum(is_lower.to(tl.int32), 1) * left
    return tl.where(tl.load(table.keys + first) == keys, first, table_size - 1)


@triton.jit
def strength_of(matches, distance):
    """A match's length, then its nearness, in one number; 0 for no match."""
    return tl.where(matches > 0, matches * WINDOW + WINDOW - 1 - distance, 0)


@triton.jit
def _vote(matches):
    return tl.where(matches > 0, 1 << 2 * tl.minimum(matches, LONGEST_VOTE), 0)


@triton.jit
def add_copies(tokens, offered, text_ptr, length, matches):
    """Put the distinct followers of the strongest matches into the last of a node's proposals."""
    distance = tl.arange(0, WINDOW)
    column = tl.arange(0, COLUMNS)
    text = tl.load(text_ptr + distance, distance < length, -1).to(tl.int32)
    strength = strength_of(matches, distance)
    for rank in tl.static_range(COPIED):
        strongest = tl.max(strength)
        follower = tl.load(text_ptr + WINDOW - 1 - strongest % WINDOW, strongest > 0, 0).to(tl.int32)
        tokens = tl.where(column == FIRST_COPIED + rank, follower, tokens)
        offered |= column == tl.where(strongest > 0, FIRST_COPIED + rank, -1)
        strength = tl.where(text == follower, 0, strength)
    return tokens, offered


@triton.jit
def text_evidence(tokens, text_ptr, length, matches, matches_ptr):
    """For each proposal: its share of the votes, its strongest match, and how often the text holds it.

    `matches_ptr` holds `matches`, so that they can be read a chunk at a time.
    """
    # Tiles last through the loop and are reduced once, since each reduction costs barriers.
    votes = tl.zeros((COLUMNS, CHUNK), tl.int32)
    strongest = tl.zeros((COLUMNS, CHUNK), tl.int32)
    uses = tl.zeros((COLUMNS, CHUNK), tl.int32)
    for first in range(0, length, CHUNK):
        distance = (first + tl.arange(0, CHUNK))[None, :]
        same = tokens[:, None] == tl.load(text_ptr + distance, distance < length, -1).to(tl.int32)
        lengths = tl.load(matches_ptr + distance, distance < length, 0).to(tl.int32)
        votes += tl.where(same, _vote(lengths), 0)
        strongest = tl.maximum(strongest, tl.where(same, strength_of(lengths, distance), 0))
        uses += same.to(tl.int32)
    all_votes = tl.maximum(tl.sum(_vote(matches)), 1)
    return tl.sum(votes, 1).to(tl.float32) / all_votes.to(tl.float32), tl.max(strongest, 1), tl.sum(uses, 1)
