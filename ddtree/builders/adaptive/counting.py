"""The arithmetic of making a table: each context's followers, and which contexts are worth a row.

Shapes: E contexts, and P positions in the texts.
"""

import torch
from torch import Tensor

from ddtree.kernels.adaptive.grow_inputs import FOLLOWERS

RAREST_FOLLOWER = 0.04  # Rarer ones would take room in the file, and add next to nothing.
DISCOUNT = 0.8  # A context that one text had will be in far less than one of as many new texts.
SINGLE_TOKEN_BONUS = 2  # Of two rare contexts, the shortest is likelier to come up again.
LEAST_NEWS = 0.05  # A row that repeats the shorter context's still confirms it.
ROW_SIZE = 2  # in the file, counted in followers


def texts_and_repeats(rows: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    """How many texts have each context [E], and how often a position's text has its contexts [P, ORDERS].

    `rows` [P, ORDERS] numbers the contexts at each position, and `text` [P] the texts.
    """
    texts = int(text.max()) + 1
    pairs, pairs_at, repeats = (rows * texts + text[:, None]).unique(return_inverse=True, return_counts=True)
    return torch.bincount(pairs // texts), repeats[pairs_at]


def best_followers(
    rows: Tensor, tokens: Tensor, counts: Tensor, seen: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Each context's likeliest tokens and their shares, both [E, FOLLOWERS].

    The first three arguments broadcast to one list of a context's row, a token that followed, and how
    often. `seen` [E] counts the contexts themselves.
    """
    pairs, pairs_at = (rows * vocab_size + tokens).unique(return_inverse=True)
    mass = torch.zeros(len(pairs))
    mass.index_add_(0, pairs_at.flatten(), counts.float().expand_as(pairs_at).flatten())
    row = pairs // vocab_size
    share = mass / seen[row]
    order = (row.double() - share / 2).argsort(stable=True)  # by row, then likeliest first
    share = share[order]
    token = pairs[order] % vocab_size
    rank = torch.arange(len(order)) - torch.searchsorted(row, row)
    kept = (rank < FOLLOWERS) & (share >= RAREST_FOLLOWER)
    followers = torch.zeros(len(seen), FOLLOWERS).long()
    followers[row[kept], rank[kept]] = token[kept]
    shares = torch.zeros(len(seen), FOLLOWERS)
    shares[row[kept], rank[kept]] = share[kept]
    return followers, shares


def worth_of_rows(rows: Tensor, seen: Tensor, tokens: Tensor, shares: Tensor) -> Tensor:
    """[E]: how often each context will come up, times what it adds to the next shorter one, for its size.

    `rows` is as for `texts_and_repeats`, and `tokens` and `shares` are from `best_followers`.
    """
    itself = torch.arange(len(seen))
    # Two contexts can share a hash, and the minimum settles that the same way every time.
    shorter = itself.scatter_reduce(
        0, rows[:, 1:].flatten(), rows[:, :-1].flatten(), "amin", include_self=False
    )
    is_single = shorter == itself
    shorter_tokens = tokens[shorter]
    shorter_shares = shares[shorter] * ~is_single[:, None]

    # The news is the squared distance between the two rows' chances.
    news = shares.square().sum(1) + shorter_shares.square().sum(1)
    for rank in range(FOLLOWERS):
        is_same = shorter_tokens == tokens[:, rank, None]
        news -= 2 * shares[:, rank] * (shorter_shares * is_same).sum(1)
    return _worth(seen + SINGLE_TOKEN_BONUS * is_single, news, shares)


def worth_of_hashed_rows(seen: Tensor, shares: Tensor) -> Tensor:
    """The same for contexts that are known only by their hashes, so that all of a row counts as news."""
    return _worth(seen, shares.square().sum(1), shares)


def _worth(seen: Tensor, news: Tensor, shares: Tensor) -> Tensor:
    return (seen - DISCOUNT) * (news + LEAST_NEWS) / (ROW_SIZE + (shares > 0).sum(1))
