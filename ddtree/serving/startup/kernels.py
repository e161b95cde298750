"""The kernels that a server uses: checking only those, and whether a torch reference can stand in."""

from collections.abc import Collection

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from ddtree.errors import DDTreeError
from ddtree.kernels.backend import DELTANET_KERNELS, EXPERT_KERNELS, FP8_CASE, Kernels, load_kernels

from .. import WAY_BACK
from ..verifying.attention import FP8_DTYPES

# vLLM does this work with its own kernels.
LEFT_TO_VLLM = EXPERT_KERNELS | {
    "rotate_and_store",
    "add_norm",
    "gated_norm",
    "silu_gate",
    "gelu_gate",
    "sigmoid_gate",
    "chain_attention",
    "chain_delta",
    "draw_tokens",
}
MOST_REFERENCE_BYTES = 4 * 2**30


def unused_by(config: VllmConfig, attentions: Collection[Attention]) -> frozenset[str]:
    """The kernels and the cases of the self-check that this target never runs."""
    unused = set(LEFT_TO_VLLM)
    if not config.model_config.is_hybrid:
        unused |= DELTANET_KERNELS
    if not any(layer.kv_cache_dtype in FP8_DTYPES for layer in attentions):
        unused.add(FP8_CASE)
    # A backend that lacks these attributes is refused later, by name.
    caps = any(getattr(layer.impl, "logits_soft_cap", None) for layer in attentions)
    sinks = any(getattr(layer.impl, "sinks", None) is not None for layer in attentions)
    if not (caps or sinks):
        unused.add("capped_attention_with_sinks")
    return frozenset(unused)


def load_server_kernels(config: VllmConfig, device: torch.device, unused: frozenset[str]) -> Kernels:
    name = config.speculative_config.speculator_options["kernels"]
    return load_kernels(name, device, config.model_config.dtype, unused)


def reference_bytes(config: VllmConfig) -> int:
    """The most working memory of attention's torch reference, which is refused if that is too much.

    It gathers every request's keys and values at the longest context, which in a graph is the model's limit.
    """
    model = config.model_config
    ladder = config.speculative_config.speculator_config.ladder(config)
    heads = model.get_num_attention_heads(config.parallel_config)
    # For each position, in float32: K and V for every query head, and every row's scores and their softmax.
    values = 2 * heads * (ladder.most_drafted * model.get_head_size() + ladder.max_rows)
    needed = int(4 * values * model.max_model_len)
    if needed > MOST_REFERENCE_BYTES:
        raise DDTreeError(
            f"Tree attention would run on its torch reference, which takes up to {needed / 2**30:.0f} GiB "
            f"for {ladder.most_drafted} requests of {model.max_model_len} tokens, and "
            f"{MOST_REFERENCE_BYTES // 2**30} GiB are allowed. Lower --max-model-len or --max-num-seqs, or "
            f'drop "kernels": "torch" if you set it. {WAY_BACK}'
        )
    return needed
