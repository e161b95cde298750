# mypy: allow-untyped-defs
"""Gated DeltaNet over a long chain that is kept whole, in Triton. `delta_ref` defines the terms.

The chain is cut into chunks, and each is solved as a small tree that starts from the state before it. One
launch does all that needs no state, for every chunk at once. A second carries the state through the chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, bundle, views
from ..launch import blocks, launch
from ..nodes import Nodes
from .delta_terms import (
    decay_between,
    inverse_norm,
    invert,
    load_keys,
    read_state,
    recurrence_inputs,
    split_log_decay,
    split_state,
)
from .replay import Replay

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**LEVELS.value)  # tokens
VALUES = tl.constexpr(16)  # columns of a program; more would spill registers


@triton.jit
def _chunk_scratch(scratch, chunk, size):
    """A pointer to a chunk's factors, and pointers [CHUNK, CHUNK] to its first matrix."""
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)  # among all requests'
    index = head * tl.cdiv(size, CHUNK) + chunk
    lane = tl.arange(0, CHUNK)
    matrix_ptr = scratch.matrices + index * 2 * CHUNK * CHUNK + (lane[:, None] * CHUNK + lane[None, :])
    return scratch.factors + index * 4 * CHUNK, matrix_ptr


@triton.jit(do_not_specialize=["size"])
def _prepare_chunks(x, scratch, size):
    """Fill one chunk's share of the scratch tensors that `chain_delta` describes."""
    head = tl.program_id(1)
    lane = tl.arange(0, CHUNK)
    token = tl.program_id(0) * CHUNK + lane
    row = tl.program_id(2) * size + tl.minimum(token, size - 1)
    keys = load_keys(x, x.k, row, head, tl.arange(0, x.KEYS))
    queries = load_keys(x, x.q, row, head, tl.arange(0, x.KEYS))
    # Past the chain's end, a step with no decay and beta = 0 leaves the state as it is.
    log_decay = tl.load(at(x.log_decay, (row, head)), token < size, 0.0)
    beta = tl.load(at(x.beta, (row, head)), token < size, 0.0)

    coarse_steps, fine_steps = split_log_decay(log_decay)
    coarse = tl.cumsum(coarse_steps, 0)
    fine = tl.cumsum(fine_steps, 0)
    to_end = (tl.sum(coarse_steps, 0) - coarse) + (tl.sum(fine_steps, 0) - fine)
    k_factor = inverse_norm(keys, 1)
    factor_ptr, matrix_ptr = _chunk_scratch(scratch, tl.program_id(0), size)
    factor_ptr += lane
    tl.store(factor_ptr, tl.exp(coarse + fine))
    tl.store(factor_ptr + CHUNK, tl.exp(to_end))
    tl.store(factor_ptr + 2 * CHUNK, k_factor)
    tl.store(factor_ptr + 3 * CHUNK, inverse_norm(queries, 1) * x.K**-0.5)

    decay = decay_between(coarse, fine, coarse, fine, lane[None, :] <= lane[:, None])
    tl.store(matrix_ptr + CHUNK * CHUNK, tl.dot(queries, tl.trans(keys), input_precision=x.PRECISION) * decay)
    lower = tl.dot(keys, tl.trans(keys), input_precision=x.PRECISION) * decay
    lower = (
        tl.where(lane[None, :] < lane[:, None], lower, 0.0) * (beta * k_factor)[:, None] * k_factor[None, :]
    )
    tl.store(matrix_ptr, invert(lower, LEVELS, x.PRECISION) * beta[None, :])


@triton.jit(do_not_specialize=["slots_ptr", "size"])
def _scan_chunks(x, states, out, scratch, slots_ptr, size):
    """Some value columns of one head, whose state stays in registers from the first chunk to the last."""
    head = tl.program_id(1)
    request = tl.program_id(2)
    lane = tl.arange(0, CHUNK)
    column = tl.arange(0, x.KEYS)
    value = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[None, :]
    index = (tl.load(slots_ptr + request), head, column[:, None], value)
    state_mask = (column < x.K)[:, None] & (value < x.V)
    state = tl.load(at(states, index), state_mask, 0.0).to(tl.float32)
    zeros = tl.zeros((CHUNK, VALUES), tl.float32)

    for chunk in range(tl.cdiv(size, CHUNK)):
        token = chunk * CHUNK + lane
        row = request * size + tl.minimum(token, size - 1)
        factor_ptr, matrix_ptr = _chunk_scratch(scratch, chunk, size)
        from_start = tl.load(factor_ptr + lane)[:, None]
        to_end = tl.load(factor_ptr + CHUNK + lane)[:, None]
        k_factor = tl.load(factor_ptr + 2 * CHUNK + lane)[:, None]
        q_factor = tl.load(factor_ptr + 3 * CHUNK + lane)[:, None]

        keys = load_keys(x, x.k, row, head, column)
        values = tl.load(at(x.v, (row[:, None], head, value)), value < x.V, 0.0)
        high, low = split_state(state, x.k.ptr.dtype.element_ty)
        recall = read_state(keys, high, low, zeros, x.PRECISION) * (from_start * k_factor)
        write = tl.dot(tl.load(matrix_ptr), values - recall, input_precision=x.PRECISION) * k_factor

        queries = load_keys(x, x.q, row, head, column)
        result = read_state(queries, high, low, zeros, x.PRECISION) * from_start
        result = tl.dot(tl.load(matrix_ptr + CHUNK * CHUNK), write, result, input_precision=x.PRECISION)
        tl.store(
            at(out, (row[:, None], head, value)), result * q_factor, (token < size)[:, None] & (value < x.V)
        )

        state *= tl.load(factor_ptr + CHUNK - 1)  # the decay of the whole chunk
        state = tl.dot(tl.trans(keys).to(tl.float32), write * to_end, state, input_precision=x.PRECISION)
    tl.store(at(states, index), state, state_mask)


def chain_delta(x: Replay, state: Tensor, slots: Tensor, chain: Nodes, out: Tensor) -> None:
    """The reference's outputs. The state of slots [B] advances to the chain's end."""
    batch, size = chain.parent.shape
    _, heads, value_dim = out.shape
    chunks = blocks(size, CHUNK.value)
    scratch = bundle(
        # Per token: the decay from the chunk's start and to its end, and the factors that normalise k and q.
        factors=out.new_empty(batch, heads, chunks, 4, CHUNK.value, dtype=torch.float32),
        # Per chunk: the inverse of I + A with its columns scaled by beta, and D_ij (q_i·k_j).
        matrices=out.new_empty(batch, heads, chunks, 2, CHUNK.value, CHUNK.value, dtype=torch.float32),
    )
    shared = dict(x=recurrence_inputs(x), scratch=scratch, size=size, num_stages=1)
    launch(_prepare_chunks, (chunks, heads, batch), **shared)
    grid = (blocks(value_dim, VALUES.value), heads, batch)
    launch(_scan_chunks, grid, **shared, **views(states=state, out=out), slots_ptr=slots.contiguous())
