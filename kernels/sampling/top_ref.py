"""The likeliest tokens of each row of logits, in plain torch."""

import torch
from torch import Tensor


def scaled_logits(logits: Tensor, multiplier: float, softcap: float) -> Tensor:
    """z = multiplier x logits in float32, and with a `softcap` c, then c tanh(z / c)."""
    logits = logits.float()
    if multiplier != 1:
        logits = logits * multiplier
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def top_tokens(
    logits: Tensor, width: int, multiplier: float = 1.0, softcap: float = 0.0, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The `width` <= V highest log-probabilities of each row of `scaled_logits` [..., V], and their tokens.

    Both are [..., width], best first, and ties come in any order. Column j is token j + offsets[j]. The third
    result is each row's entropy [...] in nats. A row that has no softmax, as after an overflow, gets -inf
    with valid tokens, and entropy 0.
    """
    every_logq = scaled_logits(logits, multiplier, softcap).log_softmax(-1)
    logq, columns = every_logq.topk(width)
    tokens = columns if offsets is None else columns + offsets[columns]
    entropy = -every_logq.exp().mul_(every_logq).nansum(-1)
    return logq.nan_to_num(nan=-torch.inf, neginf=-torch.inf), tokens, entropy
