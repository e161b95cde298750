"""Where an output leaves plain decoding's, and whether rounding can explain it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ddtree.kernels.sampling.noise_ref import gumbel_noise
from ddtree.sampling import SamplingParams
from ddtree.target import Target

TIE_STEPS = 4  # Logits this many steps of their dtype apart can swap when a sum's order changes.
TIE_GAP = 1e-3  # In float32 a step is tiny, and the errors of all layers add up to about this.


@dataclass(frozen=True)
class Difference:
    """The first output tokens that differ, with the gap between their scores in a fresh pass."""

    index: int  # of the request
    position: int
    plain: int
    token: int
    plain_text: str
    text: str
    gap: float  # in logits, after the bias and penalties, and with the seed's noise
    step: float  # the spacing of the target's dtype at those logits

    @property
    def is_near_tie(self) -> bool:
        return self.gap <= max(TIE_STEPS * self.step, TIE_GAP)


@torch.inference_mode()
def first_difference(
    target: Target,
    prompt: Sequence[int],
    plain: Sequence[int],
    other: Sequence[int],
    params: SamplingParams,
    tokenizer: Any = None,
    index: int = 0,
) -> Difference | None:
    position = next((i for i, (a, b) in enumerate(zip(plain, other, strict=False)) if a != b), None)
    if position is None:
        return None
    pair = [plain[position], other[position]]
    text = torch.tensor([*prompt, *plain[:position]], device=target.device)
    hidden, _ = target.read(text)
    logits = target.lm_head(hidden[-1:])[0, pair].float()
    scores = [
        _adjusted(logit, token, prompt, plain[:position], params)
        for logit, token in zip(logits.tolist(), pair, strict=True)
    ]
    gap = scores[0] - scores[1]
    if not params.greedy and params.seed is not None:
        noise = gumbel_noise(
            text.new_tensor(params.seed), text.new_tensor(len(text) - 1), text.new_tensor(pair)
        )
        gap += params.temperature * float(noise[0] - noise[1])
    step = torch.finfo(target.dtype).eps * 2 ** logits.abs().max().log2().floor()
    texts = [tokenizer.decode([token]) if tokenizer else str(token) for token in pair]
    return Difference(index, position, pair[0], pair[1], texts[0], texts[1], abs(gap), float(step))


def _adjusted(
    logit: float, token: int, prompt: Sequence[int], output: Sequence[int], params: SamplingParams
) -> float:
    """One logit after the request's bias and penalties."""
    logit += (params.logit_bias or {}).get(token, 0.0)
    count = output.count(token)
    if count or token in prompt:
        logit = logit / params.repetition_penalty if logit > 0 else logit * params.repetition_penalty
    return logit - params.frequency_penalty * count - params.presence_penalty * (count > 0)
