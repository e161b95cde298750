"""Builders: from a drafter's lattice to a tree of a fixed size, with no host sync."""

from .base import Builder
from .best_first import BestFirst
from .fixed import Fixed
from .spec import TREES, TreeSpec
from .user import raise_if_refused

__all__ = ["TREES", "BestFirst", "Builder", "Fixed", "TreeSpec", "raise_if_refused"]
