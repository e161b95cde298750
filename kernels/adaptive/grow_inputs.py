"""What the adaptive tree's kernels read, and the sizes that every form of that builder shares.

`builders/adaptive` explains the terms, and its beam search is the reference. Nothing here needs Triton.
"""

from typing import NamedTuple

from torch import Tensor

DRAFTED = 24  # proposals per node from the drafter
ORDERS = 3  # the table knows contexts of 1, 2 and 3 tokens
FOLLOWERS = 8  # proposals per node from each order of the table
COPIED = 4  # proposals per node from the request's own text
STOP_TOKENS = 8  # that are known of each request
WINDOW = 2048  # tokens of that text that are searched
LONGEST_MATCH = 32
LONGEST_VOTE = 8  # a match's vote grows fourfold with each token, up to this length

# A copy that an edit broke: LONGEST_MATCH tokens that differ from the last ones, and agree further back.
BROKEN = 24  # of them, at least this many agree behind the first difference
EDIT = 16  # it may go on this many tokens earlier or later than it would have
RESUMED = 6  # a match there counts as this much longer

# In a longer text, passages from further back take the place of the window's oldest tokens.
PASSAGES = 8
PASSAGE = 80  # tokens
FOLLOWING = PASSAGE - LONGEST_MATCH  # of them, those after the passage's match
RECENT = WINDOW - PASSAGES * PASSAGE
STRETCH = 256  # the text before the recent tokens is cut into stretches, each with one best match
POSITION_BITS = 25  # a match is its length and the position of its end, in one int32

KEY_MASK = 2**31 - 1
KEY_FACTOR = 1_000_003
TOKEN_FACTOR = 2_654_435_761

HIDDEN = 48  # units in each layer of the scorer
TOKEN_FEATURES = 2 * (3 + ORDERS) + 4
NODE_FEATURES = ORDERS + 13
SURE_DEPTHS = 8  # A draft's sureness is the mean chance of its first choices at this many depths.
FLOOR = 1e-4  # keeps the logarithm of a chance finite


class Edges(NamedTuple):
    """A lattice, each field [B, depth, M, K]."""

    tokens: Tensor
    logq: Tensor
    next: Tensor


class SearchedText(NamedTuple):
    """Each field is [B, S] with S <= WINDOW. It runs back from the anchor, so padding changes nothing."""

    tokens: Tensor  # int64; `vocab_size` pads, and equals no token
    positions: Tensor  # of each in its request
    matches: Tensor  # for each, how many tokens before it equal the request's last ones


class Requests(NamedTuple):
    """The fields of a `History`."""

    tokens: Tensor  # [B, capacity]
    position: Tensor  # [B], of the anchor
    seed: Tensor  # [B] int64
    temperature: Tensor  # [B] float32
    stop_tokens: Tensor  # [B, STOP_TOKENS]


class TableRows(NamedTuple):
    """The fields of an `NGramTable`."""

    keys: Tensor  # [E] int64, sorted, the last above every hash
    seen: Tensor  # [E] float32
    tokens: Tensor  # [E, FOLLOWERS] int32
    probs: Tensor  # [E, FOLLOWERS] float32


class ScorerWeights(NamedTuple):
    """The parameters of a `Scorer`, in its order and in float32. Matrices are [outputs, inputs]."""

    token: Tensor
    token_bias: Tensor
    node: Tensor
    hidden: Tensor
    hidden_bias: Tensor
    out: Tensor
    out_bias: Tensor
    direct: Tensor
    direct_bias: Tensor


class Limits(NamedTuple):
    budget: int
    width: int  # the most children of a node
    beam: int  # the most nodes on one level
    levels: int  # that the scorer fills; below them, the rest of the budget can only go on with a copy

    def cut(self, nodes: int) -> "Limits":
        """Limits that give just the first `nodes` nodes of this tree, with less work."""
        return Limits(min(self.budget, nodes), self.width, min(self.beam, nodes), min(self.levels, nodes))
