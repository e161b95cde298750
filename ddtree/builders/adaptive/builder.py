"""The adaptive builder: its sizes, and which form of the search runs where."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from ddtree.kernels.adaptive.grow_inputs import Limits
from ddtree.kernels.backend import Kernels
from ddtree.tree import History, Lattice, Tree

from .adapter import CANDIDATES
from .beam import beam_search
from .head import AdaptiveHead
from .noise import COMPILED_NOISES

LATTICE_WIDTH = 64  # The noise can lift a token from far down.
PAST_THE_BLOCK = 9  # levels that only the context and the table can fill

Search = Callable[..., Tree]  # of a lattice, a history and `limits`


@dataclass(frozen=True)
class Adaptive:
    budget: int
    children: int  # the most that a node may have
    max_depth: int
    head: AdaptiveHead
    _searches: dict[tuple[torch.device, str], Search] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def make(cls, depth: int, budget: int, width: int | None, head: AdaptiveHead) -> "Adaptive":
        return cls(budget, width or LATTICE_WIDTH, min(budget, depth + PAST_THE_BLOCK), head)

    @property
    def width(self) -> int:
        """An adapter chooses a node's few children from all the candidates."""
        return max(self.children, CANDIDATES) if self.head.adapter else self.children

    @property
    def limits(self) -> Limits:
        beam = min(self.budget, max(16, self.budget // 2))
        return Limits(self.budget, self.children, beam, self.max_depth)

    def __call__(
        self, lattice: Lattice, history: History, kernels: Kernels, nodes: int | None = None
    ) -> Tree:
        """The trees, or only their first `nodes` drafted nodes.

        On a GPU the first call checks the kernels, so it can't be made while a graph is captured.
        """
        form = lattice.logq.device, kernels.name
        if form not in self._searches:
            self._searches[form] = self._choose_search(*form)
        lattice = lattice.narrow(self.width)
        if self.head.adapter:
            lattice = self.head.adapter.adapt(lattice, history.anchor)
        limits = self.limits if nodes is None else self.limits.cut(nodes)
        return self._searches[form](lattice, history, limits=limits)

    def _choose_search(self, device: torch.device, kernels: str) -> Search:
        if kernels == "triton":
            from .on_gpu import grow, kernels_work  # needs Triton

            if device.type != "cuda" or kernels_work(self.head, device):
                return partial(grow, head=self.head)
        elif device.type == "cpu" and self.head.sources.noise in COMPILED_NOISES:
            from .search import HeadArrays, search  # slow to import

            return partial(search, head=HeadArrays.of(self.head))
        return partial(beam_search, head=self.head)
