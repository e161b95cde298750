# mypy: allow-untyped-defs
"""Gated DeltaNet over a tree with no state per node, in Triton. `delta_ref` defines the terms.

    (I + A) U = beta (V - exp(G) K S0)
    o_i = exp(G_i) S0ᵀq_i + sum of D_ij (q_i·k_j) u_j  over i and its ancestors

One launch, parallel over blocks of nodes, finds G, the products of q and k with earlier keys, and the
inverses of the diagonal blocks of I + A. A second substitutes forward, block by block. Products take q and
k as they come, which is exact in 16 bits, and their norms are applied afterwards in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .delta_ref import DeltaInputs
from .launch import blocks, launch, padded
from .nodes import Nodes

LEVELS = 5
BLOCK = 2**LEVELS  # nodes


@triton.jit
def _vectors(x, strides, request, node, head, column, mask):
    """Elements of x [B, N, heads, size]; `node` and `column` broadcast against each other."""
    start = x + request * strides[0] + head * strides[2]
    return tl.load(start + node.to(tl.int64) * strides[1] + column.to(tl.int64) * strides[3], mask, 0.0)


@triton.jit
def _scalars(x, strides, request, node, head):
    """Elements of x [B, N, Hv] as float32."""
    return tl.load(x + request * strides[0] + node.to(tl.int64) * strides[1] + head * strides[2]).to(
        tl.float32
    )


@triton.jit
def _log_decay(a, a_log, dt_bias, head):
    x = a + tl.load(dt_bias + head).to(tl.float32)
    y = tl.exp(-tl.abs(x))
    # Rounding 1 + y would lose the slow decays, which are the ones that last.
    log1p = tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))
    return -tl.exp(tl.load(a_log + head).to(tl.float32)) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def _inverse_norm(x, AXIS: tl.constexpr):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, AXIS) + 1e-6)


@triton.jit
def _decay(coarse_i, fine_i, coarse_j, fine_j, seen):
    """D where seen, else 0. The mask comes first: between unrelated nodes the exponential may overflow."""
    gap = (coarse_i[:, None] - coarse_j[None, :]) + (fine_i[:, None] - fine_j[None, :])
    return tl.exp(tl.where(seen, gap, float("-inf")))


@triton.jit
def _overlap_tiles(overlaps, request, head, block, size, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers to the first tile of a block's row, which holds k_i·k_j, then q_i·k_j, per block of j."""
    count, own = tl.cdiv(size, BLOCK), tl.arange(0, BLOCK)
    key_head = (request * tl.num_programs(1) + head) // GROUP
    pair = key_head * (count * (count + 1) // 2) + block * (block + 1) // 2
    return overlaps + pair * 2 * BLOCK * BLOCK + (own[:, None] * BLOCK + own[None, :])


@triton.jit(do_not_specialize=["size"])
def _prepare(
    q, q_strides, k, k_strides, a, a_strides, b, b_strides, a_log, dt_bias, visible, terms, inverses,
    overlaps, size, GROUP: tl.constexpr, K: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
    LEVELS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Fill one block's share of the scratch tensors that `tree_delta` describes."""
    block, head, request = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    own = tl.arange(0, BLOCK)
    node = block * BLOCK + own
    real = node < size
    sees = visible + (request * size + node)[:, None] * size

    # G grows large on a chain, where float32 would lose G_i - G_j. Multiples of 1/64 add up exactly.
    coarse, fine = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, (block + 1) * BLOCK, BLOCK):
        other = first + own
        g = _log_decay(
            _scalars(a, a_strides, request, tl.minimum(other, size - 1), head), a_log, dt_bias, head
        )
        g = tl.where(g < -100, -100.0, g)  # forgets everything either way, and keeps the sum in range
        rounded = tl.floor(g * 64 + 0.5) * (1 / 64)
        seen = tl.load(sees + other[None, :], real[:, None] & (other < size)[None, :], 0) != 0
        coarse += tl.sum(tl.where(seen, rounded[None, :], 0.0), 1)
        fine += tl.sum(tl.where(seen, (g - rounded)[None, :], 0.0), 1)

    column = tl.arange(0, KEYS)[None, :]
    mask = real[:, None] & (column < K)
    keys = _vectors(k, k_strides, request, node[:, None], head // GROUP, column, mask)
    queries = _vectors(q, q_strides, request, node[:, None], head // GROUP, column, mask)
    k_factor = _inverse_norm(keys, 1)
    beta = tl.sigmoid(_scalars(b, b_strides, request, tl.minimum(node, size - 1), head))
    index = (request * tl.num_programs(1) + head) * tl.num_programs(0) + block
    terms += index * 5 * BLOCK + own
    tl.store(terms, coarse)
    tl.store(terms + BLOCK, fine)
    tl.store(terms + 2 * BLOCK, beta)
    tl.store(terms + 3 * BLOCK, k_factor)
    tl.store(terms + 4 * BLOCK, _inverse_norm(queries, 1) * K**-0.5)

    i, j = own[:, None], own[None, :]
    tiles = _overlap_tiles(overlaps, request, head, block, size, GROUP, BLOCK)
    # The value heads of a group have the same products, and share the work.
    for earlier in range(tl.program_id(1) % GROUP, block + 1, GROUP):
        rows = (earlier * BLOCK + own)[:, None]
        above = tl.trans(
            _vectors(k, k_strides, request, rows, head // GROUP, column, (rows < size) & (column < K))
        )
        tile = tiles + earlier * (2 * BLOCK * BLOCK)
        tl.store(tile, tl.dot(keys, above, input_precision="ieee"))
        tl.store(tile + BLOCK * BLOCK, tl.dot(queries, above, input_precision="ieee"))

    seen = tl.load(sees + node[None, :], real[:, None] & (j < i), 0) != 0
    lower = tl.dot(keys, tl.trans(keys), input_precision="ieee") * _decay(coarse, fine, coarse, fine, seen)
    lower *= (beta * k_factor)[:, None] * k_factor[None, :]
    # Join inverted diagonal blocks in pairs. A series in powers of A would cancel badly on similar keys.
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            inverse, tl.dot(corner, inverse, input_precision=PRECISION), input_precision=PRECISION
        )
    tl.store(inverses + index * BLOCK * BLOCK + i * BLOCK + j, inverse)


@triton.jit(do_not_specialize=["slots", "size"])
def _substitute(
    q, q_strides, k, k_strides, v, v_strides, state, state_strides, slots, visible, terms, inverses,
    overlaps, writes, out, size, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    VALUES: tl.constexpr, BLOCK: tl.constexpr, PART: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Some value columns of one head, for all nodes."""
    head, request = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    heads, count = tl.num_programs(1), tl.cdiv(size, BLOCK)
    own = tl.arange(0, BLOCK)
    value = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[None, :]
    state += tl.load(slots + request).to(tl.int64) * state_strides[0] + head * state_strides[1]
    terms += (request * heads + head) * count * 5 * BLOCK
    inverses += (request * heads + head) * count * BLOCK * BLOCK
    origin = (request * size * heads + head) * V

    for block in range(count):
        node = (block * BLOCK + own)[:, None]
        real = node < size
        # What the state holds for each key and each query: first S0's share, then the ancestors'.
        recall, result = tl.zeros((BLOCK, VALUES), tl.float32), tl.zeros((BLOCK, VALUES), tl.float32)
        for first in range(0, K, PART):  # all of S0 at once would not fit the registers
            part = first + tl.arange(0, PART)
            at = part.to(tl.int64)[:, None] * state_strides[2] + value.to(tl.int64) * state_strides[3]
            start = tl.load(state + at, (part < K)[:, None] & (value < V), 0.0).to(tl.float32)
            some = real & (part < K)[None, :]
            k_part = _vectors(k, k_strides, request, node, head // GROUP, part[None, :], some)
            q_part = _vectors(q, q_strides, request, node, head // GROUP, part[None, :], some)
            recall = tl.dot(k_part.to(tl.float32), start, recall, input_precision=PRECISION)
            result = tl.dot(q_part.to(tl.float32), start, result, input_precision=PRECISION)
        mine = terms + block * 5 * BLOCK + own
        coarse, fine = tl.load(mine), tl.load(mine + BLOCK)
        recall *= tl.exp(coarse + fine)[:, None]
        result *= tl.exp(coarse + fine)[:, None]

        sees = visible + (request * size + node) * size
        tiles = _overlap_tiles(overlaps, request, head, block, size, GROUP, BLOCK)
        for earlier in range(block):
            other = earlier * BLOCK + own
            theirs = terms + earlier * 5 * BLOCK + own
            seen = tl.load(sees + other[None, :], real, 0) != 0
            decay = _decay(coarse, fine, tl.load(theirs), tl.load(theirs + BLOCK), seen)
            written = tl.load(
                writes + origin + other.to(tl.int64)[:, None] * heads * V + value, value < V, 0.0
            )
            tile = tiles + earlier * (2 * BLOCK * BLOCK)
            recall = tl.dot(tl.load(tile) * decay, written, recall, input_precision=PRECISION)
            result = tl.dot(tl.load(tile + BLOCK * BLOCK) * decay, written, result, input_precision=PRECISION)

        mask = real & (value < V)
        beta, k_factor = tl.load(mine + 2 * BLOCK)[:, None], tl.load(mine + 3 * BLOCK)[:, None]
        right = beta * (_vectors(v, v_strides, request, node, head, value, mask) - k_factor * recall)
        inverse = tl.load(inverses + (block * BLOCK + own)[:, None] * BLOCK + own[None, :])
        write = tl.dot(inverse, right, input_precision=PRECISION) * k_factor
        rows = origin + node.to(tl.int64) * heads * V + value
        tl.store(writes + rows, write, mask)

        seen = tl.load(sees + block * BLOCK + own[None, :], real & (own[None, :] <= own[:, None]), 0) != 0
        tile = tiles + block * (2 * BLOCK * BLOCK)
        weight = tl.load(tile + BLOCK * BLOCK) * _decay(coarse, fine, coarse, fine, seen)
        result = tl.dot(weight, write, result, input_precision=PRECISION)
        tl.store(out + rows, result * tl.load(mine + 4 * BLOCK)[:, None], mask)
        tl.debug_barrier()  # other warps read `writes` for the next block


@triton.jit(do_not_specialize=["slots", "count", "longest"])
def _recur(
    q, q_strides, k, k_strides, v, v_strides, a, a_strides, b, b_strides, a_log, dt_bias,
    state, state_strides, slots, path, count, longest, out,
    GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """The plain recurrence in float32. With a path it stores the state; without, node 0's output."""
    head, request = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    column = tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    steps = tl.full((), 1, tl.int32) if path is None else tl.load(count + request).to(tl.int32)
    state += tl.load(slots + request).to(tl.int64) * state_strides[0] + head * state_strides[1]
    state += column.to(tl.int64)[:, None] * state_strides[2] + value.to(tl.int64)[None, :] * state_strides[3]
    mask = (column < tl.where(steps > 0, K, 0))[:, None] & (value < V)[None, :]  # no step, no write
    memory = tl.load(state, mask, 0.0).to(tl.float32)
    root = tl.full((), 0, tl.int64)
    for step in range(steps):
        node = root if path is None else tl.load(path + request * longest + step)
        key = _vectors(k, k_strides, request, node, head // GROUP, column, column < K).to(tl.float32)
        target = _vectors(v, v_strides, request, node, head, value, value < V).to(tl.float32)
        beta = tl.sigmoid(_scalars(b, b_strides, request, node, head))
        memory *= tl.exp(_log_decay(_scalars(a, a_strides, request, node, head), a_log, dt_bias, head))
        key = (key * _inverse_norm(key, 0))[:, None]
        memory += key * (beta * (target - tl.sum(memory * key, 0)))[None, :]
    if path is None:
        query = _vectors(q, q_strides, request, root, head // GROUP, column, column < K).to(tl.float32)
        result = tl.sum(memory * query[:, None], 0) * _inverse_norm(query, 0) * K**-0.5
        tl.store(out + (request * tl.num_programs(1) + head) * V + value, result, value < V)
    else:
        tl.store(state, memory, mask)


def _run_recurrence(
    x: DeltaInputs,
    state: Tensor,
    slots: Tensor,
    path: Tensor | None,
    count: Tensor | None,
    out: Tensor | None,
) -> None:
    batch, _, heads, v_dim = x.v.shape
    keys = padded(x.k.shape[3])
    values = min(padded(v_dim), max(1, 2048 // keys))
    launch(
        _recur, (blocks(v_dim, values), heads, batch),
        x.q, x.q.stride(), x.k, x.k.stride(), x.v, x.v.stride(), x.a, x.a.stride(), x.b, x.b.stride(),
        x.a_log.contiguous(), x.dt_bias.contiguous(), state, state.stride(), slots.contiguous(),
        path, count, 0 if path is None else path.shape[1], out,
        GROUP=heads // x.k.shape[2], K=x.k.shape[3], V=v_dim, KEYS=keys, VALUES=values,
        num_warps=1,  # a step's sums then need no barrier
    )  # fmt: skip


def tree_delta(x: DeltaInputs, state: Tensor, slots: Tensor, nodes: Nodes) -> Tensor:
    """Every node's output [B, N, Hv, V]. The state of slots [B] is only read."""
    batch, size, heads, v_dim = x.v.shape
    out = x.v.new_empty(x.v.shape)
    if size == 1:
        _run_recurrence(x, state, slots, None, None, out)
        return out
    count, visible = blocks(size, BLOCK), nodes.visible.expand(batch, size, size).contiguous()
    # Per node: G's coarse and fine parts, beta, and the factors that normalise k and q.
    terms = out.new_empty(batch, heads, count, 5, BLOCK, dtype=torch.float32)
    inverses = terms.new_empty(batch, heads, count, BLOCK, BLOCK)
    overlaps = terms.new_empty(batch, x.k.shape[2], count * (count + 1) // 2, 2, BLOCK, BLOCK)
    writes = terms.new_empty(out.shape)  # u_j / |k_j|
    exact = out.dtype == torch.float32
    keys, values = padded(x.k.shape[3]), min(padded(v_dim), 32)
    sizes = {"GROUP": heads // x.k.shape[2], "K": x.k.shape[3], "BLOCK": BLOCK}
    launch(
        _prepare, (count, heads, batch),
        x.q, x.q.stride(), x.k, x.k.stride(), x.a, x.a.stride(), x.b, x.b.stride(),
        x.a_log.contiguous(), x.dt_bias.contiguous(), visible, terms, inverses, overlaps, size,
        **sizes, KEYS=keys, LEVELS=LEVELS, PRECISION="ieee" if exact else "tf32x3", num_stages=1,
    )  # fmt: skip
    launch(
        _substitute, (blocks(v_dim, values), heads, batch),
        x.q, x.q.stride(), x.k, x.k.stride(), x.v, x.v.stride(), state, state.stride(), slots.contiguous(),
        visible, terms, inverses, overlaps, writes, out, size,
        **sizes, V=v_dim, VALUES=values, PART=min(keys, 64), PRECISION="ieee" if exact else "tf32",
        num_stages=1,  # no load of `writes` may be issued ahead of the barrier
    )  # fmt: skip
    return out


def commit_delta(x: DeltaInputs, state: Tensor, slots: Tensor, path: Tensor, count: Tensor) -> None:
    """S = alpha S, then S += beta k (v - Sᵀk)ᵀ, for the first count[b] nodes of path [B, P], in float32."""
    _run_recurrence(x, state, slots, path.contiguous(), count.contiguous(), None)
