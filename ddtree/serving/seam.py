"""All that the plugin takes from vLLM beyond its public names, and the check that vLLM still has it so.

docs/architecture.md has the steps for porting to a new release. This module imports no part of vLLM until
`check_seam` is called.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from pkgutil import resolve_name

from ..errors import DDTreeError
from . import WAY_BACK, check_release, installed_vllm, is_release

GPU = "vllm.v1.worker.gpu"
RUNNER = f"{GPU}.model_runner:GPUModelRunner"
DRAFTER = f"{GPU}.spec_decode.dflash.speculator:DFlashSpeculator"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
GRAMMARS = "vllm.v1.structured_output:StructuredOutputManager"
ATTENTION = "vllm.model_executor.layers.attention.attention:Attention"
DELTANET = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
PROCESSOR = f"{GPU}.sample.logits_processor.interface:LogitsProcessor"
LORA = "vllm.config:LoRAConfig"


@dataclass(frozen=True)
class Use:
    """One name in vLLM that has no promise of staying as it is."""

    owner: str  # a module, or "module:Class"
    name: str
    # Those of a function, since we override it or pass them by position. None for any other attribute.
    parameters: str | None = None
    release: str | None = None  # if only one needs it


# What is replaced while vLLM runs, by `patch` or `wrap`. Each acts only on an engine that serves trees.
PATCHES = (
    # A method is shown only the speculative config, and must also choose the scheduler and the graphs.
    Use("vllm.config:VllmConfig", "__post_init__", "self"),
    # A drafter that names its target would set the method and the budget, before any hook of ours runs.
    Use("vllm.engine.arg_utils", "maybe_override_with_speculators"),
    # With LoRA these want room in a step for every request's whole budget, which no step takes.
    Use(LORA, "verify_with_speculative_config", "self speculative_config scheduler_config", release="0.36"),
    Use("vllm.engine.arg_utils:EngineArgs", "create_speculative_config", release="0.35"),
    # It refuses a hybrid with fewer cache blocks than requests, as a 27B model has on 80 GB by default.
    Use("vllm.config:CompilationConfig", "resolve_cudagraph_mode_and_sizes"),
    # Pages are sized by the model's class and not by its layers, and so would be padded for the budget.
    Use("vllm.model_executor.models.interfaces:IsHybrid", "get_mamba_state_shape_from_config", "vllm_config"),
    # Trees attend in our kernel. `register_backend` can't do it for one engine alone: it holds for the whole
    # process, and vLLM keeps the first choice in a private cache.
    Use("vllm.v1.attention.backend:AttentionImpl", "forward"),
    Use(RUNNER, "adaptive_verification"),  # A step's rows are shared through its hooks, at a size of ours.
    Use(ATTENTION, "query_quant"),  # A tree's queries keep the model's dtype beside an FP8 cache.
    # vLLM doesn't record which processor took a request, and one that a custom one took needs a chain.
    Use(PROCESSOR, "add_request", "self req_idx sampling_params"),
    # With `target.backend=vllm` a seed must give the standalone engine's text.
    Use(f"{GPU}.sample.sampler:Sampler", "sample"),
    # It adds the `ddtree:*` series. A logger plugin would undo --disable-log-stats for every engine.
    Use("vllm.v1.metrics.loggers:StatLoggerManager", "__init__"),
)

PRIVATE_NAMES = (
    Use("vllm.v1.worker.gpu_worker:Worker", "_make_model_runner", "self"),  # Our runner replaces vLLM's.
    # Nodes that a step's size cuts off are not counted as drafted.
    Use(RUNNER, "_get_num_drafted_and_verified", "self input_batch"),
    Use(  # The walk replaces a chain's rejection sampling.
        f"{GPU}.spec_decode.rejection_sampler:RejectionSampler",
        "_verify",
        "self logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np "
        "expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np",
    ),
    # A tree's recurrence runs between the layer's own projections.
    Use(DELTANET, "_forward_core", "self mixed_qkv b a core_attn_out"),
    # It copies all layers' states in one launch, for prefix caching.
    Use(f"{GPU}.model_states.mamba_hybrid:MambaHybridModelState", "_mamba_ctx"),
    Use(ATTENTION, "_q_scale"),  # Queries are quantised for the backend as the layer would.
    Use(ATTENTION, "_k_scale"),  # Our kernel reads an FP8 cache.
    Use(ATTENTION, "_v_scale"),
    Use(DRAFTER, "_generate_draft"),  # Trees are built inside the drafter's graph.
    Use(DRAFTER, "_run_model"),  # It is the backbone's pass, without vLLM's choice of one token a row.
    Use(DRAFTER, "_num_graph_context_tokens", "self num_reqs"),  # Its graph would store too few rows.
    Use(SCHEDULER, "_needs_no_more_steps", "self request"),  # Such a request is no part of a step's load.
    # Drafting is skipped before the asynchronous scheduler makes room for drafts.
    Use(SCHEDULER, "_update_after_schedule", "self scheduler_output"),
    Use(GRAMMARS, "_get_reasoner", "self request"),  # Only an end of reasoning in one token suits a tree.
    Use(GRAMMARS, "_get_constraint_bounds"),  # It finds the node at which a grammar's masks begin to apply.
    Use(f"{GPU}.warmup", "_warmup_block_counter", "model_runner"),  # Timed steps need cache blocks.
    Use(f"{GPU}.sample.gumbel", "_log1p_neg_stable"),  # The builder must round the sampler's noise alike.
)

# Attributes that our subclasses and the runner set. If one were renamed, setting it would change nothing.
ASSIGNED = (
    Use(f"{GPU}.structured_outputs:StructuredOutputsWorker", "mask_stride"),
    Use(f"{GPU}.spec_decode.rejection_sampler:RejectionSampler", "enable_adaptive_verification"),
    Use("vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder", "use_spec_decode"),
    Use("vllm.model_executor.layers.logits_processor:LogitsProcessor", "head_dtype"),
    Use(DELTANET, "enable_fused_gdn_spec_decode"),
    Use(SCHEDULER, "dynamic_sd_lookup"),
    Use(RUNNER, "use_aux_hidden_state_outputs"),
)

# What `rest_of` does with each field of vLLM's batch, when it cuts the trees off its front.
BATCH_BY_REQUEST = """req_ids idx_mapping idx_mapping_np num_scheduled_tokens seq_lens_cpu_upper_bound
    num_computed_tokens_np prefill_len_np num_computed_prefill_tokens_np is_prefilling_np
    prefill_runs_as_decode_np""".split()
BATCH_BY_TOKEN = "input_ids positions is_padding".split()
BATCH_REBUILT = """num_reqs num_reqs_after_padding num_tokens num_tokens_after_padding num_draft_tokens
    query_start_loc query_start_loc_np seq_lens mamba_prefill_checkpoints""".split()
BATCH_KEPT = "has_prefill decode_graph_eligible has_structured_output_reqs".split()
# Of drafts, of logits, or of set-ups that are refused. As None, they fail loudly if a release reads them.
BATCH_CLEARED = """num_draft_tokens_per_req num_admitted_draft_tokens expanded_idx_mapping expanded_local_pos
    logits_indices cu_num_logits cu_num_logits_np dcp_local_seq_lens prompt_lens max_seq_len_np max_query_len
    fast_prefill pcp""".split()

# The structures that we slice, copy or fill in, with the fields that any supported release gives them.
FIELDS = {
    f"{GPU}.input_batch:InputBatch": [
        *BATCH_BY_REQUEST,
        *BATCH_BY_TOKEN,
        *BATCH_REBUILT,
        *BATCH_KEPT,
        *BATCH_CLEARED,
    ],
    f"{GPU}.model_runner:BatchReqState": """req_ids num_scheduled_tokens num_tokens num_draft_tokens_np
        idx_mapping_np prefill_len_np num_computed_prefill_tokens_np is_prefilling_np has_prefill
        prefill_runs_as_decode_np decode_graph_eligible max_seq_len_np""".split(),
    "vllm.v1.core.sched.output:SchedulerOutput": """scheduled_new_reqs scheduled_cached_reqs
        num_scheduled_tokens total_num_scheduled_tokens scheduled_spec_decode_tokens scheduled_encoder_inputs
        finished_req_ids free_encoder_mm_hashes encoder_input_updates iteration_details preempted_req_ids
        has_structured_output_requests has_structured_output_spec_decode pending_structured_output_tokens
        kv_connector_metadata has_sync_kv_loads has_pending_kv_transfers kv_checksum_scheduled
        aux_output_connector_metadata ec_connector_metadata new_block_ids_to_zero kv_cache_block_copies
        mamba_prefill_checkpoints kv_connector_block_state kv_checksums_to_send num_spec_tokens_to_schedule
        skip_drafts encoder_cache_events encoder_cache_epoch""".split(),
    "vllm.v1.core.sched.output:CachedRequestData": """req_ids new_token_ids new_block_ids num_computed_tokens
        num_output_tokens""".split(),
    "vllm.v1.core.sched.output:GrammarOutput": "structured_output_request_ids grammar_bitmask".split(),
    "vllm.v1.outputs:ModelRunnerOutput": """req_ids sampled_token_ids logprobs prompt_logprobs_dict
        prompt_token_id_logprobs_dict pooler_output kv_connector_output ec_connector_output num_nans_in_logits
        cudagraph_stats num_drafted_tokens_per_req num_verified_tokens_per_req aux_output_connector_output
        aux_dropped_objects sampling_masks iteration_records""".split(),
    f"{GPU}.sample.logits_processor.interface:LogitsContext": """expanded_idx_mapping idx_mapping
        idx_mapping_np expanded_local_pos input_ids pos seq_lens_upper_bound_np""".split(),
}


def patch(owner: object, name: str, replacement: object) -> ExitStack:
    """Set one of the `PATCHES` on an object or a class. Closing the result undoes it."""
    assert any(use.name == name for use in PATCHES), f"{name} is not a declared patch"
    undo = ExitStack()
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, replacement)
    return undo


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> ExitStack:
    """Patch a function with `wrapper`, which is given that function and then its arguments."""
    usual = getattr(owner, name)
    return patch(owner, name, wraps(usual)(lambda *args, **kwargs: wrapper(usual, *args, **kwargs)))


def check_seam() -> None:
    """Refuse a vLLM that differs from these lists, as a patch release, a nightly build or a fork may."""
    check_release()
    changes = [_change_in(use) for use in (*PATCHES, *PRIVATE_NAMES, *ASSIGNED)]
    changes += [_new_fields(structure, known) for structure, known in FIELDS.items()]
    if any(changes):
        listed = "; ".join(filter(None, changes))
        raise DDTreeError(f"This vLLM {installed_vllm()} is not as ddtree knows it: {listed}. {WAY_BACK}")


def _change_in(use: Use) -> str | None:
    if use.release and not is_release(use.release):
        return None
    where = f"{use.owner}.{use.name}"
    try:
        owner = resolve_name(use.owner)
    except (ImportError, AttributeError):
        return f"{use.owner} is gone"
    if not hasattr(owner, use.name):
        # What only instances have can't be asked of a class, but the module's code must set it.
        module = import_module(use.owner.partition(":")[0])
        is_set = use.parameters is None and f".{use.name}" in inspect.getsource(module)
        return None if is_set else f"{where} is gone"
    if use.parameters is not None:
        parameters = list(inspect.signature(getattr(owner, use.name)).parameters)
        if parameters != use.parameters.split():
            return f"{where} takes ({', '.join(parameters)})"
    return None


def _new_fields(structure: str, known: list[str]) -> str | None:
    """A field that we don't know would be left as it is for other rows, or at its default."""
    try:
        names = inspect.signature(resolve_name(structure)).parameters
    except (ImportError, AttributeError):
        return f"{structure} is gone"
    unknown = [name for name in names if name not in known]
    return f"{structure} has the unknown field {', '.join(unknown)}" if unknown else None
