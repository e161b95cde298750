"""From the evidence for each proposal to its chance of being the target's next token."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddtree.kernels.adaptive.grow_inputs import FLOOR, HIDDEN, NODE_FEATURES, TOKEN_FEATURES, ScorerWeights

from .proposals import Proposals


def features(proposals: Proposals) -> tuple[Tensor, Tensor]:
    """[B, W, R, TOKEN_FEATURES] and [B, W, NODE_FEATURES], each of about unit size."""
    chances = torch.cat(
        [torch.stack([proposals.q, proposals.anywhere, proposals.share], -1), proposals.table], -1
    )
    counts = torch.stack([proposals.match, proposals.uses, proposals.distance], -1).log1p()
    token = torch.cat([2 * chances, _log_chance(chances), counts / 2, proposals.noise[..., None] / 2], -1)
    sizes = (
        torch.cat([proposals.seen, proposals.match.amax(-1, keepdim=True), proposals.depth], -1).log1p() / 2
    )
    tops = [proposals.q.amax(-1, keepdim=True), proposals.table[..., -1].amax(-1, keepdim=True)]
    path = [proposals.drafted, proposals.trail[..., :2], 1 / proposals.depth]
    unlisted = (1 - (proposals.q * proposals.valid).sum(-1, keepdim=True)).clamp(min=0)
    drafter = [proposals.trail[..., 2:], proposals.sureness, proposals.independent, _log_chance(unlisted)]
    node = torch.cat([sizes, *tops, *path, proposals.temperature, *drafter], -1)
    return token, node


def _log_chance(chance: Tensor) -> Tensor:
    return (chance + FLOOR).log() / 4 + 2


class Scorer(nn.Module):
    """A small MLP, fitted so that its softmax gives real acceptance chances."""

    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Linear(TOKEN_FEATURES, HIDDEN)
        self.node = nn.Linear(NODE_FEATURES, HIDDEN, bias=False)
        self.hidden = nn.Linear(HIDDEN, HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)
        self.direct = nn.Linear(TOKEN_FEATURES, 1)

    @classmethod
    def of(cls, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> "Scorer":
        with torch.device("meta"):  # Initial weights would draw from the program's random numbers.
            scorer = cls().requires_grad_(False)
        scorer.load_state_dict({name: weight.to(dtype) for name, weight in weights.items()}, assign=True)
        return scorer

    def forward(self, token: Tensor, node: Tensor) -> Tensor:
        """Logits [..., R] in float32."""
        token, node = token.to(self.out.weight.dtype), node.to(self.out.weight.dtype)
        hidden = F.relu(self.token(token) + self.node(node)[..., None, :])
        hidden = F.relu(self.hidden(hidden))
        return (self.out(hidden) + self.direct(token))[..., 0].float()

    @property
    def weights(self) -> ScorerWeights:
        return ScorerWeights(*self.parameters())
