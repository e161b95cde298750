"""A beam search over proposals, a level at a time; the tree is the best of all levels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import torch

from ddtree.kernels.backend import Kernels
from ddtree.kernels.build_ref import best_of_levels
from ddtree.kernels.noise_ref import gumbel_noise
from ddtree.tree import History, Lattice, Tree

from .head import AdaptiveHead
from .proposals import Proposer

LATTICE_WIDTH = 64  # the noise can lift a token from far down
PAST_THE_BLOCK = 9  # levels that only the context and the table can fill


@dataclass(frozen=True)
class Adaptive:
    budget: int
    width: int
    max_depth: int
    head: AdaptiveHead

    @classmethod
    def make(cls, depth: int, budget: int, width: int | None, head: AdaptiveHead) -> "Adaptive":
        return cls(budget, width or LATTICE_WIDTH, min(budget, depth + PAST_THE_BLOCK), head)

    @property
    def beam(self) -> int:
        """The most nodes on one level."""
        return min(self.budget, max(16, self.budget // 2))

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        on_cpu = lattice.logq.device.type == "cpu" and self._compiled
        return (on_cpu or self.beam_search)(lattice.narrow(self.width), history)

    @cached_property
    def _compiled(self) -> Callable[[Lattice, History], Tree] | None:
        if self.head.sources.noise not in (None, gumbel_noise) or not find_spec("numba"):
            return None
        from .search import Fitted, search  # slow to import

        fitted, sizes = Fitted.of(self.head), (self.budget, self.width, self.beam, self.max_depth)
        return lambda lattice, history: search(lattice, history, fitted, *sizes)

    def beam_search(self, lattice: Lattice, history: History) -> Tree:
        """With fixed shapes and no host sync."""
        proposer = Proposer(lattice, history, self.head.sources)
        nodes, anchor = proposer.root(), history.anchor[:, None]
        score, zero = torch.zeros_like(anchor, dtype=torch.float32), torch.zeros_like(anchor)
        levels, first = [(anchor, zero - 1, zero, score)], 0
        for level in range(self.max_depth):
            proposals = proposer.propose(nodes, level)
            chances, tokens = self.head.log_chances(proposals), proposals.tokens
            if self.width < tokens.shape[-1]:
                chances, best = chances.topk(self.width)
                tokens = tokens.gather(2, best)
            above = score.shape[1]
            score, order = (score[..., None] + chances).flatten(1).sort(descending=True, stable=True)
            score, order = score[:, : self.beam], order[:, : self.beam]
            parent, tokens = order // tokens.shape[-1], tokens.flatten(1).gather(1, order)
            levels.append((tokens, parent + first, torch.full_like(tokens, level + 1), score))
            first += above
            if level + 1 < self.max_depth:
                nodes = proposer.step(nodes, level, parent, tokens)
        return Tree(*best_of_levels(levels, self.budget), self.max_depth)
