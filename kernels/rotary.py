# mypy: allow-untyped-defs
"""Head norms, rotary embedding and the KV write in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from .gate import TILE, load_rows
from .launch import blocks, launch, padded
from .move import locate, paging
from .nodes import Nodes


@triton.jit
def _turned(
    x, strides, weight, eps, cos, sin, row, column, mask, size,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Rows of x [B, N, HEADS, DIM], normalised and rotated."""
    first, turns = column < HALF, column < 2 * HALF
    partner = tl.where(first, column + HALF, column - HALF)
    turning = mask & turns[None, :]
    own = load_rows(x, strides, row, column, mask, size, HEADS)
    other = load_rows(x, strides, row, partner, turning, size, HEADS)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own = own * factor * tl.load(weight + column, column < DIM, 0.0).to(tl.float32)[None, :]
        other = other * factor * tl.load(weight + partner, turns, 0.0).to(tl.float32)[None, :]
    angle = (row // HEADS).to(tl.int64)[:, None] * HALF + tl.where(first, column, partner)[None, :]
    other *= tl.load(sin + angle, turning, 0.0)
    return own * tl.load(cos + angle, turning, 1.0) + tl.where(first[None, :], -other, other)


@triton.jit(do_not_specialize=["context", "batch", "size", "q_programs", "table", "table_stride"])
def _rotate(
    q, q_strides, k, k_strides, v, v_strides, q_weight, k_weight, eps, cos, sin, out,
    k_cache, k_cache_strides, v_cache, v_cache_strides, context, batch, size, q_programs,
    table, table_stride, PAGE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first `q_programs` programs take rows of q, and the others rows of k and v."""
    column = tl.arange(0, COLUMNS)
    if tl.program_id(0) < q_programs:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        mask = (row < batch * size * HEADS)[:, None] & (column < DIM)[None, :]
        y = _turned(q, q_strides, q_weight, eps, cos, sin, row, column, mask, size, HEADS, DIM, HALF)
        tl.store(out + row.to(tl.int64)[:, None] * DIM + column[None, :], y, mask)
    else:
        row = (tl.program_id(0) - q_programs) * ROWS + tl.arange(0, ROWS)
        real = row < batch * size * KV_HEADS
        mask = real[:, None] & (column < DIM)[None, :]
        request, head = (row // KV_HEADS // size).to(tl.int64), (row % KV_HEADS).to(tl.int64)
        slot = tl.load(context + request, real, 0).to(tl.int32) + row // KV_HEADS % size
        page, offset = locate(table, table_stride, request, slot, real, PAGE)
        y = _turned(k, k_strides, k_weight, eps, cos, sin, row, column, mask, size, KV_HEADS, DIM, HALF)
        _store(k_cache, k_cache_strides, page, head, offset, column, y, mask)
        y = load_rows(v, v_strides, row, column, mask, size, KV_HEADS)
        _store(v_cache, v_cache_strides, page, head, offset, column, y, mask)


@triton.jit
def _store(cache, strides, page, head, offset, column, rows, mask):
    start = page * strides[0] + head * strides[1] + offset * strides[2]
    tl.store(cache + start[:, None] + column.to(tl.int64)[None, :] * strides[3], rows, mask)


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
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the nodes' slots, and return q.

    For i < R/2, (x_i, x_{i+R/2}) becomes (x_i cos_i - x_{i+R/2} sin_i, x_{i+R/2} cos_i + x_i sin_i).
    q: [B, N, H, D]; k, v: [B, N, G, D]; norms: q's weight, k's weight, eps; cos, sin: [B, N, R/2] float32.
    """
    batch, size, heads, dim = q.shape
    kv_heads, columns = k.shape[2], padded(dim)
    rows = max(1, TILE // columns)
    q_programs = blocks(batch * size * heads, rows)
    weights = (None, None, 0.0) if norms is None else (norms[0].contiguous(), norms[1].contiguous(), norms[2])
    cos, sin = (t.expand(batch, size, -1).contiguous() for t in (cos, sin))
    out = q.new_empty(q.shape)
    launch(
        _rotate, (q_programs + blocks(batch * size * kv_heads, rows),),
        q, q.stride(), k, k.stride(), v, v.stride(), *weights, cos, sin, out,
        k_cache, k_cache.stride(), v_cache, v_cache.stride(), nodes.context.contiguous(),
        batch, size, q_programs, *paging(nodes, k_cache.shape[2]),
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, HALF=cos.shape[2], ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out
