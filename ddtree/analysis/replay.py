"""The rounds that builders would run on a trace. It needs no model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ddtree.builders import BestFirst, Builder, Fixed, raise_if_refused
from ddtree.kernels.backend import TORCH, Kernels
from ddtree.recordings import Rounds, Trace
from ddtree.tree import MAX_BUDGET, History, Lattice, Tree

ABSENT = MAX_BUDGET + 1  # in place of a node's index; above every budget
EDGES_PER_CALL = 2**19  # bounds a builder's working memory


class FirstNodes:
    """The first nodes of another builder's trees."""

    def __init__(self, whole: Builder, budget: int) -> None:
        self.whole = whole
        self.budget = budget
        self.width = whole.width
        self.max_depth = min(whole.max_depth, budget)

    def __call__(self, lattice: Lattice, history: History, kernels: Kernels) -> Tree:
        tree = self.whole(lattice, history, kernels)
        tensors = {name: value for name, value in vars(tree).items() if isinstance(value, Tensor)}
        first: dict[str, Any] = {name: tensor[:, : self.budget + 1] for name, tensor in tensors.items()}
        return replace(tree, **first, max_depth=self.max_depth)


@torch.inference_mode()
def replay(trace: Trace, builders: Sequence[Builder]) -> list[Rounds]:
    """Each builder's rounds. The trace must be as wide as the widest of them."""
    # A best-first tree is the start of any larger one of its width, so one build serves all their budgets.
    families: dict[int | None, list[BestFirst]] = {}
    for builder in builders:
        if type(builder) is BestFirst and builder.budget:
            families.setdefault(_cap(builder), []).append(builder)
    paths = {cap: _all_paths(trace, max(family, key=lambda b: b.budget)) for cap, family in families.items()}

    def matched(builder: Builder) -> Callable[[int], int]:
        if not builder.budget:
            return lambda anchor: 0
        if type(builder) is BestFirst:
            return (paths[_cap(builder)] <= builder.budget).sum(1).tolist().__getitem__
        if type(builder) is Fixed:
            return (_all_paths(trace, builder) < ABSENT).sum(1).tolist().__getitem__
        # Other builders are costly per anchor, so they run only where a round starts.
        return lambda anchor: int((_paths(trace, builder, torch.tensor([anchor])) < ABSENT).sum())

    return [Rounds.walk(matched(builder), len(trace.output)) for builder in builders]


@torch.inference_mode()
def tree_at(trace: Trace, builder: Builder, anchor: int) -> tuple[Tree, list[int]]:
    """The tree of a round at `anchor`, and the nodes that the text follows, from the root."""
    anchors = torch.tensor([anchor])
    tree = build_at(trace, builder, anchors)
    path = follow(tree, trace.future(anchors, tree.max_depth))[0]
    return tree, [0, *path[path < ABSENT].tolist()]


def _cap(builder: BestFirst) -> int | None:
    """No node of a tree ranks below its budget, so a width that large is no limit."""
    return builder.width if builder.width < builder.budget else None


@cache
def _kernels() -> Kernels:
    from ddtree.kernels.tree.build_cpu import best_prefixes  # slow to import

    return replace(TORCH, best_prefixes=best_prefixes)


def build_at(trace: Trace, builder: Builder, anchors: Tensor) -> Tree:
    """The trees of rounds at anchors [n]."""
    lattice, history = trace.at(anchors, room=max(builder.budget, trace.lattice.tokens.shape[1] + 1))
    tree = builder(lattice.narrow(builder.width), history, _kernels())
    raise_if_refused(builder)
    return tree


def build_everywhere(trace: Trace, builder: Builder) -> Tree:
    """The trees at all anchors, from a builder that reads nothing of the text but the anchor.

    `build_at` gives each anchor a copy of the text, which takes gigabytes for a long one.
    """
    anchors = trace.tokens[trace.prompt_length - 1 : -1]
    zeros = torch.zeros_like(anchors)
    history = History(anchors[:, None], position=zeros, max_position=0, seed=zeros, temperature=zeros.float())
    return builder(trace.lattice.narrow(builder.width), history, _kernels())


def _all_paths(trace: Trace, builder: Builder) -> Tensor:
    """Of a builder that reads nothing of the text but the anchor, so a long prompt need cost nothing."""
    trace = replace(trace, tokens=trace.tokens[trace.prompt_length - 1 :], prompt_length=1)
    per_call = max(EDGES_PER_CALL // (builder.budget * builder.width + len(trace.tokens)), 1)
    return torch.cat([_paths(trace, builder, a) for a in torch.arange(len(trace.output)).split(per_call)])


def _paths(trace: Trace, builder: Builder, anchors: Tensor) -> Tensor:
    tree = build_at(trace, builder, anchors)
    return follow(tree, trace.future(anchors, tree.max_depth))


def follow(tree: Tree, future: Tensor) -> Tensor:
    """[n, depth]: the node that holds each token of future [n, depth], and ABSENT once the text leaves."""
    path = torch.full_like(future, ABSENT)
    node = torch.zeros_like(future[:, :1])
    for depth in range(future.shape[1]):
        has_child, child = ((tree.parent == node) & (tree.tokens == future[:, depth, None])).max(
            1, keepdim=True
        )
        if not has_child.any():
            break
        node = torch.where(has_child, child, ABSENT)
        path[:, depth] = node[:, 0]
    return path
