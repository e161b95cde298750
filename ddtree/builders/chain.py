"""The drafter's top path, as DFlash serves it."""

from .best_first import BestFirst


def make_chain(depth: int, budget: int | None, width: int | None) -> BestFirst:
    """A chain is the best-first tree of width 1, whatever width the other trees of a study have."""
    length = depth if budget is None else min(budget, depth)
    return BestFirst(budget=length, width=1, max_depth=length)
