"""What every builder is."""

from typing import Protocol

from ..kernels.backend import Kernels
from ..tree import History, Lattice, Tree


class Builder(Protocol):
    """Makes each request's tree from its arguments alone, so that replay and CUDA graphs are exact."""

    @property
    def budget(self) -> int:
        """Drafted nodes in every tree, padding included and the root not."""

    @property
    def width(self) -> int:
        """Candidates per state that it wants from the drafter."""

    @property
    def max_depth(self) -> int:
        """A bound on the depth of its trees."""

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree: ...
