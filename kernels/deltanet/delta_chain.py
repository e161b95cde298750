# mypy: allow-untyped-defs
"""Gated DeltaNet over a long chain that is kept whole, in Triton. `delta_ref` defines the terms.

The chain is cut into chunks, and each is solved as a small tree that starts from the state before it. One
launch does all that needs no state, for every chunk at once. A second carries the state through the chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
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
    read_state,
    split_log_decay,
    split_state,
    state_tile,
)

LEVELS = 6
CHUNK = 2**LEVELS  # tokens


@triton.jit(do_not_specialize=["size"])
def _prepare_chunks(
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
    factors_ptr,
    matrices_ptr,
    size,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    HALF: tl.constexpr,
):
    """Fill one chunk's share of the scratch tensors that `chain_delta` describes."""
    chunk = tl.program_id(0)
    head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    lane = tl.arange(0, CHUNK)
    token = chunk * CHUNK + lane
    column = tl.arange(0, KEYS)[None, :]
    i = lane[:, None]
    j = lane[None, :]

    mask = (token < size)[:, None] & (column < K)
    keys = load_vectors(k_ptr, k_strides, request, token[:, None], head // GROUP, column, mask)
    queries = load_vectors(q_ptr, q_strides, request, token[:, None], head // GROUP, column, mask)
    a = load_scalars(a_ptr, a_strides, request, tl.minimum(token, size - 1), head)
    b = load_scalars(b_ptr, b_strides, request, tl.minimum(token, size - 1), head)
    # Past the chain's end, a step with no decay and beta = 0 leaves the state as it is.
    log_decay = tl.where(token < size, log_decay_of(a, a_log_ptr, dt_bias_ptr, head), 0.0)
    beta = tl.where(token < size, tl.sigmoid(b), 0.0)

    coarse_steps, fine_steps = split_log_decay(log_decay)
    coarse = tl.cumsum(coarse_steps, 0)
    fine = tl.cumsum(fine_steps, 0)
    to_end = (tl.sum(coarse_steps, 0) - coarse) + (tl.sum(fine_steps, 0) - fine)
    k_factor = inverse_norm(keys, 1)
    q_factor = inverse_norm(queries, 1) * K**-0.5
    index = (request * tl.num_programs(1) + head) * tl.num_programs(0) + chunk
    factors_ptr += index * 4 * CHUNK + lane
    tl.store(factors_ptr, tl.exp(coarse + fine))
    tl.store(factors_ptr + CHUNK, tl.exp(to_end))
    tl.store(factors_ptr + 2 * CHUNK, k_factor)
    tl.store(factors_ptr + 3 * CHUNK, q_factor)

    decay = decay_between(coarse, fine, coarse, fine, j <= i)
    matrices_ptr += index * 2 * CHUNK * CHUNK + i * CHUNK + j
    tl.store(matrices_ptr + CHUNK * CHUNK, tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * decay)
    lower = tl.where(j < i, tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * decay, 0.0)
    lower *= (beta * k_factor)[:, None] * k_factor[None, :]
    tl.store(matrices_ptr, invert(lower, LEVELS, PRECISION, HALF) * beta[None, :])


@triton.jit(do_not_specialize=["slots_ptr", "size"])
def _scan_chunks(
    q_ptr,
    q_strides,
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    state_ptr,
    state_strides,
    slots_ptr,
    factors_ptr,
    matrices_ptr,
    out_ptr,
    out_strides,
    size,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Some value columns of one head, whose state stays in registers from the first chunk to the last."""
    head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    chunks = tl.cdiv(size, CHUNK)
    lane = tl.arange(0, CHUNK)
    column = tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    factors_ptr += (request * tl.num_programs(1) + head) * chunks * 4 * CHUNK
    matrices_ptr += (request * tl.num_programs(1) + head) * chunks * 2 * CHUNK * CHUNK
    slot = tl.load(slots_ptr + request)
    state_mask = (column < K)[:, None] & (value < V)[None, :]
    state = tl.load(state_tile(state_ptr, state_strides, slot, head, column, value), state_mask, 0.0)
    state = state.to(tl.float32)
    zeros = tl.zeros((CHUNK, VALUES), tl.float32)

    for chunk in range(chunks):
        token = chunk * CHUNK + lane
        key_mask = (token < size)[:, None] & (column < K)[None, :]
        value_mask = (token < size)[:, None] & (value < V)[None, :]
        factor_ptr = factors_ptr + chunk * 4 * CHUNK
        matrix_ptr = matrices_ptr + chunk * 2 * CHUNK * CHUNK + (lane[:, None] * CHUNK + lane[None, :])
        from_start = tl.load(factor_ptr + lane)[:, None]
        to_end = tl.load(factor_ptr + CHUNK + lane)[:, None]
        k_factor = tl.load(factor_ptr + 2 * CHUNK + lane)[:, None]
        q_factor = tl.load(factor_ptr + 3 * CHUNK + lane)[:, None]

        keys = load_vectors(
            k_ptr, k_strides, request, token[:, None], head // GROUP, column[None, :], key_mask
        )
        values = load_vectors(v_ptr, v_strides, request, token[:, None], head, value[None, :], value_mask)
        high, low = split_state(state, k_ptr.dtype.element_ty)
        recall = read_state(keys, high, low, zeros, PRECISION) * (from_start * k_factor)
        write = tl.dot(tl.load(matrix_ptr), values - recall, input_precision=PRECISION) * k_factor

        queries = load_vectors(
            q_ptr, q_strides, request, token[:, None], head // GROUP, column[None, :], key_mask
        )
        result = read_state(queries, high, low, zeros, PRECISION) * from_start
        result = tl.dot(tl.load(matrix_ptr + CHUNK * CHUNK), write, result, input_precision=PRECISION)
        tl.store(out_tile(out_ptr, out_strides, request, token, head, value), result * q_factor, value_mask)

        state *= tl.load(factor_ptr + CHUNK - 1)  # the decay of the whole chunk
        state = tl.dot(tl.trans(keys).to(tl.float32), write * to_end, state, input_precision=PRECISION)
    tl.store(state_tile(state_ptr, state_strides, slot, head, column, value), state, state_mask)


def chain_delta(x: DeltaInputs, state: Tensor, slots: Tensor) -> Tensor:
    """Every token's output [B, N, Hv, V]. The state of slots [B] advances to the chain's end."""
    batch, size, heads, value_dim = x.v.shape
    chunks = blocks(size, CHUNK)
    is_half = x.v.dtype != torch.float32
    out = x.v.new_empty(x.v.shape)
    shared = dict(
        **key_arguments(x),
        # Per token: the decay from the chunk's start and to its end, and the factors that normalise k and q.
        factors_ptr=out.new_empty(batch, heads, chunks, 4, CHUNK, dtype=torch.float32),
        # Per chunk: the inverse of I + A with its columns scaled by beta, and D_ij (q_i·k_j).
        matrices_ptr=out.new_empty(batch, heads, chunks, 2, CHUNK, CHUNK, dtype=torch.float32),
        size=size,
        KEYS=padded(x.k.shape[3]),
        CHUNK=CHUNK,
        PRECISION="tf32" if is_half else "tf32x3",
        num_stages=1,
    )
    launch(
        _prepare_chunks, (chunks, heads, batch), **shared, **gate_arguments(x), LEVELS=LEVELS, HALF=is_half
    )
    values = 16  # more would spill registers
    launch(
        _scan_chunks,
        (blocks(value_dim, values), heads, batch),
        **shared,
        **strided(v=x.v, state=state, out=out),
        slots_ptr=slots.contiguous(),
        V=value_dim,
        VALUES=values,
    )
    return out
