"""The distillation losses of DFlash and DSpark, for some blocks of one answer."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddtree.drafters.backbone import Backbone
from ddtree.drafters.heads import ConfidenceHead, MarkovHead

from ..answers import Answer, token_mass

Weighting = Literal["decay", "reach"]  # of a block's rows

TEACHER_TOKENS = 8
DEPTH_DECAY = 5.0  # a deep position counts only when all before it were right, so it weighs less
ANCHOR_ROW_WEIGHT = 0.5
# For `reach`, a row's chance of being accepted. It is never 0 or 1, so that rows past a miss still learn.
CHANCE_IF_RIGHT = 0.9
CHANCE_IF_WRONG = 0.3
FREQUENT_TOKENS = 2048  # These are in every softmax.
SAMPLED_TOKENS = 512  # These are drawn anew, to stand for the rest.
SCALED_ANSWERS = 64  # The taps' scale is measured on this many.
# The weights of the terms of DSpark's loss.
CROSS_ENTROPY = 0.1
L1 = 0.9
CONFIDENCE = 1.0


class BlockLoss(NamedTuple):
    total: Tensor  # summed over the blocks' rows
    right: Tensor  # [depth]: how many best guesses were right
    guessed: Tensor  # [depth]: how many were made


def effect_on_length(chance: Tensor) -> Tensor:
    """How much the expected accept length rises with each depth's chance of acceptance, both [..., depth].

    That is the chance of reaching the depth, times its own token and those that are expected after it.
    """
    survival = chance.cumprod(-1)
    from_here_on = survival.flip(-1).cumsum(-1).flip(-1)
    return from_here_on / chance


class SampledSoftmax:
    """The full lm_head would cost a small drafter more than all its layers."""

    def __init__(self, answers: Sequence[Answer], vocab_size: int) -> None:
        self.mass = token_mass(answers, vocab_size)
        self.frequent = self.mass.topk(min(FREQUENT_TOKENS, vocab_size)).indices

    def __call__(
        self, logits_of: Callable[[Tensor], Tensor], needed: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the tokens `needed` [..., k], and whether the first is the best guess.

        `logits_of` takes token ids [n] to their logits [..., n]. Offsets make those stand for the vocabulary.
        """
        kept = torch.cat([self.frequent, needed.flatten()]).unique()
        ids = kept
        offsets = torch.zeros(len(kept))
        if len(kept) < len(self.mass):
            chance = (self.mass + 0.02).sqrt().index_fill(0, kept, 0)
            others = torch.multinomial(chance, SAMPLED_TOKENS, replacement=True, generator=generator)
            expected_draws = chance[others] / chance.sum() * SAMPLED_TOKENS
            ids = torch.cat([kept, others])
            offsets = torch.cat([offsets, -expected_draws.log()])
        logits = logits_of(ids)
        columns = torch.searchsorted(kept, needed).to(logits.device)
        logq = (logits + offsets.to(logits.device)).log_softmax(-1).gather(-1, columns)
        return logq, logits.argmax(-1) == columns[..., 0]


class Distillation:
    """Cross-entropy to an even mix of the target's best token and its distribution."""

    def __init__(
        self, backbone: Backbone, embedding: Tensor, lm_head: Tensor, answers: Sequence[Answer]
    ) -> None:
        """`embedding` and `lm_head` are the target's, each [vocab, hidden]."""
        self.backbone = backbone
        self.embedding = embedding
        self.lm_head = lm_head
        self.softmax = SampledSoftmax(answers, len(lm_head))
        # Taps differ in scale by orders of magnitude. Training evens them out; export folds that into `fc`.
        sample = [answer.taps[answer.first_anchor :] for answer in answers[:SCALED_ANSWERS]]
        squares = torch.stack([taps.float().square().sum(0) for taps in sample]).sum(0)
        self.tap_scale = (squares / sum(map(len, sample)) + 1e-8).rsqrt().to(lm_head.device)

    def __call__(
        self,
        answer: Answer,
        blocks: int,
        rows: int,
        generator: torch.Generator,
        weighting: Weighting = "decay",
    ) -> BlockLoss:
        """Of `blocks` blocks of `rows` rows, at random anchors."""
        config = self.backbone.config
        device = self.lm_head.device
        answer_length = len(answer.top_tokens)
        offsets = torch.randperm(answer_length, generator=generator)[:blocks]
        anchors = answer.first_anchor + offsets
        tokens = F.pad(answer.tokens[anchors, None].long(), (0, rows - 1), value=config.mask_id).to(device)
        taps = answer.taps[: int(anchors.max())].to(device) * self.tap_scale
        hidden = self.backbone.at_anchors(self.embedding[tokens].float(), taps, anchors.to(device))

        depth = torch.arange(rows) + 1 if config.anchor_first else torch.arange(rows).clamp(min=1)
        label = offsets[:, None] + depth - 1  # [blocks, rows]
        is_inside = (label < answer_length).to(device)
        losses, is_right = self.row_losses(answer, label.clamp(max=answer_length - 1), hidden, generator)
        weight = self._reach_weights(is_right, is_inside) if weighting == "reach" else self._decay(depth)
        return BlockLoss(
            total=(losses * weight.to(device) * is_inside).sum(),
            right=self.backbone.by_depth(is_right & is_inside).sum(0),
            guessed=self.backbone.by_depth(is_inside).sum(0),
        )

    def _decay(self, depth: Tensor) -> Tensor:
        """The weights [rows] of rows at these depths."""
        weight = (-(depth - 1) / DEPTH_DECAY).exp()
        # Fill-in drafting never reads row 0. Teaching it depth 1 too gives later rows something to attend to.
        if not self.backbone.config.anchor_first:
            weight[0] = ANCHOR_ROW_WEIGHT
        return weight

    def _reach_weights(self, is_right: Tensor, is_inside: Tensor) -> Tensor:
        """Each row's effect on its block's accept length. All three are [blocks, rows]."""
        chance = torch.where(is_right & is_inside, CHANCE_IF_RIGHT, CHANCE_IF_WRONG)
        effect = effect_on_length(self.backbone.by_depth(chance))
        return F.pad(effect, (chance.shape[1] - effect.shape[1], 0))  # A row that drafts nothing has none.

    def row_losses(
        self, answer: Answer, label: Tensor, hidden: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether its best guess is right. It predicts the answer's token `label`.

        `hidden` is [blocks, rows, hidden], and the others are [blocks, rows].
        """
        teacher = answer.top_logp[label, :TEACHER_TOKENS].float().softmax(-1) / 2
        teacher[..., 0] += 0.5
        needed = answer.top_tokens[label, :TEACHER_TOKENS].long()
        logq, is_right = self.softmax(lambda ids: hidden @ self.lm_head[ids].float().T, needed, generator)
        return -(teacher.to(hidden.device) * logq).sum(-1), is_right


class DSparkDistillation(Distillation):
    """The backbone, the Markov head and the confidence head, trained together."""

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

        def logits_of(ids: Tensor) -> Tensor:
            markov_bias = torch.stack(features, 1) @ self.markov.markov_w2.weight[ids].T
            return hidden @ self.lm_head[ids].float().T + markov_bias

        logq, is_right = self.softmax(logits_of, answer.top_tokens[label].long(), generator)
        gap = logq.exp() - answer.top_logp[label].float().exp().to(device)
        l1 = gap.abs().sum(-1) + gap.sum(-1).abs()  # what lies outside the stored tokens counts as one token
        accepted = (1 - l1.detach() / 2).clamp(0, 1)
        confidence = F.binary_cross_entropy_with_logits(
            self.confidence(hidden, previous), accepted, reduction="none"
        )
        return CROSS_ENTROPY * -logq[..., 0] + L1 * l1 + CONFIDENCE * confidence, is_right
