"""Tree attention with the context read by vLLM's FlashAttention, where that is installed.

Every node sees the whole context, so FlashAttention needs no mask. Our kernel then starts from its result
and log-sum-exp, and adds the nodes. As in vLLM, a request's pages must be finite past its end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from ..addressing import pitched
from ..nodes import Nodes
from . import attention
from .attention_ref import Scoring

# FlashAttention 2 neither splits a paged context nor shares K and V within a group, so it is given only
# passes that fill a GPU without that, such as a prompt's chunks.
VERSION_2_LEAST_NODES = 256
# FlashAttention 3 chooses splits on the device up to a bound, and allocates float32 results for that bound.
MAX_SPLITS = 32
MAX_SPLIT_ROWS = 16384  # With less, one long request in a large batch would leave most of the GPU idle.
FP8 = torch.float8_e4m3fn  # the only 8-bit type that it reads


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
        scoring: Scoring,
        out: Tensor | None = None,
    ) -> Tensor:
        ours = partial(attention.tree_attention, q, k_cache, v_cache, nodes, scoring, out)
        q = q.flatten(0, -3)
        scale, softcap, _, kv_scales, q_scale = scoring
        # Version 3 multiplies in FP8, so it reads such a cache only where q may be rounded too.
        fp8_scales = (q_scale, *kv_scales) if kv_scales and q_scale is not None else ()
        is_plain = k_cache.dtype == q.dtype and not kv_scales
        is_readable = is_plain or (k_cache.dtype == FP8 and self.version == 3 and bool(fp8_scales))
        if not is_readable or not self.takes(q, k_cache, v_cache, nodes):
            return ours()

        # Every length is read on the device, and none is kept between calls, so a graph can replay this.
        table = nodes.requests if nodes.table is None else nodes.table
        starts = nodes.starts
        if starts is None:
            starts = torch.arange(0, len(q) + 1, nodes.size, dtype=torch.int32, device=q.device)
        lengths = nodes.context.int().contiguous()
        if self.version == 2:
            # For an empty context it writes +inf, at the rows of a padded batch, which are other requests'.
            lengths = lengths.clamp(min=1)
        descales = {}
        if fp8_scales:
            kv_heads = k_cache.shape[1]
            scaled = q.unflatten(1, (kv_heads, -1)) / fp8_scales[0].view(-1, 1, 1)
            q = scaled.clamp_(torch.finfo(FP8).min, torch.finfo(FP8).max).to(FP8).flatten(1, 2)
            for name, factor in zip("qkv", fp8_scales, strict=True):
                descales[f"{name}_descale"] = factor.float().view(-1).expand(len(lengths), kv_heads)
        context_out, log_sum = self.varlen(
            q=q,
            k=k_cache.transpose(1, 2),
            v=v_cache.transpose(1, 2),
            max_seqlen_q=nodes.size,
            cu_seqlens_q=starts.int().contiguous(),
            max_seqlen_k=nodes.max_context,
            seqused_k=lengths,
            block_table=pitched(table.int())[0],
            softmax_scale=scale,
            softcap=softcap,
            causal=False,
            return_softmax_lse=True,
            num_splits=max(1, min(MAX_SPLITS, MAX_SPLIT_ROWS // len(q))) if self.version == 3 else 0,
            fa_version=self.version,
            **descales,
        )
        return ours(context_part=attention.ContextPart(context_out, log_sum))

    def takes(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes) -> bool:
        """Whether it can read this pass's context. It can't with a window, since its own count slots."""
        if nodes.window or not nodes.max_context or q.shape[-1] > 256 or q.itemsize != 2:
            return False
        if not all(_aligned(tensor) for tensor in (q, k_cache, v_cache)):
            return False
        return self.version == 3 or (nodes.size >= VERSION_2_LEAST_NODES and k_cache.shape[2] % 16 == 0)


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
    steps = (*outer, tensor.shape[-1], tensor.storage_offset())
    return inner == 1 and all(step * tensor.itemsize % 16 == 0 for step in steps)
