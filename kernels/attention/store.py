# mypy: allow-untyped-defs
"""The two writes to the KV cache in Triton, each in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, at_layer, bundle, locate, page_size, paging, views
from ..launch import blocks, launch, padded
from ..layered import Layered, addresses
from ..nodes import Nodes
from ..pointwise.rows import TILE, load_rows
from .store_ref import Angles, HeadNorms

STEPS = tl.constexpr(16)  # of a path that move at once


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
    q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, angles: Angles, cache: Tensor, nodes: Nodes
) -> Tensor:
    """Normalise and rotate q and k, write k and v to the nodes' slots, and return q, as the reference does.

    For i < R/2, (x_i, x_{i+R/2}) becomes (x_i cos_i - x_{i+R/2} sin_i, x_{i+R/2} cos_i + x_i sin_i).
    """
    batch, size, heads, dim = q.shape
    kv_heads = k.shape[2]
    rows = max(1, TILE // padded(dim))
    q_programs = blocks(batch * size * heads, rows)
    out = q.new_empty(q.shape)
    cos, sin = (angle.expand(batch, size, -1).contiguous() for angle in angles)
    launch(
        _rotate,
        (q_programs + blocks(batch * size * kv_heads, rows),),
        x=bundle(
            **views(k=k, v=v, q=q if heads else None, k_cache=cache[0], v_cache=cache[1]),
            q_weight=norms.q.contiguous() if norms else None,
            k_weight=norms.k.contiguous() if norms else None,
        ),
        out_ptr=out if heads else None,
        eps=norms.eps if norms else 0.0,
        angles=bundle(cos=cos, sin=sin),
        context_ptr=nodes.context.contiguous(),
        batch=batch,
        size=size,
        q_programs=q_programs,
        **paging(nodes),
        form=bundle(
            PAGE=page_size(cache[0], nodes),
            NORM_V=norms is not None and norms.of_v,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            HALF=cos.shape[2],
            ROWS=rows,
            COLUMNS=padded(dim),
        ),
    )
    return out


@triton.jit(do_not_specialize=["context_ptr", "count_ptr", "longest", "table_ptr", "table_stride"])
def _move(cache, context_ptr, path_ptr, count_ptr, longest, table_ptr, table_stride, form):
    layer = tl.program_id(0) // form.HEADS
    head = tl.program_id(0) % form.HEADS
    request = tl.program_id(2).to(tl.int64)
    column = (tl.program_id(1) * form.COLUMNS + tl.arange(0, form.COLUMNS))[None, :]
    root = tl.load(context_ptr + request).to(tl.int32)
    taken = tl.load(count_ptr + request).to(tl.int32)
    # path[j] >= j, so a block of steps never overwrites the source of a later block.
    for start in range(0, taken, STEPS):
        step = (start + tl.arange(0, STEPS))[:, None]
        source = tl.load(path_ptr + request * longest + step, step < taken, 0).to(tl.int32)
        moves = (step < taken) & (source != step)
        page, offset = locate(table_ptr, table_stride, request, root + source, moves, form.PAGE)
        rows = tl.load(at_layer(cache, layer, (page, head, offset, column)), moves & (column < form.DIM))
        tl.debug_barrier()  # one warp's destination may be another's source
        page, offset = locate(table_ptr, table_stride, request, root + step, moves, form.PAGE)
        tl.store(at_layer(cache, layer, (page, head, offset, column)), rows, moves & (column < form.DIM))


def move_kv(cache: Layered, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """The reference's move, in place, for paths that rise over their first count[b] entries."""
    layers = addresses(cache)
    _, heads, _, dim = layers.first.ptr.shape
    columns = min(padded(dim), 128)
    launch(
        _move,
        (len(cache) * heads, blocks(dim, columns), len(path)),
        cache=layers,
        context_ptr=nodes.context.contiguous(),
        path_ptr=path.contiguous(),
        count_ptr=count.contiguous(),
        longest=path.shape[1],
        **paging(nodes),
        form=bundle(PAGE=page_size(layers.first.ptr, nodes), HEADS=heads, DIM=dim, COLUMNS=columns),
        num_stages=1,
    )
