# mypy: allow-untyped-defs
"""Tree attention in Triton: an online softmax over a paged cache, split over the keys.

A tile's rows are (node, query head) pairs of one KV head, so the heads of a group share each load of K
and V. The host fixes the number of splits; the device shares the real keys out among them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, padded, processors
from .move import locate, paging
from .nodes import Nodes

MAX_SPLITS = 64


@triton.jit
def _scan(
    acc, peak, mass, q, k_base, k_strides, v_base, v_strides, in_head, request, start, end, oldest,
    visible, sees, scale, table, table_stride, PAGE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fold slots [start, end) into the softmax.

    Where they are given, row r sees a slot only if slot >= oldest[r] and visible[sees[r] + slot].
    """
    for first in range(start, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        real = slot < end
        page, offset = locate(table, table_stride, request, slot, real, PAGE)
        mask = real[:, None] & in_head[None, :]  # a weight of 0 would not hide a NaN past the end
        k = tl.load(k_base + (page * k_strides[0] + offset * k_strides[2])[:, None], mask, 0.0)
        score = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        seen = real[None, :]
        if oldest is not None:
            seen = seen & (slot[None, :] >= oldest[:, None])
        if sees is not None:
            seen = tl.load(visible + (sees[:, None] + slot[None, :]), seen, 0) != 0
        score = tl.where(seen, score, float("-inf"))
        higher = tl.maximum(peak, tl.max(score, 1))
        weight, shrink = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        v = tl.load(v_base + (page * v_strides[0] + offset * v_strides[2])[:, None], mask, 0.0)
        acc = tl.dot(weight.to(v.dtype), v, acc * shrink[:, None], input_precision="ieee")
        mass = mass * shrink + tl.sum(weight, 1)
        peak = higher
    return acc, peak, mass


@triton.jit(do_not_specialize=["context", "size", "splits", "table", "table_stride"])
def _attend(
    q, q_strides, k_cache, k_strides, v_cache, v_strides, context, depth, visible, out, log_mass,
    scale, size, splits, table, table_stride, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, NODE_KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    LEAST: tl.constexpr,
):  # fmt: skip
    """One split's result into out [B, N, H, splits, D], and log2 of its mass into log_mass, if given."""
    split = tl.program_id(1)
    request, kv_head = (tl.program_id(2) // KV_HEADS).to(tl.int64), (tl.program_id(2) % KV_HEADS).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    node = tl.minimum(row // GROUP, size - 1)  # spare rows repeat the last node, and are not stored
    head = kv_head * GROUP + row % GROUP
    column = tl.arange(0, COLUMNS).to(tl.int64)
    in_head = tl.arange(0, COLUMNS) < DIM

    root = tl.load(context + request).to(tl.int32)
    first = 0
    oldest = None
    if WINDOW:
        first = tl.maximum(root - WINDOW + 1, 0)
        oldest = root + tl.load(depth + request * size + node).to(tl.int32) - WINDOW + 1
    share = tl.maximum(tl.cdiv(root + size - first, splits * KEYS) * KEYS, LEAST)
    start = first + split * share
    end = tl.minimum(start + share, root + size)

    at = request * q_strides[0] + node.to(tl.int64) * q_strides[1] + head * q_strides[2]
    queries = tl.load(q + at[:, None] + column[None, :] * q_strides[3], in_head[None, :], 0.0)
    k_base = k_cache + kv_head * k_strides[1] + column[None, :] * k_strides[3]
    v_base = v_cache + kv_head * v_strides[1] + column[None, :] * v_strides[3]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, since a row may see nothing of a split
    mass = tl.zeros((ROWS,), tl.float32)
    acc, peak, mass = _scan(
        acc, peak, mass, queries, k_base, k_strides, v_base, v_strides, in_head, request,
        start, tl.minimum(end, root), oldest, None, None, scale, table, table_stride, PAGE, KEYS,
    )  # fmt: skip
    acc, peak, mass = _scan(
        acc, peak, mass, queries, k_base, k_strides, v_base, v_strides, in_head, request,
        tl.maximum(start, root), end, None, visible + request * size * size, node * size - root,
        scale, table, table_stride, PAGE, NODE_KEYS,
    )  # fmt: skip

    # The same rows as above, in a form that the compiler can't reuse: held through the loops, they spill.
    row = (tl.program_id(0) - tl.num_programs(0) + tl.cdiv(size * GROUP, ROWS)) * ROWS + tl.arange(0, ROWS)
    origin = (request * size * KV_HEADS + kv_head) * GROUP * splits + split
    at = (row // GROUP * (KV_HEADS * GROUP) + row % GROUP) * splits  # int32 within a request saves registers
    real, empty = row < size * GROUP, mass == 0
    mass = tl.where(empty, 1.0, mass)
    if log_mass is not None:
        tl.store(log_mass + origin + at, tl.where(empty, float("-inf"), peak + tl.log2(mass)), real)
        real = real & ~empty
    acc *= (1 / mass)[:, None]
    at = at[:, None] * DIM + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + origin * DIM + at, acc, real[:, None] & in_head[None, :])


@triton.jit(do_not_specialize=["rows", "splits"])
def _merge(
    parts, log_mass, out, rows, splits,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MOST: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """out [rows, D] is the mean of parts [rows, splits, D], weighted by mass. Empty parts are unwritten."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.minimum(row, rows - 1)[:, None] * splits
    column = tl.arange(0, COLUMNS)
    every = tl.arange(0, MOST)[None, :]
    logs = tl.load(log_mass + first + every, every < splits, float("-inf"))
    peak = tl.max(logs, 1)[:, None]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, splits, PARTS):
        split = start + tl.arange(0, PARTS)[None, :]
        some = tl.load(log_mass + first + split, split < splits, float("-inf"))
        mask = (some != float("-inf"))[:, :, None] & (column < DIM)[None, None, :]
        part = tl.load(parts + (first + split)[:, :, None] * DIM + column[None, None, :], mask, 0.0)
        acc += tl.sum(part.to(tl.float32) * tl.exp2(some - peak)[:, :, None], 1)
    acc /= tl.sum(tl.exp2(logs - peak), 1)[:, None]
    tl.store(out + row[:, None] * DIM + column[None, :], acc, (row < rows)[:, None] & (column < DIM)[None, :])


def tree_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes, scale: float) -> Tensor:
    """softmax(scale q·k) v over the context and the visible nodes, whose K and V are already cached.

    q and the result are [B, N, H, D].
    """
    batch, size, heads, dim = q.shape
    kv_heads, columns = k_cache.shape[1], padded(dim)
    group = heads // kv_heads
    # Tiles that fit 255 registers a thread and 99 KiB of shared memory.
    row_bytes = columns * q.element_size()
    rows = 16 if size * group <= 16 or row_bytes > 512 else 64
    keys = max(16, min(64, 16384 // row_bytes))
    node_keys = max(16, min(64, 8192 // row_bytes))  # the mask takes registers too
    tiles = blocks(size * group, rows)

    least = max(64, 2 * rows)  # with fewer keys, a split's partial result outweighs the K and V it reads
    span = min(nodes.max_context, nodes.window or nodes.max_context) + size
    wanted = 2 * processors(q.device) // (tiles * kv_heads * batch)  # one wave of two programs an SM
    splits = max(1, min(wanted, blocks(span, least), MAX_SPLITS))

    depth = nodes.depth.expand(batch, size).contiguous() if nodes.window else None
    visible = nodes.visible.expand(batch, size, size).contiguous()
    out = q.new_empty(q.shape)
    parts, log_mass = out, None
    if splits > 1:
        parts = q.new_empty(batch, size, heads, splits, dim)
        log_mass = parts.new_empty(parts.shape[:-1], dtype=torch.float32)
    launch(
        _attend, (tiles, splits, batch * kv_heads),
        q, q.stride(), k_cache, k_cache.stride(), v_cache, v_cache.stride(), nodes.context.contiguous(),
        depth, visible, parts, log_mass,
        scale * math.log2(math.e), size, splits, *paging(nodes, k_cache.shape[2]), WINDOW=nodes.window,
        KV_HEADS=kv_heads, GROUP=group, DIM=dim, ROWS=rows, KEYS=keys, NODE_KEYS=node_keys, COLUMNS=columns,
        LEAST=least, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        together = max(1, 256 // columns)
        launch(
            _merge, (blocks(batch * size * heads, together),),
            parts, log_mass, out, batch * size * heads, splits,
            DIM=dim, ROWS=together, COLUMNS=columns, MOST=MAX_SPLITS, PARTS=16,
        )  # fmt: skip
    return out
