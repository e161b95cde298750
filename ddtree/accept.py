"""Acceptance: draw the target's token at the root, and follow the tree for as long as it holds the draw."""

from typing import NamedTuple

import torch
from torch import Tensor

from .sampling import Sampler
from .target import Target, Verified
from .tree import Tree


class Accepted(NamedTuple):
    """P is the tree's depth plus one. Entries past `length` are valid, and mean nothing."""

    path: Tensor  # [B, P] nodes, from the root
    length: Tensor  # [B]
    tokens: Tensor  # [B, P]: the draw at each of them
    logprobs: Tensor  # [B, P]: its raw log-probability


def accept(target: Target, verified: Verified, tree: Tree, sampler: Sampler) -> Accepted:
    """Draw at every node at once, with no host sync."""
    nodes = verified.step.nodes
    logits = target.head(verified.hidden).float()
    drawn = sampler.draw(logits, nodes.context[:, None] + tree.depth, tree.tokens, nodes.visible)
    path, count = target.kernels.accept_walk(tree.tokens, tree.parent, drawn, tree.max_depth)
    tokens = drawn.gather(1, path)
    return Accepted(path, count, tokens, _logprobs(logits[nodes.requests, path], tokens))


def accept_lazily(target: Target, verified: Verified, tree: Tree, sampler: Sampler) -> Accepted:
    """The same result, running the head and the sampler only at visited nodes.

    It branches on values, which is free on a CPU, where the head is a large part of a pass.
    """
    nodes = verified.step.nodes
    path = tree.parent.new_zeros(len(tree.parent), tree.max_depth + 1)
    tokens, logprobs, count = torch.zeros_like(path), torch.zeros(path.shape), torch.zeros_like(path[:, 0])
    node, walking = torch.zeros_like(path[:, :1]), torch.ones_like(count, dtype=torch.bool)
    for depth in range(tree.max_depth + 1):
        logits = target.head(verified.hidden[nodes.requests, node]).float()
        positions = nodes.context[:, None] + depth
        drawn = sampler.draw(logits, positions, tree.tokens, nodes.visible[nodes.requests, node])
        path[:, depth], tokens[:, depth] = node[:, 0] * walking, drawn[:, 0]
        logprobs[:, depth] = _logprobs(logits, drawn)[:, 0]
        count += walking
        found, node = ((tree.parent == node) & (tree.tokens == drawn)).max(1, keepdim=True)
        walking &= found[:, 0]
        if not walking.any():
            break
    return Accepted(path, count, tokens, logprobs)


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]
