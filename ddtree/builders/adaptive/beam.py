"""The adaptive tree by a beam search in torch, a level at a time; the tree is the best of all levels.

This defines the tree. It has fixed shapes and no host sync, so it runs anywhere, but in thousands of small
operations. `search.py` builds the same tree quickly on a CPU, and `on_gpu.py` on a GPU.
"""

import torch

from ddtree.kernels.adaptive.grow_inputs import Limits
from ddtree.kernels.tree.build_ref import best_of_levels
from ddtree.tree import History, Lattice, Tree

from .head import AdaptiveHead
from .proposals import Proposer


def beam_search(lattice: Lattice, history: History, head: AdaptiveHead, limits: Limits) -> Tree:
    proposer = Proposer(lattice, history, head.sources)
    nodes = proposer.root()
    anchor = history.anchor[:, None].long()
    score = torch.zeros_like(anchor, dtype=torch.float32)
    levels = [(anchor, torch.full_like(anchor, -1), torch.zeros_like(anchor), score)]
    level_start = 0  # where the parents' level starts, with the levels laid end to end
    for level in range(limits.levels):
        proposals = proposer.propose(nodes, level)
        tokens = proposals.tokens
        chances = head.log_chances(proposals).masked_fill(proposer.is_stop(tokens), -torch.inf)
        if limits.width < tokens.shape[-1]:
            chances, likeliest = chances.topk(limits.width)
            tokens = tokens.gather(2, likeliest)
        parent_count = score.shape[1]
        offers, order = (score[..., None] + chances).flatten(1).sort(descending=True, stable=True)
        score = offers[:, : limits.beam]
        kept = order[:, : limits.beam]
        parent = kept // tokens.shape[-1]
        tokens = tokens.flatten(1).gather(1, kept)
        levels.append((tokens, parent + level_start, torch.full_like(tokens, level + 1), score))
        level_start += parent_count
        nodes = proposer.step(nodes, level, parent, tokens)

    # The last level's best node may go on copying for the rest of the budget.
    tokens, chances = proposer.copy_on(nodes.matches[:, 0], limits.levels, limits.budget - limits.levels)
    steps = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    parent = level_start + torch.where(steps > 0, score.shape[1] + steps - 1, 0)
    levels.append((tokens, parent, limits.levels + 1 + steps, score[:, :1] + chances))
    return Tree(*best_of_levels(levels, limits.budget), limits.budget)
