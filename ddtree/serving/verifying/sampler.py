"""Acceptance: vLLM's sampler draws at every node, and the walk follows the draws.

Shapes: R rows of logits, one for each scheduled node; V tokens in the vocabulary; B requests; N nodes in a
whole tree; P the longest path.
"""

from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import SpeculativeConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ddtree.kernels.backend import Kernels

from ..drafting.trees import Trees
from .chains import Chains
from .paths import Paths, process_logits


class TreeSampler(RejectionSampler):
    """The base class cuts a batch into chunks of requests, and reports log-probabilities and counts."""

    def __init__(
        self,
        sampler: Sampler,
        config: SpeculativeConfig,
        trees: Trees,
        kernels: Kernels,
        fallbacks: Counter[str],
    ) -> None:
        super().__init__(sampler, config, trees.parent.device)
        self.trees = trees
        self.kernels = kernels
        self.chains = Chains(sampler, trees, fallbacks)
        self.most_nodes = 0  # of a request in this step

    def __call__(self, logits: Tensor, input_batch: InputBatch, draft_logits: None = None) -> SamplerOutput:
        self.most_nodes = int(input_batch.num_draft_tokens_per_req.max())
        return super().__call__(logits, input_batch, draft_logits)

    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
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
        paths = Paths(context, sampler.req_states, trees.parent, depth, min(trees.max_depth, self.most_nodes))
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
        self._put_paths_first(logits, processed, idx_mapping, idx_mapping_np, cu_num_logits)
        return processed, emitted, count.int()

    def _put_paths_first(
        self, raw: Tensor, processed: Tensor, slots: Tensor, host_slots: np.ndarray, bounds: Tensor
    ) -> None:
        """vLLM reports log-probabilities and sampling masks from a request's first rows of logits [R, V].

        A row is a megabyte, so only the requests that ask are moved, in the one tensor that is read.
        """
        sampler = self.sampler
        asks = sampler.sampling_states.num_logprobs[host_slots] != NO_LOGPROBS
        asks |= sampler.logprob_token_ids_state.num_token_ids.np[host_slots] > 0
        reported = processed if sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES else raw
        moves = [(reported, asks)]
        if sampler.return_sampling_mask:  # It covers every request.
            moves = [(processed, np.ones_like(asks)), *([] if reported is processed else moves)]
        for logits, is_moved in moves:
            if is_moved.any():
                moved = async_tensor_h2d(is_moved.nonzero()[0], device=slots.device)
                source, destination = self.trees.moves(
                    slots[moved], bounds[moved], bounds[moved + 1], self.most_nodes
                )
                logits[destination] = logits[source]

    def _walk(self, drawn: Tensor, slots: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Follow the draws [R] and keep the paths. Request b has the rows from bounds[b] to bounds[b + 1]."""
        trees = self.trees
        rows = bounds[:-1, None] + torch.arange(trees.size, device=drawn.device)  # [B, N]
        tokens = F.pad(self.sampler.req_states.draft_tokens[slots], (1, 0))
        tokens = torch.where(rows < bounds[1:, None], tokens, -1)  # The other nodes were not verified.
        tokens = self.chains.drop_wrongly_masked(tokens, slots)
        drawn = drawn[rows.clamp(max=len(drawn) - 1)]
        path, count = self.kernels.accept_walk(tokens, trees.parent[slots], drawn, trees.max_depth)
        trees.path[slots] = path
        trees.count[slots] = count
        return drawn.gather(1, path), count
