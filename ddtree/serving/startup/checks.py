"""Set-ups that a tree would get silently wrong, refused at start-up."""

from typing import NoReturn

import torch
from vllm.config import ParallelConfig, SpeculativeConfig, VllmConfig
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
from .connectors import check_connector
from .kernels import reference_bytes

# These keep a layer's cache as [pages, KV heads, page size, K then V], and write it before attending.
BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
OTHER_METHOD = 'change "method" to "dflash" in --speculative-config'


def check_config(config: VllmConfig) -> None:
    """What can be told before the weights load."""
    _check_parallelism(config.parallel_config)
    _check_cache(config)
    _check_speculation(config.speculative_config)
    if config.lora_config and KEPT_SHARING in config.speculative_config.speculator_options:
        _refuse("adaptive verification beside LoRA", "drop enable_adaptive_verification")
    if config.aux_output_config.enabled:
        _refuse("routed-expert output", "drop --enable-return-routed-experts")
    if config.model_config.enable_trace_replay:
        _refuse("trace replay", "drop --enable-trace-replay")
    if config.model_config.rswa_window:
        _refuse("a target with its own attention mask")
    if config.model_config.use_mla:
        _refuse("multi-head latent attention")
    if config.attention_config.backend is not None:
        _check_backend(config.attention_config.backend.name)
    if config.speculative_config.speculator_options["kernels"] == "torch":
        reference_bytes(config)
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        remedy = "set cudagraph_mode to FULL_AND_PIECEWISE in --compilation-config"
        _refuse("full CUDA graphs of mixed batches", remedy)
    if compilation.pass_config.fuse_attn_quant:
        _refuse("attention fused with quantisation", "turn off fuse_attn_quant in --compilation-config")


def check_model(state_class: type, layers: dict[str, AttentionLayerBase], dtype: torch.dtype) -> None:
    """`layers` are the target's layers that keep a cache."""
    if state_class not in TREE_STATES:
        _refuse(f"a target that runs with {state_class.__name__}")
    for name, layer in layers.items():
        if type(layer) is Attention:
            _check_attention(name, layer, dtype)
        elif not isinstance(layer, TreeDeltaNet):
            _refuse(f"{type(layer).__name__} layers ({name})")
        elif layer.beta_scale != 1 or layer.conv1d.bias is not None or layer.activation != "silu":
            _refuse(f"the DeltaNet variant in {name}")


def _check_parallelism(parallel: ParallelConfig) -> None:
    if parallel.pipeline_parallel_size > 1:
        _refuse("pipeline parallelism", "drop --pipeline-parallel-size")
    if parallel.decode_context_parallel_size > 1:
        _refuse("context parallelism", "drop --decode-context-parallel-size")
    if parallel.prefill_context_parallel_size > 1:
        _refuse("context parallelism", "drop --prefill-context-parallel-size")
    if parallel.use_ubatching:
        _refuse("microbatching", "drop --enable-dbo and --ubatch-size")
    if parallel.enable_batch_sharded_sampling:
        _refuse("batch-sharded sampling", "pass --no-enable-batch-sharded-sampling")


def _check_cache(config: VllmConfig) -> None:
    cache = config.cache_config
    _check_cache_dtype(cache.cache_dtype, config.model_config.dtype)
    if cache.use_replayssm:
        _refuse("ReplaySSM", "drop --use-replayssm")
    if cache.kv_sharing_fast_prefill:
        _refuse("the fast prefill of shared KV caches", "drop --kv-sharing-fast-prefill")
    check_connector(config.kv_transfer_config)


def _check_cache_dtype(cache_dtype: str, model_dtype: torch.dtype) -> None:
    unquantised = str(model_dtype).removeprefix("torch.")
    if cache_dtype in FP8_DTYPES:
        if current_platform.is_fp8_fnuz():
            _refuse("this GPU's variant of FP8 in the KV cache", f"pass --kv-cache-dtype {unquantised}")
    elif cache_dtype not in ("auto", unquantised):
        _refuse(f"a KV cache in {cache_dtype}", f"pass --kv-cache-dtype {unquantised} or fp8")


def _check_speculation(spec: SpeculativeConfig) -> None:
    if spec.rejection_sample_method not in ("standard", "block"):
        _refuse(f"{spec.rejection_sample_method} acceptance", "drop rejection_sample_method")
    if spec.prefill_context_kv_only:
        _refuse("prefill-only engines", "drop prefill_context_kv_only")
    if getattr(spec, "prefill_skip_draft_verification", False):  # new in vLLM 0.36
        _refuse("prefill-only engines", "drop prefill_skip_draft_verification")


def _check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        _refuse(f"the {backend} backend", "pass --attention-backend flash_attn or triton_attn")


def _check_attention(name: str, layer: Attention, dtype: torch.dtype) -> None:
    _check_backend(layer.attn_backend.get_name())
    _check_cache_dtype(layer.kv_cache_dtype, dtype)  # The checkpoint may have chosen it.
    if layer.impl.alibi_slopes is not None:
        _refuse(f"ALiBi ({name})")
    if getattr(layer.impl, "chunk_lookback", -1) >= 0:
        _refuse(f"chunked attention ({name})")
    if layer.head_size_v != layer.head_size:
        _refuse(f"K and V of different sizes ({name})")
    if layer.attn_type != AttentionType.DECODER:
        _refuse(f"{layer.attn_type} attention ({name})")


def _refuse(what: str, remedy: str = OTHER_METHOD) -> NoReturn:
    raise DDTreeError(f"ddtree does not support {what}: {remedy}")
