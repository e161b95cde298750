# mypy: allow-untyped-defs
"""The pieces that the Triton DeltaNet kernels share. `delta_ref` defines the terms.

Products take q and k as they come, which is exact in 16 bits. Their norms are applied afterwards in float32.
"""

from typing import Any

import triton
import triton.language as tl

from ..launch import padded, strided
from .delta_ref import DeltaInputs


@triton.jit
def load_vectors(x_ptr, strides, request, node, head, column, mask):
    """Elements of x [B, N, heads, size]; `node` and `column` broadcast against each other."""
    head_ptr = x_ptr + request * strides[0] + head * strides[2]
    return tl.load(head_ptr + node.to(tl.int64) * strides[1] + column.to(tl.int64) * strides[3], mask, 0.0)


@triton.jit
def load_scalars(x_ptr, strides, request, node, head):
    """Elements of x [B, N, Hv] as float32."""
    offset = request * strides[0] + node.to(tl.int64) * strides[1] + head * strides[2]
    return tl.load(x_ptr + offset).to(tl.float32)


@triton.jit
def state_tile(state_ptr, strides, slot, head, column, value):
    """Pointers [columns, values] into the state [slots, Hv, K, V]."""
    head_ptr = state_ptr + slot.to(tl.int64) * strides[0] + head * strides[1]
    return head_ptr + column.to(tl.int64)[:, None] * strides[2] + value.to(tl.int64)[None, :] * strides[3]


@triton.jit
def out_tile(out_ptr, strides, request, node, head, value):
    """Pointers [nodes, values] into the output [B, N, Hv, V]."""
    head_ptr = out_ptr + request * strides[0] + head * strides[2]
    return head_ptr + node.to(tl.int64)[:, None] * strides[1] + value.to(tl.int64)[None, :] * strides[3]


@triton.jit
def log_decay_of(a, a_log_ptr, dt_bias_ptr, head):
    """-exp(a_log) softplus(a + dt_bias)"""
    x = a + tl.load(dt_bias_ptr + head).to(tl.float32)
    y = tl.exp(-tl.abs(x))
    # Rounding 1 + y would lose the slow decays, which are the ones that last.
    log1p = tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))
    return -tl.exp(tl.load(a_log_ptr + head).to(tl.float32)) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def inverse_norm(x, AXIS: tl.constexpr):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, AXIS) + 1e-6)


@triton.jit
def split_log_decay(log_decay):
    """A coarse and a fine part, which are summed apart.

    G grows large on a chain, where one float32 would lose G_i - G_j. Multiples of 1/64 add up exactly.
    """
    # A step of -100 already forgets everything, and the bound keeps the sum in range.
    bounded = tl.where(log_decay < -100, -100.0, log_decay)
    coarse = tl.floor(bounded * 64 + 0.5) * (1 / 64)
    return coarse, bounded - coarse


@triton.jit
def path_sums(log_decay, seen):
    """The coarse and fine parts of G, the sum of log_decay [n] over each row of seen [m, n]."""
    coarse, fine = split_log_decay(log_decay)
    return tl.sum(tl.where(seen, coarse[None, :], 0.0), 1), tl.sum(tl.where(seen, fine[None, :], 0.0), 1)


@triton.jit
def decay_between(coarse_i, fine_i, coarse_j, fine_j, seen):
    """D where seen, else 0. The mask comes first: between unrelated nodes the exponential may overflow."""
    gap = (coarse_i[:, None] - coarse_j[None, :]) + (fine_i[:, None] - fine_j[None, :])
    return tl.exp(tl.where(seen, gap, float("-inf")))


@triton.jit
def invert(lower, LEVELS: tl.constexpr, PRECISION: tl.constexpr, HALF: tl.constexpr):
    """The inverse of I + A, given the strictly lower A [2^LEVELS, 2^LEVELS].

    It joins inverted diagonal blocks in pairs, since a series in powers of A would cancel badly on similar
    keys. No entry of A or of the inverse exceeds 1, so HALF can use float16 for bfloat16 models too.
    """
    DTYPE: tl.constexpr = tl.float16 if HALF else tl.float32
    i = tl.arange(0, 1 << LEVELS)[:, None]
    j = tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ 1) == j, -lower, 0.0))
    negated = (-lower).to(DTYPE)
    for level in range(1, LEVELS):
        corner = tl.where(((i >> level) ^ 1) == (j >> level), negated, tl.zeros_like(negated))
        rounded = inverse.to(DTYPE)
        partial = tl.dot(corner, rounded, input_precision=PRECISION).to(DTYPE)
        inverse = tl.dot(rounded, partial, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def split_state(state, DTYPE: tl.constexpr):
    """A float32 state as the sum of two terms of the model's dtype.

    Two 16-bit products are as fast as one in TF32 and more exact, and need no float32 copy of q or k.
    """
    high = state.to(DTYPE)
    return high, (state - high.to(tl.float32)).to(DTYPE)


@triton.jit
def read_state(vectors, high, low, total, PRECISION: tl.constexpr):
    """total + vectors @ state, from `split_state`'s terms."""
    total = tl.dot(vectors, high, total, input_precision=PRECISION)
    if vectors.dtype != tl.float32:
        total = tl.dot(vectors, low, total)
    return total


@triton.jit
def step_state(state, key, value, log_decay, beta):
    """S = alpha S, then S += beta k (v - Sᵀk)ᵀ, for a tile of S [columns, values] in float32."""
    key = (key.to(tl.float32) * inverse_norm(key, 0))[:, None]
    state *= tl.exp(log_decay)
    return state + key * (beta * (value.to(tl.float32) - tl.sum(state * key, 0)))[None, :]


def step_columns(key_dim: int, value_dim: int) -> int:
    """The value columns of a tile for `step_state`. One warp holds it, so that its sums need no barrier."""
    return min(padded(value_dim), max(1, 2048 // padded(key_dim)))


def key_arguments(x: DeltaInputs) -> dict[str, Any]:
    """The keywords that describe q and k."""
    return dict(**strided(q=x.q, k=x.k), GROUP=x.v.shape[2] // x.k.shape[2], K=x.k.shape[3])


def gate_arguments(x: DeltaInputs) -> dict[str, Any]:
    """The keywords from which a kernel derives the log-decay and beta."""
    return dict(**strided(a=x.a, b=x.b), a_log_ptr=x.a_log.contiguous(), dt_bias_ptr=x.dt_bias.contiguous())
