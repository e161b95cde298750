# mypy: allow-untyped-defs
"""The children that each node of one level of the adaptive tree offers, in Triton. `grow` launches these."""

import triton
import triton.language as tl

from . import grow_evidence as evidence_of
from .grow_evidence import COLUMNS, DRAFTED, FIRST_COPIED, FOLLOWERS, ORDERS, WINDOW
from .grow_scorer import FEATURES, SURE_DEPTHS, Evidence, fitted_logits, log_chances

KEYS = tl.constexpr(4)  # ORDERS, padded


@triton.jit(do_not_specialize=["states", "edge_count"])
def pick_edges(picks_ptr, edges, requests, states, edge_count, NOISE: tl.constexpr, EDGES: tl.constexpr):
    """For one state of the lattice, the DRAFTED edges that the noise favours most, best first."""
    request = tl.program_id(1).to(tl.int64)
    state = request * tl.num_programs(0) + tl.program_id(0)
    column = tl.arange(0, COLUMNS)
    picks = column
    temperature = tl.load(requests.temperature + request)
    if temperature > 0:
        edge = tl.arange(0, EDGES)
        left = edge < edge_count
        tokens = tl.load(edges.tokens + state * edge_count + edge, left, 0)
        position = tl.load(requests.position + request) + tl.program_id(0) // states
        noise = NOISE(tl.load(requests.seed + request), position, tokens)
        worth = tl.load(edges.logq + state * edge_count + edge, left, 0.0) + noise * temperature
        for rank in range(DRAFTED):
            best = tl.max(tl.where(left, worth, float("-inf")))
            pick = tl.min(tl.where(left & (worth == best), edge, edge_count))
            picks = tl.where(column == rank, pick, picks)
            left &= edge != pick
    tl.store(picks_ptr + state * DRAFTED + column, picks, column < DRAFTED)


@triton.jit
def _follow_edge(edges, lattice_state, edge_count, token, EDGES: tl.constexpr):
    """The drafter's probability of `token` in a state, and the next state; 0 and -1 if it has none."""
    edge = tl.arange(0, EDGES)
    real = edge < tl.where(lattice_state >= 0, edge_count, 0)
    is_token = tl.load(edges.tokens + lattice_state * edge_count + edge, real, -1) == token
    q = tl.exp(tl.load(edges.logq + lattice_state * edge_count + edge, real & is_token, float("-inf")))
    following = tl.load(edges.next + lattice_state * edge_count + edge, q > 0, -1)
    return tl.max(q), tl.max(following.to(tl.int32))


@triton.jit
def _lattice_state(request, level, state, depth, states):
    """A state's index among those of all requests and depths, or -1 where the drafter says nothing."""
    return tl.where((level < depth) & (state >= 0), (request * depth + level) * states + state, -1)


@triton.jit
def _drafted(edges, picks_ptr, lattice_state, edge_count):
    """The drafter's proposals and their probabilities, in the first of COLUMNS."""
    edge = tl.arange(0, COLUMNS)
    real = edge < tl.where(lattice_state >= 0, DRAFTED, 0)
    if picks_ptr is not None:
        edge = tl.load(picks_ptr + lattice_state * DRAFTED + edge, real, 0)
    real &= edge < edge_count
    tokens = tl.load(edges.tokens + lattice_state * edge_count + edge, real, 0).to(tl.int32)
    return tokens, tl.exp(tl.load(edges.logq + lattice_state * edge_count + edge, real, float("-inf")))


@triton.jit
def _sureness(logq_ptr, depth, stride):
    """Added up in a loop, since a reduction would cost barriers."""
    total = 0.0
    for level in tl.static_range(SURE_DEPTHS):
        total += tl.exp(tl.load(logq_ptr + level * stride, level < depth, float("-inf")))
    return total / tl.minimum(depth, SURE_DEPTHS)


@triton.jit
def _by_order(values, order):
    """values [KEYS] at each entry of `order`; 0 for one out of range."""
    return tl.sum(tl.where(order[:, None] == tl.arange(0, KEYS)[None, :], values[None, :], 0), 1)


@triton.jit
def _collect(same, chances, first, count):
    """For each proposal, what the columns from `first` say of its token."""
    column = tl.arange(0, COLUMNS)
    in_source = (column >= first) & (column < first + count)
    return tl.sum(tl.where(same, tl.where(in_source, chances, 0.0)[None, :], 0.0), 1)


@triton.jit(
    do_not_specialize=["level", "levels", "depth", "states", "edge_count", "length", "table_size", "width"],
    do_not_specialize_on_alignment=["highest_ptr"],
)
def offer_children(
    offers_ptr,
    offered_tokens_ptr,
    nodes,
    trails,
    edges,
    picks_ptr,
    highest_ptr,
    requests,
    text,
    table,
    scorer,
    level,
    levels,
    depth,
    states,
    edge_count,
    length,
    table_size,
    width,
    vocab_size,
    CONTEXT: tl.constexpr,
    NOISE: tl.constexpr,
    EDGES: tl.constexpr,
):
    """One node's proposals and the scores that they would have, into two tensors [B, beam, COLUMNS]."""
    request = tl.program_id(1).to(tl.int64)
    beam = tl.num_programs(0)
    node = (request * levels + level) * beam + tl.program_id(0)
    score = tl.where(level + tl.program_id(0) == 0, 0.0, tl.load(nodes.score + node))
    if score == float("-inf"):
        return

    # A trail is what a node knows of its own path. Levels take turns in the two halves of `trails`.
    trail = (request * 2 + level % 2) * beam + tl.program_id(0)
    text_ptr = text.tokens + request * length
    order = tl.arange(0, KEYS)
    matches = tl.zeros((WINDOW,), tl.int32)
    if level == 0:
        state = tl.full((), 0, tl.int32)
        last_q = tl.full((), 1.0, tl.float32)
        mean_q = last_q
        all_first = last_q
        keys = evidence_of.root_key(text_ptr, length, vocab_size, order)
        if CONTEXT:
            distance = tl.arange(0, WINDOW)
            matches = tl.load(text.matches + request * length + distance, distance < length, 0).to(tl.int32)
    else:
        token = tl.load(nodes.token + node)
        parent = (request * 2 + 1 - level % 2) * beam + tl.load(nodes.parent + node)
        parent_state = _lattice_state(request, level - 1, tl.load(trails.state + parent), depth, states)
        last_q, state = _follow_edge(edges, parent_state, edge_count, token, EDGES)
        state = tl.where(states == 1, 0, state)  # Independent positions hold for every branch.
        mean_q = (tl.load(trails.mean_q + parent) + last_q) / 2
        first_choice = tl.load(edges.tokens + parent_state * edge_count, last_q > 0, -1)
        all_first = tl.where(first_choice == token, tl.load(trails.all_first + parent), 0.0)
        keys = evidence_of.next_key(tl.load(trails.keys + parent * KEYS + order - 1, order > 0, 1), token)
        if CONTEXT:
            matches = evidence_of.child_matches(text_ptr, length, trails.matches + parent * WINDOW, token)
    matches_ptr = trails.matches + trail * WINDOW
    tl.store(trails.state + trail, state)
    tl.store(trails.mean_q + trail, mean_q)
    tl.store(trails.all_first + trail, all_first)
    tl.store(trails.keys + trail * KEYS + order, keys)
    tl.store(matches_ptr + tl.arange(0, WINDOW), matches)
    tl.debug_barrier()  # Other warps read the matches back.
    tl.store(nodes.score + node, score, level == 0)  # Nothing else writes the root's.

    column = tl.arange(0, COLUMNS)
    tokens, chances = _drafted(
        edges, picks_ptr, _lattice_state(request, level, state, depth, states), edge_count
    )
    seen = tl.zeros((FEATURES,), tl.float32)
    if table is not None:
        rows = evidence_of.table_rows(table, table_size, keys)
        in_table = (column >= DRAFTED) & (column < FIRST_COPIED)
        follower = (
            _by_order(rows, (column - DRAFTED) // FOLLOWERS) * FOLLOWERS + (column - DRAFTED) % FOLLOWERS
        )
        tokens += tl.load(table.tokens + follower, in_table, 0)
        chances += tl.load(table.probs + follower, in_table, 0.0)
        feature = tl.arange(0, FEATURES)
        seen = tl.load(table.seen + _by_order(rows, feature), feature < ORDERS, 0.0)
    tokens, offered = evidence_of.add_copies(tokens, chances > 0, text_ptr, length, matches)

    # A token that several sources offer keeps its first column, and collects what each says of it.
    same = (tokens[:, None] == tokens[None, :]) & offered[None, :]
    valid = tl.min(tl.where(same, column[None, :], COLUMNS), 1) == column
    position = tl.load(requests.position + request)
    searched = tl.minimum(length, position.to(tl.int32) + 1) if CONTEXT else 0  # The rest is padding.
    share, strength, uses = evidence_of.text_evidence(tokens, text_ptr, searched, matches, matches_ptr)
    temperature = tl.load(requests.temperature + request)
    noise = tl.zeros((COLUMNS,), tl.float32)
    if NOISE is not None:
        noise = NOISE(tl.load(requests.seed + request), position + level, tokens) * temperature
    evidence = Evidence(
        _collect(same, chances, 0, DRAFTED),
        tl.exp(tl.load(highest_ptr + request * vocab_size + tokens, tokens < vocab_size, float("-inf"))),
        share,
        _collect(same, chances, DRAFTED, FOLLOWERS),
        _collect(same, chances, DRAFTED + FOLLOWERS, FOLLOWERS),
        _collect(same, chances, DRAFTED + 2 * FOLLOWERS, FOLLOWERS),
        (strength // WINDOW).to(tl.float32),
        uses.to(tl.float32),
        (-(strength % WINDOW) + WINDOW).to(tl.float32),
        noise,
    )

    sureness = _sureness(edges.logq + request * depth * states * edge_count, depth, states * edge_count)
    independent = tl.where(states == 1, 1.0, 0.0)
    scalars = (last_q, mean_q, 1 / (level + 1.0), temperature, all_first, sureness, independent)
    logits = fitted_logits(scorer, evidence, valid, seen, level + 1.0, scalars)
    is_stop = evidence_of.is_stop(tokens, requests, request)
    offer = (request * beam + tl.program_id(0)) * COLUMNS + column
    tl.store(offers_ptr + offer, score + log_chances(logits, valid, is_stop, width))
    tl.store(offered_tokens_ptr + offer, tokens)


@triton.jit(do_not_specialize=["level", "levels", "beam", "length", "capacity", "count"])
def copy_on(nodes, trails, requests, text, level, levels, beam, length, capacity, count, COUNT: tl.constexpr):
    """`Proposer.copy_on` for the best node of `level`. Its `count` nodes lie in a row after that level."""
    request = tl.program_id(0).to(tl.int64)
    node = (request * levels + level) * beam
    score = tl.load(nodes.score + node)
    if score == float("-inf"):
        return
    parent = (request * 2 + 1 - level % 2) * beam + tl.load(nodes.parent + node)
    text_ptr = text.tokens + request * length
    token = tl.load(nodes.token + node)
    matches = evidence_of.child_matches(text_ptr, length, trails.matches + parent * WINDOW, token)
    strongest = tl.max(evidence_of.strength_of(matches, tl.arange(0, WINDOW)))
    if strongest == 0:
        return

    step = tl.arange(0, COUNT)
    source = tl.load(text.positions + request * length + WINDOW - 1 - strongest % WINDOW)
    start = tl.maximum(source - level, 0)
    period = tl.load(requests.position + request).to(tl.int32) + 1 - start
    tokens = tl.load(requests.tokens + request * capacity + start + (source - start + step) % period)
    ends = (step >= count) | evidence_of.is_stop(tokens, requests, request)
    copied = step < tl.min(tl.where(ends, step, count))
    match = (strongest // WINDOW).to(tl.float32)
    tl.store(nodes.score + node + beam + step, score + tl.log(match / (step + 1 + match)), copied)
    tl.store(nodes.token + node + beam + step, tokens, copied)
