"""Tree attention over vLLM's paged cache. The configured backend writes the cache and does all other work.

Shapes: H query heads, G KV heads, D head size.
"""

from dataclasses import replace

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from ddtree.kernels.attention.attention_ref import Scoring
from ddtree.kernels.backend import Kernels
from ddtree.kernels.nodes import Nodes

from ..seam import patch
from .step import current_step

# vLLM stores these caches as bytes.
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class TreeAttention:
    """Replaces one layer's `impl.forward`, which runs inside an op that torch.compile leaves alone."""

    table: Tensor  # [requests, pages per request], bound with the cache

    def __init__(self, layer: Attention, kernels: Kernels) -> None:
        self.layer = layer
        self.kernels = kernels
        self.fp8_dtype = FP8_DTYPES.get(layer.kv_cache_dtype)
        self.backend = layer.impl.forward
        patch(layer.impl, "forward", self.forward)
        # Our kernel takes queries in the model's dtype, so they are quantised later, where that is needed.
        self.quantise_query = layer.query_quant
        patch(layer, "query_quant", None)

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        metadata: object,
        output: Tensor,
        **options: object,
    ) -> Tensor:
        """query and output: [tokens, H, D]; kv_cache: [pages, G, page size, 2 D]."""
        step = current_step()
        if step is None:
            self.backend(layer, self._for_backend(query), key, value, kv_cache, metadata, output, **options)
            return output
        table = self.table[: len(step.nodes.context)]
        nodes = replace(step.nodes, table=table, window=layer.sliding_window or 0)
        self._attend(query[step.trees], kv_cache, nodes, output[step.trees])
        if metadata is not None:
            if key is not None and value is not None:  # A layer that shares a cache has neither.
                key, value = key[step.rest], value[step.rest]
            query = self._for_backend(query[step.rest])
            self.backend(layer, query, key, value, kv_cache, metadata, output[step.rest], **options)
        return output

    def _attend(self, query: Tensor, kv_cache: Tensor, nodes: Nodes, output: Tensor) -> None:
        layer = self.layer
        k_cache, v_cache = kv_cache.view(self.fp8_dtype or kv_cache.dtype).chunk(2, -1)
        scoring = Scoring(
            scale=layer.impl.scale,
            softcap=layer.impl.logits_soft_cap or 0.0,
            sinks=layer.impl.sinks,
            kv_scales=(layer._k_scale, layer._v_scale) if self.fp8_dtype else None,
            q_scale=layer._q_scale if self.quantise_query else None,
        )
        self.kernels.tree_attention(query, k_cache, v_cache, nodes, scoring, output)

    def _for_backend(self, query: Tensor) -> Tensor:
        if self.quantise_query is None:
            return query
        quantised: Tensor = self.quantise_query(query.flatten(1), self.layer._q_scale)[0]
        return quantised.view(query.shape)
