"""Tree attention over vLLM's paged cache. The configured backend writes the cache and does all other work."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from .step import current_step


class TreeAttention:
    """Replaces one layer's `impl.forward`, which runs inside an op that torch.compile leaves alone."""

    table: Tensor  # [requests, pages per request], bound with the cache

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        self.layer, self.kernels, self.backend = layer, kernels, layer.impl.forward
        layer.impl.forward = self.forward

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: Any,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        """query and output: [tokens, H, D]; kv_cache: [pages, G, page size, 2 D]."""
        step = current_step()
        if step is None:
            self.backend(layer, query, key, value, kv_cache, metadata, output=output, **options)
            return output
        k_cache, v_cache = kv_cache.chunk(2, -1)
        for run in step.runs:
            nodes = replace(run.nodes, table=self.table[run.requests])
            out = self.kernels.tree_attention(run.view(query), k_cache, v_cache, nodes, layer.impl.scale)
            run.view(output).copy_(out)
        if metadata is not None:
            rest = step.rest
            self.backend(
                layer, query[rest], key[rest], value[rest], kv_cache, metadata, output=output[rest], **options
            )
        return output

    def commit(self, nodes: Nodes, path: Tensor, count: Tensor) -> None:
        nodes = replace(nodes, table=self.table[: len(path)])
        self.kernels.move_kv(self.layer.kv_cache[None], nodes, path, count)
