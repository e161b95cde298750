"""The standalone engine's draw in place of vLLM's, so that a seed gives the same text in both."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.states import RequestState

from ...kernels.backend import Kernels
from ...kernels.nodes import Nodes
from ...kernels.sampling.draw_ref import DrawSettings
from ...sampling import SamplingParams, Stages
from ...target.sampler import Sampler
from . import DRAW_KEY, HELD_BACK_KEY

GREEDY = SamplingParams(temperature=0, seed=0)  # for vLLM's own warm-up, and for texts that are only read
EVERY_STAGE = Stages(random=True, filters=True, penalties=True, logit_bias=True)


class Draws:
    """Settings are kept by vLLM's request slot. A step has B requests, with one row of logits each."""

    def __init__(self, req_states: RequestState, kernels: Kernels, device: torch.device) -> None:
        self.req_states = req_states
        self.kernels = kernels
        self.device = device
        self.sampler = Sampler(req_states.max_num_reqs, req_states.vocab_size, EVERY_STAGE, device)
        self.params = [GREEDY] * req_states.max_num_reqs

    def admit(self, request: NewRequestData) -> None:
        """After a preemption a request comes again, with its output so far."""
        slot = self.req_states.req_id_to_index[request.req_id]
        asked = request.sampling_params.extra_args or {}
        params = self.params[slot] = SamplingParams(**asked[DRAW_KEY]) if DRAW_KEY in asked else GREEDY
        assert params.seed is not None
        tokens = torch.tensor(request.prefill_token_ids, device=self.device)
        prompt = tokens[: request.prompt_len]
        self.sampler.admit(slot, params, params.seed, prompt, asked.get(HELD_BACK_KEY, ()))
        output = tokens[request.prompt_len :]
        self._count(torch.full_like(output, slot), output, torch.ones_like(output))

    def __call__(
        self,
        logits: Tensor,
        expanded_slots: Tensor,
        slots: Tensor,
        slots_on_host: np.ndarray,
        positions: Tensor,
        tokens: Tensor,
        *unused: object,
        **unused_too: object,
    ) -> tuple[Tensor, Tensor]:
        """As vLLM's `Sampler.sample`: the draws [B] from logits [B, V], and those logits."""
        slots = slots.long()
        stages = Stages.needed_by([self.params[slot] for slot in slots_on_host])
        settings = self._settings(slots, stages)
        roots = Nodes.chain(positions, 1, self.req_states.max_model_len)
        rows = logits[:, None].contiguous()  # [B, 1, V]
        drawn, _ = self.kernels.draw_tokens(rows, settings, tokens.long()[:, None], roots)
        if stages.penalties:
            # vLLM discards the draw after any chunk of a prompt but the last.
            is_emitted = positions + 1 >= self.req_states.prefill_len.gpu[slots]
            self._count(slots, drawn[:, 0], is_emitted)
        return drawn[:, 0], logits

    def _settings(self, slots: Tensor, stages: Stages) -> DrawSettings:
        """The rows of `slots` [B], in the parts that the step needs."""
        needed = stages.random, stages.filters, stages.penalties, stages.logit_bias or stages.min_tokens
        parts: list[Any] = [
            type(part)(*(column[slots] for column in part)) if part and is_needed else None
            for part, is_needed in zip(self.sampler.settings, needed, strict=True)
        ]
        return DrawSettings(*parts)

    def _count(self, slots: Tensor, tokens: Tensor, times: Tensor) -> None:
        penalties = self.sampler.settings.penalties
        assert penalties is not None
        penalties.output_counts.index_put_((slots, tokens), times.float(), accumulate=True)
