"""Set-ups that a tree would get silently wrong, refused at start-up."""

from typing import Any

from vllm.config.compilation import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from ..errors import DDTreeError
from .deltanet import TreeDeltaNet

# These keep a layer's cache as [pages, KV heads, page size, K then V], and write it before attending.
BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
OTHER_METHOD = 'change "method" in --speculative-config'


def check_config(config: Any) -> None:
    """What can be told before the weights load."""
    parallel, cache, model = config.parallel_config, config.cache_config, config.model_config
    spec, compilation = config.speculative_config, config.compilation_config
    dtype = str(model.dtype).removeprefix("torch.")
    _refuse(
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism", "drop --pipeline-parallel-size"),
        (
            parallel.decode_context_parallel_size > 1,
            "context parallelism",
            "drop --decode-context-parallel-size",
        ),
        (
            parallel.prefill_context_parallel_size > 1,
            "context parallelism",
            "drop --prefill-context-parallel-size",
        ),
        (parallel.use_ubatching, "microbatching", "drop --enable-dbo and --ubatch-size"),
        (
            parallel.enable_batch_sharded_sampling,
            "batch-sharded sampling",
            "pass --no-enable-batch-sharded-sampling",
        ),
        (
            cache.cache_dtype not in ("auto", dtype),
            f"a KV cache in {cache.cache_dtype}",
            f"pass --kv-cache-dtype {dtype}",
        ),
        (cache.use_replayssm, "ReplaySSM", "drop --use-replayssm"),
        (cache.kv_sharing_fast_prefill, "shared KV caches", "drop --kv-sharing-fast-prefill"),
        (
            config.kv_transfer_config is not None,
            "KV connectors",
            "drop --kv-transfer-config and --kv-offloading-size",
        ),
        (config.aux_output_config.enabled, "routed-expert output", "drop --enable-return-routed-experts"),
        (model.enable_trace_replay, "trace replay", "drop --enable-trace-replay"),
        (
            compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL,
            "full CUDA graphs of mixed batches",
            "set cudagraph_mode to FULL_AND_PIECEWISE in --compilation-config",
        ),
        (
            compilation.pass_config.fuse_attn_quant,
            "attention fused with quantisation",
            "turn off fuse_attn_quant in --compilation-config",
        ),
        (spec.enable_adaptive_verification, "adaptive verification", "drop enable_adaptive_verification"),
        (
            spec.rejection_sample_method not in ("standard", "block"),
            f"{spec.rejection_sample_method} acceptance",
            "drop rejection_sample_method",
        ),
        (spec.prefill_context_kv_only, "prefill-only engines", "drop prefill_context_kv_only"),
        (model.is_mm_prefix_lm or model.rswa_window, "a target with its own attention mask", OTHER_METHOD),
    )


def check_model(model_state: Any, layers: dict[str, Any], dtype: Any) -> None:
    """`layers` are the target's layers that keep a cache."""
    known = type(model_state) in (DefaultModelState, MambaHybridModelState)
    _refuse((not known, f"a target that runs with {type(model_state).__name__}", OTHER_METHOD))
    for name, layer in layers.items():
        if type(layer) is Attention:
            _check_attention(name, layer, dtype)
        elif isinstance(layer, TreeDeltaNet):
            plain = layer.beta_scale == 1 and layer.conv1d.bias is None
            _refuse(
                (not plain or layer.activation != "silu", f"the DeltaNet variant in {name}", OTHER_METHOD)
            )
        else:
            _refuse((True, f"{type(layer).__name__} layers ({name})", OTHER_METHOD))


def _check_attention(name: str, layer: Any, dtype: Any) -> None:
    backend, impl = layer.attn_backend.get_name(), layer.impl
    _refuse(
        (backend not in BACKENDS, f"the {backend} backend", "pass --attention-backend flash_attn"),
        (
            layer.kv_cache_torch_dtype != dtype,
            f"this checkpoint's KV cache in {layer.kv_cache_dtype}",
            f"pass --kv-cache-dtype {str(dtype).removeprefix('torch.')}",
        ),
        (layer.sliding_window, f"a sliding window in the target ({name})", OTHER_METHOD),
        (getattr(impl, "logits_soft_cap", None), f"capped attention scores ({name})", OTHER_METHOD),
        (getattr(impl, "alibi_slopes", None) is not None, f"ALiBi ({name})", OTHER_METHOD),
        (layer.has_sink, f"attention sinks ({name})", OTHER_METHOD),
        (layer.kv_sharing_target_layer_name, f"shared KV caches ({name})", OTHER_METHOD),
        (layer.head_size_v != layer.head_size, f"K and V of different sizes ({name})", OTHER_METHOD),
        (layer.attn_type != AttentionType.DECODER, f"{layer.attn_type} attention ({name})", OTHER_METHOD),
    )


def _refuse(*cases: tuple[Any, str, str]) -> None:
    """Each case: whether it applies, what it is, and the way out."""
    for applies, what, remedy in cases:
        if applies:
            raise DDTreeError(f"ddtree does not support {what}: {remedy}")
