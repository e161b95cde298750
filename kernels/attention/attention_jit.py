# mypy: allow-untyped-defs
"""The device code of tree attention. `attention.py` plans and launches it.

A running softmax is a triple: `acc`, the weighted sum of values; `peak`, the highest score so far; and
`mass`, the sum of the weights 2^(score - peak). Scores are in units of log 2.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..addressing import at, locate, rows_of

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)  # Finite, since a row may see nothing of a split.
UNROLL = tl.constexpr(8)  # parts that a merge loads at once


@triton.jit
def _load_tile(tile_ptr, mask, dtype: tl.constexpr, FP8_EXPONENT: tl.constexpr):
    """Rows of K or V. GPUs before sm_89 have no FP8, so there its bytes are moved into a float16's fields.

    That leaves e4m3 values 256 times too small, which `_gain` makes up for.
    """
    tile = tl.load(tile_ptr, mask, 0)
    if FP8_EXPONENT == 4 and cuda_capability_geq(8, 9):
        tile = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)  # Directly, it spills more.
    elif FP8_EXPONENT == 4:
        bits = tile.to(tl.uint16)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(dtype)
    elif FP8_EXPONENT == 5:  # the upper half of a float16
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(dtype)
    return tile


@triton.jit
def _gain(scale_ptr, kv_head, form):
    """What turns the values of `_load_tile` into the model's."""
    gain = 256.0 if form.FP8_EXPONENT == 4 and not cuda_capability_geq(8, 9) else 1.0
    if scale_ptr is not None:
        gain *= tl.load(scale_ptr + kv_head * form.SCALE_STRIDE)
    return gain


@triton.jit
def _find_work(context_ptr, starts_ptr, size, batch, wave, most_splits, form):
    """This program's request, tile and split, the request's splits, and where their first node's result goes.

    A request gets a share of the `wave` in proportion to its tiles times its keys, and at least a program a
    tile. Programs that are left over get request `batch`. With one split a result is a row of the output.
    With more it is a part, and the parts are ordered by request, split and node.
    """
    request = tl.arange(0, form.REQUESTS)
    first_rows, sizes = rows_of(starts_ptr, size, tl.minimum(request, batch - 1))
    sizes = tl.where(request < batch, sizes, 0)
    context = tl.load(context_ptr + request, request < batch, 0).to(tl.int32)
    if form.WINDOW:
        context = tl.minimum(context, form.WINDOW - 1)
    tiles = tl.cdiv(sizes * form.GROUP, form.ROWS)
    length = tl.cdiv(context + sizes, form.LEAST_KEYS)  # in splits of the least size
    splits = length * wave // tl.maximum(tl.sum(tiles * length), 1)
    splits = tl.maximum(tl.minimum(splits, tl.minimum(length, most_splits)), 1)

    index = tl.program_id(0) // form.KV_HEADS - (tl.cumsum(tiles * splits, 0) - tiles * splits)
    is_ours = (index >= 0) & (index < tiles * splits)
    split = index // tl.maximum(tiles, 1)
    parts = tl.where(splits > 1, splits * sizes, 0)
    first_result = tl.where(splits > 1, tl.cumsum(parts, 0) - parts + split * sizes, first_rows)
    return (
        tl.min(tl.where(is_ours, request, batch)).to(tl.int64),
        tl.sum(tl.where(is_ours, index - split * tiles, 0)),
        tl.sum(tl.where(is_ours, split, 0)),
        tl.sum(tl.where(is_ours, splits, 0)),
        tl.sum(tl.where(is_ours, first_result, 0)),
    )


@triton.jit
def _scan(softmax, queries, cache, tree, start, end, form, OF_NODES: tl.constexpr):
    """Fold slots [start, end) into the softmax. They are the context's, or with OF_NODES the tree's.

    A slot is its own position, unless `depth_ptr` gives the depth of the node in it. Row r sees a node's
    slot if visible[mask_row[r] + slot], or without `visible_ptr` if it isn't ahead.
    """
    acc, peak, mass = softmax
    q, scale, position = queries
    k, v_ptr, in_page, table_ptr, table_stride, request = cache
    visible_ptr, mask_row, depth_ptr, root = tree
    KEYS: tl.constexpr = form.NODE_KEYS if OF_NODES else form.KEYS
    in_head = tl.arange(0, form.COLUMNS) < form.DIM
    for first in range(start, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        real = slot < end
        page, offset = locate(table_ptr, table_stride, request, slot, real, form.PAGE)
        mask = real[:, None] & in_head[None, :]  # A weight of 0 would not hide a NaN past the end.
        elements = (page * k.strides[0] + offset * k.strides[2])[:, None] + in_page
        keys = _load_tile(k.ptr + elements, mask, q.dtype, form.FP8_EXPONENT)
        score = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if form.SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2 x) - 1.
            score = (2 * tl.sigmoid(score * (2 / (form.SOFTCAP * LOG2_E))) - 1) * (form.SOFTCAP * LOG2_E)

        seen = real[None, :]
        key_position = slot
        if OF_NODES:
            if depth_ptr is not None:
                key_position = root + tl.load(depth_ptr + (slot - root), real, 0).to(tl.int32)
            if visible_ptr is None:
                seen = seen & (slot[None, :] <= position[:, None])
            else:
                seen = tl.load(visible_ptr + (mask_row[:, None] + slot[None, :]), seen, 0) != 0
        if form.WINDOW:
            seen = seen & (tl.abs(position[:, None] - key_position[None, :]) < form.WINDOW)
        score = tl.where(seen, score, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight = tl.exp2(score - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        values = _load_tile(v_ptr + elements, mask, q.dtype, form.FP8_EXPONENT)
        acc = tl.dot(weight.to(q.dtype), values, acc * shrink[:, None], input_precision="ieee")
        mass = mass * shrink + tl.sum(weight, 1)
        peak = new_peak
    return acc, peak, mass


@triton.jit(
    do_not_specialize=[
        *("context_ptr", "depth_pitch", "visible_pitch", "table_ptr", "table_stride"),
        *("starts_ptr", "size", "batch", "rows", "wave", "most_splits"),
    ]
)
def attend(
    q,
    k,
    v_ptr,  # with the strides of k
    k_scale_ptr,
    v_scale_ptr,
    sinks_ptr,
    context_ptr,
    depth_ptr,
    depth_pitch,
    visible_ptr,
    visible_pitch,
    table_ptr,
    table_stride,
    starts_ptr,
    size,
    context_part,
    out_ptr,
    scratch,
    scale,
    batch,
    rows,
    wave,
    most_splits,
    form,
):
    """One tile's result for one split: into out [R, H, D] if that is the only split, else into `scratch`."""
    GROUP: tl.constexpr = form.GROUP
    HEADS: tl.constexpr = form.KV_HEADS * GROUP
    kv_head = tl.program_id(0) % form.KV_HEADS
    request, tile, split, splits, first_result = _find_work(
        context_ptr, starts_ptr, size, batch, wave, most_splits, form
    )
    if request >= batch:
        return
    first_row, count = rows_of(starts_ptr, size, request)
    row = tile * form.ROWS + tl.arange(0, form.ROWS)
    node = tl.minimum(row // GROUP, count - 1)  # Spare rows repeat the last node, and are not stored.
    head = kv_head * GROUP + row % GROUP
    column = tl.arange(0, form.COLUMNS)[None, :]

    root = tl.load(context_ptr + request).to(tl.int32)
    first = tl.maximum(root - form.WINDOW + 1, 0) if form.WINDOW else 0
    share = tl.cdiv(root + count - first, splits * form.KEYS) * form.KEYS
    start = first + split * share
    end = tl.minimum(start + share, root + count)
    if start >= end:  # The merge reads only the splits that hold keys.
        return
    if scratch is not None:
        span_ptr = scratch.spans + 3 * (first_row + node)
        is_writer = (head + split == 0) & (row < count * GROUP)
        tl.store(span_ptr, first_result + node, is_writer)
        tl.store(span_ptr + 2, count, is_writer)
        tl.store(span_ptr + 1, tl.where(splits > 1, tl.cdiv(root + count - first, share), 0), is_writer)
    position = root + node
    if visible_ptr is None:  # In a chain, no row of this tile sees past the tile's last node.
        end = tl.minimum(end, root + tl.cdiv((tile + 1) * form.ROWS, GROUP))
    if depth_ptr is not None:
        depth_ptr += request * depth_pitch
        position = root + tl.load(depth_ptr + node).to(tl.int32)

    query = tl.load(at(q, ((first_row + node)[:, None], head[:, None], column)), column < form.DIM, 0.0)
    in_page = kv_head.to(tl.int64) * k.strides[1] + column.to(tl.int64) * k.strides[3]
    scale *= LOG2_E * _gain(k_scale_ptr, kv_head, form)

    if context_part is None:
        acc = tl.zeros((form.ROWS, form.COLUMNS), tl.float32)
        peak = tl.full((form.ROWS,), NO_PEAK, tl.float32)
        mass = tl.zeros((form.ROWS,), tl.float32)
    else:  # What FlashAttention leaves for an empty context depends on its version, so that is not read.
        token = (first_row + node).to(tl.int64)
        known = tl.zeros((form.ROWS,), tl.int32) < root
        context_rows = context_part.out + (token * HEADS + head) * form.DIM
        acc = tl.load(context_rows[:, None] + column, known[:, None] & (column < form.DIM), 0.0)
        acc = acc.to(tl.float32) * (1 / _gain(v_scale_ptr, kv_head, form))  # in the cache's units
        peak = tl.load(context_part.log_sum + head * rows + token, known, NO_PEAK) * LOG2_E
        mass = known.to(tl.float32)
    if sinks_ptr is not None:  # A sink is one more key, of value 0, in the first split.
        sink = tl.where(split == 0, tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E, float("-inf"))
        new_peak = tl.maximum(peak, sink)
        shrink = tl.exp2(peak - new_peak)
        acc *= shrink[:, None]
        mass = mass * shrink + tl.exp2(sink - new_peak)
        peak = new_peak

    # The nodes come first, so that their mask holds no registers through the context.
    queries = (query, scale, position)
    cache = (k, v_ptr, in_page, table_ptr, table_stride, request)
    mask_row = (request.to(tl.int32) * visible_pitch + node) * visible_pitch - root
    tree = (visible_ptr, mask_row, depth_ptr, root)
    softmax = (acc, peak, mass)
    softmax = _scan(softmax, queries, cache, tree, tl.maximum(start, root), end, form, OF_NODES=True)
    if context_part is None:
        softmax = _scan(softmax, queries, cache, tree, start, tl.minimum(end, root), form, OF_NODES=False)
    acc, peak, mass = softmax

    # These are the same rows in a form that the compiler can't reuse. Held through the loops, they spill.
    row = tile * tl.num_programs(1) * form.ROWS + tl.arange(0, form.ROWS)
    real = row < count * GROUP
    origin = first_result.to(tl.int64) * HEADS + kv_head * GROUP
    part = row // GROUP * HEADS + row % GROUP  # Within a request, int32 saves registers.
    mass = tl.where(mass == 0, 1.0, mass)  # A row that saw nothing keeps NO_PEAK, which weighs nothing.
    if scratch is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if splits > 1:
            out_ptr = scratch.parts
            tl.store(scratch.log_mass + origin + part, peak + tl.log2(mass), real)
    gain = _gain(v_scale_ptr, kv_head, form) / mass
    elements = part[:, None] * form.DIM + column
    tl.store(out_ptr + origin * form.DIM + elements, acc * gain[:, None], real[:, None] & (column < form.DIM))


@triton.jit(do_not_specialize=["end_ptr"])
def merge(out_ptr, scratch, end_ptr, DIM: tl.constexpr, COLUMNS: tl.constexpr):
    """One head of a row of out [R, H, D] is the mean of its parts, weighted by mass, if it has any.

    One warp takes it, and each thread its own columns, so threads exchange nothing. No part's load depends
    on another's value, so UNROLL of them are in flight at once.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    column = tl.arange(0, COLUMNS)
    first_part = tl.load(scratch.spans + 3 * row).to(tl.int64)
    parts = tl.load(scratch.spans + 3 * row + 1)
    stride = tl.load(scratch.spans + 3 * row + 2)
    if end_ptr is not None:  # Past the last request's rows, no program has written a span.
        parts = tl.where(row < tl.load(end_ptr), parts, 0)

    acc = tl.zeros((COLUMNS,), tl.float32)
    peak = tl.full((), NO_PEAK, tl.float32)
    mass = tl.zeros((), tl.float32)
    for start in range(0, parts, UNROLL):
        for step in tl.static_range(UNROLL):
            part = (first_part + tl.minimum(start + step, parts - 1) * stride) * heads + head
            value = tl.load(scratch.parts + part * DIM + column, column < DIM, 0.0).to(tl.float32)
            log_mass = tl.where(start + step < parts, tl.load(scratch.log_mass + part), float("-inf"))
            new_peak = tl.maximum(peak, log_mass)
            weight = tl.exp2(log_mass - new_peak)
            shrink = tl.exp2(peak - new_peak)
            acc = acc * shrink + value * weight
            mass = mass * shrink + weight
            peak = new_peak
    if parts > 0:
        tl.store(out_ptr + (row * heads + head) * DIM + column, acc / mass, column < DIM)
