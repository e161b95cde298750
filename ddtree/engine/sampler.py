"""The target's draw at each node. Noise is keyed by (seed, position, token id), so no tree changes it."""

import torch
from torch import Tensor

from ..kernels.noise_ref import gumbel_noise
from ..sampling import GREEDY_BELOW, SamplingParams, Stages


class Sampler:
    """Each slot's settings and token counts, in fixed buffers."""

    def __init__(self, batch: int, vocab_size: int, stages: Stages, device: torch.device) -> None:
        self.stages = stages
        self.vocabulary = torch.arange(vocab_size, device=device)
        self.seed = torch.zeros(batch, dtype=torch.int64, device=device)
        self.settings = torch.ones(7, batch, 1, 1, device=device)
        self.temperature, self.top_p, self.top_k, self.min_p, *self.penalties = self.settings.unbind()
        counted = vocab_size if stages.penalties else 0
        self.in_prompt = torch.zeros(batch, counted, dtype=torch.bool, device=device)
        self.in_output = torch.zeros(batch, counted, device=device)

    def admit(self, slot: int, params: SamplingParams, seed: int, prompt: Tensor) -> None:
        p = params
        temperature = p.temperature if p.temperature >= GREEDY_BELOW else 0.0
        top_k = p.top_k if p.top_k > 0 else len(self.vocabulary)
        penalties = p.presence_penalty, p.frequency_penalty, p.repetition_penalty
        self.settings[:, slot, 0, 0] = torch.tensor([temperature, p.top_p, top_k, p.min_p, *penalties])
        self.seed[slot] = seed
        if self.stages.penalties:
            self.in_output[slot] = 0
            self.in_prompt[slot] = False
            self.in_prompt[slot, prompt] = True

    def record(self, tokens: Tensor, kept: Tensor) -> None:
        """Count the emitted tokens [B, P] where `kept` is set."""
        if self.stages.penalties:
            self.in_output.scatter_add_(1, tokens, kept.float())

    def draw(self, logits: Tensor, positions: Tensor, tokens: Tensor, visible: Tensor) -> Tensor:
        """The token after each of n nodes: [B, n].

        logits: [B, n, vocabulary] float32; positions: [B, n], the nodes' own; tokens: [B, N], the whole
        tree's; visible: [B, n, N], each node's path.
        """
        if self.stages.penalties:
            logits = self._penalise(logits, tokens, visible)
        if not self.stages.random:
            return _argmax(logits)
        random = self.temperature > 0
        logits = logits / torch.where(random, self.temperature, 1.0)
        if self.stages.filters:
            logits = self._filter(logits)
        noise = gumbel_noise(self.seed[:, None, None], positions[..., None], self.vocabulary)
        return _argmax(logits + noise * random)

    def _penalise(self, logits: Tensor, tokens: Tensor, visible: Tensor) -> Tensor:
        presence, frequency, repetition = self.penalties
        drafted = visible[..., 1:].float()  # the root is counted already
        counts = self.in_output[:, None].expand_as(logits)
        counts = counts.scatter_add(2, tokens[:, None, 1:].expand_as(drafted), drafted)
        repeated = self.in_prompt[:, None] | (counts > 0)
        logits = torch.where(
            repeated, torch.where(logits > 0, logits / repetition, logits * repetition), logits
        )
        return logits - frequency * counts - presence * (counts > 0)

    def _filter(self, logits: Tensor) -> Tensor:
        """min-p, then top-k, then top-p of what is left, as in vLLM. Each comes down to a lowest logit."""
        ranked = logits.sort(descending=True).values
        kth = ranked.take_along_dim((self.top_k - 1).clamp(max=logits.shape[-1] - 1).long(), 2)
        floor = torch.maximum(kth, ranked[..., :1] + self.min_p.log())
        probs = ranked.masked_fill(ranked < floor, -torch.inf).softmax(-1)
        inside = (probs.cumsum(-1) - probs < self.top_p) | (self.top_p >= 1)
        last = ranked.gather(2, (inside.sum(-1, keepdim=True) - 1).clamp(min=0))
        return logits.masked_fill(logits < torch.maximum(floor, last), -torch.inf)


def _argmax(x: Tensor) -> Tensor:
    """NumPy's is vectorised, and torch's on a CPU is not."""
    return torch.from_numpy(x.numpy().argmax(-1)) if x.is_cpu else x.argmax(-1)
