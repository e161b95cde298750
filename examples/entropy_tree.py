"""A tree of your own: best first, with less trust in the positions where the drafter is unsure."""

from dataclasses import replace
from typing import Any

from ddtree import DDTreeError, History, Lattice, Tree
from ddtree.builders import BestFirst


class Entropy:
    def __init__(self, depth: int, budget: int, width: int | None, distrust: float = 0.2) -> None:
        self.budget = budget
        self.width = width or min(budget, 16)
        self.max_depth = min(depth, budget)
        self.distrust = distrust  # taken off an edge's log-probability for each nat of its position's entropy

    def __call__(self, lattice: Lattice, history: History, kernels: Any) -> Tree:
        if lattice.entropy is None:
            raise DDTreeError("Entropy needs each position's entropy, which this drafter or recording lacks")
        rescored = replace(lattice, logq=lattice.logq - self.distrust * lattice.entropy[..., None])
        return BestFirst(self.budget, self.width, self.max_depth)(rescored, history, kernels)
