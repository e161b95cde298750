"""A tree of a given shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import torch

from ..errors import DDTreeError
from ..kernels.backend import Kernels
from ..tree import MAX_BUDGET, History, Lattice, Tree
from .best_first import BestFirst

DEFAULT_WIDTH = 2
BRANCHING_DEPTHS = 3  # A single width applies to this many depths, with a chain below.


@dataclass(frozen=True)
class Fixed:
    """Every node at depth d - 1 gets the top widths[d - 1] candidates; the budget keeps the best of those."""

    budget: int
    widths: tuple[int, ...]

    @classmethod
    def make(cls, depth: int, budget: int | None, width: int | Sequence[int] | None) -> "Fixed":
        if not isinstance(width, Sequence):
            width = [width or DEFAULT_WIDTH] * BRANCHING_DEPTHS + [1] * depth
        widths = tuple(width[:depth])
        size = sum(accumulate(widths, mul))
        if budget is None and size > MAX_BUDGET:
            raise DDTreeError(
                f"widths {list(widths)} make {size} nodes; set a budget of at most {MAX_BUDGET}"
            )
        return cls(size if budget is None else min(budget, size), widths)

    @property
    def width(self) -> int:
        return max(self.widths)

    @property
    def max_depth(self) -> int:
        return min(len(self.widths), self.budget)

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        levels = len(self.widths)
        logq = lattice.logq[:, :levels].clone()
        for level, width in enumerate(self.widths):
            logq[:, level, :, width:] = -torch.inf
        pruned = Lattice(lattice.tokens[:, :levels], logq, lattice.next[:, :levels])
        return BestFirst(self.budget, self.width, self.max_depth)(pruned, history, kernels)
