# mypy: allow-untyped-defs
"""Gated DeltaNet over a tree of any size in two launches, in Triton. `delta_ref` defines the terms.

The first launch, parallel over blocks of nodes, finds G, the products of q and k with earlier keys, and the
inverses of the diagonal blocks of I + A. The second substitutes forward, block by block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
from ..nodes import Nodes
from .delta_ref import DeltaInputs
from .delta_terms import (
    decay_between,
    gate_arguments,
    inverse_norm,
    invert,
    key_arguments,
    load_scalars,
    load_vectors,
    log_decay_of,
    out_tile,
    path_sums,
    state_tile,
)

LEVELS = 5
BLOCK = 2**LEVELS  # nodes


@triton.jit
def _overlap_tiles(overlaps_ptr, request, head, block, size, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers to the first tile of a block's row, which holds k_i·k_j, then q_i·k_j, per block of j."""
    count = tl.cdiv(size, BLOCK)
    lane = tl.arange(0, BLOCK)
    key_head = (request * tl.num_programs(1) + head) // GROUP
    pair = key_head * (count * (count + 1) // 2) + block * (block + 1) // 2
    return overlaps_ptr + pair * 2 * BLOCK * BLOCK + (lane[:, None] * BLOCK + lane[None, :])


@triton.jit(do_not_specialize=["size"])
def _prepare(
    q_ptr,
    q_strides,
    k_ptr,
    k_strides,
    a_ptr,
    a_strides,
    b_ptr,
    b_strides,
    a_log_ptr,
    dt_bias_ptr,
    visible_ptr,
    terms_ptr,
    inverses_ptr,
    overlaps_ptr,
    size,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Fill one block's share of the scratch tensors that `tree_delta` describes."""
    block = tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    node = block * BLOCK + lane
    real = node < size
    visible_ptr += (request * size + node)[:, None] * size

    coarse = tl.zeros((BLOCK,), tl.float32)
    fine = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, (block + 1) * BLOCK, BLOCK):
        other = first + lane
        a = load_scalars(a_ptr, a_strides, request, tl.minimum(other, size - 1), head)
        seen = tl.load(visible_ptr + other[None, :], real[:, None] & (other < size)[None, :], 0) != 0
        block_coarse, block_fine = path_sums(log_decay_of(a, a_log_ptr, dt_bias_ptr, head), seen)
        coarse += block_coarse
        fine += block_fine

    column = tl.arange(0, KEYS)[None, :]
    mask = real[:, None] & (column < K)
    keys = load_vectors(k_ptr, k_strides, request, node[:, None], head // GROUP, column, mask)
    queries = load_vectors(q_ptr, q_strides, request, node[:, None], head // GROUP, column, mask)
    k_factor = inverse_norm(keys, 1)
    beta = tl.sigmoid(load_scalars(b_ptr, b_strides, request, tl.minimum(node, size - 1), head))
    index = (request * tl.num_programs(1) + head) * tl.num_programs(0) + block
    terms_ptr += index * 5 * BLOCK + lane
    tl.store(terms_ptr, coarse)
    tl.store(terms_ptr + BLOCK, fine)
    tl.store(terms_ptr + 2 * BLOCK, beta)
    tl.store(terms_ptr + 3 * BLOCK, k_factor)
    tl.store(terms_ptr + 4 * BLOCK, inverse_norm(queries, 1) * K**-0.5)

    tiles_ptr = _overlap_tiles(overlaps_ptr, request, head, block, size, GROUP, BLOCK)
    # The value heads of a group have the same products, and share the work.
    for earlier in range(tl.program_id(1) % GROUP, block + 1, GROUP):
        rows = (earlier * BLOCK + lane)[:, None]
        inside = (rows < size) & (column < K)
        earlier_keys = tl.trans(load_vectors(k_ptr, k_strides, request, rows, head // GROUP, column, inside))
        tile_ptr = tiles_ptr + earlier * (2 * BLOCK * BLOCK)
        tl.store(tile_ptr, tl.dot(keys, earlier_keys, input_precision="ieee"))
        tl.store(tile_ptr + BLOCK * BLOCK, tl.dot(queries, earlier_keys, input_precision="ieee"))

    i = lane[:, None]
    j = lane[None, :]
    seen = tl.load(visible_ptr + node[None, :], real[:, None] & (j < i), 0) != 0
    lower = tl.dot(keys, tl.trans(keys), input_precision="ieee")
    lower *= decay_between(coarse, fine, coarse, fine, seen)
    lower *= (beta * k_factor)[:, None] * k_factor[None, :]
    tl.store(inverses_ptr + index * BLOCK * BLOCK + i * BLOCK + j, invert(lower, LEVELS, PRECISION, False))


@triton.jit(do_not_specialize=["slots_ptr", "size"])
def _substitute(
    q_ptr,
    q_strides,
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    state_ptr,
    state_strides,
    slots_ptr,
    visible_ptr,
    terms_ptr,
    inverses_ptr,
    overlaps_ptr,
    writes_ptr,
    out_ptr,
    out_strides,
    size,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Some value columns of one head, for all nodes."""
    head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    heads = tl.num_programs(1)
    count = tl.cdiv(size, BLOCK)
    lane = tl.arange(0, BLOCK)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    in_values = (value < V)[None, :]
    slot = tl.load(slots_ptr + request)
    terms_ptr += (request * heads + head) * count * 5 * BLOCK
    inverses_ptr += (request * heads + head) * count * BLOCK * BLOCK
    writes_ptr += (request * size * heads + head) * V

    for block in range(count):
        node = block * BLOCK + lane
        real = (node < size)[:, None]
        # What the state holds for each key and each query: first S0's share, then the ancestors'.
        recall = tl.zeros((BLOCK, VALUES), tl.float32)
        result = tl.zeros((BLOCK, VALUES), tl.float32)
        for first in range(0, K, PART):  # all of S0 at once would not fit the registers
            column = first + tl.arange(0, PART)
            start_ptr = state_tile(state_ptr, state_strides, slot, head, column, value)
            start = tl.load(start_ptr, (column < K)[:, None] & in_values, 0.0).to(tl.float32)
            inside = real & (column < K)[None, :]
            keys = load_vectors(
                k_ptr, k_strides, request, node[:, None], head // GROUP, column[None, :], inside
            )
            queries = load_vectors(
                q_ptr, q_strides, request, node[:, None], head // GROUP, column[None, :], inside
            )
            recall = tl.dot(keys.to(tl.float32), start, recall, input_precision=PRECISION)
            result = tl.dot(queries.to(tl.float32), start, result, input_precision=PRECISION)
        block_terms_ptr = terms_ptr + block * 5 * BLOCK + lane
        coarse = tl.load(block_terms_ptr)
        fine = tl.load(block_terms_ptr + BLOCK)
        recall *= tl.exp(coarse + fine)[:, None]
        result *= tl.exp(coarse + fine)[:, None]

        mask_rows_ptr = visible_ptr + (request * size + node)[:, None] * size
        tiles_ptr = _overlap_tiles(overlaps_ptr, request, head, block, size, GROUP, BLOCK)
        for earlier in range(block):
            other = earlier * BLOCK + lane
            earlier_terms_ptr = terms_ptr + earlier * 5 * BLOCK + lane
            seen = tl.load(mask_rows_ptr + other[None, :], real, 0) != 0
            decay = decay_between(
                coarse, fine, tl.load(earlier_terms_ptr), tl.load(earlier_terms_ptr + BLOCK), seen
            )
            written = tl.load(
                writes_ptr + other.to(tl.int64)[:, None] * heads * V + value[None, :], in_values, 0.0
            )
            tile_ptr = tiles_ptr + earlier * (2 * BLOCK * BLOCK)
            recall = tl.dot(tl.load(tile_ptr) * decay, written, recall, input_precision=PRECISION)
            result = tl.dot(
                tl.load(tile_ptr + BLOCK * BLOCK) * decay, written, result, input_precision=PRECISION
            )

        mask = real & in_values
        beta = tl.load(block_terms_ptr + 2 * BLOCK)[:, None]
        k_factor = tl.load(block_terms_ptr + 3 * BLOCK)[:, None]
        values = load_vectors(v_ptr, v_strides, request, node[:, None], head, value[None, :], mask)
        inverse = tl.load(inverses_ptr + node[:, None] * BLOCK + lane[None, :])
        write = tl.dot(inverse, beta * (values - k_factor * recall), input_precision=PRECISION) * k_factor
        tl.store(writes_ptr + node.to(tl.int64)[:, None] * heads * V + value[None, :], write, mask)

        seen = tl.load(mask_rows_ptr + node[None, :], real & (lane[None, :] <= lane[:, None]), 0) != 0
        weight = tl.load(tiles_ptr + (2 * block + 1) * (BLOCK * BLOCK))
        weight *= decay_between(coarse, fine, coarse, fine, seen)
        result = tl.dot(weight, write, result, input_precision=PRECISION)
        result *= tl.load(block_terms_ptr + 4 * BLOCK)[:, None]
        tl.store(out_tile(out_ptr, out_strides, request, node, head, value), result, mask)
        tl.debug_barrier()  # other warps read `writes` for the next block


def tree_delta(
    x: DeltaInputs, state: Tensor, slots: Tensor, nodes: Nodes, out: Tensor | None = None
) -> Tensor:
    """Every node's output [B, N, Hv, V]. The state of slots [B] is only read."""
    batch, size, heads, value_dim = x.v.shape
    out = x.v.new_empty(x.v.shape) if out is None else out
    count = blocks(size, BLOCK)
    # Per node: G's coarse and fine parts, beta, and the factors that normalise k and q.
    terms = out.new_empty(batch, heads, count, 5, BLOCK, dtype=torch.float32)
    shared = dict(
        **key_arguments(x),
        visible_ptr=nodes.mask.expand(batch, size, size).contiguous(),
        terms_ptr=terms,
        inverses_ptr=terms.new_empty(batch, heads, count, BLOCK, BLOCK),
        overlaps_ptr=terms.new_empty(batch, x.k.shape[2], count * (count + 1) // 2, 2, BLOCK, BLOCK),
        size=size,
        BLOCK=BLOCK,
        num_stages=1,  # no load of `writes` may be issued ahead of the barrier
    )
    exact = x.v.dtype == torch.float32
    keys = padded(x.k.shape[3])
    values = min(padded(value_dim), 32)
    launch(
        _prepare,
        (count, heads, batch),
        **shared,
        **gate_arguments(x),
        KEYS=keys,
        LEVELS=LEVELS,
        PRECISION="ieee" if exact else "tf32x3",
    )
    launch(
        _substitute,
        (blocks(value_dim, values), heads, batch),
        **shared,
        **strided(v=x.v, state=state, out=out),
        slots_ptr=slots.contiguous(),
        writes_ptr=terms.new_empty(out.shape),  # u_j / |k_j|
        V=value_dim,
        VALUES=values,
        PART=min(keys, 64),
        PRECISION="ieee" if exact else "tf32",
    )
    return out
