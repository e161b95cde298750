# mypy: allow-untyped-defs
"""Tree building in Triton: a best-first search whose frontier stays in registers.

Every chosen node offers its best unchosen child. An offer is one int64 that sorts in the order of choice:

    cost (the bits of the float32 -score) << 32 | level << 22 | parent << 12 | edge
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..addressing import bundle
from ..errors import KernelError
from ..launch import blocks, launch, padded

# What the fields of an offer hold.
MAX_BUDGET = 1 << 10
MAX_WIDTH = 1 << 12
NO_OFFER = tl.constexpr(0x7F800000 << 32)  # an infinite cost


@triton.jit
def _cost_of(offer):
    return (offer >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _offer(logq_ptr, sizes, cost, level, state, node, after, EDGES: tl.constexpr):
    """The first offer above `after` among the edges of a node, whose children lie at `level`."""
    levels, states, width = sizes
    edge = tl.arange(0, EDGES)
    edges = tl.where(level < levels, width, 0)
    logq = tl.load(logq_ptr + (level * states + state) * width + edge, edge < edges, float("-inf"))
    child_cost = tl.abs(cost - logq)  # The bits of -0 would sort first.
    offers = child_cost.to(tl.int32, bitcast=True).to(tl.int64) << 32 | level << 22 | node << 12 | edge
    return tl.min(tl.where(offers > after, offers, NO_OFFER))


@triton.jit(do_not_specialize=["budget", "levels", "states", "width"])
def _search(edges, anchor_ptr, out, budget, levels, states, width, NODES: tl.constexpr, EDGES: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    lattice = request * levels * states * width
    logq_ptr = edges.logq + lattice
    sizes = (levels, states, width)
    node = tl.arange(0, NODES).to(tl.int64)
    zero = tl.full((), 0, tl.int64)
    origin = tl.where(node == 0, zero, NO_OFFER)  # The offer that each node came from.
    state = tl.zeros((NODES,), tl.int64)
    best = _offer(logq_ptr, sizes, 0.0, zero, zero, zero, -1, EDGES)
    offers = tl.where(node == 0, best, NO_OFFER)
    count = zero + 1
    while (count <= budget) & (best < NO_OFFER):
        level = best >> 22 & 1023
        parent = best >> 12 & 1023
        edge = best & 4095
        # One reduction fetches both the parent's cost and its state.
        cost_and_state = tl.sum(tl.where(node == parent, origin >> 32 << 32 | state, 0))
        parent_state = cost_and_state & 0x7FFFFFFF
        reached = tl.load(edges.next + lattice + (level * states + parent_state) * width + edge).to(tl.int64)
        sibling = _offer(logq_ptr, sizes, _cost_of(cost_and_state), level, parent_state, parent, best, EDGES)
        child = _offer(logq_ptr, sizes, _cost_of(best), level + 1, reached, count, -1, EDGES)
        origin = tl.where(node == count, best, origin)
        state = tl.where(node == count, reached, state)
        offers = tl.where(node == count, child, tl.where(node == parent, sibling, offers))
        best = tl.min(offers)
        count += 1

    drafted = (node > 0) & (node < count)
    node_level = origin >> 22 & 1023
    node_parent = origin >> 12 & 1023
    state_above = tl.gather(state, node_parent.to(tl.int32) % NODES, 0)
    node_edge = (node_level * states + state_above) * width + (origin & 4095)
    token = tl.load(edges.tokens + lattice + node_edge, drafted, 0)
    out_index = request * (budget + 1) + node
    in_tree = node <= budget
    tl.store(out.tokens + out_index, tl.where(node == 0, tl.load(anchor_ptr + request), token), in_tree)
    tl.store(out.parent + out_index, tl.where(drafted, node_parent, -1), in_tree)
    tl.store(out.depth + out_index, tl.where(drafted, node_level + 1, 0), in_tree)
    tl.store(out.score + out_index, 0.0 - _cost_of(origin), in_tree)


@triton.jit(do_not_specialize=["size", "max_depth"])
def _climb(parent_ptr, mask_ptr, size, max_depth, NODES: tl.constexpr):
    request = tl.program_id(1).to(tl.int64)
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    row_ptr = mask_ptr + (request * size + node) * size
    ancestor = tl.where(node < size, node, -1)
    for _ in range(max_depth + 1):
        tl.store(row_ptr + ancestor, ancestor >= 0, ancestor >= 0)
        ancestor = tl.load(parent_ptr + request * size + ancestor, ancestor >= 0, -1).to(tl.int64)


def best_prefixes(
    tokens: Tensor, logq: Tensor, next_state: Tensor, anchor: Tensor, budget: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `budget` prefixes of a lattice [B, depth, M, K] with the highest sum of logq <= 0, best first.

    Returns tokens, parent, depth and score, each [B, budget + 1], with the reference's ties and padding.
    """
    if budget > MAX_BUDGET:
        raise KernelError(f"The Triton tree builder takes a budget of at most {MAX_BUDGET}, not {budget}.")
    if logq.shape[3] > MAX_WIDTH:  # No tree can use that many edges of one state.
        kept = logq.argsort(descending=True, stable=True)[..., :MAX_BUDGET].sort().values
        tokens, logq, next_state = (t.gather(3, kept) for t in (tokens, logq, next_state))
    batch, levels, states, width = logq.shape
    token, parent, depth = (logq.new_empty(batch, budget + 1, dtype=torch.int64) for _ in range(3))
    score = logq.new_empty(batch, budget + 1, dtype=torch.float32)
    nodes = padded(budget + 1, 128)
    edges = padded(width, 32)
    launch(
        _search,
        (batch,),
        edges=bundle(
            tokens=tokens.contiguous(), logq=logq.float().contiguous(), next=next_state.contiguous()
        ),
        anchor_ptr=anchor.contiguous(),
        out=bundle(tokens=token, parent=parent, depth=depth, score=score),
        budget=budget,
        levels=levels,
        states=states,
        width=width,
        NODES=nodes,
        EDGES=edges,
        num_warps=min(8, max(nodes, edges) // 128),
    )
    return token, parent, depth, score


def ancestor_mask(parent: Tensor, max_depth: int) -> Tensor:
    """[B, N, N] bool: [b, i, j] says that j is i, parent[i], parent[parent[i]] and so on."""
    batch, size = parent.shape
    mask = parent.new_zeros(batch, size, size, dtype=torch.bool)
    launch(
        _climb,
        (blocks(size, 256), batch),
        parent_ptr=parent.contiguous(),
        mask_ptr=mask,
        size=size,
        max_depth=max_depth,
        NODES=256,
    )
    return mask
