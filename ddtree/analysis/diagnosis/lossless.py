"""Where an output leaves plain decoding's, and whether rounding can explain it."""

from collections.abc import Sequence
from typing import Any

import torch

from ddtree.kernels.noise_ref import gumbel_noise
from ddtree.sampling import GREEDY_BELOW, SamplingParams
from ddtree.target import Target


@torch.inference_mode()
def first_difference(
    target: Target,
    prompt: Sequence[int],
    plain: Sequence[int],
    other: Sequence[int],
    params: SamplingParams,
    tokenizer: Any = None,
) -> dict[str, Any] | None:
    """The first output tokens that differ, with the gap between their logits in a fresh pass.

    With sampling, the gap includes the seed's noise; it never includes penalties. `step` is the spacing of
    the target's dtype at those logits. A gap of a few steps is a tie that rounding broke either way.
    """
    at = next((i for i, (a, b) in enumerate(zip(plain, other, strict=False)) if a != b), None)
    if at is None:
        return None
    text = torch.tensor([*prompt, *plain[:at]], device=target.device)
    pair = text.new_tensor([plain[at], other[at]])
    scores = logits = target.head(target.read(text)[0][-1:])[0, pair].float()
    if params.temperature >= GREEDY_BELOW and params.seed is not None:
        noise = gumbel_noise(text.new_tensor(params.seed), text.new_tensor(len(text) - 1), pair)
        scores = logits + params.temperature * noise
    step = torch.finfo(target.dtype).eps * 2 ** logits.abs().max().log2().floor()
    gap = float((scores[0] - scores[1]).abs())
    texts = [tokenizer.decode([token]) if tokenizer else str(token) for token in (plain[at], other[at])]
    tokens = {"plain": plain[at], "token": other[at], "plain_text": texts[0], "text": texts[1]}
    return {"position": at, **tokens, "gap": gap, "step": float(step)}
