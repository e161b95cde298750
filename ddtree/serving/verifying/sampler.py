"""Acceptance: vLLM's sampler draws at every node, and the walk follows the draws.

Shapes: R rows of logits, one for each scheduled node; V tokens in the vocabulary; B requests; N nodes in a
whole tree; P the longest path.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ddtree.kernels.backend import Kernels

from ..drafting.trees import Trees
from .chains import Chains
from .paths import Paths, process_logits


class TreeSampler(RejectionSampler):
    """The base class cuts a batch into chunks of requests, and reports log-probabilities and counts."""

    def __init__(self, sampler: Any, config: Any, trees: Trees, kernels: Kernels) -> None:
        super().__init__(sampler, config, trees.parent.device)
        self.trees = trees
        self.kernels = kernels
        self.chains = Chains(sampler, trees)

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
        """The processed logits [R, V], the emitted tokens [B, P] and their count [B]."""
        sampler, trees = self.sampler, self.trees
        depth = trees.depth[expanded_idx_mapping, expanded_local_pos]
        context = LogitsContext(
            expanded_idx_mapping=expanded_idx_mapping,
            idx_mapping=idx_mapping,
            idx_mapping_np=idx_mapping_np,
            expanded_local_pos=expanded_local_pos,
            input_ids=draft_sampled,
            pos=pos - expanded_local_pos + depth,
            seq_lens_upper_bound_np=seq_lens_upper_bound_np,
        )
        paths = Paths(context, sampler.req_states, trees.parent, depth, trees.max_depth)
        processed = process_logits(sampler, logits, paths)
        # The noise is keyed by seed, position and token, so each node gets the draw of plain decoding.
        drawn = gumbel_sample(
            processed,
            expanded_idx_mapping,
            sampler.sampling_states.temperature.gpu,
            sampler.sampling_states.seeds.gpu,
            context.pos,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=sampler.use_fp64_gumbel,
        )
        emitted, count = self._walk(drawn, idx_mapping, cu_num_logits)

        if sampler.return_sampling_mask or sampler.get_logprobs_dims(idx_mapping_np) is not None:
            source, destination = trees.moves(idx_mapping, cu_num_logits)
            logits[destination] = logits[source]
            if processed is not logits:
                processed[destination] = processed[source]
        return processed, emitted, count.int()

    def _walk(self, drawn: Tensor, slots: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Follow the draws [R] and keep the paths. Request b has the rows from bounds[b] to bounds[b + 1]."""
        trees = self.trees
        rows = bounds[:-1, None] + torch.arange(trees.size, device=drawn.device)  # [B, N]
        tokens = F.pad(self.sampler.req_states.draft_tokens[slots], (1, 0))
        tokens = torch.where(rows < bounds[1:, None], tokens, -1)  # The other nodes were not scheduled.
        tokens = self.chains.drop_wrongly_masked(tokens, slots)
        drawn = drawn[rows.clamp(max=len(drawn) - 1)]
        path, count = self.kernels.accept_walk(tokens, trees.parent[slots], drawn, trees.max_depth)
        trees.path[slots] = path
        trees.count[slots] = count
        return drawn.gather(1, path), count
