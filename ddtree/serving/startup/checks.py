"""Set-ups that a tree would get silently wrong, refused at start-up."""

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.compilation import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

from ddtree.errors import DDTreeError

from ..verifying.attention import FP8_DTYPES
from ..verifying.deltanet import TreeDeltaNet
from ..verifying.model_state import TREE_STATES
from .config import KEPT_SHARING
from .kernels import reference_bytes

# These keep a layer's cache as [pages, KV heads, page size, K then V], and write it before attending.
BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
# `--kv-offloading-size` gives one of these. Add a connector only with a test in test_connectors.py.
CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
OTHER_METHOD = 'change "method" to "dflash" in --speculative-config'


def check_config(config: VllmConfig) -> None:
    """What can be told before the weights load."""
    parallel, cache, model = config.parallel_config, config.cache_config, config.model_config
    spec, compilation = config.speculative_config, config.compilation_config
    acceptance = spec.rejection_sample_method
    shares_rows = KEPT_SHARING in spec.speculator_options
    skips_drafts = getattr(spec, "prefill_skip_draft_verification", False)  # new in vLLM 0.36
    for is_set, what, setting in (
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism", "--pipeline-parallel-size"),
        (parallel.decode_context_parallel_size > 1, "context parallelism", "--decode-context-parallel-size"),
        (parallel.prefill_context_parallel_size > 1, "parallel prefill", "--prefill-context-parallel-size"),
        (parallel.use_ubatching, "microbatching", "--enable-dbo and --ubatch-size"),
        (cache.use_replayssm, "ReplaySSM", "--use-replayssm"),
        (cache.kv_sharing_fast_prefill, "the fast prefill of shared KV caches", "--kv-sharing-fast-prefill"),
        (acceptance not in ("standard", "block"), f"{acceptance} acceptance", "rejection_sample_method"),
        (spec.prefill_context_kv_only, "prefill-only engines", "prefill_context_kv_only"),
        (skips_drafts, "prefill-only engines", "prefill_skip_draft_verification"),
        (shares_rows and config.lora_config, "sharing rows beside LoRA", "enable_adaptive_verification"),
        (config.aux_output_config.enabled, "routed-expert output", "--enable-return-routed-experts"),
        (model.enable_trace_replay, "trace replay", "--enable-trace-replay"),
    ):
        _refuse_if(is_set, what, f"drop {setting}")
    remedy = "pass --no-enable-batch-sharded-sampling"
    _refuse_if(parallel.enable_batch_sharded_sampling, "batch-sharded sampling", remedy)
    _refuse_if(model.rswa_window, "a target with its own attention mask")
    _refuse_if(model.use_mla, "multi-head latent attention")
    _check_cache_dtype(cache.cache_dtype, model.dtype)
    if config.kv_transfer_config and config.kv_transfer_config.kv_connector:
        check_connector(config.kv_transfer_config)
    if config.attention_config.backend is not None:
        _check_backend(config.attention_config.backend.name)
    if spec.speculator_options["kernels"] == "torch":
        reference_bytes(config)
    is_full = compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    remedy = "set cudagraph_mode to FULL_AND_PIECEWISE in --compilation-config"
    _refuse_if(is_full, "full CUDA graphs of mixed batches", remedy)
    remedy = "turn off fuse_attn_quant in --compilation-config"
    _refuse_if(compilation.pass_config.fuse_attn_quant, "attention fused with quantisation", remedy)


def check_connector(transfer: KVTransferConfig) -> None:
    """Refuse any but those that copy whole blocks of accepted tokens between steps.

    During the target's pass a tree's nodes lie in consecutive slots, and a hybrid's state is still that of
    the round before. So a connector that saves each layer during the pass could store other branches. One
    that exchanges a hybrid's states with another engine expects vLLM's own layout of them for drafts.
    """
    name, module = transfer.kv_connector, transfer.kv_connector_module_path
    trigger = transfer.get_from_extra_config("store_trigger", "on_compute")
    remedy = "drop --kv-transfer-config and --kv-offloading-backend. "
    remedy += f"It serves --kv-offloading-size, which is {' or '.join(CONNECTORS)}"
    _refuse_if(module, f"the KV connector {name} of {module}", remedy)
    _refuse_if(name not in CONNECTORS, f"the KV connector {name}", remedy)
    _refuse_if(trigger != "on_compute", f"KV offloading with the store_trigger {trigger}", remedy)
    # They are summed before the commit.
    _refuse_if(getattr(transfer, "enable_kv_checksum", False), "enable_kv_checksum", remedy)


def check_model(state_class: type, layers: dict[str, AttentionLayerBase], dtype: torch.dtype) -> None:
    """`layers` are the target's layers that keep a cache."""
    _refuse_if(state_class not in TREE_STATES, f"a target that runs with {state_class.__name__}")
    for name, layer in layers.items():
        if isinstance(layer, TreeDeltaNet):
            is_variant = layer.beta_scale != 1 or layer.conv1d.bias is not None or layer.activation != "silu"
            _refuse_if(is_variant, f"the DeltaNet variant in {name}")
            continue
        _refuse_if(type(layer) is not Attention, f"{type(layer).__name__} layers ({name})")
        _check_backend(layer.attn_backend.get_name())
        _check_cache_dtype(layer.kv_cache_dtype, dtype)  # The checkpoint may have chosen it.
        _refuse_if(layer.impl.alibi_slopes is not None, f"ALiBi ({name})")
        _refuse_if(getattr(layer.impl, "chunk_lookback", -1) >= 0, f"chunked attention ({name})")
        _refuse_if(layer.head_size_v != layer.head_size, f"K and V of different sizes ({name})")
        _refuse_if(layer.attn_type != AttentionType.DECODER, f"{layer.attn_type} attention ({name})")


def _check_cache_dtype(cache_dtype: str, model_dtype: torch.dtype) -> None:
    unquantised = str(model_dtype).removeprefix("torch.")
    remedy = f"pass --kv-cache-dtype {unquantised}"
    if cache_dtype in FP8_DTYPES:
        _refuse_if(current_platform.is_fp8_fnuz(), "this GPU's variant of FP8 in the KV cache", remedy)
    is_served = cache_dtype in ("auto", unquantised, *FP8_DTYPES)
    _refuse_if(not is_served, f"a KV cache in {cache_dtype}", f"{remedy} or fp8")


def _check_backend(name: str) -> None:
    remedy = "pass --attention-backend flash_attn or triton_attn"
    _refuse_if(name not in BACKENDS, f"the {name} backend", remedy)


def _refuse_if(is_there: object, what: str, remedy: str = OTHER_METHOD) -> None:
    if is_there:
        raise DDTreeError(f"ddtree does not support {what}: {remedy}")
