"""Acceptance: draw the target's token at the root, and follow the tree for as long as it holds the draw."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..target import Target, Verified
from ..tree import Tree
from .sampler import Sampler

ROWS_AT_ONCE = 48


class Accepted(NamedTuple):
    """P is at most the tree's depth plus one. Entries past `length` are valid, and mean nothing."""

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
    """The same result, drawing only at visited nodes. It branches on values, which is free on a CPU."""
    nodes, requests = verified.step.nodes, verified.step.nodes.requests
    children = [
        {edge: node for node, edge in enumerate(zip(parents, tokens, strict=True))}
        for parents, tokens in zip(tree.parent.tolist(), tree.tokens.tolist(), strict=True)
    ]
    # Each visit would read the whole head, so a small tree gets all its logits in one product.
    all_logits = target.head(verified.hidden) if tree.tokens.numel() <= ROWS_AT_ONCE else None
    at: list[int | None] = [0] * len(children)  # None once a request has left its tree
    count, visits = [0] * len(children), list[tuple[Tensor, ...]]()
    while any(node is not None for node in at):
        node = torch.tensor([[node or 0] for node in at])
        logits = (
            target.head(verified.hidden[requests, node]) if all_logits is None else all_logits[requests, node]
        )
        logits, positions = logits.float(), nodes.context[:, None] + len(visits)
        drawn = sampler.draw(logits, positions, tree.tokens, nodes.visible[requests, node])
        visits.append((node, drawn, _logprobs(logits, drawn)))
        for b, (token,) in enumerate(drawn.tolist()):
            count[b] += at[b] is not None
            at[b] = children[b].get((at[b], token))
    path, tokens, logprobs = (torch.cat(column, 1) for column in zip(*visits, strict=True))
    return Accepted(path, torch.tensor(count), tokens, logprobs)


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]
