"""vLLM's worker and model runner, with a tree in place of the chain of drafts.

A tree's nodes take consecutive KV slots, as a chain's would. After the walk the accepted path is moved to
the front, so the scheduler, the drafter and the metrics all see an accepted chain.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput, async_copy_to_np
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, ExecuteModelState, GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from ..kernels.backend import TORCH
from .drafting.speculator import TreeSpeculator
from .scheduling.scheduler import TreeOutput
from .scheduling.sizing import FREE_ROWS, Ladder, StepCosts
from .seam import check_seam, patch, wrap
from .startup.capture import describe_sizes, target_graphs
from .startup.checks import check_config, check_model
from .startup.costs import measure_step_costs
from .startup.kernels import reference_bytes
from .startup.tree_choice import drop_dear_builder
from .traffic.recorder import TrafficRecorder
from .verifying.deltanet import pages_without_drafts, tree_layers
from .verifying.masks import RowMasks
from .verifying.model_state import TREE_STATES, TreeModelState
from .verifying.sampler import TreeSampler
from .verifying.sharing import Sharing
from .verifying.step import cut_to_fit
from .verifying.verifier import Verifier

logger = init_logger(f"vllm.{__name__}")


class TreeWorker(Worker):
    model_runner: "TreeRunner"

    def _make_model_runner(self) -> "TreeRunner":
        check_seam()
        check_config(self.vllm_config)
        if self.rank == 0 and (recording := self.speculative_config.speculator_config.recording):
            recording.check_folder()
        # The scheduler admits no more than this, so buffers and graphs for more would be wasted.
        scheduler = self.scheduler_config
        scheduler.max_num_seqs = scheduler.max_num_active_seqs or scheduler.max_num_seqs
        return TreeRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = super().compile_or_warm_up_model()
        if not self.cache_config.enable_extensible_kv_cache:
            self._finish_starting()
        return times

    def extend_kv_cache(self, num_blocks: int) -> None:
        """An extensible cache has almost no blocks before this."""
        super().extend_kv_cache(num_blocks)
        self._finish_starting()

    def _finish_starting(self) -> None:
        """Time the steps, and then begin to count and to record."""
        runner = self.model_runner
        config = runner.speculator.config
        runner.stop_recording()
        if self.rank == 0:
            logger.info("ddtree's sizes:\n%s", describe_sizes(self.vllm_config, runner.ladder))
        is_automatic = runner.ladder.prescribed is None
        costs = self._measure_step_costs() if is_automatic or config.times_for_recording else None
        runner.step_costs = costs if is_automatic else None
        runner.unsent = {"step_costs": runner.step_costs, "serving": runner.speculator.serving}
        if self.rank == 0 and config.recording:
            runner.recorder = TrafficRecorder(runner, config.recording, costs)

    def _measure_step_costs(self) -> StepCosts | None:
        runner = self.model_runner
        runner.kv_connector.set_disabled(True)  # No scheduler makes these steps, as in vLLM's warm-up.
        try:
            with runner.eplb.suppress():
                costs: StepCosts = measure_step_costs(self)
                if drop_dear_builder(runner, costs):
                    costs = measure_step_costs(self)
        except Exception as error:
            if self.parallel_config.world_size > 1:
                logger.exception('Timing steps failed, so all ranks stop. "size": "fixed" needs no timing.')
                # The others wait for this rank inside the step, where only its process's end reaches them.
                raise SystemExit(1) from error
            # Sizes only affect speed, so with one rank no failure here is worth the server.
            logger.exception(
                'Timing steps failed, so with "size": "auto" trees share %d rows a step.', FREE_ROWS
            )
            runner.drop_requests()
            runner.fallbacks["untimed"] = 1
            return None
        finally:
            runner.kv_connector.set_disabled(False)
        if self.rank == 0:
            logger.info("Milliseconds a step:\n%s", costs)
        return costs


class TreeRunner(GPUModelRunner):
    speculator: TreeSpeculator
    model_state: TreeModelState
    rejection_sampler: TreeSampler
    structured_outputs_worker: RowMasks
    cudagraph_manager: ModelCudaGraphManager
    execute_model_state: ExecuteModelState | None
    verifier: Verifier

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.ladder: Ladder = self.speculator.ladder
        self.attention_bytes = 0  # the working memory of attention, if its reference stands in
        self.page_sizing = ExitStack()  # a patch that lasts from loading until the cache is made
        self.fallbacks: Counter[str] = Counter()  # since the start, by cause
        self.step_costs: StepCosts | None = None
        self.recorder: TrafficRecorder | None = None
        self.sharing: Sharing | None = None  # the latest step's, if it had room for more nodes than it took
        # Fields of the next `TreeOutput`. Its arrays are valid once the step's tokens have reached the host.
        self.unsent: dict[str, Any] = {}

    def load_model(self, *args: object, **kwargs: object) -> None:
        with tree_layers():
            super().load_model(*args, **kwargs)
        drafter = self.speculator
        layers = get_layers_from_vllm_config(self.vllm_config, AttentionLayerBase)
        layers = {name: layer for name, layer in layers.items() if name not in drafter.draft_attn_layer_names}
        state_class = type(self.model_state)
        check_model(state_class, layers, self.dtype)
        if drafter.kernels.tree_attention is TORCH.tree_attention:
            self.attention_bytes = reference_bytes(self.vllm_config)
        self.fallbacks["kernel"] = len(drafter.stand_ins)

        del self.model_state  # first, so that ours takes its memory
        self.model_state = TREE_STATES[state_class](self)
        self.verifier = Verifier(self, layers, drafter.trees, drafter.kernels)
        self.rejection_sampler = TreeSampler(
            self.sampler, self.speculative_config, drafter.trees, drafter.kernels, self.fallbacks
        )
        self.structured_outputs_worker = RowMasks(self.structured_outputs_worker)
        if self.verifier.deltanets:
            self.page_sizing = pages_without_drafts(type(self.model))

    def initialize_kv_cache(self, *args: object, **kwargs: object) -> None:
        self.page_sizing.close()
        # No step can have more requests than the cache has blocks, so it is enough that no graph has.
        with wrap(self.compilation_config, "resolve_cudagraph_mode_and_sizes", _for_any_requests):
            super().initialize_kv_cache(*args, **kwargs)
        self.verifier.bind()
        blocks = self.kv_cache_config.num_blocks
        config, requests_by_rows = target_graphs(self.vllm_config, self.ladder, blocks)
        self.cudagraph_manager = ModelCudaGraphManager(
            config,
            self.device,
            self.cudagraph_manager.cudagraph_mode,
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

    def execute_model(self, scheduler_output: SchedulerOutput, *args: object, **kwargs: object) -> object:
        return super().execute_model(cut_to_fit(scheduler_output, self.ladder), *args, **kwargs)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        """Trees of any sizes replay the graph of equal ones, so vLLM is told that they are such."""
        state, rows_each = super().gather_batch_req_state(scheduler_output, dummy_run)
        self.sharing = None
        if state is None or state.num_draft_tokens_np is None:
            return state, rows_each
        room = state.num_draft_tokens_np  # [B]
        nodes = int(room.sum())
        size = getattr(scheduler_output, "tree_size", room.max())  # vLLM's warm-up has no scheduler.
        if size < room.max():
            starts, most_logits = self.input_buffers.query_start_loc, get_max_chunk_logits(self.vocab_size)
            self.sharing = Sharing(self.speculator.trees, room, size, starts, most_logits)
            nodes = self.sharing.nodes
        has_only_trees = room.all() and state.decode_graph_eligible
        if has_only_trees and (graph_size := self.ladder.graph_size(len(room), nodes, room.max())):
            return state._replace(num_tokens=len(room) * (graph_size + 1)), graph_size + 1
        return state._replace(num_tokens=self._count_rows(state)), None

    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        state: BatchReqState,
        graph: BatchExecutionDescriptor,
        num_active_loras: int,
    ) -> InputBatch:
        state = state._replace(num_tokens=self._count_rows(state))
        # With this, the sampler takes the requests' bounds from the device.
        self.rejection_sampler.enable_adaptive_verification = bool(self.sharing and self.sharing.by_chance)
        with patch(self, "adaptive_verification", self.sharing):
            return super().prepare_inputs(scheduler_output, state, graph, num_active_loras)

    def _count_rows(self, state: BatchReqState) -> int:
        left_out = self.sharing.room.sum() - self.sharing.nodes if self.sharing else 0
        return int(state.num_scheduled_tokens.sum() - left_out)

    def drop_requests(self) -> None:
        """Forget all requests, and any step that they left half done."""
        self.model_state.pending = None
        self.execute_model_state = None
        finish = SchedulerOutput.make_empty()
        finish.finished_req_ids = set(self.req_states.req_id_to_index)
        self.finish_requests(finish)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        self.rejection_sampler.chains.admit(scheduler_output)
        if self.recorder:
            with self.recorder.containing_faults():
                self.recorder.record_arrivals(scheduler_output.scheduled_new_reqs)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncOutput | None:
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if output is None or step is None:
            return output
        if self.recorder:
            with self.recorder.containing_faults():
                self.recorder.record_step(step.input_batch, output, step.num_spec_tokens_to_schedule > 0)
        self.fallbacks["nonfinite_draft"] = self.speculator.finite_watch.not_finite
        usual = output.model_runner_output
        inherited = {column.name: getattr(usual, column.name) for column in fields(usual)}
        output.model_runner_output = TreeOutput(**inherited, **self.unsent, fallbacks=dict(self.fallbacks))
        self.unsent = {}
        return output

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> object:
        if pending := self.model_state.pending:
            input_batch.positions[: len(pending.positions)] = pending.positions
        self.rejection_sampler.chains.follow_grammars(grammar_output)
        sampled = super().sample(hidden_states, input_batch, grammar_output)
        if pending:  # These copies are queued before that of the tokens, which vLLM waits for.
            trees = self.speculator.trees
            paths = trees.path[input_batch.idx_mapping]
            self.unsent["tiers"] = async_copy_to_np(self.sharing.in_tiers(paths) if self.sharing else paths)
            self.unsent["first_choices"] = async_copy_to_np(trees.first_choices[input_batch.idx_mapping])
        return sampled

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> tuple[Tensor | None, Tensor | None]:
        """The nodes that a step's size cuts off cost nothing, so the metrics don't count them as drafted."""
        _, verified = super()._get_num_drafted_and_verified(input_batch)
        return verified, verified

    def postprocess_sampled(self, *args: object, **kwargs: object) -> None:
        if pending := self.model_state.pending:
            self.verifier.commit(pending.context_bounds)
            self.model_state.pending = None
        super().postprocess_sampled(*args, **kwargs)

    def stop_recording(self) -> None:
        if self.recorder:
            self.recorder.close()
            self.recorder = None

    def shutdown(self) -> None:
        self.stop_recording()
        self.page_sizing.close()
        self.__dict__.pop("verifier", None)  # It holds the layers and graphs.
        super().shutdown()


def _for_any_requests(resolve: Callable[..., object], *args: object, **kwargs: object) -> object:
    return resolve(*args, **kwargs | {"max_num_reqs": None})
