"""A user's builder, whose trees are checked before a kernel indexes memory with them.

Types and shapes are known on the host, so a fault in those is raised at once. Values are on the device, and a
round must not wait for it. So a tree with a wrong value is cut down to its root, and the fault is copied to
the host in passing, where `raise_if_refused` finds it. A CUDA graph replays all of that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import DDTreeError, whole_number
from ..kernels.backend import Kernels
from ..tree import MAX_BUDGET, History, Lattice, Tree
from .base import Builder

TOKEN_LIMIT = 2**31  # bounds token ids where the vocabulary is not known
DTYPES = {"tokens": torch.int64, "parent": torch.int64, "depth": torch.int64, "score": torch.float32}

# These are in the order in which `_faults` tests for them.
FAULTS = (
    "node 0 must be the anchor, with parent -1 and depth 0",
    "each parent must be an earlier node that is not padding, or -1 for padding",
    "each node's depth must be its parent's plus one",
    "a node is deeper than its max_depth",
    "a token is outside the vocabulary",
    "two children of one node hold the same token",
)


class UserBuilder:
    """Stands in for `builder`, and returns only sound trees of exactly `budget` drafted nodes."""

    def __init__(self, name: str, builder: Builder, budget: int | None, vocab_size: int | None) -> None:
        """`budget` is the most that the builder may spend; None leaves that to the builder."""
        for attribute in ("budget", "width", "max_depth", "__call__"):
            if not hasattr(builder, attribute):
                raise DDTreeError(f"tree {name} is not a builder: it has no `{attribute}`")
        self.name = name
        self.builder = builder
        self.budget = whole_number(f"the budget of tree {name}", builder.budget, 0, MAX_BUDGET)
        if budget is not None and self.budget > budget:
            raise DDTreeError(f"tree {name} overspends: it takes {self.budget} nodes of a budget of {budget}")
        # No node can have more children than the budget, so that width stands for no limit.
        width = self.budget if builder.width is None else builder.width
        self.width = whole_number(f"the width of tree {name}", width) if self.budget else 1
        self.max_depth = min(whole_number(f"the max_depth of tree {name}", builder.max_depth, 0), self.budget)
        self._token_limit = vocab_size or TOKEN_LIMIT
        self._seen: dict[torch.device, Tensor] = {}  # [faults] bool, on each device that it has run on
        self._seen_on_host = _no_faults(torch.device("cpu"))

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        tree = self.builder(lattice, history, kernels)
        self._check_form(tree, history)
        tree = self._padded(tree)
        anchor = history.anchor
        faults = self._faults(tree, anchor)
        self._note(faults.any(0))

        is_root = torch.arange(self.budget + 1, device=anchor.device) == 0
        kept = (tree.parent >= 0) & ~is_root & ~faults.any(1, keepdim=True)
        return Tree(
            tokens=torch.where(is_root, anchor[:, None], tree.tokens * kept),
            parent=torch.where(kept, tree.parent, -1),
            depth=tree.depth * kept,
            score=torch.where(kept | is_root, tree.score, -torch.inf),
            max_depth=self.max_depth,
        )

    def raise_if_refused(self) -> None:
        seen = self._seen_on_host.numpy()
        if seen.any():
            fault = FAULTS[int(seen.argmax())]
            for flags in (*self._seen.values(), self._seen_on_host):
                flags.zero_()
            raise DDTreeError(f"tree {self.name} returned something that is not a tree: {fault}")

    def _check_form(self, tree: object, history: History) -> None:
        refusal = f"tree {self.name} returned something that is not a tree"
        if not isinstance(tree, Tree):
            raise DDTreeError(f"{refusal}: {type(tree).__name__}, in place of ddtree.Tree")
        requests = len(history.position)
        device = history.position.device
        for field, dtype in DTYPES.items():
            column = getattr(tree, field)
            if not isinstance(column, Tensor) or column.dtype != dtype or column.device != device:
                raise DDTreeError(f"{refusal}: `{field}` must be a {dtype} tensor on {device}")
            if column.ndim != 2 or column.shape != (requests, max(tree.tokens.shape[-1], 1)):
                raise DDTreeError(
                    f"{refusal}: `{field}` has shape {list(column.shape)}, and all four tensors must have "
                    f"the same shape, [{requests}, nodes with the root]"
                )
        drafted = tree.tokens.shape[1] - 1
        if drafted > self.budget:
            raise DDTreeError(
                f"tree {self.name} overspends: it returned {drafted} nodes beside the root, "
                f"with a budget of {self.budget}"
            )

    def _padded(self, tree: Tree) -> Tree:
        missing = (0, self.budget + 1 - tree.tokens.shape[1])
        return Tree(
            tokens=F.pad(tree.tokens, missing),
            parent=F.pad(tree.parent, missing, value=-1),
            depth=F.pad(tree.depth, missing),
            score=F.pad(tree.score, missing, value=-torch.inf),
            max_depth=self.max_depth,
        )

    def _faults(self, tree: Tree, anchor: Tensor) -> Tensor:
        """[B, faults] bool: which of FAULTS each request's tree has."""
        node = torch.arange(self.budget + 1, device=anchor.device)
        drafted = (tree.parent != -1) & (node > 0)
        parent = tree.parent.clamp(0, self.budget)
        parent_is_real = (parent == 0) | drafted.gather(1, parent)
        # Equal edges are neighbours once sorted. Padding gets keys that nothing else has.
        edges = torch.where(drafted, parent * self._token_limit + tree.tokens, -1 - node).sort().values

        wrong_root = (tree.tokens[:, 0] != anchor) | (tree.parent[:, 0] != -1) | (tree.depth[:, 0] != 0)
        wrong_nodes = (
            (tree.parent < 0) | (tree.parent >= node) | ~parent_is_real,
            tree.depth != tree.depth.gather(1, parent) + 1,
            tree.depth > self.max_depth,
            (tree.tokens < 0) | (tree.tokens >= self._token_limit),
        )
        repeated_edge = (edges[:, 1:] == edges[:, :-1]).any(1)
        return torch.stack(
            [wrong_root, *((wrong & drafted).any(1) for wrong in wrong_nodes), repeated_edge], 1
        )

    def _note(self, faults: Tensor) -> None:
        """Add faults [faults] bool to those that the host will see."""
        device = faults.device
        if device not in self._seen:  # A first call is never a capture, so it may allocate.
            self._seen[device] = _no_faults(device)
            if device.type == "cuda":
                self._seen_on_host = _no_faults(torch.device("cpu"), pinned=True)
        seen = self._seen[device]
        seen.logical_or_(faults)
        if device.type != "meta":
            self._seen_on_host.copy_(seen, non_blocking=True)


@torch.inference_mode(False)  # The flags are written both inside and outside inference mode.
def _no_faults(device: torch.device, pinned: bool = False) -> Tensor:
    return torch.zeros(len(FAULTS), dtype=torch.bool, device=device, pin_memory=pinned)


def raise_if_refused(builder: Builder | None) -> None:
    """Raise if a user's builder has made a tree with a wrong value. It never waits for the device.

    Whoever calls a builder calls this afterwards. On a GPU it sees the rounds that have finished by then.
    """
    if isinstance(builder, UserBuilder):
        builder.raise_if_refused()
