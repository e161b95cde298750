# mypy: allow-untyped-defs
"""The likeliest tokens of each row of logits in Triton: one pass over the logits, and no sort.

The first launch sums up each group of columns. In the second, every group offers its best token that is
still free, and only the winner's group is read again. An offer is one int64 that sorts as its logit does:

    the float32 logit's bits, made to order as integers << 32 | LAST_COLUMN - column
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, bundle, views
from ..launch import blocks, launch, padded

COLUMNS = tl.constexpr(512)  # of a group
LAST_COLUMN = tl.constexpr(0x7FFFFFFF)
NO_OFFER = tl.constexpr(-(1 << 63) + 1)
LOWEST = tl.constexpr(-3e38)  # Finite, so that a group of -inf alone has mass 0 and not NaN.


@triton.jit
def _ordered(bits):
    """Makes the bits of floats order as the floats do. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _offers(logit, column, real):
    bits = _ordered(logit.to(tl.int32, bitcast=True))
    return tl.where(real, bits.to(tl.int64) << 32 | (column ^ LAST_COLUMN).to(tl.int64), NO_OFFER)


@triton.jit
def _logit_of(offer):
    return _ordered((offer >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(logit, rows):
    logit *= rows.MULTIPLIER
    if rows.SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2 x) - 1.
        logit = rows.SOFTCAP * (2 * tl.sigmoid(logit * (2 / rows.SOFTCAP)) - 1)
    return logit


@triton.jit
def _load_group(rows, row, group):
    """A group's logits in float32, their columns, and which of those the vocabulary has."""
    column = group * COLUMNS + tl.arange(0, COLUMNS)
    real = column < rows.VOCAB
    return tl.load(at(rows.logits, (row, column)), real, 0.0).to(tl.float32), column, real


@triton.jit
def _sum_groups(rows, sums):
    """Four numbers for each group, all [rows, groups]: its best offer, and three of its scaled logits z.

    The peak is the highest z, the mass sums exp(z - peak), and the moment sums (z - peak) exp(z - peak).
    """
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    logit, column, real = _load_group(rows, row, group)
    scaled = tl.where(real, _scaled(logit, rows), float("-inf"))
    peak = tl.maximum(tl.max(scaled), LOWEST)
    tl.store(sums.best + row * sums.GROUPS + group, tl.max(_offers(logit, column, real)))
    tl.store(sums.peak + row * sums.GROUPS + group, peak)
    weight = tl.exp(scaled - peak)
    tl.store(sums.mass + row * sums.GROUPS + group, tl.sum(weight))
    tl.store(
        sums.moment + row * sums.GROUPS + group, tl.sum(weight * tl.where(weight > 0, scaled - peak, 0.0))
    )


@triton.jit(do_not_specialize=["width"])
def _pick(rows, sums, offsets_ptr, logq_ptr, tokens_ptr, entropy_ptr, width, GROUPS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)
    real_group = group < sums.GROUPS
    peaks = tl.load(sums.peak + row * sums.GROUPS + group, real_group, LOWEST)
    masses = tl.load(sums.mass + row * sums.GROUPS + group, real_group, 0.0)
    moments = tl.load(sums.moment + row * sums.GROUPS + group, real_group, 0.0)
    peak = tl.max(peaks)
    shrink = tl.exp(peaks - peak)
    mass = tl.sum(shrink * masses)
    moment = tl.sum(shrink * moments + shrink * masses * (peaks - peak))
    log_sum = tl.log(mass)
    entropy = log_sum - moment / mass
    tl.store(entropy_ptr + row, tl.where(entropy > 0, entropy, 0.0))

    offers = tl.load(sums.best + row * sums.GROUPS + group, real_group, NO_OFFER)
    for rank in range(width):
        best = tl.max(offers)
        token = (best & LAST_COLUMN).to(tl.int32) ^ LAST_COLUMN
        winner = token // COLUMNS
        logit, column, real = _load_group(rows, row, winner)
        rivals = _offers(logit, column, real)
        offers = tl.where(group == winner, tl.max(tl.where(rivals < best, rivals, NO_OFFER)), offers)

        logq = _scaled(_logit_of(best), rows) - peak - log_sum
        logq = tl.where(logq == logq, tl.minimum(logq, 0.0), float("-inf"))
        tl.store(logq_ptr + row * width + rank, logq)
        if offsets_ptr is not None:
            token += tl.load(offsets_ptr + token).to(tl.int32)
        tl.store(tokens_ptr + row * width + rank, token)


def top_tokens(
    logits: Tensor, width: int, multiplier: float = 1.0, softcap: float = 0.0, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The reference's log-probabilities, tokens and entropy. Ties go to the lower column."""
    vocab_size = logits.shape[-1]
    flat = logits.reshape(-1, vocab_size)
    rows = bundle(
        **views(logits=flat), VOCAB=vocab_size, MULTIPLIER=float(multiplier), SOFTCAP=float(softcap)
    )
    grid = (len(flat), blocks(vocab_size, COLUMNS.value))
    floats = {name: flat.new_empty(grid, dtype=torch.float32) for name in ("peak", "mass", "moment")}
    sums = bundle(best=flat.new_empty(grid, dtype=torch.int64), **floats, GROUPS=grid[1])
    logq = flat.new_empty(*logits.shape[:-1], width, dtype=torch.float32)
    tokens = flat.new_empty(logq.shape, dtype=torch.int64)
    entropy = flat.new_empty(logits.shape[:-1], dtype=torch.float32)
    launch(_sum_groups, grid, rows, sums, num_warps=1)  # One warp's reductions need no barrier.
    launch(
        _pick,
        grid[:1],
        rows=rows,
        sums=sums,
        offsets_ptr=None if offsets is None else offsets.contiguous(),
        logq_ptr=logq,
        tokens_ptr=tokens,
        entropy_ptr=entropy,
        width=width,
        GROUPS=padded(grid[1], 32),
        num_warps=1,
    )
    return logq, tokens, entropy
