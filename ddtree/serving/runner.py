"""vLLM's worker and model runner, with a tree in place of the chain of drafts.

A tree's nodes take consecutive KV slots, as a chain's would. After the walk the accepted path is moved to
the front, so the scheduler, the drafter and the metrics all see an accepted chain.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits
from vllm.v1.worker.gpu_worker import Worker

from .checks import check_config, check_model
from .deltanet import size_pages_without_drafts, tree_layers
from .sampler import TreeSampler, needs_chain
from .step import Step, rest_of, tree_sizes
from .verifier import Verifier


class TreeWorker(Worker):
    def _make_model_runner(self) -> "TreeRunner":
        check_config(self.vllm_config)
        # The scheduler admits no more than this, so buffers and graphs for more would be wasted.
        scheduler = self.scheduler_config
        scheduler.max_num_seqs = scheduler.max_num_active_seqs or scheduler.max_num_seqs
        return TreeRunner(self.vllm_config, self.device)


class TreeRunner(GPUModelRunner):
    verifier: Verifier
    # From a step with trees until its commit: vLLM's positions of the nodes, and bounds on the contexts.
    pending: tuple[Tensor, np.ndarray] | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with tree_layers():
            super().load_model(*args, **kwargs)
        drafter, state = self.speculator, self.model_state
        layers = get_layers_from_vllm_config(self.vllm_config, AttentionLayerBase)
        layers = {name: layer for name, layer in layers.items() if name not in drafter.draft_attn_layer_names}
        check_model(state, layers, self.dtype)
        self.verifier = Verifier(self, layers, drafter.trees, drafter.kernels)
        self.rejection_sampler = TreeSampler(
            self.sampler, self.speculative_config, drafter.trees, drafter.kernels
        )
        # Graph capture builds its metadata through the model state too, without passing the runner.
        state.prepare_attn = partial(self._build_metadata, state.prepare_attn)
        if self.verifier.deltanets:
            state.postprocess_state = partial(_with_committed_state, state.postprocess_state)
            size_pages_without_drafts(type(self.model))

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self.verifier.bind()

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        size: int = super().capture_model(profile_only=profile_only)
        if self.cudagraph_manager.needs_capture() and not profile_only:
            self.verifier.capture()
        return size

    @torch.inference_mode()
    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """vLLM profiles one row of logits a request, and a step has one a node."""
        super()._dummy_sampler_run(hidden_states)
        rows = self.max_num_reqs * self.decode_query_len
        logits = self.model.compute_logits(hidden_states[:1].repeat(rows, 1))
        torch.empty_like(logits[: get_max_chunk_logits(self.vocab_size)], dtype=torch.float32)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            slot = self.req_states.req_id_to_index[request.req_id]
            self.speculator.trees.chain_only[slot].fill_(
                needs_chain(self.sampler, slot, request.sampling_params)
            )
            # The scheduler may pad a prompt's last token to a full round before anything is drafted.
            self.req_states.draft_tokens[slot].fill_(-1)

    def _build_metadata(
        self,
        build: Callable[..., dict[str, Any]],
        batch: Any,
        graph_mode: Any,
        tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        *args: Any,
        for_capture: bool = False,
    ) -> dict[str, Any]:
        """`build` is vLLM's own `prepare_attn`."""
        self.pending = None
        if for_capture:  # only batches of whole trees replay a full graph
            sizes = [self.decode_query_len] * batch.num_reqs
            return Step({}, self.verifier.lay_out(batch.idx_mapping[:0], sizes, self.max_model_len))
        sizes = tree_sizes(batch)
        if not sizes:
            return build(batch, graph_mode, tables, slot_mappings, *args)

        trees, nodes = len(sizes), sum(sizes)
        context_bounds = batch.num_computed_tokens_np[:trees]
        runs = self.verifier.lay_out(batch.idx_mapping[:trees], sizes, int(context_bounds.max()))
        for request in np.flatnonzero(context_bounds == 0).tolist():  # a padded prompt of one token
            self.verifier.clear_state(request)
        self.pending = batch.positions[:nodes].clone(), context_bounds
        batch.input_ids[:nodes].clamp_(min=0)
        for run in runs:  # the KV slots have already been derived from the consecutive positions
            torch.add(run.nodes.context[:, None], run.nodes.depth, out=run.view(batch.positions))
        if trees == batch.num_reqs:
            return Step({}, runs)
        tables = tuple(table[trees:].clone() for table in tables)
        return Step(
            build(rest_of(batch, trees, nodes), graph_mode, tables, slot_mappings[:, nodes:], *args), runs
        )

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if self.pending:
            positions, _ = self.pending
            input_batch.positions[: len(positions)] = positions
        return super().sample(hidden_states, input_batch, grammar_output)

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        if self.pending:
            (_, context_bounds), self.pending = self.pending, None
            self.verifier.commit(context_bounds)
        super().postprocess_sampled(*args, **kwargs)

    def shutdown(self) -> None:
        self.__dict__.pop("verifier", None)  # it holds the layers and graphs
        super().shutdown()


def _with_committed_state(
    postprocess: Callable[..., None], slots: Tensor, _: Tensor, computed: Tensor
) -> None:
    """vLLM reads the accepted count as an offset into per-draft states. The commit leaves no offset."""
    postprocess(slots, 1, computed)
