# mypy: allow-untyped-defs
"""Tree building in Triton: a best-first search whose frontier stays in registers.

Every chosen node offers its best unchosen child. An offer is one int64 that sorts in the order of choice:

    cost (the bits of the float32 -score) << 32 | level << 22 | parent << 12 | edge
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .errors import KernelError
from .launch import blocks, launch, padded

# What the fields of an offer hold.
MAX_BUDGET = 1 << 10
MAX_WIDTH = 1 << 12
NO_OFFER = tl.constexpr(0x7F800000 << 32)  # an infinite cost


@triton.jit
def _offer(logq, cost, level, state, node, after, levels, states, width, EDGES: tl.constexpr):
    """The first offer above `after` among the edges of a node, whose children lie at `level`."""
    edge = tl.arange(0, EDGES)
    row = logq + (level * states + state) * width
    total = tl.abs(cost - tl.load(row + edge, edge < tl.where(level < levels, width, 0), float("-inf")))
    offers = total.to(tl.int32, bitcast=True).to(tl.int64) << 32 | level << 22 | node << 12 | edge
    return tl.min(tl.where(offers > after, offers, NO_OFFER))


@triton.jit(do_not_specialize=["budget", "levels", "states", "width"])
def _search(
    tokens, logq, next_state, anchor, out_tokens, out_parent, out_depth, out_score,
    budget, levels, states, width, NODES: tl.constexpr, EDGES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    lattice = request * levels * states * width
    logq += lattice
    own = tl.arange(0, NODES).to(tl.int64)
    zero = tl.full((), 0, tl.int64)
    chosen = tl.where(own == 0, zero, NO_OFFER)  # the offer that each node came from
    state = tl.zeros((NODES,), tl.int64)
    best = _offer(logq, 0.0, zero, zero, zero, -1, levels, states, width, EDGES)
    offers = tl.where(own == 0, best, NO_OFFER)
    node = zero + 1
    while (node <= budget) & (best < NO_OFFER):
        level, parent, edge = best >> 22 & 1023, best >> 12 & 1023, best & 4095
        # The parent's cost and state, in one reduction.
        known = tl.sum(tl.where(own == parent, chosen >> 32 << 32 | state, 0))
        parent_cost, parent_state = (
            (known >> 32).to(tl.int32).to(tl.float32, bitcast=True),
            known & 0x7FFFFFFF,
        )
        cost = (best >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        reached = tl.load(next_state + lattice + (level * states + parent_state) * width + edge).to(tl.int64)
        sibling = _offer(logq, parent_cost, level, parent_state, parent, best, levels, states, width, EDGES)
        child = _offer(logq, cost, level + 1, reached, node, -1, levels, states, width, EDGES)
        chosen = tl.where(own == node, best, chosen)
        state = tl.where(own == node, reached, state)
        offers = tl.where(own == node, child, tl.where(own == parent, sibling, offers))
        best = tl.min(offers)
        node += 1

    drafted = (own > 0) & (own < node)
    levels_of, parents = chosen >> 22 & 1023, chosen >> 12 & 1023
    edges = (levels_of * states + tl.gather(state, parents.to(tl.int32) % NODES, 0)) * width + (chosen & 4095)
    token = tl.where(own == 0, tl.load(anchor + request), tl.load(tokens + lattice + edges, drafted, 0))
    at, inside = request * (budget + 1) + own, own <= budget
    tl.store(out_tokens + at, token, inside)
    tl.store(out_parent + at, tl.where(drafted, parents, -1), inside)
    tl.store(out_depth + at, tl.where(drafted, levels_of + 1, 0), inside)
    tl.store(out_score + at, 0.0 - (chosen >> 32).to(tl.int32).to(tl.float32, bitcast=True), inside)


@triton.jit(do_not_specialize=["size", "max_depth"])
def _climb(parent, mask, size, max_depth, NODES: tl.constexpr):
    request = tl.program_id(1).to(tl.int64)
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    row = mask + (request * size + node) * size
    at = tl.where(node < size, node, -1)
    for _ in range(max_depth + 1):
        tl.store(row + at, at >= 0, at >= 0)
        at = tl.load(parent + request * size + at, at >= 0, -1).to(tl.int64)


def best_prefixes(
    tokens: Tensor, logq: Tensor, next_state: Tensor, anchor: Tensor, budget: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `budget` prefixes of a lattice [B, depth, M, K] with the highest sum of logq <= 0, best first.

    Returns tokens, parent, depth and score, each [B, budget + 1], with the reference's ties and padding.
    """
    if budget > MAX_BUDGET:
        raise KernelError(f"The Triton tree builder takes a budget of at most {MAX_BUDGET}, not {budget}.")
    if logq.shape[3] > MAX_WIDTH:  # no tree can use that many edges of one state
        kept = logq.argsort(descending=True, stable=True)[..., :MAX_BUDGET].sort().values
        tokens, logq, next_state = (t.gather(3, kept) for t in (tokens, logq, next_state))
    batch, levels, states, width = logq.shape
    token, parent, depth = (logq.new_empty(batch, budget + 1, dtype=torch.int64) for _ in range(3))
    score = logq.new_empty(batch, budget + 1, dtype=torch.float32)
    nodes, edges = padded(budget + 1, 128), padded(width, 32)
    launch(
        _search, (batch,),
        tokens.contiguous(), logq.float().contiguous(), next_state.contiguous(), anchor.contiguous(),
        token, parent, depth, score, budget, levels, states, width,
        NODES=nodes, EDGES=edges, num_warps=min(8, max(nodes, edges) // 128),
    )  # fmt: skip
    return token, parent, depth, score


def ancestor_mask(parent: Tensor, max_depth: int) -> Tensor:
    """[B, N, N] bool: [b, i, j] says that j is i, parent[i], parent[parent[i]] and so on."""
    batch, size = parent.shape
    mask = parent.new_zeros(batch, size, size, dtype=torch.bool)
    launch(_climb, (blocks(size, 256), batch), parent.contiguous(), mask, size, max_depth, NODES=256)
    return mask
