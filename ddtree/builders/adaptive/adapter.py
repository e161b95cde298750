"""The adapter, which turns a drafter's independent positions into a lattice with a state for each parent.

A block drafter can't know which token will stand before a position. The adapter rescores the position's
candidates for each likely parent, from the tokens' vectors and from what the drafter expects around there.

Shapes: B requests, D depths, K candidates a depth, and M parents a depth.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddtree.tree import Lattice

from .vectors import pack_vectors, unpack_vectors

CANDIDATES = 64  # that it reads at each depth
STATES = 16  # The last is shared by all parents that rank below the others.
EDGES = 32
BEHIND = 2  # It reads the drafts of this many depths before a position, and of one after it.
AHEAD = 1
LOWEST_LOGQ = -16.0  # An absent candidate is read as one this unlikely.
TRUST_SCALE = 0.25  # Log-probabilities are large, so their factor must be learned slowly.


class DraftReading(NamedTuple):
    """What the adapter makes of a draft before it knows any parent."""

    vectors: Tensor  # [B, 1 + D, K, rank]: the anchor's K times over, and then the candidates'
    summary: Tensor  # [B, D, width]
    logq: Tensor  # [B, D, K]: the drafter's, but at least LOWEST_LOGQ


class Adapter(nn.Module):
    """Each operation of `adapt` is a launch on a GPU, and a test limits their number."""

    row: Tensor  # [vocabulary]: each token's row in `vectors`. Those that have none share row 0.

    def __init__(self, vocab_size: int, known: Tensor, vectors: Tensor, width: int, inner: int) -> None:
        """`vectors` [1 + n, rank] are for any unknown token, and then for `known` [n], commonest first."""
        super().__init__()
        rank = vectors.shape[1]
        row = torch.zeros(vocab_size, dtype=torch.int64)
        row[known] = 1 + torch.arange(len(known))
        self.register_buffer("row", row, persistent=False)
        self.vectors = nn.Parameter(vectors)
        self.neighbours = nn.Linear((BEHIND + 1 + AHEAD) * rank, width)
        self.spread = nn.Linear(CANDIDATES, width, bias=False)
        self.parent = nn.Linear(rank, width, bias=False)
        # How much the parent counts in each state. Fitting leaves the shared state's at 0.
        self.parent_gain = nn.Parameter(F.pad(torch.ones(STATES - 1, width), (0, 0, 0, 1)))
        self.up = nn.Linear(width, 2 * inner)
        self.down = nn.Linear(inner, width, bias=False)
        # The last two outputs are the added trust in the drafter, and the logit of "none of these".
        self.query = nn.Linear(width, rank + 2)
        self.float()  # vLLM may have changed torch's default type.

    def adapt(self, lattice: Lattice, anchor: Tensor) -> Lattice:
        """State m of a depth follows the m-th candidate of the depth before. `anchor` is [B].

        A lattice that has states of its own, as DSpark's and DFlash2's do, is returned as it is.
        """
        if lattice.tokens.shape[2] > 1:
            return lattice
        tokens = lattice.tokens[:, :, 0, :CANDIDATES]
        logq = lattice.logq[:, :, 0, :CANDIDATES]
        reading = self.read(tokens, logq, anchor)
        parents = reading.vectors[:, :-1, :STATES]
        states = parents.shape[2]
        chances = self.log_chances(reading, logq, parents, self.parent_gain[:states])
        chances, order = chances[..., :-1].topk(min(EDGES, tokens.shape[-1]))
        children = tokens[:, :, None].expand(-1, -1, states, -1).gather(3, order)
        return Lattice(children, chances, order.clamp(max=states - 1))

    def read(self, tokens: Tensor, logq: Tensor, anchor: Tensor) -> DraftReading:
        """Of the candidates [B, D, K] after the anchors [B]."""
        count = tokens.shape[-1]
        tokens = torch.cat([anchor[:, None, None].expand(-1, 1, count), tokens], 1)
        vectors = F.embedding(self.row[tokens], self.vectors)
        # A depth is summed up by its candidates' vectors. With 2 for a base, the unlikely ones count too.
        weights = F.pad(logq, (0, 0, 1, 0), value=-math.log2(count)).exp2()
        expected = (weights[:, :, None] @ vectors.detach())[:, :, 0]  # [B, 1 + D, rank]
        padded = F.pad(expected, (0, 0, BEHIND - 1, AHEAD))
        around = padded.unfold(1, BEHIND + 1 + AHEAD, 1).flatten(2)
        floored = logq.clamp(min=LOWEST_LOGQ)
        if count < CANDIDATES:
            floored = F.pad(floored, (0, CANDIDATES - count), value=LOWEST_LOGQ)
        summary = _add_product(self.neighbours(around), floored, self.spread)
        return DraftReading(vectors, summary, floored[..., :count])

    def log_chances(self, reading: DraftReading, logq: Tensor, parents: Tensor, gain: Tensor) -> Tensor:
        """[B, D, M, K + 1]: of each candidate after each parent, and last of none of them.

        `parents` are vectors [B, D, M, rank], and `gain` [..., M, width] has their rows of `parent_gain`.
        """
        hidden = torch.addcmul(reading.summary[:, :, None], self.parent(parents), gain)
        value, gate = self.up(_normed(hidden)).chunk(2, -1)
        inner = value * F.silu(gate)
        output = self.query(_normed(_add_product(hidden, inner, self.down))).flatten(0, 1)
        query, trust, none = output.split([self.vectors.shape[1], 1, 1], -1)
        candidates = reading.vectors[:, 1:].flatten(0, 1)
        drafted = logq.flatten(0, 1)[:, None]
        floored = reading.logq.flatten(0, 1)[:, None]
        prior = torch.addcmul(drafted, trust, floored, value=TRUST_SCALE)
        logits = torch.baddbmm(prior, query, candidates.mT, alpha=query.shape[-1] ** -0.5)
        return torch.cat([logits, none], -1).log_softmax(-1).unflatten(0, logq.shape[:2])

    def pack(self) -> dict[str, Tensor]:
        """A compact form, with the weights in 16 bits."""
        packed = {name: weight.half() for name, weight in self.state_dict().items() if name != "vectors"}
        known = self.row.argsort()[len(self.row) - int(self.row.count_nonzero()) :]
        return packed | pack_vectors(self.vectors.detach()) | {"known": known.int()}

    @classmethod
    def unpack(cls, packed: dict[str, Tensor], vocab_size: int) -> "Adapter":
        weights = {name: tensor for name, tensor in packed.items() if tensor.dtype == torch.float16}
        weights["vectors"] = unpack_vectors(packed)
        width, inner = weights["down.weight"].shape
        with torch.random.fork_rng(devices=[]):  # Initial weights would draw from the program's numbers.
            adapter = cls(vocab_size, packed["known"].long(), weights["vectors"], width, inner)
        adapter.load_state_dict(weights)
        return adapter.requires_grad_(False)

    def rounded(self) -> "Adapter":
        """As it will be when it has been saved and loaded."""
        return self.unpack(self.pack(), len(self.row))

    def is_sound(self) -> bool:
        is_finite = all(weight.isfinite().all() for weight in self.parameters())
        return is_finite and int(self.row.max()) < len(self.vectors)


def _normed(hidden: Tensor) -> Tensor:
    return F.layer_norm(hidden, hidden.shape[-1:])


def _add_product(base: Tensor, inputs: Tensor, layer: nn.Linear) -> Tensor:
    """base + layer(inputs), in one launch."""
    return torch.addmm(base.flatten(0, -2), inputs.flatten(0, -2), layer.weight.T).view_as(base)
