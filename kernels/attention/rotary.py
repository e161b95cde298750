# mypy: allow-untyped-defs
"""Head norms, rotary embedding and the KV write in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, bundle, locate, page_size, paging, views
from ..launch import blocks, launch, padded
from ..nodes import Nodes
from ..pointwise.gate import TILE, load_rows


@triton.jit
def _rotated(x, weight_ptr, eps, angles, row, mask, size, form, HEADS: tl.constexpr):
    """Rows of x [B, N, HEADS, DIM], normalised and rotated."""
    column = tl.arange(0, form.COLUMNS)
    in_first_half = column < form.HALF
    rotates = column < 2 * form.HALF
    partner_column = tl.where(in_first_half, column + form.HALF, column - form.HALF)
    rotating = mask & rotates[None, :]
    vectors = load_rows(x, row, column, mask, size, HEADS)
    partner = load_rows(x, row, partner_column, rotating, size, HEADS)
    if weight_ptr is not None:
        factor = tl.rsqrt(tl.sum(vectors * vectors, 1) / form.DIM + eps)[:, None]
        vectors *= factor * tl.load(weight_ptr + column, column < form.DIM, 0.0).to(tl.float32)[None, :]
        partner *= factor * tl.load(weight_ptr + partner_column, rotates, 0.0).to(tl.float32)[None, :]
    pair = tl.where(in_first_half, column, partner_column)
    angle = (row // HEADS).to(tl.int64)[:, None] * form.HALF + pair[None, :]
    partner *= tl.load(angles.sin + angle, rotating, 0.0)
    vectors *= tl.load(angles.cos + angle, rotating, 1.0)
    return vectors + tl.where(in_first_half[None, :], -partner, partner)


@triton.jit(do_not_specialize=["context_ptr", "batch", "size", "q_programs", "table_ptr", "table_stride"])
def _rotate(x, out_ptr, eps, angles, context_ptr, batch, size, q_programs, table_ptr, table_stride, form):
    """The first `q_programs` programs take rows of q, and the others rows of k and v."""
    column = tl.arange(0, form.COLUMNS)
    in_head = (column < form.DIM)[None, :]
    if tl.program_id(0) < q_programs:
        if form.HEADS:
            q_row = tl.program_id(0) * form.ROWS + tl.arange(0, form.ROWS)
            in_q = (q_row < batch * size * form.HEADS)[:, None] & in_head
            q = _rotated(x.q, x.q_weight, eps, angles, q_row, in_q, size, form, form.HEADS)
            tl.store(out_ptr + q_row.to(tl.int64)[:, None] * form.DIM + column[None, :], q, in_q)
    else:
        row = (tl.program_id(0) - q_programs) * form.ROWS + tl.arange(0, form.ROWS)
        real = row < batch * size * form.KV_HEADS
        mask = real[:, None] & in_head
        request = (row // form.KV_HEADS // size).to(tl.int64)
        slot = tl.load(context_ptr + request, real, 0).to(tl.int32) + row // form.KV_HEADS % size
        page, offset = locate(table_ptr, table_stride, request, slot, real, form.PAGE)
        index = (page[:, None], (row % form.KV_HEADS)[:, None], offset[:, None], column[None, :])
        k = _rotated(x.k, x.k_weight, eps, angles, row, mask, size, form, form.KV_HEADS)
        tl.store(at(x.k_cache, index), k, mask)
        v = load_rows(x.v, row, column, mask, size, form.KV_HEADS)
        if form.NORM_V:
            v *= tl.rsqrt(tl.sum(v * v, 1) / form.DIM + eps)[:, None]
        tl.store(at(x.v_cache, index), v, mask)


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
    cos, sin = (angle.expand(batch, size, -1).contiguous() for angle in (cos, sin))
    launch(
        _rotate,
        (q_programs + blocks(batch * size * kv_heads, rows),),
        x=bundle(
            **views(k=k, v=v, q=q if heads else None, k_cache=k_cache, v_cache=v_cache),
            q_weight=norms[0].contiguous() if norms else None,
            k_weight=norms[1].contiguous() if norms else None,
        ),
        out_ptr=out if heads else None,
        eps=norms[2] if norms else 0.0,
        angles=bundle(cos=cos, sin=sin),
        context_ptr=nodes.context.contiguous(),
        batch=batch,
        size=size,
        q_programs=q_programs,
        **paging(nodes),
        form=bundle(
            PAGE=page_size(k_cache, nodes),
            NORM_V=v_norm and norms is not None,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            HALF=cos.shape[2],
            ROWS=rows,
            COLUMNS=padded(dim),
        ),
    )
    return out
