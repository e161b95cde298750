"""DSpark's loss: the backbone, the Markov head and the confidence head, trained together."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddtree.drafters.backbone import Backbone
from ddtree.drafters.heads import ConfidenceHead, MarkovHead

from ..answers import Answer
from .loss import Distillation

# The weights of the loss's terms.
CROSS_ENTROPY = 0.1
L1 = 0.9
CONFIDENCE = 1.0


class DSparkDistillation(Distillation):
    def __init__(
        self, backbone: Backbone, embedding: Tensor, lm_head: Tensor, answers: Sequence[Answer]
    ) -> None:
        """Gives `backbone` a fresh Markov head and confidence head, under their checkpoint names."""
        super().__init__(backbone, embedding, lm_head, answers)
        self.markov = backbone.markov_head = MarkovHead(backbone.config).to(lm_head.device)
        self.confidence = backbone.confidence_head = ConfidenceHead(backbone.config).to(lm_head.device)
        nn.init.normal_(self.markov.markov_w1.weight, std=backbone.config.markov_rank**-0.5)
        nn.init.zeros_(self.markov.markov_w2.weight)  # so that a warm start drafts as it did before

    def row_losses(
        self, answer: Answer, label: Tensor, hidden: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device
        previous = self.markov.markov_w1(answer.tokens[answer.first_anchor + label].long().to(device))
        features = []
        memory = torch.zeros_like(previous[:, 0])
        for row in range(hidden.shape[1]):  # along the true path
            feature, memory = self.markov(hidden[:, row], previous[:, row], memory)
            features.append(feature)

        ids, offsets, columns = self.softmax.draw(answer.top_tokens[label].long(), generator)
        columns = columns.to(device)
        markov_bias = torch.stack(features, 1) @ self.markov.markov_w2.weight[ids].T
        logits = hidden @ self.lm_head[ids].float().T + markov_bias
        logq = (logits + offsets.to(device)).log_softmax(-1).gather(2, columns)
        gap = logq.exp() - answer.top_logp[label].float().exp().to(device)
        l1 = gap.abs().sum(-1) + gap.sum(-1).abs()  # what lies outside the stored tokens counts as one token
        accepted = (1 - l1.detach() / 2).clamp(0, 1)
        confidence = F.binary_cross_entropy_with_logits(
            self.confidence(hidden, previous), accepted, reduction="none"
        )
        loss = CROSS_ENTROPY * -logq[..., 0] + L1 * l1 + CONFIDENCE * confidence
        return loss, logits.argmax(-1) == columns[..., 0]
