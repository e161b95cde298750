# mypy: allow-untyped-defs
"""The device code of tree attention. `attention.py` plans and launches it.

A running softmax is a triple: `acc`, the weighted sum of values; `peak`, the highest score so far; and
`mass`, the sum of the weights 2^(score - peak). Scores are in units of log 2.
"""

import triton
import triton.language as tl

from .move import locate

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)  # Finite, since a row may see nothing of a split.


@triton.jit
def _load_tile(tile_ptr, mask, dtype: tl.constexpr, FP8_EXPONENT: tl.constexpr):
    """Rows of K or V. FP8 bytes are moved into a float16's fields, since GPUs before sm_89 have no FP8.

    That leaves e4m3 values 256 times too small, which the launcher's scales make up for.
    """
    tile = tl.load(tile_ptr, mask, 0)
    if FP8_EXPONENT == 4:
        bits = tile.to(tl.uint16)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(dtype)
    elif FP8_EXPONENT == 5:
        tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(dtype)
    return tile


@triton.jit
def _share(root, size, splits, WINDOW: tl.constexpr, KEYS: tl.constexpr, LEAST_KEYS: tl.constexpr):
    """The first slot that a request reads, and how many slots each split takes."""
    first = 0
    if WINDOW:
        first = tl.maximum(root - WINDOW + 1, 0)
    return first, tl.maximum(tl.cdiv(root + size - first, splits * KEYS) * KEYS, LEAST_KEYS)


@triton.jit
def _scan(
    softmax,
    q,
    cache,
    table_ptr,
    table_stride,
    request,
    start,
    end,
    scale,
    position,
    visible_ptr,
    mask_row,
    depth_ptr,
    root,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FP8_EXPONENT: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Fold slots [start, end) into the softmax of rows at `position`.

    A slot is its own position, unless `depth_ptr` gives the depth of the node in it. With `visible_ptr`,
    row r sees a slot only if visible[mask_row[r] + slot].
    """
    acc, peak, mass = softmax
    k_ptr, k_strides, v_ptr, v_strides, in_head = cache
    for first in range(start, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        real = slot < end
        page, offset = locate(table_ptr, table_stride, request, slot, real, PAGE)
        mask = real[:, None] & in_head[None, :]  # A weight of 0 would not hide a NaN past the end.
        k_rows = page * k_strides[0] + offset * k_strides[2]
        k = _load_tile(k_ptr + k_rows[:, None], mask, q.dtype, FP8_EXPONENT)
        score = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2 x) - 1.
            score = (2 * tl.sigmoid(score * (2 / (SOFTCAP * LOG2_E))) - 1) * (SOFTCAP * LOG2_E)

        seen = real[None, :]
        if CAUSAL:
            seen = seen & (slot[None, :] <= position[:, None])
        if depth_ptr is not None:
            key_position = root + tl.load(depth_ptr + (slot - root), real, 0).to(tl.int32)
            seen = seen & (tl.abs(position[:, None] - key_position[None, :]) < WINDOW)
        elif WINDOW:
            seen = seen & (position[:, None] - slot[None, :] < WINDOW)
        if visible_ptr is not None:
            seen = tl.load(visible_ptr + (mask_row[:, None] + slot[None, :]), seen, 0) != 0
        score = tl.where(seen, score, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight = tl.exp2(score - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        v_rows = page * v_strides[0] + offset * v_strides[2]
        v = _load_tile(v_ptr + v_rows[:, None], mask, q.dtype, FP8_EXPONENT)
        acc = tl.dot(weight.to(v.dtype), v, acc * shrink[:, None], input_precision="ieee")
        mass = mass * shrink + tl.sum(weight, 1)
        peak = new_peak
    return acc, peak, mass


@triton.jit(
    do_not_specialize=["context_ptr", "table_ptr", "table_stride", "size", "splits", "log_sum_stride"]
)
def attend(
    q_ptr,
    q_strides,
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    k_scale_ptr,
    v_scale_ptr,
    sinks_ptr,
    context_ptr,
    depth_ptr,
    visible_ptr,
    table_ptr,
    table_stride,
    context_out_ptr,
    context_log_sum_ptr,
    log_sum_stride,
    out_ptr,
    log_mass_ptr,
    scale,
    size,
    splits,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FP8_EXPONENT: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    NODE_KEYS: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
):
    """One split's result into out [B, N, H, splits, D], and log2 of its mass into log_mass, if given.

    With `context_out_ptr` [B N, H, D] and its log-sum-exp [H, B N], only the nodes are left to read.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    FP8_GAIN: tl.constexpr = 256.0 if FP8_EXPONENT == 4 else 1.0
    split = tl.program_id(1)
    request = (tl.program_id(2) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(2) % KV_HEADS).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    node = tl.minimum(row // GROUP, size - 1)  # Spare rows repeat the last node, and are not stored.
    head = kv_head * GROUP + row % GROUP
    column = tl.arange(0, COLUMNS).to(tl.int64)
    in_head = tl.arange(0, COLUMNS) < DIM

    root = tl.load(context_ptr + request).to(tl.int32)
    first, share = _share(root, size, splits, WINDOW, KEYS, LEAST_KEYS)
    start = first + split * share
    end = tl.minimum(start + share, root + size)
    if start >= end:  # The merge reads only the splits that hold keys.
        return
    position = root + node
    if visible_ptr is None:  # In a chain, no row of this tile sees past the tile's last node.
        end = tl.minimum(end, root + tl.cdiv((tl.program_id(0) + 1) * ROWS, GROUP))
    else:
        visible_ptr += request * size * size
    if depth_ptr is not None:
        depth_ptr += request * size
        position = root + tl.load(depth_ptr + node).to(tl.int32)

    q_rows = request * q_strides[0] + node.to(tl.int64) * q_strides[1] + head * q_strides[2]
    q = tl.load(q_ptr + q_rows[:, None] + column[None, :] * q_strides[3], in_head[None, :], 0.0)
    k_ptr += kv_head * k_strides[1] + column[None, :] * k_strides[3]
    v_ptr += kv_head * v_strides[1] + column[None, :] * v_strides[3]
    cache = (k_ptr, k_strides, v_ptr, v_strides, in_head)
    scale *= LOG2_E * FP8_GAIN
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr + kv_head * SCALE_STRIDE)

    if context_out_ptr is None:
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        peak = tl.full((ROWS,), NO_PEAK, tl.float32)
        mass = tl.zeros((ROWS,), tl.float32)
    else:  # What FlashAttention leaves for an empty context depends on its version, so that is not read.
        token = request * size + node
        known = tl.zeros((ROWS,), tl.int32) < root
        context_rows = context_out_ptr + (token * HEADS + head) * DIM
        acc = tl.load(context_rows[:, None] + column[None, :], known[:, None] & in_head[None, :], 0.0)
        acc = acc.to(tl.float32)
        peak = tl.load(context_log_sum_ptr + head * log_sum_stride + token, known, NO_PEAK) * LOG2_E
        mass = known.to(tl.float32)
    if sinks_ptr is not None:  # A sink is one more key, of value 0, in the first split.
        sink = tl.where(split == 0, tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E, float("-inf"))
        new_peak = tl.maximum(peak, sink)
        shrink = tl.exp2(peak - new_peak)
        acc *= shrink[:, None]
        mass = mass * shrink + tl.exp2(sink - new_peak)
        peak = new_peak

    # The nodes come first, so that their mask holds no registers through the context.
    acc, peak, mass = _scan(
        (acc, peak, mass),
        q,
        cache,
        table_ptr,
        table_stride,
        request,
        start=tl.maximum(start, root),
        end=end,
        scale=scale,
        position=position,
        visible_ptr=visible_ptr,
        mask_row=node * size - root,
        depth_ptr=depth_ptr,
        root=root,
        CAUSAL=visible_ptr is None,
        WINDOW=WINDOW,
        SOFTCAP=SOFTCAP,
        FP8_EXPONENT=FP8_EXPONENT,
        PAGE=PAGE,
        KEYS=NODE_KEYS,
    )
    if context_out_ptr is None:
        acc, peak, mass = _scan(
            (acc, peak, mass),
            q,
            cache,
            table_ptr,
            table_stride,
            request,
            start=start,
            end=tl.minimum(end, root),
            scale=scale,
            position=position,
            visible_ptr=None,
            mask_row=None,
            depth_ptr=None,
            root=root,
            CAUSAL=False,
            WINDOW=WINDOW,
            SOFTCAP=SOFTCAP,
            FP8_EXPONENT=FP8_EXPONENT,
            PAGE=PAGE,
            KEYS=KEYS,
        )

    # These are the same rows in a form that the compiler can't reuse. Held through the loops, they spill.
    tile = tl.program_id(0) - tl.num_programs(0) + tl.cdiv(size * GROUP, ROWS)
    row = tile * ROWS + tl.arange(0, ROWS)
    origin = (request * size * KV_HEADS + kv_head) * GROUP * splits + split
    part = (row // GROUP * HEADS + row % GROUP) * splits  # Within a request, int32 saves registers.
    real = row < size * GROUP
    mass = tl.where(mass == 0, 1.0, mass)  # A row that saw nothing keeps NO_PEAK, which weighs nothing.
    if log_mass_ptr is not None:
        tl.store(log_mass_ptr + origin + part, peak + tl.log2(mass), real)
    gain = FP8_GAIN / mass
    if v_scale_ptr is not None:
        gain *= tl.load(v_scale_ptr + kv_head * SCALE_STRIDE)
    elements = part[:, None] * DIM + tl.arange(0, COLUMNS)[None, :]
    tl.store(out_ptr + origin * DIM + elements, acc * gain[:, None], real[:, None] & in_head[None, :])


@triton.jit(do_not_specialize=["context_ptr", "size", "splits"])
def merge(
    parts_ptr,
    log_mass_ptr,
    context_ptr,
    out_ptr,
    size,
    splits,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """A row of out [B, N H, D] is the mean of its parts [B, N H, splits, D], weighted by mass.

    One warp takes a row and each thread its own columns, so threads exchange nothing. No load depends on
    another's value, so UNROLL of them are in flight at once.
    """
    request = tl.program_id(1).to(tl.int64)
    row = request * tl.num_programs(0) + tl.program_id(0)
    column = tl.arange(0, COLUMNS)
    root = tl.load(context_ptr + request).to(tl.int32)
    first, share = _share(root, size, splits, WINDOW, KEYS, LEAST_KEYS)
    used = tl.cdiv(root + size - first, share)

    acc = tl.zeros((COLUMNS,), tl.float32)
    peak = tl.full((), NO_PEAK, tl.float32)
    mass = tl.zeros((), tl.float32)
    for start in range(0, used, UNROLL):
        for step in tl.static_range(UNROLL):
            part = row * splits + tl.minimum(start + step, used - 1)
            value = tl.load(parts_ptr + part * DIM + column, column < DIM, 0.0).to(tl.float32)
            log_mass = tl.where(start + step < used, tl.load(log_mass_ptr + part), float("-inf"))
            new_peak = tl.maximum(peak, log_mass)
            weight = tl.exp2(log_mass - new_peak)
            shrink = tl.exp2(peak - new_peak)
            acc = acc * shrink + value * weight
            mass = mass * shrink + weight
            peak = new_peak
    tl.store(out_ptr + row * DIM + column, acc / mass, column < DIM)
