"""Accepting: draw the target's token at the root, and follow the tree for as long as it holds the draw."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.sampling.draw_ref import draw_at
from ..sampling import ALL_LOGPROBS
from ..target import Target, Verified
from ..target.sampler import Sampler
from ..tree import Tree

ROWS_AT_ONCE = 48


class Accepted(NamedTuple):
    """P is at most the tree's depth plus one. Entries past `length` are valid, and mean nothing.

    Log-probabilities are the target's own, before any sampling setting.
    """

    path: Tensor  # [B, P] nodes, from the root
    length: Tensor  # [B]
    tokens: Tensor  # [B, P]: the draw at each of them
    logprobs: Tensor  # [B, P]
    top: tuple[Tensor, Tensor] | None  # if asked for: the best log-probabilities [B, P, k], and their tokens


def accept(target: Target, verified: Verified, tree: Tree, sampler: Sampler) -> Accepted:
    """Draw at every node at once, with no host sync."""
    kernels, nodes = target.kernels, verified.step.nodes
    logits = target.lm_head(verified.hidden)  # [B, N, vocabulary]
    drawn, logprobs = kernels.draw_tokens(logits, sampler.settings, tree.tokens, nodes)
    path, length = kernels.accept_walk(tree.tokens, tree.parent, drawn, tree.max_depth)
    wanted = sampler.stages.top_logprobs
    top = _top_logprobs(logits[nodes.requests, path], wanted) if wanted else None
    return Accepted(path, length, drawn.gather(1, path), logprobs.gather(1, path), top)


def accept_lazily(target: Target, verified: Verified, tree: Tree, sampler: Sampler) -> Accepted:
    """The same result, drawing only at visited nodes. It branches on values, which is free on a CPU."""
    nodes = verified.step.nodes
    children = [  # For each request, the node under each (parent, token).
        {edge: node for node, edge in enumerate(zip(parents, tokens, strict=True))}
        for parents, tokens in zip(tree.parent.tolist(), tree.tokens.tolist(), strict=True)
    ]
    # Each visit would read all of the projection, so a small tree gets its logits in one product.
    all_logits = target.lm_head(verified.hidden) if tree.tokens.numel() <= ROWS_AT_ONCE else None

    current: list[int | None] = [0] * len(children)  # None once a request has left its tree
    lengths = [0] * len(children)
    visits: list[tuple[Tensor, ...]] = []  # each step's nodes, logits, draws and logprobs [B, 1, ...]
    while any(node is not None for node in current):
        visited = torch.tensor([[node or 0] for node in current])
        if all_logits is None:
            logits = target.lm_head(verified.hidden[nodes.requests, visited])
        else:
            logits = all_logits[nodes.requests, visited]
        positions = nodes.context[:, None] + len(visits)
        paths = nodes.mask[nodes.requests, visited]
        drawn, logprob = draw_at(logits, sampler.settings, tree.tokens, positions, paths)
        visits.append((visited, logits, drawn, logprob))
        for request, (token,) in enumerate(drawn.tolist()):
            lengths[request] += current[request] is not None
            current[request] = children[request].get((current[request], token))

    path, path_logits, tokens, logprobs = zip(*visits, strict=True)
    wanted = sampler.stages.top_logprobs
    top = _top_logprobs(torch.cat(path_logits, 1), wanted) if wanted else None
    length = torch.tensor(lengths)
    return Accepted(torch.cat(path, 1), length, torch.cat(tokens, 1), torch.cat(logprobs, 1), top)


def _top_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    vocab_size = logits.shape[-1]
    count = vocab_size if count == ALL_LOGPROBS else min(count, vocab_size)
    return logits.log_softmax(-1, dtype=torch.float32).topk(count)
