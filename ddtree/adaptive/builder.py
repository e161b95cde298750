"""A beam search over proposals, a level at a time; the tree is the best of all levels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.build_ref import Level, best_of_levels
from ..tree import History, Lattice, Tree
from .head import Head
from .proposals import Proposer

LATTICE_WIDTH = 64  # the noise can lift a token from far down
PAST_THE_BLOCK = 9  # levels that only the context and the table can fill


@dataclass(frozen=True)
class Adaptive:
    budget: int
    width: int
    max_depth: int
    head: Head

    @classmethod
    def make(cls, depth: int, budget: int, width: int | None, head: Head) -> "Adaptive":
        return cls(budget, width or LATTICE_WIDTH, min(budget, depth + PAST_THE_BLOCK), head)

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        proposer = Proposer(lattice.narrow(self.width), history, self.head.sources)
        nodes, anchor = proposer.root(), history.anchor[:, None]
        score, zero = torch.zeros_like(anchor, dtype=torch.float32), torch.zeros_like(anchor)
        levels, first = [(anchor, zero - 1, zero, score)], 0
        beam = min(self.budget, max(16, self.budget // 2))
        for level in range(self.max_depth):
            proposals = proposer.propose(nodes, level)
            chances, tokens = self.head.log_chances(proposals), proposals.tokens
            if self.width < tokens.shape[-1]:
                chances, best = chances.topk(self.width)
                tokens = tokens.gather(2, best)
            above = score.shape[1]
            score, order = (score[..., None] + chances).flatten(1).sort(descending=True, stable=True)
            keep = self._contenders(levels, score[:, :beam]) if self._can_prune(score) else beam
            if keep == 0:
                break
            score, order = score[:, :keep], order[:, :keep]
            parent, tokens = order // tokens.shape[-1], tokens.flatten(1).gather(1, order)
            levels.append((tokens, parent + first, torch.full_like(tokens, level + 1), score))
            first += above
            if level + 1 < self.max_depth:
                nodes = proposer.step(nodes, level, parent, tokens)
        return Tree(*best_of_levels(levels, self.budget), self.max_depth)

    def _can_prune(self, score: Tensor) -> bool:
        """Looking at values costs nothing on a CPU. Pruning never changes the tree."""
        return score.device.type == "cpu"

    def _contenders(self, levels: list[Level], score: Tensor) -> int:
        """How many of a level's nodes [B, n], best first, are still among the best so far."""
        known = torch.cat([level[3] for level in levels] + [score], 1)
        cut = known.topk(min(self.budget + 1, known.shape[1])).values[:, -1:]
        return int(((score >= cut) & (score > -torch.inf)).sum(1).max())
