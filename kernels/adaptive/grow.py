# mypy: allow-untyped-defs
"""The adaptive tree in Triton: a beam search of two launches a level.

In the first, each node of the level scores its proposals. In the second, each offer counts those that beat
it, which gives its rank on the next level with no sort. An offer that `budget` nodes already beat is
dropped, so the levels that a tree doesn't reach cost two empty launches. One more launch lays a copy of any
length under the last level.

The kernels know a lattice of any number of states, and a text to search. They don't know where either
came from.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded
from .grow_evidence import COLUMNS, DRAFTED, WINDOW
from .grow_inputs import Edges, Limits, Requests, ScorerWeights, SearchedText, TableRows
from .grow_offers import KEYS, copy_on, offer_children, pick_edges

RIVALS = tl.constexpr(64)  # scores that are compared with a tile at once


class _Levels(NamedTuple):
    """The nodes so far, each field [B, levels, beam]. A level's nodes come first, and best first.

    The rows after the scored levels hold the nodes of the copy, one after another.
    """

    score: Tensor  # -inf where there is no node
    token: Tensor
    parent: Tensor  # its rank on the level above


class _Trails(NamedTuple):
    """What the nodes of the last two levels pass on to their children, each field [B, 2, beam, ...]."""

    state: Tensor  # in the lattice, or -1
    mean_q: Tensor  # a running mean of the drafter's probabilities along the path
    all_first: Tensor  # whether the path is of its first choices
    keys: Tensor  # [..., KEYS] for the table
    matches: Tensor  # [..., WINDOW] in the text


@triton.jit
def _count_ahead(scores, index, rivals_ptr, rival_count):
    """For each score, the rivals that are higher, or equal with a lower index. -inf is no rival."""
    ahead = tl.zeros((COLUMNS, RIVALS), tl.int32)
    for first in range(0, rival_count, RIVALS):
        rival = first + tl.arange(0, RIVALS)
        rivals = tl.load(rivals_ptr + rival, rival < rival_count, float("-inf"))[None, :]
        ties_ahead = (rivals == scores[:, None]) & (rival[None, :] < index[:, None])
        ahead += (((rivals > scores[:, None]) | ties_ahead) & (rivals > float("-inf"))).to(tl.int32)
    return tl.sum(ahead, 1)


@triton.jit
def _count_nodes(scores_ptr, count):
    nodes = tl.zeros((RIVALS,), tl.int32)
    for first in range(0, count, RIVALS):
        node = first + tl.arange(0, RIVALS)
        nodes += (tl.load(scores_ptr + node, node < count, float("-inf")) > float("-inf")).to(tl.int32)
    return tl.sum(nodes)


@triton.jit(do_not_specialize=["level", "levels", "budget"])
def _keep_best(offers_ptr, offered_tokens_ptr, nodes, level, levels, budget):
    """Move one node's offers to their ranks on the next level, if they have one."""
    parent = tl.program_id(0)
    request = tl.program_id(1).to(tl.int64)
    beam = tl.num_programs(0)
    root = request * levels * beam
    if tl.load(nodes.score + root + level * beam + parent) == float("-inf"):
        return
    offers_ptr += request * beam * COLUMNS
    offer = parent * COLUMNS + tl.arange(0, COLUMNS)
    scores = tl.load(offers_ptr + offer)
    parents = _count_nodes(nodes.score + root + level * beam, beam)
    rank = _count_ahead(scores, offer, offers_ptr, parents * COLUMNS)
    # The levels above win every tie, and they hold the root, which is outside the budget.
    above = (level + 1) * beam
    ahead = rank + _count_ahead(scores, above + offer, nodes.score + root, above)
    kept = (scores > float("-inf")) & (rank < beam) & (ahead <= budget)
    child = root + above + rank
    tl.store(nodes.score + child, scores, kept)
    tl.store(nodes.token + child, tl.load(offered_tokens_ptr + request * beam * COLUMNS + offer), kept)
    tl.store(nodes.parent + child, parent, kept)


@triton.jit(do_not_specialize=["scored", "levels", "beam", "budget", "length"])
def _write_tree(
    tokens_ptr, parent_ptr, depth_ptr, score_ptr, nodes, text_ptr, scored, levels, beam, budget, length
):
    """Write COLUMNS of the nodes at their ranks among all levels, and COLUMNS of the tree's padding."""
    request = tl.program_id(1).to(tl.int64)
    count = levels * beam
    root = request * count
    node = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    step = node - (scored + 1) * beam  # along the copy
    depth = tl.where(step < 0, node // beam, scored + 1 + step)
    scores = tl.load(nodes.score + root + node, node < count, float("-inf"))
    is_drafted = (scores > float("-inf")) & (node > 0)
    parent = (depth - 1) * beam + tl.load(nodes.parent + root + node, is_drafted & (step < 0), 0)
    parent = tl.where(step > 0, node - 1, parent)
    parent_scores = tl.load(nodes.score + root + parent, is_drafted, 0.0)
    rank = _count_ahead(scores, node, nodes.score + root, count)
    parent_rank = _count_ahead(parent_scores, parent, nodes.score + root, count)
    anchor = tl.load(text_ptr + request * length)
    tokens = tl.where(node == 0, anchor, tl.load(nodes.token + root + node, is_drafted, 0))

    first = request * (budget + 1)
    kept = (scores > float("-inf")) & (rank <= budget)
    tl.store(tokens_ptr + first + rank, tokens, kept)
    tl.store(parent_ptr + first + rank, tl.where(node == 0, -1, parent_rank), kept)
    tl.store(depth_ptr + first + rank, depth, kept)
    tl.store(score_ptr + first + rank, scores, kept)

    is_padding = (node >= _count_nodes(nodes.score + root, count)) & (node <= budget)
    tl.store(tokens_ptr + first + node, 0, is_padding)
    tl.store(parent_ptr + first + node, -1, is_padding)
    tl.store(depth_ptr + first + node, 0, is_padding)
    tl.store(score_ptr + first + node, float("-inf"), is_padding)


def grow_tree(
    edges: Edges,
    requests: Requests,
    text: SearchedText,
    limits: Limits,
    vocab_size: int,
    table: TableRows | None,
    scorer: ScorerWeights,
    context: bool,
    noise: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tokens, parent, depth and score, each [B, budget + 1], ordered and padded as by `best_prefixes`.

    `noise` is a Triton function like `noise.gumbel_noise`, or None. All tensors are contiguous.
    """
    batch, depth, states, edge_count = edges.logq.shape
    beam = max(limits.beam, 1)
    copied = limits.budget - limits.levels if context else 0
    levels = limits.levels + 1 + blocks(copied, beam)
    length = text.tokens.shape[1]

    def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return edges.logq.new_empty(batch, *shape, dtype=dtype)

    # One launch fills both. `highest` is each token's best logq at any depth, which no node changes.
    filled = edges.logq.new_full((batch * (vocab_size + levels * beam),), -torch.inf)
    scores, highest = filled.split([batch * levels * beam, batch * vocab_size])
    highest.view(batch, -1).scatter_reduce_(1, edges.tokens.flatten(1), edges.logq.flatten(1), "amax")
    nodes = _Levels(scores, empty(levels, beam), empty(levels, beam))
    if not limits.levels:  # Otherwise the first level's launch gives the root its score.
        scores.view(batch, -1)[:, 0].zero_()
    trails = _Trails(
        state=empty(2, beam),
        mean_q=empty(2, beam, dtype=torch.float32),
        all_first=empty(2, beam, dtype=torch.float32),
        keys=empty(2, beam, KEYS.value),
        matches=empty(2, beam, WINDOW.value, dtype=torch.int8),
    )
    offers = empty(beam, COLUMNS.value, dtype=torch.float32)
    offered_tokens = empty(beam, COLUMNS.value)

    picks = None
    if noise is not None and edge_count > DRAFTED.value:
        picks = empty(depth, states, DRAFTED.value)
        launch(
            pick_edges,
            (depth * states, batch),
            picks,
            edges=edges,
            requests=requests,
            states=states,
            edge_count=edge_count,
            NOISE=noise,
            EDGES=padded(edge_count, 64),
            num_warps=1,  # Its many small reductions then need no barrier.
        )
    for level in range(limits.levels):
        launch(
            offer_children,
            (beam, batch),
            offers,
            offered_tokens_ptr=offered_tokens,
            nodes=nodes,
            trails=trails,
            edges=edges,
            picks_ptr=picks,
            highest_ptr=highest,
            requests=requests,
            text=text,
            table=table,
            scorer=scorer,
            level=level,
            levels=levels,
            depth=depth,
            states=states,
            edge_count=edge_count,
            length=length,
            table_size=0 if table is None else len(table.keys),
            width=limits.width,
            vocab_size=vocab_size,
            CONTEXT=context,
            NOISE=noise,
            EDGES=padded(edge_count, 64),
            num_warps=8,
            maxnreg=255,  # Left alone, the compiler spills to fit more programs on an SM.
            num_stages=1,  # No load of the matches may be issued ahead of the barrier.
        )
        launch(
            _keep_best,
            (beam, batch),
            offers,
            offered_tokens_ptr=offered_tokens,
            nodes=nodes,
            level=level,
            levels=levels,
            budget=limits.budget,
            num_warps=8,
        )
    if copied:
        launch(
            copy_on,
            (batch,),
            nodes,
            trails=trails,
            requests=requests,
            text=text,
            level=limits.levels,
            levels=levels,
            beam=beam,
            length=length,
            capacity=requests.tokens.shape[1],
            count=copied,
            COUNT=padded(copied, 64),
        )

    tokens, parent, node_depth = (empty(limits.budget + 1, dtype=torch.int64) for _ in range(3))
    score = empty(limits.budget + 1, dtype=torch.float32)
    launch(
        _write_tree,
        (blocks(max(levels * beam, limits.budget + 1), COLUMNS.value), batch),
        tokens,
        parent_ptr=parent,
        depth_ptr=node_depth,
        score_ptr=score,
        nodes=nodes,
        text_ptr=text.tokens,
        scored=limits.levels,
        levels=levels,
        beam=beam,
        budget=limits.budget,
        length=length,
        num_warps=8,
    )
    return tokens, parent, node_depth, score
