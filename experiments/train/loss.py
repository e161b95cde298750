"""The distillation loss for some blocks of one answer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree.drafters.backbone import Backbone
from ddtree.experiments.harness.answers import Answer

TEACHER_TOKENS = 8
DEPTH_DECAY = 5.0  # a deep position counts only when all before it were right, so it weighs less
ANCHOR_ROW_WEIGHT = 0.5


class Shortlist:
    """A sampled softmax. The full head would cost a small drafter more than all its layers."""

    def __init__(
        self, answers: Sequence[Answer], vocab_size: int, frequent: int = 2048, sampled: int = 512
    ) -> None:
        self.mass = torch.zeros(vocab_size)
        for answer in answers:
            self.mass.index_add_(0, answer.top_tokens.flatten(), answer.top_logp.float().exp().flatten())
        self.frequent, self.sampled = self.mass.topk(min(frequent, vocab_size)).indices, sampled

    def draw(self, needed: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Token ids, logit offsets that make them stand for the vocabulary, and where `needed` went."""
        kept = torch.cat([self.frequent, needed.flatten()]).unique()
        ids, offsets = kept, torch.zeros(len(kept))
        if len(kept) < len(self.mass):
            chance = (self.mass + 0.02).sqrt().index_fill(0, kept, 0)
            others = torch.multinomial(chance, self.sampled, replacement=True, generator=generator)
            ids = torch.cat([kept, others])
            offsets = torch.cat([offsets, -(chance[others] / chance.sum() * self.sampled).log()])
        return ids, offsets, torch.searchsorted(kept, needed)


class Distillation:
    """Cross-entropy to an even mix of the target's token and its distribution."""

    def __init__(
        self, backbone: Backbone, embedding: Tensor, head: Tensor, answers: Sequence[Answer]
    ) -> None:
        self.backbone, self.embedding, self.head = backbone, embedding, head
        self.shortlist = Shortlist(answers, len(head))
        # Taps differ in scale by orders of magnitude. Training evens them out; export folds that into `fc`.
        sample = torch.cat([answer.taps[answer.first_anchor :] for answer in answers[:64]]).float()
        self.tap_scale = (sample.square().mean(0) + 1e-8).rsqrt().to(head.device)

    def __call__(
        self, answer: Answer, blocks: int, rows: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For random blocks: the summed loss, and per depth the right guesses and all guesses."""
        config, device, new = self.backbone.config, self.head.device, len(answer.top_tokens)
        offsets = torch.randperm(new, generator=generator)[:blocks]
        anchors = answer.first_anchor + offsets
        tokens = F.pad(answer.tokens[anchors, None].long(), (0, rows - 1), value=config.mask_id).to(device)
        taps = answer.taps[: int(anchors.max())].to(device) * self.tap_scale
        hidden = self.backbone.at_anchors(self.embedding[tokens].float(), taps, anchors.to(device))

        # Fill-in drafting never reads row 0. Teaching it depth 1 too gives later rows something to attend to.
        depth = torch.arange(rows) + 1 if config.anchor_first else torch.arange(rows).clamp(min=1)
        weight = (-(depth - 1) / DEPTH_DECAY).exp()
        if not config.anchor_first:
            weight[0] = ANCHOR_ROW_WEIGHT
        label = offsets[:, None] + depth - 1  # [blocks, rows]
        inside, label = (label < new).to(device), label.clamp(max=new - 1)
        losses, right = self.row_losses(answer, label, hidden, generator)
        loss, by_depth = (losses * weight.to(device) * inside).sum(), self.backbone.by_depth
        return loss, by_depth(right & inside).sum(0), by_depth(inside).sum(0)

    def row_losses(
        self, answer: Answer, label: Tensor, hidden: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether its best guess is right. It predicts the answer's token `label`.

        `hidden` is [blocks, rows, hidden], and the others are [blocks, rows].
        """
        device = hidden.device
        teacher = answer.top_logp[label, :TEACHER_TOKENS].float().softmax(-1) / 2
        teacher[..., 0] += 0.5
        ids, shift, where = self.shortlist.draw(answer.top_tokens[label, :TEACHER_TOKENS].long(), generator)
        logits, where = hidden @ self.head[ids].float().T, where.to(device)
        logq = (logits + shift.to(device)).log_softmax(-1).gather(2, where)
        return -(teacher.to(device) * logq).sum(-1), logits.argmax(-1) == where[..., 0]
