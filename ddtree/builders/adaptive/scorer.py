"""From the evidence for each proposal to its chance of being the target's next token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .proposals import Proposals
from .table import ORDERS

FLOOR, HIDDEN = 1e-4, 48
TOKEN_FEATURES, NODE_FEATURES = 2 * (3 + ORDERS) + 4, ORDERS + 9


def rule_of_thumb(p: Proposals) -> Tensor:
    """Logits [B, W, R] with nothing fitted: the drafter as it is, mixed with the context's votes.

    A longer match is trusted more, but never above a drafter that covers the node.
    """
    longest = p.match.amax(-1, keepdim=True)
    trust = longest / torch.where(p.drafted > 0, 2 * longest + 12, longest + 3)
    chance = ((1 - trust) * p.q + trust * p.share) * p.valid
    rest = (1 - chance.sum(-1, keepdim=True)).clamp(min=FLOOR)
    # The target's logits differ from ours by an unknown amount, so the noise shifts the odds without deciding
    # them. The unlisted tokens get the noise's mean.
    shift = p.noise - 0.58 * p.temperature * (p.noise != 0)
    return ((chance / rest).log() + shift) / (1 - 0.3 * p.temperature.clamp(max=1))


def features(p: Proposals) -> tuple[Tensor, Tensor]:
    """[B, W, R, TOKEN_FEATURES] and [B, W, NODE_FEATURES], each of about unit size."""
    chances = torch.cat([torch.stack([p.q, p.anywhere, p.share], -1), p.table], -1)
    counts = torch.stack([p.match, p.uses, p.distance], -1).log1p()
    token = torch.cat([2 * chances, (chances + FLOOR).log() / 4 + 2, counts / 2, p.noise[..., None] / 2], -1)
    sizes = torch.cat([p.seen, p.match.amax(-1, keepdim=True), p.depth], -1).log1p() / 2
    tops = [p.q.amax(-1, keepdim=True), p.table[..., -1].amax(-1, keepdim=True)]
    node = torch.cat([sizes, *tops, p.drafted, p.trail, 1 / p.depth, p.temperature], -1)
    return token, node


class Scorer(nn.Module):
    """A small MLP, fitted so that its softmax gives real acceptance chances."""

    def __init__(self) -> None:
        super().__init__()
        self.token, self.node = (
            nn.Linear(TOKEN_FEATURES, HIDDEN),
            nn.Linear(NODE_FEATURES, HIDDEN, bias=False),
        )
        self.hidden, self.out = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, 1)
        self.direct = nn.Linear(TOKEN_FEATURES, 1)

    def forward(self, token: Tensor, node: Tensor) -> Tensor:
        """Logits [..., R]."""
        hidden = F.relu(self.hidden(F.relu(self.token(token) + self.node(node)[..., None, :])))
        return (self.out(hidden) + self.direct(token))[..., 0]
