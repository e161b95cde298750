# mypy: allow-untyped-defs
"""The pieces that the Triton DeltaNet kernels share. `delta_ref` defines the terms.

Products take q and k as they come, which is exact in 16 bits. Their norms are applied afterwards in float32.
"""

from typing import Any

import triton
import triton.language as tl

from ..addressing import at, bundle, views
from ..launch import padded
from .replay import Replay


def recurrence_inputs(x: Replay) -> Any:
    """One layer's tensors and sizes, and the PRECISION of float32 products, as one argument of a kernel."""
    q, k, v = x.heads()
    return bundle(
        **views(q=q, k=k, v=v, log_decay=x.log_decay, beta=x.beta),
        GROUP=v.shape[1] // x.key_heads,
        K=x.key_dim,
        KEYS=padded(x.key_dim),
        V=v.shape[2],
        PRECISION="tf32x3" if v.itemsize == 4 else "tf32",
    )


@triton.jit
def load_keys(x, vectors, row, head, column):
    """[rows, columns] of x.q or x.k, as a value head reads them."""
    pointers = at(vectors, (row[:, None], head // x.GROUP, column[None, :]))
    return tl.load(pointers, (column < x.K)[None, :], 0.0)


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
def invert(lower, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of I + A, given the strictly lower A [2^LEVELS, 2^LEVELS].

    It joins inverted diagonal blocks in pairs, since a series in powers of A would cancel badly on similar
    keys. No entry of A or of the inverse exceeds 1, so float16 serves bfloat16 models too.
    """
    DTYPE: tl.constexpr = tl.float16 if PRECISION == "tf32" else tl.float32
    i = tl.arange(0, lower.shape[0])[:, None]
    j = tl.arange(0, lower.shape[0])[None, :]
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
