"""What an adapter learns from: drafts along texts, with what the target made of each candidate."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree.builders.adaptive.adapter import CANDIDATES
from ddtree.recordings import Trace
from ddtree.tree import Lattice

from ..answers import Answer

DEPTHS = 6  # All depths share the adapter's weights, so it can learn from those that most rounds reach.


class Drafts(NamedTuple):
    """n drafts of D depths, with K candidates each."""

    anchor: Tensor  # [n] int32
    tokens: Tensor  # [n, D, K] int32
    logq: Tensor  # [n, D, K] float16
    future: Tensor  # [n, D] int32: the text after the anchor, and -1 past its end
    teacher: Tensor  # [n, D, K] float16: the target's probability of each candidate, after that text

    @classmethod
    def joined(cls, parts: Iterable["Drafts"]) -> "Drafts":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def select(self, rows: Tensor) -> "Drafts":
        return Drafts(*(column[rows] for column in self))


def drafts_of_trace(trace: Trace) -> Drafts:
    """A trace keeps no probabilities of the target's, so each token counts as its certain choice."""
    positions = trace.anchors + trace.prompt_length - 1
    drafts = _untaught(trace.lattice, trace.tokens, positions)
    return drafts._replace(teacher=(drafts.tokens == drafts.future[..., None]).half())


def drafts_of_answer(answer: Answer, positions: Tensor, lattice: Lattice) -> Drafts:
    """`lattice` was drafted with the anchor at each of `positions` [n] in the answer's text."""
    drafts = _untaught(lattice, answer.tokens, positions)
    predicted = positions[:, None] - answer.first_anchor + torch.arange(drafts.future.shape[1])  # [n, D]
    predicted = predicted.clamp(max=len(answer.top_tokens) - 1)
    is_same = drafts.tokens[..., None] == answer.top_tokens[predicted][:, :, None]
    chances = answer.top_logp[predicted].float().exp()[:, :, None]
    return drafts._replace(teacher=(is_same * chances).sum(-1).half())


def _untaught(lattice: Lattice, text: Tensor, positions: Tensor) -> Drafts:
    tokens = lattice.tokens[:, :DEPTHS, 0, :CANDIDATES].int()
    logq = lattice.logq[:, :DEPTHS, 0, :CANDIDATES].half()
    padded = F.pad(text.int(), (0, DEPTHS), value=-1)
    future = padded[positions[:, None] + 1 + torch.arange(tokens.shape[1])]
    return Drafts(padded[positions], tokens, logq, future, teacher=torch.zeros_like(logq))
