"""Builders: from a drafter's lattice to a tree of a fixed size, with no host sync."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Protocol

import torch

from ..errors import DDTreeError
from ..kernels.backend import Kernels
from ..tree import MAX_BUDGET, History, Lattice, Tree
from .adaptive import Adaptive, Head

TREES = ("chain", "fixed", "ddtree", "adaptive")
DEFAULT_BUDGET = 64


class Builder(Protocol):
    @property
    def budget(self) -> int:
        """Drafted nodes in every tree, padding included and the root not."""

    @property
    def width(self) -> int:
        """Candidates per state that it wants from the drafter."""

    @property
    def max_depth(self) -> int: ...

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree: ...


@dataclass(frozen=True)
class BestFirst:
    """DDTree: the `budget` prefixes with the highest product of probabilities. At width 1, the chain."""

    budget: int
    width: int
    max_depth: int

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        cut = lattice.narrow(self.width)
        nodes = kernels.best_prefixes(cut.tokens, cut.logq, cut.next, history.anchor, self.budget)
        return Tree(*nodes, self.max_depth)


@dataclass(frozen=True)
class Fixed:
    """Every node at depth d - 1 gets the top widths[d - 1] candidates; the budget keeps the best of those."""

    budget: int
    widths: tuple[int, ...]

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
        cut = Lattice(lattice.tokens[:, :levels], logq, lattice.next[:, :levels])
        return BestFirst(self.budget, self.width, self.max_depth)(cut, history, kernels)


def check_tree(name: str, budget: int | None, width: int | Sequence[int] | None) -> None:
    """What can be checked before a drafter is loaded."""
    if name not in TREES:
        raise DDTreeError(f"unknown tree {name!r}; choose from {', '.join(TREES)}")
    if budget is not None and not (type(budget) is int and 0 <= budget <= MAX_BUDGET):
        raise DDTreeError(f"budget must be a whole number from 0 to {MAX_BUDGET}, not {budget!r}")
    if width is None:
        return
    if isinstance(width, Sequence) and not isinstance(width, str) and name != "fixed":
        raise DDTreeError(f"only the fixed tree takes a width per depth; {name} takes one number")
    widths = list(width) if isinstance(width, Sequence) else [width]
    if not widths or not all(type(w) is int and w >= 1 for w in widths):
        raise DDTreeError(f"width must be a whole number of at least 1, not {width!r}")


def make_builder(
    name: str, depth: int, budget: int | None, width: int | Sequence[int] | None, head: Head | None = None
) -> Builder:
    """The builder `name` for lattices of `depth` positions. Only `adaptive` uses a head."""
    check_tree(name, budget, width)
    if name == "fixed":
        # One number is that width at the first three depths, and a chain below.
        widths = tuple(width if isinstance(width, Sequence) else [width or 2] * 3 + [1] * depth)[:depth]
        size = sum(accumulate(widths, mul))
        if budget is None and size > MAX_BUDGET:
            raise DDTreeError(
                f"widths {list(widths)} make {size} nodes; set a budget of at most {MAX_BUDGET}"
            )
        return Fixed(size if budget is None else min(budget, size), widths)
    assert not isinstance(width, Sequence)
    if budget is None:
        budget = depth if name == "chain" else DEFAULT_BUDGET
    if name == "adaptive":
        return Adaptive.make(depth, budget, width, head or Head.unfitted())
    width = 1 if name == "chain" else min(width or budget, budget)
    if width == 1:
        budget = min(budget, depth)
    return BestFirst(budget, width, min(budget, depth))
