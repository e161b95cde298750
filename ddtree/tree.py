"""The plain data that passes between drafters, builders and targets. B is the batch size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .kernels.adaptive.grow_inputs import STOP_TOKENS

DEFAULT_BUDGET = 63  # With the root, a request has 64 rows, which fill a tile of a matrix product.
MAX_BUDGET = 1024


@dataclass(frozen=True)
class Lattice:
    """A drafter's candidates: per depth, M states with K edges each, best edge first.

    The root is state 0 of the first depth. The tokens of one state differ. An absent edge has logq -inf,
    and still a valid token and state.
    """

    tokens: Tensor  # [B, depth, M, K] int64, target ids
    logq: Tensor  # [B, depth, M, K] float32, at most 0, never NaN
    next: Tensor  # [B, depth, M, K] int64, the state at the next depth
    entropy: Tensor | None = None  # [B, depth, M] float32, in nats, of each state's whole distribution

    @classmethod
    def from_logits(cls, logits: Tensor, width: int) -> "Lattice":
        """The top `width` tokens of independent positions [B, depth, vocabulary]."""
        logq, tokens = logits.float().log_softmax(-1).topk(min(width, logits.shape[-1]))
        logq = logq.nan_to_num(nan=-torch.inf, neginf=-torch.inf)  # An overflowed drafter offers nothing.
        return cls(tokens[:, :, None], logq[:, :, None], torch.zeros_like(tokens)[:, :, None])

    def first_choices(self) -> Tensor:
        """The drafter's own chain [B, depth]: the best edge of each state that the one before leads to."""
        if self.tokens.shape[2] == 1:
            return self.tokens[:, :, 0, 0]
        state = torch.zeros_like(self.next[:, 0, :1, 0])  # [B, 1]
        chain = []
        for tokens, following in zip(self.tokens[..., 0].unbind(1), self.next[..., 0].unbind(1), strict=True):
            chain.append(tokens.gather(1, state))
            state = following.gather(1, state)
        return torch.cat(chain, 1)

    def narrow(self, width: int) -> "Lattice":
        return Lattice(self.tokens[..., :width], self.logq[..., :width], self.next[..., :width], self.entropy)


@dataclass(frozen=True)
class Tree:
    """N nodes, parents before children, so that every prefix is a tree. Node 0 is the anchor.

    Padding has parent -1, depth 0 and score -inf.
    """

    tokens: Tensor  # [B, N] int64
    parent: Tensor  # [B, N] int64, -1 for the root
    depth: Tensor  # [B, N] int64
    score: Tensor  # [B, N] float32: the builder's log-probability of the path to each node
    max_depth: int  # a bound on `depth`, known on the host

    @classmethod
    def chain(cls, tokens: Tensor) -> "Tree":
        """The tree in which each of tokens [B, N] is the only child of the one before."""
        depth = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        score = torch.zeros_like(depth, dtype=torch.float32)
        return cls(tokens, parent=depth - 1, depth=depth, score=score, max_depth=tokens.shape[1] - 1)

    def to_networkx(self, request: int = 0) -> Any:
        """One request's tree as a DiGraph of node indices, with `token`, `depth` and `score` on each node."""
        import networkx  # slow to import

        graph = networkx.DiGraph()
        columns = (column[request].tolist() for column in (self.tokens, self.parent, self.depth, self.score))
        for node, (token, parent, depth, score) in enumerate(zip(*columns, strict=True)):
            if node == 0 or parent >= 0:
                graph.add_node(node, token=token, depth=depth, score=score)
            if parent >= 0:
                graph.add_edge(parent, node)
        return graph


@dataclass(frozen=True)
class History:
    """Each request's text so far, and how its next tokens will be drawn."""

    tokens: Tensor  # [B, capacity] int64: prompt and output; what lies past the anchor means nothing
    position: Tensor  # [B] int64: where the anchor is, and so how many tokens the target has consumed
    max_position: int  # a bound on `position`, known on the host
    seed: Tensor  # [B] int64
    temperature: Tensor  # [B] float32, 0 for greedy
    stop_tokens: Tensor | None = None  # [B, STOP_TOKENS] int64: a `stop_row` of those that end each request

    @property
    def anchor(self) -> Tensor:
        """[B]"""
        return self.tokens.gather(1, self.position[:, None])[:, 0]

    @property
    def stops(self) -> Tensor:
        """`stop_tokens`, with rows of padding if none are known."""
        if self.stop_tokens is None:
            return self.position.new_full((len(self.position), STOP_TOKENS), -1)
        return self.stop_tokens


def stop_row(tokens: Iterable[int]) -> list[int]:
    """STOP_TOKENS of them, with -1 for padding. To leave one out may waste nodes, and changes no output."""
    return (sorted(set(tokens)) + [-1] * STOP_TOKENS)[:STOP_TOKENS]
