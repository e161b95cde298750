"""The kernels that a server uses: checking only those, and whether a torch reference can stand in."""

from dataclasses import replace

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention

from ddtree.errors import DDTreeError
from ddtree.kernels.backend import DELTANET_KERNELS, EXPERT_KERNELS, Kernels, load_kernels
from ddtree.kernels.cases import QWEN36_27B, Shape

from .. import WAY_BACK
from ..verifying.attention import FP8_DTYPES
from ..verifying.deltanet import TreeDeltaNet

# vLLM does the pointwise work, the experts, the prefill and the draw with its own kernels.
POINTWISE = {"rotate_and_store", "add_norm", "gated_norm", "silu_gate", "gelu_gate", "sigmoid_gate"}
PREFILL = {"chain_attention", "chain_delta", "conv_of_a_prefill"}
LEFT_TO_VLLM = EXPERT_KERNELS | POINTWISE | PREFILL | {"draw_tokens"}
MOST_REFERENCE_BYTES = 4 * 2**30


def unused_by(config: VllmConfig) -> frozenset[str]:
    """The kernels and the cases of the self-check that this target never runs."""
    return LEFT_TO_VLLM if config.model_config.is_hybrid else LEFT_TO_VLLM | DELTANET_KERNELS


def served_shapes(config: VllmConfig) -> tuple[Shape, ...]:
    """The target's sizes on this rank, once for each kind of attention layer."""
    model = Shape.of(config.model_config.hf_text_config.to_dict())
    model = replace(model, served=True, index=torch.int32, page_size=config.cache_config.block_size)
    for layer in get_layers_from_vllm_config(config, TreeDeltaNet).values():
        model = replace(
            model,
            page_size=QWEN36_27B.page_size,  # vLLM sizes a hybrid's pages later, seldom to a power of two.
            key_heads=layer.num_k_heads // layer.tp_size,
            value_heads=layer.num_v_heads // layer.tp_size,
            state=layer.get_state_dtype()[1],
        )
    shapes = [
        replace(
            model,
            heads=layer.num_heads,
            kv_heads=layer.num_kv_heads,
            dim=layer.head_size,
            window=layer.sliding_window or 0,
            # A backend that lacks these attributes is refused later, by name.
            softcap=getattr(layer.impl, "logits_soft_cap", None) or 0.0,
            sinks=getattr(layer.impl, "sinks", None) is not None,
            fp8=FP8_DTYPES.get(layer.kv_cache_dtype),
            rounds_q=layer.query_quant is not None,
        )
        for layer in get_layers_from_vllm_config(config, Attention).values()
    ]
    return tuple(dict.fromkeys(shapes)) or (model,)


def load_server_kernels(config: VllmConfig, device: torch.device, unused: frozenset[str]) -> Kernels:
    name = config.speculative_config.speculator_options["kernels"]
    return load_kernels(name, device, config.model_config.dtype, unused, served_shapes(config))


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
