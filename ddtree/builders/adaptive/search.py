"""The adaptive tree on a CPU, compiled by numba: a best-first search that scores only the nodes it keeps.

It builds the tree of the beam search in builder.py, which is its reference. That takes thousands of small
tensor operations, which a CPU can't hide. It is one file because numba's cache doesn't follow imports.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit

from ddtree.kernels.compiling import cached
from ddtree.tree import History, Lattice, Tree

from .context import LONGEST_MATCH, PROPOSALS, WINDOW
from .head import AdaptiveHead
from .proposals import DRAFTED
from .scorer import FLOOR, HIDDEN, NODE_FEATURES, TOKEN_FEATURES, Scorer
from .table import FOLLOWERS, KEY_MASK, ORDERS, NGramTable

# The cache holds these values too, and only a change to this file renews it.
assert (LONGEST_MATCH, PROPOSALS, WINDOW, DRAFTED, FOLLOWERS, ORDERS) == (16, 4, 2048, 24, 8, 3)
assert (FLOOR, HIDDEN, NODE_FEATURES, TOKEN_FEATURES, KEY_MASK) == (1e-4, 48, 12, 16, 2**31 - 1)

Array = np.ndarray
MOST = DRAFTED + ORDERS * FOLLOWERS + PROPOSALS  # proposals per node
Q, ANYWHERE, SHARE, TABLE = range(4)  # the columns of a node's evidence
MATCH, USES, DISTANCE, NOISE = range(TABLE + ORDERS, TABLE + ORDERS + 4)
compiled = cached(njit, fastmath={"contract", "reassoc", "nsz"})


class Fitted(NamedTuple):
    """A head as arrays. The scorer's matrices are [inputs, outputs]."""

    vocab_size: int
    context: bool
    noise: bool
    scored: bool
    table: tuple[Array, ...]  # the fields of a NGramTable
    token: Array
    node: Array
    hidden: Array
    vectors: Array  # the biases of `token` and `hidden`, and the weights of `out`
    direct: Array  # its weights, then the sum of the last two biases

    @classmethod
    def of(cls, head: AdaptiveHead) -> "Fitted":
        sources, s = head.sources, head.scorer or Scorer()  # unread, but it keeps the types the same
        table = tuple(t.numpy() for t in vars(sources.table or NGramTable.empty()).values())
        vectors = torch.stack([s.token.bias, s.hidden.bias, s.out.weight[0]])
        direct = torch.cat([s.direct.weight[0], s.direct.bias + s.out.bias])
        weights = s.token.weight.T, s.node.weight.T, s.hidden.weight.T, vectors, direct
        flags = sources.context, sources.noise is not None, head.scorer is not None
        return cls(sources.vocab_size, *flags, table, *(w.detach().contiguous().numpy() for w in weights))


def search(
    lattice: Lattice, history: History, fitted: Fitted, budget: int, width: int, beam: int, max_depth: int
) -> Tree:
    nodes = np.zeros((len(history.position), 3, budget + 1), np.int64)
    score = np.full((len(nodes), budget + 1), -np.inf, np.float32)
    edges = [t.contiguous().numpy() for t in (lattice.tokens, lattice.logq.exp(), lattice.next)]
    requests = zip(
        history.position.tolist(), history.seed.tolist(), history.temperature.tolist(), strict=True
    )
    for b, (position, seed, temperature) in enumerate(requests):
        text = history.tokens[b].numpy()[position::-1][:WINDOW].copy()
        request = Request(edges[0][b], edges[1][b], edges[2][b], text, position, seed, temperature)
        _search(request, fitted, width, beam, max_depth, nodes[b], score[b])
    tokens, parent, depth = (torch.from_numpy(nodes[:, i].copy()) for i in range(3))
    return Tree(tokens, parent, depth, torch.from_numpy(score), int(nodes[:, 2].max()))


class Request(NamedTuple):
    tokens: Array  # the lattice, [depth, M, K]
    q: Array
    next: Array
    text: Array  # [S], backwards from the anchor
    position: int
    seed: int
    temperature: float


@compiled
def _search(
    r: Request, fitted: Fitted, width: int, beam: int, max_depth: int, nodes: Array, score: Array
) -> None:
    """Fill tokens, parent and depth in `nodes` [3, N], and `score` [N]."""
    size, tokens, parent, depth = len(score), nodes[0], nodes[1], nodes[2]
    lookups = _lookups(r, fitted.vocab_size)
    state, trail = np.zeros(size, np.int64), np.ones((size, 2), np.float32)
    keys, matches = np.zeros((size, ORDERS), np.int64), np.zeros((size, len(r.text) + 1), np.int8)
    for back in range(ORDERS - 1, -1, -1):
        _next_keys(keys[0], r.text[back] if back < len(r.text) else fitted.vocab_size, keys[0])
    if fitted.context:
        _root_matches(r.text, matches[0])
    children, offers = np.zeros((size, MOST), np.int64), np.full((size, MOST + 1), -np.inf, np.float32)
    taken, per_level = np.zeros(size, np.int64), np.zeros(max_depth + 1, np.int64)
    parent[:], tokens[0], score[0] = -1, r.text[0], 0

    for node in range(size - 1):
        level = depth[node]
        if level < max_depth:
            offered, evidence, seen = _propose(
                r, fitted, lookups, level, state[node], keys[node], matches[node]
            )
            if fitted.scored:
                logits = _scored(fitted, evidence, seen, trail[node], level + 1, r.temperature)
            else:
                logits = _rule_of_thumb(evidence, r.temperature)
            top = max(logits.max(), 0) if len(logits) else 0
            total = top + np.log(np.exp(logits - top).sum() + np.exp(-top))
            for rank, best in enumerate(_ranked(logits, width)):
                children[node, rank], offers[node, rank] = offered[best], score[node] + (logits[best] - total)

        above, best_offer = -1, -np.inf
        for other in range(node + 1):
            offer = offers[other, taken[other]]
            better = offer > best_offer or (
                offer == best_offer and above >= 0 and depth[other] < depth[above]
            )
            if better and per_level[depth[other]] < beam:
                above, best_offer = other, offer
        if above < 0:
            return
        new, token, level = node + 1, children[above, taken[above]], depth[above]
        tokens[new], parent[new], depth[new], score[new] = token, above, level + 1, best_offer
        taken[above] += 1
        per_level[level] += 1

        q, state[new] = 0.0, 0 if r.q.shape[1] == 1 else -1
        if level < len(r.q) and state[above] >= 0:
            for edge in range(r.q.shape[2]):
                if r.tokens[level, state[above], edge] == token and r.q[level, state[above], edge] > q:
                    q = r.q[level, state[above], edge]
                    state[new] = r.next[level, state[above], edge] if r.q.shape[1] > 1 else 0
        trail[new, 0], trail[new, 1] = q, (trail[above, 1] + q) / 2
        _next_keys(keys[above], token, keys[new])
        for at in range(len(r.text) - 1 if fitted.context else 0):
            if r.text[at + 1] == token:
                matches[new, at] = min(matches[above, at + 1] + 1, LONGEST_MATCH)


@compiled
def _lookups(r: Request, vocab_size: int) -> tuple[Array, Array, Array]:
    """By token: the drafter's highest probability and the nearest place in the text. By place: its uses."""
    anywhere, place = np.zeros(vocab_size, np.float32), np.full(vocab_size, len(r.text), np.int16)
    for at, q in np.ndenumerate(r.q):
        anywhere[r.tokens[at]] = max(anywhere[r.tokens[at]], q)
    uses = np.zeros(len(r.text) + 1, np.float32)
    for back, token in enumerate(r.text):
        place[token] = min(place[token], back)
        uses[place[token]] += 1
    return anywhere, place, uses


@compiled
def _root_matches(text: Array, matches: Array) -> None:
    for at in range(len(text)):
        length = 0
        while length < min(LONGEST_MATCH, len(text) - 1 - at) and text[at + 1 + length] == text[length]:
            length += 1
        matches[at] = length


@compiled
def _next_keys(keys: Array, token: int, out: Array) -> None:
    for order in range(ORDERS - 1, -1, -1):
        out[order] = ((keys[order - 1] if order else 1) * 1_000_003 + token * 2_654_435_761) & KEY_MASK


@compiled
def _ranked(values: Array, count: int) -> Array:
    """The indices of the `count` highest values, earlier ones first among equals."""
    order = np.empty(len(values), np.int64)
    for index in range(len(values)):
        at = index
        while at and values[order[at - 1]] < values[index]:
            order[at] = order[at - 1]
            at -= 1
        order[at] = index
    return order[:count]


@compiled
def _mix(x: Any) -> Any:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@compiled
def _noise(r: Request, level: int, token: int) -> float:
    """`gumbel_noise`, times the temperature."""
    step = np.uint64(0x9E3779B97F4A7C15)
    key = _mix(_mix(np.uint64(r.seed) + step) + np.uint64(r.position + level) * step)
    bits = _mix(key + np.uint64(token) * step) & np.uint64(2**62 - 1)
    return -np.log(-np.log1p(-min(max(bits * 2.0**-62, 2.0**-62), 1 - 2.0**-24))) * r.temperature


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
    r: Request, fitted: Fitted, lookups: Any, level: int, state: int, keys: Array, matches: Array
) -> tuple[Array, Array, Array]:
    """A node's n distinct proposals, their evidence [n, columns], and `seen` [ORDERS]."""
    (anywhere, place, uses), noisy = lookups, fitted.noise and r.temperature > 0
    offered, evidence, count = np.zeros(MOST, np.int64), np.zeros((MOST, NOISE + 1), np.float32), 0
    if level < len(r.q) and state >= 0:
        tokens, q = r.tokens[level, state], r.q[level, state]
        worth = np.zeros(len(q), np.float32)
        for edge in range(len(q) if noisy and len(q) > DRAFTED else 0):
            worth[edge] = np.log(q[edge]) + _noise(r, level, tokens[edge])
        for edge in _ranked(worth, DRAFTED):
            if q[edge] > 0:
                row, count = _row(offered, count, tokens[edge])
                evidence[row, Q] += q[edge]

    known, occurred, followers, probs = fitted.table
    seen = np.zeros(ORDERS, np.float32)
    for order in range(ORDERS):
        at = np.searchsorted(known, keys[order])
        if known[at] == keys[order]:
            seen[order] = occurred[at]
            for rank in range(FOLLOWERS):
                if probs[at, rank] > 0:
                    row, count = _row(offered, count, followers[at, rank])
                    evidence[row, TABLE + order] += probs[at, rank]

    weight, best, total = np.zeros(len(uses), np.int64), np.zeros(len(uses), np.int64), 0
    for back, token in enumerate(r.text):
        if matches[back]:
            length = int(np.int64(matches[back]))
            at, vote = place[token], 1 << 2 * min(length, 8)
            best[at] = max(best[at], length * WINDOW + WINDOW - 1 - back)
            weight[at] += vote
            total += vote
    voted = np.nonzero(best)[0]
    for index in _ranked(best[voted].astype(np.float32), PROPOSALS):
        count = _row(offered, count, r.text[voted[index]])[1]

    for row, token in enumerate(offered[:count]):
        at = place[token]
        evidence[row, ANYWHERE], evidence[row, SHARE] = anywhere[token], weight[at] / max(total, 1)
        evidence[row, MATCH], evidence[row, DISTANCE] = best[at] // WINDOW, WINDOW - best[at] % WINDOW
        evidence[row, USES] = uses[at] * fitted.context
        evidence[row, NOISE] = _noise(r, level, token) if noisy else 0
    return offered[:count], evidence[:count], seen


@compiled
def _highest(evidence: Array, column: int) -> float:
    return evidence[:, column].max() if len(evidence) else 0


@compiled
def _rule_of_thumb(evidence: Array, temperature: float) -> Array:
    longest = _highest(evidence, MATCH)
    trust = longest / (2 * longest + 12 if _highest(evidence, Q) > 0 else longest + 3)
    chance, logits = np.empty(len(evidence)), np.empty(len(evidence), np.float32)
    for row, e in enumerate(evidence):
        chance[row] = (1 - trust) * e[Q] + trust * e[SHARE]
    rest = max(1 - chance.sum(), FLOOR)
    for row, noise in enumerate(evidence[:, NOISE]):
        shift = noise - 0.58 * temperature * (noise != 0)
        logits[row] = (np.log(chance[row] / rest) + shift) / (1 - 0.3 * min(temperature, 1))
    return logits


@compiled
def _add_product(out: Array, x: Array, matrix: Array) -> None:
    """out [HIDDEN] += x @ matrix. Most of x is 0."""
    for index, value in enumerate(x):
        if value != 0:
            for unit in range(HIDDEN):
                out[unit] += value * matrix[index, unit]


@compiled
def _scored(
    fitted: Fitted, evidence: Array, seen: Array, trail: Array, depth: int, temperature: float
) -> Array:
    """`Scorer` on `features`."""
    node, top = np.empty(NODE_FEATURES, np.float32), _highest(evidence, Q)
    for order in range(ORDERS):
        node[order] = np.log1p(seen[order]) / 2
    node[ORDERS], node[ORDERS + 1] = np.log1p(_highest(evidence, MATCH)) / 2, np.log1p(depth) / 2
    node[ORDERS + 2], node[ORDERS + 3], node[ORDERS + 4] = top, _highest(evidence, MATCH - 1), top > 0
    node[-4], node[-3], node[-2], node[-1] = trail[0], trail[1], 1 / depth, temperature
    shared = fitted.vectors[0].copy()
    _add_product(shared, node, fitted.node)

    token, logits = np.empty(TOKEN_FEATURES, np.float32), np.empty(len(evidence), np.float32)
    first, second = np.empty(HIDDEN, np.float32), np.empty(HIDDEN, np.float32)
    for row, e in enumerate(evidence):
        for column in range(MATCH):
            token[column], token[MATCH + column] = (
                2 * e[column],
                np.log(e[column] + np.float32(FLOOR)) / 4 + 2,
            )
        for column in range(MATCH, NOISE):
            token[MATCH + column] = np.log(e[column] + np.float32(1)) / 2
        token[-1] = e[NOISE] / 2
        for unit in range(HIDDEN):
            first[unit], second[unit] = shared[unit], fitted.vectors[1, unit]
        _add_product(first, token, fitted.token)
        for unit in range(HIDDEN):
            first[unit] = max(first[unit], np.float32(0))
        _add_product(second, first, fitted.hidden)
        logit = fitted.direct[-1]
        for unit in range(HIDDEN):
            logit += max(second[unit], np.float32(0)) * fitted.vectors[2, unit]
        for column in range(TOKEN_FEATURES):
            logit += token[column] * fitted.direct[column]
        logits[row] = logit
    return logits
