"""From the evidence for each proposal to its chance of being the target's next token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddtree.kernels.adaptive.grow_inputs import FLOOR, HIDDEN, NODE_FEATURES, TOKEN_FEATURES, ScorerWeights
from ddtree.kernels.adaptive.rule_of_thumb import mixed_chance, with_noise

from .proposals import Proposals


def rule_of_thumb(proposals: Proposals) -> Tensor:
    """Logits [B, W, R] with nothing fitted."""
    longest = proposals.match.amax(-1, keepdim=True)
    chance = mixed_chance(proposals.q, proposals.share, longest, proposals.drafted) * proposals.valid
    rest = (1 - chance.sum(-1, keepdim=True)).clamp(min=FLOOR)
    return with_noise((chance / rest).log(), proposals.noise, proposals.temperature)


def features(proposals: Proposals) -> tuple[Tensor, Tensor]:
    """[B, W, R, TOKEN_FEATURES] and [B, W, NODE_FEATURES], each of about unit size."""
    chances = torch.cat(
        [torch.stack([proposals.q, proposals.anywhere, proposals.share], -1), proposals.table], -1
    )
    counts = torch.stack([proposals.match, proposals.uses, proposals.distance], -1).log1p()
    log_chances = (chances + FLOOR).log() / 4 + 2
    token = torch.cat([2 * chances, log_chances, counts / 2, proposals.noise[..., None] / 2], -1)
    sizes = (
        torch.cat([proposals.seen, proposals.match.amax(-1, keepdim=True), proposals.depth], -1).log1p() / 2
    )
    tops = [proposals.q.amax(-1, keepdim=True), proposals.table[..., -1].amax(-1, keepdim=True)]
    path = [proposals.drafted, proposals.trail, 1 / proposals.depth]
    node = torch.cat([sizes, *tops, *path, proposals.temperature], -1)
    return token, node


class Scorer(nn.Module):
    """A small MLP, fitted so that its softmax gives real acceptance chances."""

    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Linear(TOKEN_FEATURES, HIDDEN)
        self.node = nn.Linear(NODE_FEATURES, HIDDEN, bias=False)
        self.hidden = nn.Linear(HIDDEN, HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)
        self.direct = nn.Linear(TOKEN_FEATURES, 1)

    def forward(self, token: Tensor, node: Tensor) -> Tensor:
        """Logits [..., R]."""
        hidden = F.relu(self.token(token) + self.node(node)[..., None, :])
        hidden = F.relu(self.hidden(hidden))
        return (self.out(hidden) + self.direct(token))[..., 0]

    @property
    def weights(self) -> ScorerWeights:
        return ScorerWeights(*self.parameters())
