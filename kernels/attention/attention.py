"""Tree attention in Triton: an online softmax over a paged cache, split over the keys.

A tile's rows are (node, query head) pairs of one KV head, so the heads of a group share each load of K
and V. The host fixes the number of splits; the device shares the real keys out among them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import KernelError
from ..launch import blocks, launch, padded, processors, shared_memory, strided
from ..nodes import Nodes
from .attention_jit import attend, merge
from .move import paging

MAX_SPLITS = 64
WIDE_TILE_BYTES = 200 * 1024  # of shared memory, for 128 rows and two stages of 64 keys at a head size of 256
FP8_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


class ContextPart(NamedTuple):
    """Attention over the context alone, as FlashAttention returns it."""

    out: Tensor  # [B N, H, D]
    log_sum: Tensor  # [H, B N] float32: the log of the sum of exp(score)


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int  # a step through the context
    node_keys: int  # a step through the nodes, where the mask takes registers too
    warps: int
    programs_per_processor: int

    @property
    def least_keys(self) -> int:
        """With fewer keys, a split's partial result outweighs the K and V that it reads."""
        return 64 if self.rows == 16 else 128


def tree_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    nodes: Nodes,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    kv_scales: tuple[Tensor, Tensor] | None = None,
    out: Tensor | None = None,
    *,
    wide: bool = True,
    context_part: ContextPart | None = None,
) -> Tensor:
    """The reference's softmax(scale q·k) v, for q [B, N, H, D].

    `wide` allows tiles of 128 rows. With a `context_part`, only the nodes are read, and merged into it.
    """
    batch, size, heads, dim = q.shape
    _, kv_heads, page_size, _ = k_cache.shape
    if out is None:
        out = q.new_empty(q.shape)
    elif out.shape != q.shape or not out.is_contiguous():
        raise KernelError(f"Tree attention needs a contiguous `out` of shape {list(q.shape)}.")

    rows = size * heads // kv_heads
    fp8_exponent = FP8_EXPONENT_BITS.get(k_cache.dtype, 0)
    if fp8_exponent:
        k_cache = k_cache.view(torch.uint8)
        v_cache = v_cache.view(torch.uint8)
    tiling = _tiling(q, rows, nodes, wide=wide and not fp8_exponent and context_part is None)
    if context_part is None:
        splits = _splits(tiling, blocks(rows, tiling.rows) * kv_heads * batch, nodes, q.device)
    else:
        splits = 1
        if blocks(rows, tiling.rows) * kv_heads * batch < processors(q.device) // 2:
            tiling = replace(tiling, rows=16)  # There are few keys, so only small tiles spread the work.

    parts = out
    log_mass = None
    if splits > 1:
        parts = q.new_empty(batch, size, heads, splits, dim)
        log_mass = q.new_empty(batch, size, heads, splits, dtype=torch.float32)
    visible = depth = None
    if nodes.visible is not None:
        visible = nodes.visible.expand(batch, size, size).contiguous()
        depth = nodes.depth.expand(batch, size).contiguous() if nodes.window else None
    k_scale, v_scale = _scales(kv_scales, kv_heads)
    context = nodes.context.contiguous()
    launch(
        attend,
        (blocks(rows, tiling.rows), splits, batch * kv_heads),
        **strided(q=q, k=k_cache, v=v_cache),
        k_scale_ptr=k_scale,
        v_scale_ptr=v_scale,
        sinks_ptr=None if sinks is None else sinks.contiguous(),
        context_ptr=context,
        depth_ptr=depth,
        visible_ptr=visible,
        **paging(nodes, page_size),
        context_out_ptr=context_part.out.contiguous() if context_part else None,
        context_log_sum_ptr=context_part.log_sum.contiguous() if context_part else None,
        log_sum_stride=batch * size,
        out_ptr=parts,
        log_mass_ptr=log_mass,
        scale=scale,
        size=size,
        splits=splits,
        WINDOW=nodes.window,
        SOFTCAP=float(softcap),
        FP8_EXPONENT=fp8_exponent,
        SCALE_STRIDE=int(k_scale is not None and k_scale.numel() > 1),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        COLUMNS=padded(dim),
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        NODE_KEYS=tiling.node_keys,
        LEAST_KEYS=tiling.least_keys,
        num_warps=tiling.warps,
        num_stages=2,
    )
    if splits > 1:
        launch(
            merge,
            (size * heads, batch),
            parts_ptr=parts,
            log_mass_ptr=log_mass,
            context_ptr=context,
            out_ptr=out,
            size=size,
            splits=splits,
            WINDOW=nodes.window,
            DIM=dim,
            COLUMNS=padded(dim),
            KEYS=tiling.keys,
            LEAST_KEYS=tiling.least_keys,
            UNROLL=2 if splits == 2 else 8,
            num_warps=1,
        )
    return out


def _tiling(q: Tensor, rows: int, nodes: Nodes, wide: bool) -> Tiling:
    """Tiles for `rows` rows a KV head that fit 255 registers a thread, and 99 KiB unless they are wide."""
    row_bytes = padded(q.shape[3]) * q.element_size()
    keys = max(16, min(64, 16384 // row_bytes))
    node_keys = keys if nodes.visible is None else max(16, min(64, 8192 // row_bytes))
    if rows <= 16 or row_bytes > 512:
        return Tiling(rows=16, keys=keys, node_keys=node_keys, warps=4, programs_per_processor=2)
    if wide and rows > 64 and q.element_size() == 2 and shared_memory(q.device) >= WIDE_TILE_BYTES:
        return Tiling(rows=128, keys=64, node_keys=node_keys, warps=8, programs_per_processor=1)
    return Tiling(rows=64, keys=keys, node_keys=node_keys, warps=4, programs_per_processor=2)


def _splits(tiling: Tiling, programs: int, nodes: Nodes, device: torch.device) -> int:
    """As many as make one wave of the `programs` that each split takes, if the keys go round."""
    span = min(nodes.max_context, nodes.window or nodes.max_context) + nodes.parent.shape[1]
    one_wave = tiling.programs_per_processor * processors(device) // programs
    return max(1, min(one_wave, blocks(span, tiling.least_keys), MAX_SPLITS))


def _scales(kv_scales: tuple[Tensor, Tensor] | None, kv_heads: int) -> tuple[Tensor | None, Tensor | None]:
    if kv_scales is None:
        return None, None
    k_scale, v_scale = kv_scales
    if k_scale.numel() != v_scale.numel() or k_scale.numel() not in (1, kv_heads):
        raise KernelError(f"The scales of K and V must both be one number, or {kv_heads}: one a KV head.")
    return k_scale.float().contiguous(), v_scale.float().contiguous()
