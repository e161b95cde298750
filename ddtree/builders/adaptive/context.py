"""Continuations from the request's own text: what followed the earlier passages that look like a branch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree.kernels.adaptive.grow_inputs import COPIED, LONGEST_MATCH, LONGEST_VOTE, ORDERS, WINDOW
from ddtree.kernels.adaptive.passages_ref import searched_text
from ddtree.tree import History


class Votes(NamedTuple):
    """Per node and distinct token [B, W, S + 1]; the last column stands for tokens not in the text."""

    weight: Tensor  # the matches that the token follows, a longer one counting far more
    strength: Tensor  # the longest of them, then the nearest: length x WINDOW + closeness


class Context:
    """Searches a `SearchedText`.

    A node's `matches` [S] give, for each token of the text, how many tokens before it equal the node's
    own last tokens.
    """

    def __init__(self, history: History, vocab_size: int) -> None:
        self.searched = searched_text(history.tokens, history.position, history.max_position, vocab_size)
        followers = self.searched.tokens
        batch, span = followers.shape
        distances = torch.arange(span, device=followers.device)
        self.text = F.pad(followers, (0, ORDERS), value=vocab_size)
        self.before = self.text[:, None, 1 : span + 1]
        self.closeness = WINDOW - 1 - distances

        # A token's votes gather in the column of its nearest occurrence.
        self.column_of_token = followers.new_full((batch, vocab_size + 1), span)
        self.column_of_token.scatter_reduce_(1, followers, distances.expand_as(followers), "amin")
        self.column_of_token[:, vocab_size].fill_(span)
        self.column_at = self.column_of_token.gather(1, followers)
        self.uses = torch.zeros(batch, span + 1, device=followers.device)
        self.uses.scatter_add_(1, self.column_at, (followers < vocab_size).float())

    def extend(self, matches: Tensor, tokens: Tensor) -> Tensor:
        """The children's matches, from their parents' [B, W, S] and their tokens [B, W]."""
        longer = F.pad(matches[..., 1:], (0, 1)).add_(1).clamp_(max=LONGEST_MATCH)
        return longer * (self.before == tokens[..., None])

    def vote(self, matches: Tensor) -> Votes:
        columns = self.column_at[:, None].expand_as(matches)
        is_match = matches > 0
        weight = is_match.long() << 2 * matches.clamp(max=LONGEST_VOTE)
        strength = (matches * WINDOW + self.closeness) * is_match
        empty = matches.new_zeros(*matches.shape[:2], matches.shape[2] + 1)
        return Votes(
            empty.scatter_add(2, columns, weight), empty.scatter_reduce(2, columns, strength, "amax")
        )

    def propose(self, votes: Votes) -> tuple[Tensor, Tensor]:
        """The followers of the strongest matches, and their strength (0 for none): both [B, W, COPIED]."""
        strength, column = votes.strength.topk(min(COPIED, votes.strength.shape[-1]))
        followers = self.text.gather(1, column.flatten(1)).view_as(strength)
        return followers * (strength > 0), strength

    def look_up(self, votes: Votes, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For tokens [B, W, R]: their share of the votes, their strength, and their uses in the text."""
        flat_columns = self.column_of_token.gather(1, tokens.flatten(1))
        columns = flat_columns.view_as(tokens)
        share = votes.weight.gather(2, columns) / votes.weight.sum(-1, keepdim=True).clamp(min=1)
        uses = self.uses.gather(1, flat_columns).view_as(tokens)
        return share, votes.strength.gather(2, columns), uses
