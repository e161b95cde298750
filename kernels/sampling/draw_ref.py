"""The target's draw at each node, in plain torch. V is the size of the vocabulary.

The steps are vLLM's, in its order: bias, the ban on early stops, penalties, temperature, min-p, top-k and
top-p. The draw is the kept token with the highest score plus Gumbel noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..nodes import Nodes
from .noise_ref import gumbel_noise


class Randomness(NamedTuple):
    seed: Tensor  # [B] int64
    temperature: Tensor  # [B] float32, 0 for a greedy request


class Filters(NamedTuple):
    top_k: Tensor  # [B] int64, from 1 to V
    top_p: Tensor  # [B] float32
    min_p: Tensor  # [B] float32


class Penalties(NamedTuple):
    presence: Tensor  # [B] float32
    frequency: Tensor  # [B] float32
    repetition: Tensor  # [B] float32
    in_prompt: Tensor  # [B, V] bool
    output_counts: Tensor  # [B, V] float32, with the root's token counted


class Biases(NamedTuple):
    logit_bias: Tensor  # [B, V] float32
    is_stop: Tensor  # [B, V] bool
    may_stop_from: Tensor  # [B] int64: no stop token follows a node below this position


class DrawSettings(NamedTuple):
    """Contiguous tensors. A part is None if no request of the batch needs it."""

    randomness: Randomness | None = None
    filters: Filters | None = None
    penalties: Penalties | None = None
    biases: Biases | None = None


def draw_tokens(
    logits: Tensor, settings: DrawSettings, tokens: Tensor, nodes: Nodes
) -> tuple[Tensor, Tensor]:
    """The token after each node [B, N], and its log-probability [B, N] before any setting.

    logits: [B, N, V] in any float dtype; tokens: [B, N], the tree's. Logits that hold NaN give a valid
    token, with a log-probability of NaN.
    """
    positions = nodes.context[:, None] + nodes.depth
    return draw_at(logits, settings, tokens, positions, nodes.mask)


def draw_at(
    logits: Tensor, settings: DrawSettings, tokens: Tensor, positions: Tensor, paths: Tensor
) -> tuple[Tensor, Tensor]:
    """`draw_tokens` for n of the nodes: logits [B, n, V], their positions [B, n] and paths [B, n, N] bool."""
    logits = logits.float()
    scores = logits
    if settings.biases is not None:
        scores = _bias(scores, settings.biases, positions)
    if settings.penalties is not None:
        scores = _penalise(scores, settings.penalties, tokens, paths)
    if settings.randomness is not None:
        temperature = settings.randomness.temperature[:, None, None]
        is_random = temperature > 0
        scores = scores / torch.where(is_random, temperature, 1.0)
        if settings.filters is not None:
            scores = _filter(scores, settings.filters)
        vocabulary = torch.arange(logits.shape[-1], device=logits.device)
        noise = gumbel_noise(settings.randomness.seed[:, None, None], positions[..., None], vocabulary)
        scores = scores + noise * is_random
    drawn = _argmax(scores)
    logprobs = logits.log_softmax(-1).gather(2, drawn[..., None])
    return drawn, logprobs[..., 0]


def _bias(scores: Tensor, biases: Biases, positions: Tensor) -> Tensor:
    too_early = positions < biases.may_stop_from[:, None]
    banned = too_early[..., None] & biases.is_stop[:, None]
    return (scores + biases.logit_bias[:, None]).masked_fill(banned, -torch.inf)


def _penalise(scores: Tensor, penalties: Penalties, tokens: Tensor, paths: Tensor) -> Tensor:
    on_path = paths[..., 1:].float()  # The root is counted already.
    counts = penalties.output_counts[:, None].expand_as(scores)
    counts = counts.scatter_add(2, tokens[:, None, 1:].expand_as(on_path), on_path)
    in_output = counts > 0
    repetition = penalties.repetition[:, None, None]
    lowered = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(penalties.in_prompt[:, None] | in_output, lowered, scores)
    scores = scores - penalties.frequency[:, None, None] * counts
    return scores - penalties.presence[:, None, None] * in_output


def _filter(scores: Tensor, filters: Filters) -> Tensor:
    """min-p, then top-k, then top-p of what is left. Each comes down to a lowest score, so ties stay."""
    ranked = scores.sort(descending=True).values
    kth = ranked.take_along_dim(filters.top_k[:, None, None] - 1, 2)
    floor = torch.maximum(kth, ranked[..., :1] + filters.min_p[:, None, None].log())
    probs = ranked.masked_fill(ranked < floor, -torch.inf).softmax(-1)
    top_p = filters.top_p[:, None, None]
    in_nucleus = (probs.cumsum(-1) - probs < top_p) | (top_p >= 1)
    last = (in_nucleus.sum(-1, keepdim=True) - 1).clamp(min=0)
    floor = torch.maximum(floor, ranked.gather(2, last))
    return scores.masked_fill(scores < floor, -torch.inf)


def _argmax(x: Tensor) -> Tensor:
    """NumPy's is vectorised, and torch's on a CPU is not."""
    return torch.from_numpy(x.numpy().argmax(-1)) if x.is_cpu else x.argmax(-1)
