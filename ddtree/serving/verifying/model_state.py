"""vLLM's model state, with a step's trees laid out beside the attention metadata of its other requests.

Graph capture builds its metadata through the model state too, without passing the runner.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits
from vllm.v1.worker.utils import AttentionGroup

from .step import Step, count_trees, rest_of

if TYPE_CHECKING:
    from ..runner import TreeRunner


@dataclass(frozen=True)
class Pending:
    """What a step with trees keeps until its commit."""

    positions: Tensor  # [the trees' rows]: vLLM's own, which are consecutive
    context_bounds: np.ndarray  # [trees]


class TreeModelState(DefaultModelState):
    def __init__(self, runner: "TreeRunner") -> None:
        super().__init__(runner.vllm_config, runner.model, runner.encoder_cache, runner.device)
        self.runner = runner
        self.pending: Pending | None = None

    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: CUDAGraphMode,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        attn_groups: list[list[AttentionGroup]],
        kv_cache_config: KVCacheConfig,
        for_capture: bool = False,
    ) -> dict[str, object]:
        batch, verifier = input_batch, self.runner.verifier
        caches = attn_groups, kv_cache_config
        self.pending = None
        trees = count_trees(batch)
        if for_capture and batch.num_tokens > batch.num_reqs:  # a dummy batch of equal trees
            reach = self.runner.ladder.reach(batch.num_tokens // batch.num_reqs - 1, batch.num_reqs)
            nodes = verifier.lay_out(batch.idx_mapping[:0], batch.num_reqs, reach, self.max_model_len)
            return Step({}, nodes, batch.num_tokens)
        if not trees:
            return super().prepare_attn(
                batch, cudagraph_mode, block_tables, slot_mappings, *caches, for_capture
            )

        rows = int(batch.query_start_loc_np[trees])
        context_bounds = batch.num_computed_tokens_np[:trees]
        reach = int(batch.num_draft_tokens_per_req.max())
        nodes = verifier.lay_out(batch.idx_mapping[:trees], trees, reach, int(context_bounds.max()))
        self.pending = Pending(batch.positions[:rows].clone(), context_bounds)
        batch.input_ids[:rows].clamp_(min=0)
        # The KV slots have already been derived from the consecutive positions.
        slot, node = batch.expanded_idx_mapping[:rows], batch.expanded_local_pos[:rows]
        batch.positions[:rows] += verifier.trees.depth[slot, node] - node
        if trees == batch.num_reqs:
            return Step({}, nodes, rows)
        rest = rest_of(batch, trees, rows)
        tables = tuple(table[trees:].clone() for table in block_tables)
        metadata = super().prepare_attn(rest, cudagraph_mode, tables, slot_mappings[:, rows:], *caches)
        return Step(metadata, nodes, rows)

    def remove_request(self, req_id: str) -> None:
        """vLLM calls this for a request that has finished, was cancelled or is preempted."""
        if self.runner.recorder:
            self.runner.recorder.leave(req_id)
        super().remove_request(req_id)

    def dummy_sampler_run(self, sampler: Sampler, hidden_states: Tensor) -> bool:
        """Take the largest step's memory, since vLLM profiles one row of logits a request and no attention.

        Returns False, so that vLLM's own run follows.
        """
        runner = self.runner
        torch.empty(runner.attention_bytes, dtype=torch.uint8, device=self.device)
        rows = min(runner.ladder.max_rows + self.max_num_reqs, self.max_num_tokens)
        logits = self.model.compute_logits(hidden_states[:1].repeat(rows, 1))
        torch.empty_like(logits[: get_max_chunk_logits(runner.vocab_size)], dtype=torch.float32)
        return False


class HybridTreeModelState(TreeModelState, MambaHybridModelState):
    """The same for a target with DeltaNet layers."""

    def postprocess_state(
        self, idx_mapping: Tensor, num_sampled: Tensor, num_computed_tokens: Tensor
    ) -> None:
        """vLLM reads the accepted count as an offset into per-draft states. The commit leaves no offset."""
        super().postprocess_state(idx_mapping, 1, num_computed_tokens)

    def copy_states(self, slots: Tensor, from_column: Tensor, to_column: Tensor) -> None:
        """Copy all layers' states between two columns [B] of the block table, unless the first is -1."""
        no_offset = slots.new_zeros(self.max_num_reqs + 1, dtype=torch.int32)
        # vLLM's copy takes its columns by request slot.
        sources = no_offset.scatter(0, slots, from_column.int())
        destinations = no_offset.scatter(0, slots, to_column.int())
        self._mamba_ctx.run_fused_precopy(len(slots), destinations, sources, no_offset, slots)


# By the state that vLLM has chosen for the target.
TREE_STATES = {DefaultModelState: TreeModelState, MambaHybridModelState: HybridTreeModelState}
