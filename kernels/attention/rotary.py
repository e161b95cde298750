# mypy: allow-untyped-defs
"""Head norms, rotary embedding and the KV write in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
from ..nodes import Nodes
from ..pointwise.gate import TILE, load_rows
from .move import locate, paging


@triton.jit
def _rotated(
    x_ptr,
    strides,
    weight_ptr,
    eps,
    cos_ptr,
    sin_ptr,
    row,
    column,
    mask,
    size,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
):
    """Rows of x [B, N, HEADS, DIM], normalised and rotated."""
    in_first_half = column < HALF
    rotates = column < 2 * HALF
    partner_column = tl.where(in_first_half, column + HALF, column - HALF)
    rotating = mask & rotates[None, :]
    x = load_rows(x_ptr, strides, row, column, mask, size, HEADS)
    partner = load_rows(x_ptr, strides, row, partner_column, rotating, size, HEADS)
    if weight_ptr is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x = x * factor * tl.load(weight_ptr + column, column < DIM, 0.0).to(tl.float32)[None, :]
        partner = (
            partner * factor * tl.load(weight_ptr + partner_column, rotates, 0.0).to(tl.float32)[None, :]
        )
    pair = tl.where(in_first_half, column, partner_column)
    angle = (row // HEADS).to(tl.int64)[:, None] * HALF + pair[None, :]
    partner *= tl.load(sin_ptr + angle, rotating, 0.0)
    return x * tl.load(cos_ptr + angle, rotating, 1.0) + tl.where(in_first_half[None, :], -partner, partner)


@triton.jit
def _store(cache_ptr, strides, page, head, offset, column, rows, mask):
    start = page * strides[0] + head * strides[1] + offset * strides[2]
    tl.store(cache_ptr + start[:, None] + column.to(tl.int64)[None, :] * strides[3], rows, mask)


@triton.jit(do_not_specialize=["context_ptr", "batch", "size", "q_programs", "table_ptr", "table_stride"])
def _rotate(
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    q_ptr,
    q_strides,
    q_weight_ptr,
    k_weight_ptr,
    eps,
    cos_ptr,
    sin_ptr,
    out_ptr,
    k_cache_ptr,
    k_cache_strides,
    v_cache_ptr,
    v_cache_strides,
    context_ptr,
    batch,
    size,
    q_programs,
    table_ptr,
    table_stride,
    PAGE: tl.constexpr,
    NORM_V: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The first `q_programs` programs take rows of q, and the others rows of k and v."""
    column = tl.arange(0, COLUMNS)
    if tl.program_id(0) < q_programs:
        if HEADS:
            q_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
            in_q = (q_row < batch * size * HEADS)[:, None] & (column < DIM)[None, :]
            q = _rotated(
                q_ptr,
                q_strides,
                q_weight_ptr,
                eps,
                cos_ptr,
                sin_ptr,
                q_row,
                column,
                in_q,
                size,
                HEADS,
                DIM,
                HALF,
            )
            tl.store(out_ptr + q_row.to(tl.int64)[:, None] * DIM + column[None, :], q, in_q)
    else:
        row = (tl.program_id(0) - q_programs) * ROWS + tl.arange(0, ROWS)
        real = row < batch * size * KV_HEADS
        mask = real[:, None] & (column < DIM)[None, :]
        request = (row // KV_HEADS // size).to(tl.int64)
        head = (row % KV_HEADS).to(tl.int64)
        slot = tl.load(context_ptr + request, real, 0).to(tl.int32) + row // KV_HEADS % size
        page, offset = locate(table_ptr, table_stride, request, slot, real, PAGE)
        k = _rotated(
            k_ptr,
            k_strides,
            k_weight_ptr,
            eps,
            cos_ptr,
            sin_ptr,
            row,
            column,
            mask,
            size,
            KV_HEADS,
            DIM,
            HALF,
        )
        _store(k_cache_ptr, k_cache_strides, page, head, offset, column, k, mask)
        v = load_rows(v_ptr, v_strides, row, column, mask, size, KV_HEADS)
        if NORM_V:
            v *= tl.rsqrt(tl.sum(v * v, 1) / DIM + eps)[:, None]
        _store(v_cache_ptr, v_cache_strides, page, head, offset, column, v, mask)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    nodes: Nodes,
    v_norm: bool = False,
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the nodes' slots, and return q, as the reference does.

    For i < R/2, (x_i, x_{i+R/2}) becomes (x_i cos_i - x_{i+R/2} sin_i, x_{i+R/2} cos_i + x_i sin_i).
    """
    batch, size, heads, dim = q.shape
    kv_heads = k.shape[2]
    rows = max(1, TILE // padded(dim))
    q_programs = blocks(batch * size * heads, rows)
    out = q.new_empty(q.shape)
    launch(
        _rotate,
        (q_programs + blocks(batch * size * kv_heads, rows),),
        **strided(k=k, v=v, k_cache=k_cache, v_cache=v_cache),
        q_ptr=q if heads else None,
        q_strides=q.stride(),
        q_weight_ptr=norms[0].contiguous() if norms else None,
        k_weight_ptr=norms[1].contiguous() if norms else None,
        eps=norms[2] if norms else 0.0,
        cos_ptr=cos.expand(batch, size, -1).contiguous(),
        sin_ptr=sin.expand(batch, size, -1).contiguous(),
        out_ptr=out if heads else None,
        context_ptr=nodes.context.contiguous(),
        batch=batch,
        size=size,
        q_programs=q_programs,
        **paging(nodes, k_cache.shape[2]),
        NORM_V=v_norm and norms is not None,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        HALF=cos.shape[2],
        ROWS=rows,
        COLUMNS=padded(dim),
    )
    return out
