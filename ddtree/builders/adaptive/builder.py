"""The adaptive builder: its sizes, and which form of the search runs where."""

from dataclasses import dataclass, field, replace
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
PAST_THE_BLOCK = 7  # scored levels that only the context and the table can fill

Search = partial[Tree]  # of a lattice, a history and `limits`


@dataclass(frozen=True)
class Adaptive:
    budget: int
    children: int  # the most that a node may have
    levels: int  # that the scorer fills
    head: AdaptiveHead
    may_sync: bool = True  # The numba search reads values on the host, so no graph can hold it.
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
    def max_depth(self) -> int:
        """A copy may take the whole budget."""
        return self.budget

    @property
    def limits(self) -> Limits:
        beam = min(self.budget, max(16, self.budget // 2))
        return Limits(self.budget, self.children, beam, self.levels)

    def __call__(
        self, lattice: Lattice, history: History, kernels: Kernels, nodes: int | None = None
    ) -> Tree:
        """The trees, or only their first `nodes` drafted nodes.

        On a GPU the first call checks the kernels, so it can't be made while a graph is captured.
        """
        lattice = lattice.narrow(self.width)
        if self.head.adapter:
            lattice = self.head.adapter.adapt(lattice, history.anchor)
        limits = self.limits if nodes is None else self.limits.cut(nodes)
        return self.search(lattice.logq.device, kernels)(lattice, history, limits=limits)

    def search(self, device: torch.device, kernels: Kernels) -> Search:
        """The fastest form that works there."""
        form = device, kernels.name
        if form not in self._searches:
            self._searches[form] = self._choose_search(*form)
        return self._searches[form]

    def _choose_search(self, device: torch.device, kernels: str) -> Search:
        head = replace(self.head, adapter=None).to(device)  # One that nobody gave is still on the host.
        if kernels == "triton":
            from .on_gpu import grow, kernels_work  # needs Triton

            if device.type != "cuda" or kernels_work(head, device):
                return partial(grow, head=head)
        elif device.type == "cpu" and self.may_sync and head.sources.noise in COMPILED_NOISES:
            from .search import HeadArrays, search  # slow to import

            return partial(search, head=HeadArrays.of(head))
        return partial(beam_search, head=head)
