"""Tree attention with the context read by vLLM's FlashAttention, where that is installed.

Every node sees the whole context, so FlashAttention needs no mask. Our kernel then starts from its result
and log-sum-exp, and adds the nodes. As in vLLM, a request's pages must be finite past its end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor

from ..nodes import Nodes
from . import attention

# FlashAttention 2 neither splits a paged context nor shares K and V within a group, so it is given only
# passes that fill a GPU without that, such as a prompt's chunks.
VERSION_2_LEAST_NODES = 256
# FlashAttention 3 chooses splits on the device up to a bound, and allocates float32 results for that bound.
MAX_SPLITS = 32
MAX_SPLIT_NODES = 4096


@dataclass(frozen=True)
class FlashAttention:
    """Called like `tree_attention`, to which it leaves the passes that FlashAttention can't take."""

    varlen: Callable[..., tuple[Tensor, Tensor]]  # vLLM's `flash_attn_varlen_func`
    version: int  # 2 or 3

    def __call__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        nodes: Nodes,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        kv_scales: tuple[Tensor, Tensor] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        part = None
        if kv_scales is None and self.takes(q, k_cache, v_cache, nodes):
            part = self.context_part(q, k_cache, v_cache, nodes, scale, softcap)
        return attention.tree_attention(
            q, k_cache, v_cache, nodes, scale, softcap, sinks, kv_scales, out, context_part=part
        )

    def takes(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes) -> bool:
        """Its windows count slots, not positions, and with an FP8 cache it would round q to FP8 too."""
        _, size, _, dim = q.shape
        if nodes.window or not nodes.max_context or dim > 256 or dim % 8:
            return False
        if q.dtype not in (torch.float16, torch.bfloat16) or k_cache.dtype != q.dtype:
            return False
        if not all(_aligned(tensor) for tensor in (q, k_cache, v_cache)):
            return False
        return self.version == 3 or (size >= VERSION_2_LEAST_NODES and k_cache.shape[2] % 16 == 0)

    def context_part(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes, scale: float, softcap: float
    ) -> attention.ContextPart:
        """Every length is read on the device, and none is kept between calls, so a graph can replay this."""
        batch, size = q.shape[:2]
        table = nodes.requests if nodes.table is None else nodes.table
        lengths = nodes.context.int().contiguous()
        if self.version == 2:
            # For an empty context it writes +inf, at the rows of a padded batch, which are other requests'.
            lengths = lengths.clamp(min=1)
        splits = max(1, min(MAX_SPLITS, MAX_SPLIT_NODES // (batch * size)))
        out, log_sum = self.varlen(
            q=q.flatten(0, 1),
            k=k_cache.transpose(1, 2),
            v=v_cache.transpose(1, 2),
            max_seqlen_q=size,
            cu_seqlens_q=torch.arange(0, (batch + 1) * size, size, dtype=torch.int32, device=q.device),
            max_seqlen_k=nodes.max_context,
            seqused_k=lengths,
            block_table=table.int() if table.stride(1) == 1 else table.int().contiguous(),
            softmax_scale=scale,
            softcap=softcap,
            causal=False,
            return_softmax_lse=True,
            num_splits=splits if self.version == 3 else 0,
            fa_version=self.version,
        )
        return attention.ContextPart(out, log_sum)


def find(device: torch.device) -> FlashAttention | None:
    """The newest version that vLLM has for `device`, unchecked."""
    if device.type != "cuda":
        return None
    try:
        module = import_module("vllm.vllm_flash_attn")
    except Exception:  # A vLLM that was built for another torch fails in many ways.
        return None
    major, _ = torch.cuda.get_device_capability(device)
    if major == 9 and module.FA3_AVAILABLE:
        return FlashAttention(module.flash_attn_varlen_func, version=3)
    if major >= 8 and module.FA2_AVAILABLE:
        return FlashAttention(module.flash_attn_varlen_func, version=2)
    return None


def _aligned(tensor: Tensor) -> bool:
    """FlashAttention copies 16 bytes at a time, and checks none of this."""
    *outer, inner = tensor.stride()
    return inner == 1 and all(step % 8 == 0 for step in (*outer, tensor.storage_offset()))
