"""Acceptance: vLLM's sampler draws at every node, and the walk follows the draws."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ..kernels.backend import Kernels
from .trees import Trees

BUILT_IN_PROCESSORS = 3  # logit bias, penalties and bad words


def needs_chain(sampler: Any, slot: int, params: Any) -> bool:
    """Whether a processor of the admitted request reads the rows before a draft as that draft's history."""
    custom = len(sampler.logits_processors) > BUILT_IN_PROCESSORS
    return bool(
        sampler.penalties_state.use_penalty[slot]
        or params.bad_words_token_ids
        or params.structured_outputs is not None
        or params.thinking_token_budget is not None
        or (custom and sampler.may_mask_logits[slot])  # vLLM doesn't record which processor took it
    )


class TreeSampler(RejectionSampler):
    """The base class cuts a batch into chunks of requests, and reports log-probabilities and counts."""

    def __init__(self, sampler: Any, config: Any, trees: Trees, kernels: Kernels) -> None:
        super().__init__(sampler, config, trees.parent.device)
        self.trees, self.kernels = trees, kernels

    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: Any,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The processed logits [rows, vocabulary], the emitted tokens [B, P] and their count [B]."""
        sampler, trees, states = self.sampler, self.trees, self.sampler.sampling_states
        pos = pos - expanded_local_pos + trees.depth[expanded_idx_mapping, expanded_local_pos]
        processed = sampler.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        # The noise is keyed by seed, position and token, so each node gets the draw of plain decoding.
        drawn = gumbel_sample(
            processed,
            expanded_idx_mapping,
            states.temperature.gpu,
            states.seeds.gpu,
            pos,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=sampler.use_fp64_gumbel,
        )

        rows = cu_num_logits[:-1, None] + torch.arange(trees.size, device=logits.device)  # [B, N]
        tokens = F.pad(sampler.req_states.draft_tokens[idx_mapping], (1, 0))
        tokens = torch.where(rows < cu_num_logits[1:, None], tokens, -1)  # nodes that were not scheduled
        drawn = drawn[rows.clamp(max=len(drawn) - 1)]
        path, count = self.kernels.accept_walk(tokens, trees.parent[idx_mapping], drawn, trees.max_depth)
        trees.path[idx_mapping], trees.count[idx_mapping] = path, count

        if sampler.return_sampling_mask or sampler.get_logprobs_dims(idx_mapping_np) is not None:
            source, destination = trees.moves(idx_mapping, cu_num_logits)
            logits[destination] = logits[source]
            if processed is not logits:
                processed[destination] = processed[source]
        return processed, drawn.gather(1, path), count.int()
