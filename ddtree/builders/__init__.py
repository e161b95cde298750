"""Builders: from a drafter's lattice to a tree of a fixed size, with no host sync."""

from .trees import DEFAULT_BUDGET, TREES, BestFirst, Builder, Fixed, check_tree, make_builder

__all__ = ["DEFAULT_BUDGET", "TREES", "BestFirst", "Builder", "Fixed", "check_tree", "make_builder"]
