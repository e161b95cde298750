"""Each slot's sampling settings and token counts, in the fixed buffers that the draw reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.sampling.draw_ref import Biases, DrawSettings, Filters, Penalties, Randomness
from ..sampling import SamplingParams, Stages


class Sampler:
    """The noise is keyed by seed, position and token id, so no tree changes what a request draws."""

    def __init__(self, batch: int, vocab_size: int, stages: Stages, device: torch.device) -> None:
        self.stages = stages
        self.vocab_size = vocab_size

        def per_slot(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.full((batch,), value, dtype=dtype, device=device)

        def per_token(dtype: torch.dtype) -> Tensor:
            return torch.zeros(batch, vocab_size, dtype=dtype, device=device)

        # Builders read these two even when every request is greedy.
        self.seed = per_slot(0, torch.int64)
        self.temperature = per_slot(0)

        randomness = filters = penalties = biases = None
        if stages.random:
            randomness = Randomness(self.seed, self.temperature)
        if stages.filters:
            filters = Filters(top_k=per_slot(vocab_size, torch.int64), top_p=per_slot(1), min_p=per_slot(0))
        if stages.penalties:
            penalties = Penalties(
                presence=per_slot(0),
                frequency=per_slot(0),
                repetition=per_slot(1),
                in_prompt=per_token(torch.bool),
                output_counts=per_token(torch.float32),
            )
        if stages.logit_bias or stages.min_tokens:
            biases = Biases(
                logit_bias=per_token(torch.float32),
                is_stop=per_token(torch.bool),
                may_stop_from=per_slot(0, torch.int64),
            )
        self.settings = DrawSettings(randomness, filters, penalties, biases)

    def admit(
        self, slot: int, params: SamplingParams, seed: int, prompt: Tensor, stop_ids: Sequence[int] = ()
    ) -> None:
        """`prompt` is [tokens]. `stop_ids` are those that `min_tokens` holds back."""
        self.seed[slot] = seed
        self.temperature[slot] = 0.0 if params.greedy else params.temperature

        if (filters := self.settings.filters) is not None:
            filters.top_k[slot] = params.top_k if 0 < params.top_k < self.vocab_size else self.vocab_size
            filters.top_p[slot] = params.top_p
            filters.min_p[slot] = params.min_p

        if (penalties := self.settings.penalties) is not None:
            penalties.presence[slot] = params.presence_penalty
            penalties.frequency[slot] = params.frequency_penalty
            penalties.repetition[slot] = params.repetition_penalty
            penalties.output_counts[slot] = 0
            penalties.in_prompt[slot] = False
            penalties.in_prompt[slot, prompt] = True

        if (biases := self.settings.biases) is not None:
            biased = params.logit_bias or {}
            biases.logit_bias[slot] = 0
            biases.logit_bias[slot, list(biased)] = biases.logit_bias.new_tensor(list(biased.values()))
            biases.is_stop[slot] = False
            biases.is_stop[slot, list(stop_ids)] = True
            # The first output token is drawn at the prompt's last position.
            biases.may_stop_from[slot] = len(prompt) - 1 + params.min_tokens

    def record(self, tokens: Tensor, kept: Tensor) -> None:
        """Count the emitted tokens [B, P] where `kept` is set."""
        if self.settings.penalties is not None:
            self.settings.penalties.output_counts.scatter_add_(1, tokens, kept.float())
