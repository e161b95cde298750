"""The adaptive tree on a CPU, compiled by numba: a best-first search that scores only the nodes it keeps.

It builds the tree of the search in beam.py, which is its reference. That takes thousands of small
tensor operations, which a CPU can't hide. It is one file because numba's cache doesn't follow imports.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit

from ddtree.errors import DDTreeError
from ddtree.kernels.adaptive.grow_inputs import (
    COPIED,
    DRAFTED,
    FLOOR,
    FOLLOWERS,
    HIDDEN,
    KEY_FACTOR,
    KEY_MASK,
    LONGEST_MATCH,
    LONGEST_VOTE,
    NODE_FEATURES,
    ORDERS,
    SURE_DEPTHS,
    TOKEN_FACTOR,
    TOKEN_FEATURES,
    WINDOW,
    Limits,
)
from ddtree.kernels.adaptive.passages_cpu import searched_text
from ddtree.kernels.compiling import cached
from ddtree.tree import History, Lattice, Tree

from .head import AdaptiveHead
from .noise import COMPILED_NOISES
from .noise_cpu import NO_NOISE, gumbel_noise
from .table import NGramTable

# The cache holds these values too, and only a change to this file renews it.
assert (LONGEST_MATCH, LONGEST_VOTE, COPIED, WINDOW, DRAFTED, FOLLOWERS, ORDERS) == (32, 8, 4, 2048, 24, 8, 3)
assert (FLOOR, HIDDEN, NODE_FEATURES, TOKEN_FEATURES, SURE_DEPTHS) == (1e-4, 48, 16, 16, 8)
assert (KEY_MASK, KEY_FACTOR, TOKEN_FACTOR) == (2**31 - 1, 1_000_003, 2_654_435_761)

Array = np.ndarray
MAX_PROPOSALS = DRAFTED + ORDERS * FOLLOWERS + COPIED  # proposals per node
Q, ANYWHERE, SHARE, TABLE = range(4)  # the columns of a node's evidence
MATCH, USES, DISTANCE, NOISE = range(TABLE + ORDERS, TABLE + ORDERS + 4)
compiled = cached(njit, fastmath={"contract", "reassoc", "nsz"})


class HeadArrays(NamedTuple):
    """A head as arrays. The scorer's matrices are [inputs, outputs]."""

    vocab_size: int
    context: bool
    noise: int  # its index in COMPILED_NOISES
    table: tuple[Array, ...]  # the fields of a NGramTable
    token: Array
    node: Array
    hidden: Array
    vectors: Array  # the biases of `token` and `hidden`, and the weights of `out`
    direct: Array  # its weights, then the sum of the last two biases

    @classmethod
    def of(cls, head: AdaptiveHead) -> "HeadArrays":
        sources = head.sources
        scorer = head.scorer
        table = sources.table or NGramTable.empty()

        def array(tensor: torch.Tensor) -> Array:
            return tensor.detach().contiguous().numpy()

        return cls(
            vocab_size=sources.vocab_size,
            context=sources.context,
            noise=COMPILED_NOISES.index(sources.noise),
            table=tuple(array(column) for column in table.rows),
            token=array(scorer.token.weight.T),
            node=array(scorer.node.weight.T),
            hidden=array(scorer.hidden.weight.T),
            vectors=array(torch.stack([scorer.token.bias, scorer.hidden.bias, scorer.out.weight[0]])),
            direct=array(torch.cat([scorer.direct.weight[0], scorer.direct.bias + scorer.out.bias])),
        )


def search(lattice: Lattice, history: History, head: HeadArrays, limits: Limits) -> Tree:
    batch = len(history.position)
    nodes = np.zeros((3, batch, limits.budget + 1), np.int64)
    score = np.full((batch, limits.budget + 1), -np.inf, np.float32)
    edge_tokens = lattice.tokens.contiguous().numpy()
    edge_q = lattice.logq.exp().contiguous().numpy()
    edge_next = lattice.next.contiguous().numpy()
    stops = history.stops.contiguous().numpy()
    seeds = history.seed.tolist()
    temperatures = history.temperature.tolist()
    tokens, parent, depth = nodes
    for request, position in enumerate(history.position.tolist()):
        written = np.ascontiguousarray(history.tokens[request].numpy()[: position + 1])
        text, positions, matches = searched_text(written)
        if max(text.max(), edge_tokens[request].max()) >= head.vocab_size:  # The search checks no index.
            raise DDTreeError(f"the head is for token ids below {head.vocab_size}, and these reach further")
        draft = Draft(
            tokens=edge_tokens[request],
            q=edge_q[request],
            next=edge_next[request],
            written=written,
            text=text,
            positions=positions,
            matches=matches,
            stops=stops[request],
            position=position,
            seed=seeds[request],
            temperature=temperatures[request],
        )
        _search(draft, head, limits, tokens[request], parent[request], depth[request], score[request])
    return Tree(
        tokens=torch.from_numpy(tokens),
        parent=torch.from_numpy(parent),
        depth=torch.from_numpy(depth),
        score=torch.from_numpy(score),
        max_depth=int(depth.max()),
    )


class Draft(NamedTuple):
    """One request's lattice and text."""

    tokens: Array  # the lattice, [depth, M, K]
    q: Array
    next: Array
    written: Array  # all of its tokens
    text: Array  # This and the next two are a `SearchedText`, each [S].
    positions: Array
    matches: Array
    stops: Array
    position: int
    seed: int
    temperature: float


@compiled
def _search(
    draft: Draft, head: HeadArrays, limits: Limits, tokens: Array, parent: Array, depth: Array, score: Array
) -> None:
    """Fill the last four arguments, each [N]."""
    size = len(score)
    lookups = _lookups(draft, head.vocab_size)
    # What each node knows of its own path, as in `Frontier`.
    state = np.zeros(size, np.int64)
    trail = np.ones((size, 3), np.float32)
    keys = np.zeros((size, ORDERS), np.int64)
    matches = np.zeros((size, len(draft.text)), np.int8)
    # Each node's children, best first, with the scores that they would have.
    children = np.zeros((size, MAX_PROPOSALS), np.int64)
    offers = np.full((size, MAX_PROPOSALS + 1), -np.inf, np.float32)
    taken = np.zeros(size, np.int64)
    per_level = np.zeros(size, np.int64)

    parent[:] = -1
    tokens[0] = draft.text[0]
    score[0] = 0
    for back in range(ORDERS - 1, -1, -1):
        _next_keys(keys[0], draft.text[back] if back < len(draft.text) else head.vocab_size, keys[0])
    if head.context:
        matches[0] = draft.matches
    copy_source = copy_length = 0  # of the last level's best node, as in `Proposer.copy_on`

    for node in range(size - 1):
        level = depth[node]
        if level < limits.levels:
            offered, evidence, seen = _propose(
                draft, head, lookups, level, state[node], keys[node], matches[node]
            )
            logits = _scored(head, evidence, seen, trail[node], level + 1, draft)
            top = max(logits.max(), 0) if len(logits) else 0
            total = top + np.log(np.exp(logits - top).sum() + np.exp(-top))
            for row, token in enumerate(offered):
                if token in draft.stops:
                    logits[row] = -np.inf
            for rank, row in enumerate(_ranked(logits, limits.width)):
                children[node, rank] = offered[row]
                offers[node, rank] = score[node] + (logits[row] - total)
        elif per_level[level - 1] == 1:  # the last level's best node, or one of its copy
            if level == limits.levels:
                copy_source = draft.positions[matches[node].argmax()]
                copy_length = int(matches[node].max())
            step = level - limits.levels
            start = max(copy_source - limits.levels, 0)
            token = draft.written[start + (copy_source - start + step) % (len(draft.written) - start)]
            if copy_length and token not in draft.stops:
                children[node, 0] = token
                offers[node, 0] = score[node] + np.log(1 - 1 / (copy_length + step + 1))

        chosen = _best_parent(offers, taken, depth[: node + 1], per_level, limits.beam)
        if chosen < 0:
            return
        child = node + 1
        token = children[chosen, taken[chosen]]
        tokens[child] = token
        parent[child] = chosen
        depth[child] = depth[chosen] + 1
        score[child] = offers[chosen, taken[chosen]]
        taken[chosen] += 1
        per_level[depth[chosen]] += 1

        q, is_first, state[child] = _follow_edge(draft, depth[chosen], state[chosen], token)
        trail[child, 0] = q
        trail[child, 1] = (trail[chosen, 1] + q) / 2
        trail[child, 2] = trail[chosen, 2] * is_first
        _next_keys(keys[chosen], token, keys[child])
        for distance in range(len(draft.text) - 1 if head.context else 0):
            if draft.text[distance + 1] == token:
                matches[child, distance] = min(matches[chosen, distance + 1] + 1, LONGEST_MATCH)


@compiled
def _best_parent(offers: Array, taken: Array, depth: Array, per_level: Array, beam: int) -> int:
    """The node with the best offer for a level that has room, or -1. The shallower wins a tie."""
    chosen = -1
    best_offer = -np.inf
    for node in range(len(depth)):
        offer = offers[node, taken[node]]
        wins_tie = offer == best_offer and chosen >= 0 and depth[node] < depth[chosen]
        if (offer > best_offer or wins_tie) and per_level[depth[node]] < beam:
            chosen = node
            best_offer = offer
    return chosen


@compiled
def _follow_edge(draft: Draft, level: int, state: int, token: int) -> tuple[float, bool, int]:
    """The drafter's probability of `token` in a state, whether it comes first, and the next state or -1."""
    independent = draft.q.shape[1] == 1  # Independent positions hold for every branch.
    q = 0.0
    following = 0 if independent else -1
    if level < len(draft.q) and state >= 0:
        for edge in range(draft.q.shape[2]):
            if draft.tokens[level, state, edge] == token and draft.q[level, state, edge] > q:
                q = draft.q[level, state, edge]
                following = 0 if independent else draft.next[level, state, edge]
    return q, q > 0 and draft.tokens[level, state, 0] == token, following


@compiled
def _lookups(draft: Draft, vocab_size: int) -> tuple[Array, Array, Array]:
    """By token: the drafter's highest probability and its least distance in the text. By that: its uses."""
    anywhere = np.zeros(vocab_size, np.float32)
    for edge, q in np.ndenumerate(draft.q):
        anywhere[draft.tokens[edge]] = max(anywhere[draft.tokens[edge]], q)
    nearest = np.full(vocab_size, len(draft.text), np.int16)
    uses = np.zeros(len(draft.text) + 1, np.float32)
    for distance, token in enumerate(draft.text):
        nearest[token] = min(nearest[token], distance)
        uses[nearest[token]] += 1
    return anywhere, nearest, uses


@compiled
def _next_keys(keys: Array, token: int, out: Array) -> None:
    for order in range(ORDERS - 1, -1, -1):
        out[order] = ((keys[order - 1] if order else 1) * KEY_FACTOR + token * TOKEN_FACTOR) & KEY_MASK


@compiled
def _ranked(values: Array, count: int) -> Array:
    """The indices of the `count` highest values, earlier ones first among equals."""
    order = np.empty(len(values), np.int64)
    for index in range(len(values)):
        rank = index
        while rank and values[order[rank - 1]] < values[index]:
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank] = index
    return order[:count]


@compiled
def _noise(draft: Draft, kind: int, level: int, token: int) -> float:
    """The sampler's noise, times the temperature."""
    return gumbel_noise(kind, draft.seed, draft.position + level, token) * draft.temperature


@compiled
def _row(offered: Array, count: int, token: int) -> tuple[int, int]:
    """The token's row among the first `count` of `offered`, where it is added if new, and the new count."""
    for row in range(count):
        if offered[row] == token:
            return row, count
    offered[count] = token
    return count, count + 1


@compiled
def _propose(
    draft: Draft, head: HeadArrays, lookups: Any, level: int, state: int, keys: Array, matches: Array
) -> tuple[Array, Array, Array]:
    """A node's n distinct proposals, their evidence [n, columns], and `seen` [ORDERS]."""
    anywhere, nearest, uses = lookups
    noisy = head.noise != NO_NOISE and draft.temperature > 0
    offered = np.zeros(MAX_PROPOSALS, np.int64)
    evidence = np.zeros((MAX_PROPOSALS, NOISE + 1), np.float32)
    count = 0
    if level < len(draft.q) and state >= 0:
        tokens = draft.tokens[level, state]
        q = draft.q[level, state]
        worth = np.zeros(len(q), np.float32)
        for edge in range(len(q) if noisy and len(q) > DRAFTED else 0):
            worth[edge] = np.log(q[edge]) + _noise(draft, head.noise, level, tokens[edge])
        for edge in _ranked(worth, DRAFTED):
            if q[edge] > 0:
                row, count = _row(offered, count, tokens[edge])
                evidence[row, Q] += q[edge]

    table_keys, table_seen, followers, probs = head.table
    seen = np.zeros(ORDERS, np.float32)
    for order in range(ORDERS):
        entry = np.searchsorted(table_keys, keys[order])
        if table_keys[entry] == keys[order]:
            seen[order] = table_seen[entry]
            for rank in range(FOLLOWERS):
                if probs[entry, rank] > 0:
                    row, count = _row(offered, count, followers[entry, rank])
                    evidence[row, TABLE + order] += probs[entry, rank]

    # A token's votes gather at its nearest occurrence, as in `Context`.
    votes = np.zeros(len(uses), np.int64)
    strength = np.zeros(len(uses), np.int64)
    all_votes = 0
    for distance, token in enumerate(draft.text):
        if matches[distance]:
            length = int(np.int64(matches[distance]))
            column = nearest[token]
            vote = 1 << 2 * min(length, LONGEST_VOTE)
            strength[column] = max(strength[column], length * WINDOW + WINDOW - 1 - distance)
            votes[column] += vote
            all_votes += vote
    voted = np.nonzero(strength)[0]
    for index in _ranked(strength[voted].astype(np.float32), COPIED):
        count = _row(offered, count, draft.text[voted[index]])[1]

    for row, token in enumerate(offered[:count]):
        column = nearest[token]
        evidence[row, ANYWHERE] = anywhere[token]
        evidence[row, SHARE] = votes[column] / max(all_votes, 1)
        evidence[row, MATCH] = strength[column] // WINDOW
        evidence[row, DISTANCE] = WINDOW - strength[column] % WINDOW
        evidence[row, USES] = uses[column] * head.context
        evidence[row, NOISE] = _noise(draft, head.noise, level, token) if noisy else 0
    return offered[:count], evidence[:count], seen


@compiled
def _highest(evidence: Array, column: int) -> float:
    return evidence[:, column].max() if len(evidence) else 0


@compiled
def _add_product(out: Array, x: Array, matrix: Array) -> None:
    """out [HIDDEN] += x @ matrix. Most of x is 0."""
    for index, value in enumerate(x):
        if value != 0:
            for unit in range(HIDDEN):
                out[unit] += value * matrix[index, unit]


@compiled
def _scored(head: HeadArrays, evidence: Array, seen: Array, trail: Array, depth: int, draft: Draft) -> Array:
    """`Scorer` on `features`."""
    top_q = _highest(evidence, Q)
    node = np.empty(NODE_FEATURES, np.float32)
    for order in range(ORDERS):
        node[order] = np.log1p(seen[order]) / 2
    node[ORDERS] = np.log1p(_highest(evidence, MATCH)) / 2
    node[ORDERS + 1] = np.log1p(depth) / 2
    node[ORDERS + 2] = top_q
    node[ORDERS + 3] = _highest(evidence, TABLE + ORDERS - 1)
    node[ORDERS + 4] = top_q > 0
    node[ORDERS + 5 : ORDERS + 7] = trail[:2]
    node[ORDERS + 7] = 1 / depth
    node[ORDERS + 8] = draft.temperature
    node[ORDERS + 9] = trail[2]
    node[ORDERS + 10] = draft.q[:SURE_DEPTHS, 0, 0].mean()
    node[ORDERS + 11] = draft.q.shape[1] == 1
    node[ORDERS + 12] = np.log(max(1 - evidence[:, Q].sum(), 0) + FLOOR) / 4 + 2
    shared = head.vectors[0].copy()
    _add_product(shared, node, head.node)

    logits = np.empty(len(evidence), np.float32)
    token = np.empty(TOKEN_FEATURES, np.float32)
    first = np.empty(HIDDEN, np.float32)
    second = np.empty(HIDDEN, np.float32)
    for row, proposal in enumerate(evidence):
        for column in range(MATCH):
            token[column] = 2 * proposal[column]
            token[MATCH + column] = np.log(proposal[column] + np.float32(FLOOR)) / 4 + 2
        for column in range(MATCH, NOISE):
            token[MATCH + column] = np.log(proposal[column] + np.float32(1)) / 2
        token[-1] = proposal[NOISE] / 2
        for unit in range(HIDDEN):
            first[unit] = shared[unit]
            second[unit] = head.vectors[1, unit]
        _add_product(first, token, head.token)
        for unit in range(HIDDEN):
            first[unit] = max(first[unit], np.float32(0))
        _add_product(second, first, head.hidden)
        logit = head.direct[-1]
        for unit in range(HIDDEN):
            logit += max(second[unit], np.float32(0)) * head.vectors[2, unit]
        for column in range(TOKEN_FEATURES):
            logit += token[column] * head.direct[column]
        logits[row] = logit
    return logits
