"""The best-first tree of the DDTree paper."""

from dataclasses import dataclass

from ..kernels.backend import Kernels
from ..tree import DEFAULT_BUDGET, History, Lattice, Tree


@dataclass(frozen=True)
class BestFirst:
    """The `budget` prefixes with the highest product of the drafter's probabilities."""

    budget: int
    width: int
    max_depth: int

    @classmethod
    def make(cls, depth: int, budget: int | None, width: int | None) -> "BestFirst":
        if budget is None:
            budget = DEFAULT_BUDGET
        width = min(width or budget, budget)
        if width == 1:
            budget = min(budget, depth)
        return cls(budget, width, max_depth=min(budget, depth))

    @classmethod
    def chain(cls, depth: int, budget: int | None, width: int | None) -> "BestFirst":
        """The drafter's top path, as DFlash serves it, whatever width the other trees of a study have."""
        length = depth if budget is None else min(budget, depth)
        return cls(budget=length, width=1, max_depth=length)

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        lattice = lattice.narrow(self.width)
        tokens, parent, depth, score = kernels.best_prefixes(
            lattice.tokens, lattice.logq, lattice.next, history.anchor, self.budget
        )
        return Tree(tokens, parent, depth, score, self.max_depth)
