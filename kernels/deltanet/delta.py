# mypy: allow-untyped-defs
"""Gated DeltaNet over a small tree in one launch, in Triton. `delta_ref` defines the terms.

    (I + A) U = beta (V - exp(G) K S0)
    o_i = exp(G_i) S0ᵀq_i + sum of D_ij (q_i·k_j) u_j  over i and its ancestors

A program holds the whole tree of one head, so it needs no scratch memory and no state per node.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
from ..nodes import Nodes
from . import delta_blocks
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
    read_state,
    split_state,
    state_tile,
    step_columns,
    step_state,
)

MOST_NODES = 64  # of one launch


@triton.jit(do_not_specialize=["slots_ptr", "size"])
def _solve_tree(
    q_ptr,
    q_strides,
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    a_ptr,
    a_strides,
    b_ptr,
    b_strides,
    a_log_ptr,
    dt_bias_ptr,
    state_ptr,
    state_strides,
    slots_ptr,
    visible_ptr,
    out_ptr,
    out_strides,
    size,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PART: tl.constexpr,
    VALUES: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    HALF: tl.constexpr,
):
    """Some value columns of one head, for up to 2^LEVELS nodes."""
    NODES: tl.constexpr = 1 << LEVELS
    head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    node = tl.arange(0, NODES)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    i = node[:, None]
    j = node[None, :]
    slot = tl.load(slots_ptr + request)

    # Everything that sums over the key dimension, in parts: all of it at once would not fit the registers.
    lower = tl.zeros((NODES, NODES), tl.float32)
    weight = tl.zeros((NODES, NODES), tl.float32)
    recall = tl.zeros((NODES, VALUES), tl.float32)
    result = tl.zeros((NODES, VALUES), tl.float32)
    k_squares = tl.zeros((NODES,), tl.float32)
    q_squares = tl.zeros((NODES,), tl.float32)
    for first in range(0, K, PART):
        column = first + tl.arange(0, PART)
        start_ptr = state_tile(state_ptr, state_strides, slot, head, column, value)
        start = tl.load(start_ptr, (column < K)[:, None] & (value < V)[None, :], 0.0).to(tl.float32)
        high, low = split_state(start, k_ptr.dtype.element_ty)
        key_mask = (i < size) & (column < K)[None, :]
        keys = load_vectors(k_ptr, k_strides, request, i, head // GROUP, column[None, :], key_mask)
        queries = load_vectors(q_ptr, q_strides, request, i, head // GROUP, column[None, :], key_mask)
        k_squares += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
        q_squares += tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
        lower = tl.dot(keys, tl.trans(keys), lower, input_precision=PRECISION)
        weight = tl.dot(queries, tl.trans(keys), weight, input_precision=PRECISION)
        recall = read_state(keys, high, low, recall, PRECISION)
        result = read_state(queries, high, low, result, PRECISION)
    k_factor = tl.rsqrt(k_squares + 1e-6)
    q_factor = tl.rsqrt(q_squares + 1e-6) * K**-0.5

    seen = tl.load(visible_ptr + (request * size + i) * size + j, (i < size) & (j <= i), 0) != 0
    a = load_scalars(a_ptr, a_strides, request, tl.minimum(node, size - 1), head)
    beta = tl.sigmoid(load_scalars(b_ptr, b_strides, request, tl.minimum(node, size - 1), head))
    coarse, fine = path_sums(log_decay_of(a, a_log_ptr, dt_bias_ptr, head), seen)
    from_root = tl.exp(coarse + fine)
    decay = decay_between(coarse, fine, coarse, fine, seen)
    weight *= decay
    lower = tl.where(j < i, lower * decay, 0.0) * (beta * k_factor)[:, None] * k_factor[None, :]
    inverse = invert(lower, LEVELS, PRECISION, HALF)

    value_mask = (i < size) & (value < V)[None, :]
    values = load_vectors(v_ptr, v_strides, request, i, head, value[None, :], value_mask)
    right = beta[:, None] * (values - recall * (from_root * k_factor)[:, None])
    write = tl.dot(inverse, right, input_precision=PRECISION) * k_factor[:, None]
    result = tl.dot(weight, write, result * from_root[:, None], input_precision=PRECISION) * q_factor[:, None]
    tl.store(out_tile(out_ptr, out_strides, request, node, head, value), result, value_mask)


@triton.jit(do_not_specialize=["slots_ptr"])
def _solve_root(
    q_ptr,
    q_strides,
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    a_ptr,
    a_strides,
    b_ptr,
    b_strides,
    a_log_ptr,
    dt_bias_ptr,
    state_ptr,
    state_strides,
    slots_ptr,
    out_ptr,
    out_strides,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """A tree of one node is one step of the plain recurrence, in float32."""
    head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    root = tl.full((), 0, tl.int64)
    column = tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)

    start_ptr = state_tile(state_ptr, state_strides, tl.load(slots_ptr + request), head, column, value)
    state = tl.load(start_ptr, (column < K)[:, None] & (value < V)[None, :], 0.0).to(tl.float32)
    log_decay = log_decay_of(
        load_scalars(a_ptr, a_strides, request, root, head), a_log_ptr, dt_bias_ptr, head
    )
    state = step_state(
        state,
        load_vectors(k_ptr, k_strides, request, root, head // GROUP, column, column < K),
        load_vectors(v_ptr, v_strides, request, root, head, value, value < V),
        log_decay,
        tl.sigmoid(load_scalars(b_ptr, b_strides, request, root, head)),
    )
    query = load_vectors(q_ptr, q_strides, request, root, head // GROUP, column, column < K).to(tl.float32)
    result = tl.sum(state * query[:, None], 0) * inverse_norm(query, 0) * K**-0.5
    out_ptr += request * out_strides[0] + head * out_strides[2]
    tl.store(out_ptr + value.to(tl.int64) * out_strides[3], result, value < V)


def tree_delta(
    x: DeltaInputs, state: Tensor, slots: Tensor, nodes: Nodes, out: Tensor | None = None
) -> Tensor:
    """Every node's output [B, N, Hv, V], written to `out` if given. The state of slots [B] is only read."""
    batch, size, heads, value_dim = x.v.shape
    if size > MOST_NODES:
        return delta_blocks.tree_delta(x, state, slots, nodes, out)
    out = x.v.new_empty(x.v.shape) if out is None else out
    shared = dict(
        **key_arguments(x),
        **gate_arguments(x),
        **strided(v=x.v, state=state, out=out),
        slots_ptr=slots.contiguous(),
        V=value_dim,
    )
    if size == 1:
        values = step_columns(x.k.shape[3], value_dim)
        launch(
            _solve_root,
            (blocks(value_dim, values), heads, batch),
            **shared,
            KEYS=padded(x.k.shape[3]),
            VALUES=values,
            num_warps=1,
        )
        return out
    is_half = x.v.dtype != torch.float32
    values = min(padded(value_dim), 64 if is_half else 32)
    launch(
        _solve_tree,
        (blocks(value_dim, values), heads, batch),
        **shared,
        visible_ptr=nodes.mask.expand(batch, size, size).contiguous(),
        size=size,
        VALUES=values,
        PART=min(padded(x.k.shape[3]), 64 if is_half else 32),
        LEVELS=padded(size).bit_length() - 1,
        PRECISION="tf32" if is_half else "tf32x3",
        HALF=is_half,
        num_warps=8 if size > 32 else 4,  # four would spill registers with the largest tile
        num_stages=1,
    )
    return out
