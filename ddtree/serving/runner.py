"""vLLM's worker and model runner, with a tree in place of the chain of drafts.

A tree's nodes take consecutive KV slots, as a chain's would. After the walk the accepted path is moved to
the front, so the scheduler, the drafter and the metrics all see an accepted chain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits
from vllm.v1.worker.gpu_worker import Worker

from .scheduling.scheduler import TreeOutput
from .scheduling.sizing import FREE_ROWS, Ladder, StepCosts
from .startup.capture import allow_small_cache, covering
from .startup.checks import check_config, check_model
from .startup.connectors import paused
from .startup.costs import measure_step_costs
from .traffic.log import check_folder
from .traffic.recorder import TrafficRecorder
from .verifying.deltanet import size_pages_without_drafts, tree_layers
from .verifying.sampler import TreeSampler
from .verifying.step import Step, cut_to_fit, rest_of, tree_sizes
from .verifying.verifier import Verifier

logger = init_logger(f"vllm.{__name__}")


class TreeWorker(Worker):
    def _make_model_runner(self) -> "TreeRunner":
        check_config(self.vllm_config)
        if self.rank == 0 and (recording := self.speculative_config.speculator_config.recording):
            check_folder(recording.folder)
        # The scheduler admits no more than this, so buffers and graphs for more would be wasted.
        scheduler = self.scheduler_config
        scheduler.max_num_seqs = scheduler.max_num_active_seqs or scheduler.max_num_seqs
        return TreeRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        if not self.cache_config.enable_extensible_kv_cache:
            self._finish_starting()
        return times

    def extend_kv_cache(self, num_blocks: int) -> None:
        """An extensible cache has almost no blocks before this."""
        super().extend_kv_cache(num_blocks)
        self._finish_starting()

    def _finish_starting(self) -> None:
        """Time the steps, and then begin to record."""
        runner = self.model_runner
        config = runner.speculator.config
        runner.stop_recording()
        is_automatic = runner.ladder.prescribed is None
        costs = self._measure_step_costs() if is_automatic or config.times_for_recording else None
        if is_automatic:
            runner.step_costs = runner.unsent_costs = costs
        if self.rank == 0 and config.recording:
            runner.recorder = TrafficRecorder(runner, config.recording, costs)

    def _measure_step_costs(self) -> StepCosts | None:
        runner = self.model_runner
        try:
            with runner.eplb.suppress(), paused(runner.kv_connector):
                costs: StepCosts = measure_step_costs(self)
        except Exception:  # Sizes only affect speed, so no failure here is worth the server.
            logger.exception(
                'Timing steps failed, so with "size": "auto" trees share %d rows a step.', FREE_ROWS
            )
            runner.drop_requests()
            return None
        if self.rank == 0:
            logger.info("Milliseconds a step:\n%s", costs)
        return costs


@dataclass(frozen=True)
class Pending:
    """What a step with trees keeps until its commit."""

    positions: Tensor  # [nodes]: vLLM's own, which are consecutive
    context_bounds: np.ndarray  # [trees]


class TreeRunner(GPUModelRunner):
    cudagraph_manager: Any
    verifier: Verifier
    pending: Pending | None = None
    paths: np.ndarray | None = None  # [B, P], valid once the step's output has reached the host
    step_costs: StepCosts | None = None
    unsent_costs: StepCosts | None = None
    recorder: TrafficRecorder | None = None

    @property
    def ladder(self) -> Ladder:
        ladder: Ladder = self.speculator.ladder
        return ladder

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with tree_layers():
            super().load_model(*args, **kwargs)
        drafter = self.speculator
        state = self.model_state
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
        allow_small_cache(self.compilation_config)
        super().initialize_kv_cache(*args, **kwargs)
        self.verifier.bind()
        self.cudagraph_manager = self._graphs_for_ladder(self.cudagraph_manager.cudagraph_mode)

    def _graphs_for_ladder(self, graph_mode: Any) -> Any:
        requests_by_rows = {size + 1: most for size, most in self.ladder.most_requests.items()}
        if 1 in requests_by_rows:  # Plain decoding runs on vLLM's backends, whose buffers end at this bound.
            bound = self.compilation_config.max_cudagraph_capture_size
            requests_by_rows[1] = min(requests_by_rows[1], bound, self.kv_cache_config.num_blocks)
        rows = max(self.ladder.max_rows, requests_by_rows.get(1, 0))
        return ModelCudaGraphManager(
            covering(self.vllm_config, self.max_num_reqs, rows),
            self.device,
            graph_mode,
            decode_query_lens=requests_by_rows,
            lora_capture_cases=self.lora_capture_cases,
        )

    def profile_cudagraph_memory(self) -> int:
        """vLLM makes a cache for this, whose memory the real one needs."""
        graph_bytes: int = super().profile_cudagraph_memory()
        self.verifier.unbind()
        torch.accelerator.empty_cache()
        return graph_bytes

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        graph_bytes: int = super().capture_model(profile_only=profile_only)
        if self.cudagraph_manager.needs_capture() and not profile_only:
            self.verifier.capture()
        return graph_bytes

    @torch.inference_mode()
    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """vLLM profiles one row of logits a request, and a step has one a node."""
        super()._dummy_sampler_run(hidden_states)
        rows = self.ladder.max_rows + self.max_num_reqs
        logits = self.model.compute_logits(hidden_states[:1].repeat(rows, 1))
        torch.empty_like(logits[: get_max_chunk_logits(self.vocab_size)], dtype=torch.float32)

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        return super().execute_model(cut_to_fit(scheduler_output, self.ladder), *args, **kwargs)

    def drop_requests(self) -> None:
        """Forget all requests, and any step that they left half done."""
        self.pending = None
        self.execute_model_state: Any = None
        for request_id in list(self.req_states.req_id_to_index):
            self._remove_request(request_id)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        self.rejection_sampler.chains.admit(scheduler_output)
        if self.recorder:
            self.recorder.admit(scheduler_output.scheduled_new_reqs)

    def _remove_request(self, req_id: str) -> bool:
        """vLLM calls this for a request that has finished, was cancelled or is preempted."""
        if self.recorder:
            self.recorder.leave(req_id)
        return bool(super()._remove_request(req_id))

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
        if for_capture and batch.num_tokens > batch.num_reqs:  # a dummy batch of trees of one size
            sizes = [batch.num_tokens // batch.num_reqs] * batch.num_reqs
            return Step({}, self.verifier.lay_out(batch.idx_mapping[:0], sizes, self.max_model_len))
        sizes = tree_sizes(batch)
        if not sizes:
            return build(batch, graph_mode, tables, slot_mappings, *args, for_capture=for_capture)

        trees = len(sizes)
        nodes = sum(sizes)
        context_bounds = batch.num_computed_tokens_np[:trees]
        runs = self.verifier.lay_out(batch.idx_mapping[:trees], sizes, int(context_bounds.max()))
        self.pending = Pending(batch.positions[:nodes].clone(), context_bounds)
        batch.input_ids[:nodes].clamp_(min=0)
        for run in runs:  # The KV slots have already been derived from the consecutive positions.
            torch.add(run.nodes.context[:, None], run.nodes.depth, out=run.view(batch.positions))
        if trees == batch.num_reqs:
            return Step({}, runs)
        tables = tuple(table[trees:].clone() for table in tables)
        rest = build(rest_of(batch, trees, nodes), graph_mode, tables, slot_mappings[:, nodes:], *args)
        return Step(rest, runs)

    def sample_tokens(self, grammar_output: Any) -> Any:
        self.paths = None
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if output is not None and self.recorder:
            self.recorder.step(step.input_batch, output, has_drafted=step.num_spec_tokens_to_schedule > 0)
        if output is not None and self.step_costs is not None:
            output.model_runner_output = TreeOutput.of(
                output.model_runner_output, self.paths, self.unsent_costs
            )
            self.unsent_costs = None
        return output

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if self.pending:
            input_batch.positions[: len(self.pending.positions)] = self.pending.positions
        self.rejection_sampler.chains.follow_grammars(grammar_output)
        sampled = super().sample(hidden_states, input_batch, grammar_output)
        if self.pending and self.step_costs is not None:
            # This copy is queued before that of the tokens, which vLLM waits for.
            self.paths = async_copy_to_np(self.speculator.trees.path[input_batch.idx_mapping])
        return sampled

    def _get_num_drafted_and_verified(self, input_batch: Any) -> tuple[Tensor | None, Tensor | None]:
        """The nodes that a step's size cuts off cost nothing, so the metrics don't count them as drafted."""
        _, verified = super()._get_num_drafted_and_verified(input_batch)
        return verified, verified

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        if self.pending:
            self.verifier.commit(self.pending.context_bounds)
            self.pending = None
        super().postprocess_sampled(*args, **kwargs)

    def stop_recording(self) -> None:
        if self.recorder:
            self.recorder.close()
            self.recorder = None

    def shutdown(self) -> None:
        self.stop_recording()
        self.__dict__.pop("verifier", None)  # It holds the layers and graphs.
        super().shutdown()


def _with_committed_state(
    postprocess: Callable[..., None], slots: Tensor, _: Tensor, computed: Tensor
) -> None:
    """vLLM reads the accepted count as an offset into per-draft states. The commit leaves no offset."""
    postprocess(slots, 1, computed)
