"""Tree attention in Triton: an online softmax over a paged cache, split over the keys.

A tile's rows are (node, query head) pairs of one KV head, so the heads of a group share each load of K
and V. The host fixes the number of programs. The device shares them out among the requests, by rows and keys.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..addressing import bundle, page_size, paging, pitched, row_arguments, views
from ..errors import KernelError
from ..launch import blocks, launch, padded, processors, takes_wide_tiles
from ..nodes import Nodes
from .attention_jit import attend, merge
from .attention_ref import Scoring

MAX_SPLITS = 64
FP8_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


class ContextPart(NamedTuple):
    """Attention over the context alone, as FlashAttention returns it."""

    out: Tensor  # [R, H, D]
    log_sum: Tensor  # [H, R] float32: the log of the sum of exp(score)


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
    scoring: Scoring,
    out: Tensor | None = None,
    *,
    wide: bool = True,
    context_part: ContextPart | None = None,
) -> Tensor:
    """The reference's softmax(scale q·k) v. It never rounds q.

    `wide` allows tiles of 128 rows. With a `context_part`, only the nodes are read, and merged into it.
    """
    if out is None:
        out = q.new_empty(q.shape)
    elif out.shape != q.shape or not out.is_contiguous():
        raise KernelError(f"Tree attention needs a contiguous `out` of shape {list(q.shape)}.")
    if k_cache.stride() != v_cache.stride():
        raise KernelError(
            f"K and V must have the same strides, not {k_cache.stride()} and {v_cache.stride()}."
        )
    q = q.flatten(0, -3)
    rows, heads, dim = q.shape
    batch = len(nodes.parent)
    kv_heads = k_cache.shape[1]
    group = heads // kv_heads
    fp8_exponent = FP8_EXPONENT_BITS.get(k_cache.dtype, 0)
    if fp8_exponent:
        k_cache = k_cache.view(torch.uint8)
        v_cache = v_cache.view(torch.uint8)

    tiling = _tiling(
        q, min(nodes.size, blocks(rows, batch)) * group, nodes, wide=wide and context_part is None
    )
    if context_part and blocks(rows * group, tiling.rows) * kv_heads < processors(q.device) // 2:
        tiling = replace(tiling, rows=16)  # There are few keys, so only small tiles spread the work.
    # From here on, counts of programs are for one KV head.
    wave = tiling.programs_per_processor * processors(q.device) // kv_heads
    splits = 1 if context_part else _most_splits(tiling, wave, group, nodes)
    tiles = min(batch * blocks(nodes.size * group, tiling.rows), rows * group // tiling.rows + batch)
    programs = min(tiles * splits, tiles + wave)
    scratch = None
    if splits > 1:
        parts = min(rows * splits, wave * tiling.rows // group)
        scratch = bundle(
            parts=q.new_empty(parts, heads, dim),
            log_mass=q.new_empty(parts, heads, dtype=torch.float32),
            spans=q.new_empty(rows, 3, dtype=torch.int32),  # of each row's parts: first, count and stride
        )

    visible, visible_pitch = (None, 0) if nodes.visible is None else pitched(nodes.visible)
    depth, depth_pitch = pitched(nodes.depth) if nodes.window and visible is not None else (None, 0)
    k_scale, v_scale = _scales(scoring.kv_scales, kv_heads)
    form = bundle(
        PAGE=page_size(k_cache, nodes),
        WINDOW=nodes.window,
        SOFTCAP=float(scoring.softcap),
        FP8_EXPONENT=fp8_exponent,
        SCALE_STRIDE=int(k_scale is not None and k_scale.numel() > 1),
        REQUESTS=padded(batch, 128),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        COLUMNS=padded(dim),
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        NODE_KEYS=tiling.node_keys,
        LEAST_KEYS=tiling.least_keys,
    )
    launch(
        attend,
        (programs * kv_heads,),
        **views(q=q, k=k_cache),
        v_ptr=v_cache,
        k_scale_ptr=k_scale,
        v_scale_ptr=v_scale,
        sinks_ptr=None if scoring.sinks is None else scoring.sinks.contiguous(),
        context_ptr=nodes.context.contiguous(),
        depth_ptr=depth,
        depth_pitch=depth_pitch,
        visible_ptr=visible,
        visible_pitch=visible_pitch,
        **paging(nodes),
        **row_arguments(nodes),
        context_part=context_part and ContextPart(*(x.contiguous() for x in context_part)),
        out_ptr=out,
        scratch=scratch,
        scale=scoring.scale,
        batch=batch,
        rows=rows,
        wave=wave,
        most_splits=splits,
        form=form,
        num_warps=tiling.warps,
        num_stages=2,
    )
    if scratch:
        end = None if nodes.starts is None else nodes.starts[-1:]
        launch(merge, (rows, heads), out, scratch, end_ptr=end, DIM=dim, COLUMNS=padded(dim), num_warps=1)
    return out


def _tiling(q: Tensor, rows: int, nodes: Nodes, wide: bool) -> Tiling:
    """Tiles for about `rows` rows a request and KV head. They fit 255 registers, and 99 KiB unless wide."""
    row_bytes = padded(q.shape[2]) * q.element_size()
    keys = max(16, min(64, 16384 // row_bytes))
    node_keys = keys if nodes.visible is None else max(16, min(64, 8192 // row_bytes))
    if rows <= 16 or row_bytes > 512:
        return Tiling(rows=16, keys=keys, node_keys=node_keys, warps=4, programs_per_processor=2)
    if wide and rows > 64 and q.element_size() == 2 and takes_wide_tiles(q.device):
        return Tiling(rows=128, keys=64, node_keys=node_keys, warps=8, programs_per_processor=1)
    return Tiling(rows=64, keys=keys, node_keys=node_keys, warps=4, programs_per_processor=2)


def _most_splits(tiling: Tiling, wave: int, group: int, nodes: Nodes) -> int:
    """As many as give one request the whole `wave` of programs, if its keys go round."""
    keys = min(nodes.max_context, nodes.window or nodes.max_context) + nodes.size
    least_tiles = blocks(nodes.size * group, tiling.rows) if nodes.starts is None else 1
    return max(1, min(wave // least_tiles, blocks(keys, tiling.least_keys), MAX_SPLITS))


def _scales(kv_scales: tuple[Tensor, Tensor] | None, kv_heads: int) -> tuple[Tensor | None, Tensor | None]:
    if kv_scales is None:
        return None, None
    k_scale, v_scale = kv_scales
    if k_scale.numel() != v_scale.numel() or k_scale.numel() not in (1, kv_heads):
        raise KernelError(f"The scales of K and V must both be one number, or {kv_heads}: one a KV head.")
    return k_scale.float().contiguous(), v_scale.float().contiguous()
