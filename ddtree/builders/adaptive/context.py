"""Continuations from the request's own text: what followed the earlier places that look like a branch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree.tree import History

WINDOW = 2048  # tokens searched, which bounds a round's cost on long texts
LONGEST_MATCH = 16
PROPOSALS = 4


class Votes(NamedTuple):
    """Per node and distinct token [B, W, S + 1]; the last column stands for tokens not in the text."""

    weight: Tensor  # the matches that the token follows, a longer one counting far more
    best: Tensor  # the longest of them, then the nearest: length x WINDOW + closeness


class Context:
    """The text is held backwards from the anchor, so that padding can't change any result.

    A node's `matches` [S] give, for each token of the text, how many tokens before it equal the node's
    own last tokens.
    """

    def __init__(self, history: History, vocab_size: int) -> None:
        span, device = min(history.max_position + 1, WINDOW), history.tokens.device
        back = torch.arange(span + LONGEST_MATCH, device=device)
        at = history.position[:, None] - back
        # `vocab_size` pads, and equals no token.
        self.text = torch.where(
            (at >= 0) & (back < span), history.tokens.gather(1, at.clamp(min=0)), vocab_size
        )
        self.follower, self.before = self.text[:, :span], self.text[:, None, 1 : span + 1]
        self.closeness = WINDOW - 1 - back[:span]
        self.real = self.text < vocab_size

        # A token's votes gather at its nearest occurrence.
        self.column = self.text.new_full((len(at), vocab_size + 1), span)
        self.column.scatter_reduce_(1, self.follower, back[:span].expand_as(self.follower), "amin")
        self.column[:, vocab_size] = span
        self.columns = self.column.gather(1, self.follower)
        self.counts = torch.zeros(len(at), span + 1, device=device)
        self.counts.scatter_add_(1, self.columns, self.real[:, :span].float())

    def root_matches(self) -> Tensor:
        """[B, 1, S]"""
        earlier = self.text[:, 1:].unfold(1, LONGEST_MATCH, 1)
        equal = (earlier == self.text[:, None, :LONGEST_MATCH]) & self.real[:, None, :LONGEST_MATCH]
        return equal.cumprod(-1).sum(-1)[:, None]

    def extend(self, matches: Tensor, tokens: Tensor) -> Tensor:
        """The children's matches, from their parents' [B, W, S] and their tokens [B, W]."""
        longer = F.pad(matches[..., 1:], (0, 1)).add_(1).clamp_(max=LONGEST_MATCH)
        return longer * (self.before == tokens[..., None])

    def vote(self, matches: Tensor) -> Votes:
        columns, found = self.columns[:, None].expand_as(matches), matches > 0
        empty = matches.new_zeros(*matches.shape[:2], matches.shape[2] + 1)
        weight = empty.scatter_add(2, columns, found.long() << 2 * matches.clamp(max=8))
        return Votes(
            weight, empty.scatter_reduce(2, columns, (matches * WINDOW + self.closeness) * found, "amax")
        )

    def propose(self, votes: Votes) -> tuple[Tensor, Tensor]:
        """The followers of the best matches, and their `best` (0 for none): both [B, W, PROPOSALS]."""
        best, column = votes.best.topk(min(PROPOSALS, votes.best.shape[-1]))
        return self.text.gather(1, column.flatten(1)).view_as(best) * (best > 0), best

    def look_up(self, votes: Votes, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For tokens [B, W, R]: their share of the votes, their `best`, and their count in the text."""
        flat = self.column.gather(1, tokens.flatten(1))
        column = flat.view_as(tokens)
        share = votes.weight.gather(2, column) / votes.weight.sum(-1, keepdim=True).clamp(min=1)
        return share, votes.best.gather(2, column), self.counts.gather(1, flat).view_as(tokens)
