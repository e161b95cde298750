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

from ..launch import blocks, launch, padded

GROUP_COLUMNS = 512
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
def _scaled(logit, MULTIPLIER: tl.constexpr, SOFTCAP: tl.constexpr):
    logit *= MULTIPLIER
    if SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2 x) - 1.
        logit = SOFTCAP * (2 * tl.sigmoid(logit * (2 / SOFTCAP)) - 1)
    return logit


@triton.jit(do_not_specialize=["groups"])
def _sum_groups(
    logits_ptr,
    row_stride,
    best_ptr,
    peak_ptr,
    mass_ptr,
    moment_ptr,
    groups,
    VOCAB: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Four numbers for each group, all [rows, groups]: its best offer, and three of its scaled logits z.

    The peak is the highest z, the mass sums exp(z - peak), and the moment sums (z - peak) exp(z - peak).
    """
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    column = group * COLUMNS + tl.arange(0, COLUMNS)
    real = column < VOCAB
    logit = tl.load(logits_ptr + row * row_stride + column, real, 0.0).to(tl.float32)
    scaled = tl.where(real, _scaled(logit, MULTIPLIER, SOFTCAP), float("-inf"))
    peak = tl.maximum(tl.max(scaled), LOWEST)
    tl.store(best_ptr + row * groups + group, tl.max(_offers(logit, column, real)))
    tl.store(peak_ptr + row * groups + group, peak)
    weight = tl.exp(scaled - peak)
    tl.store(mass_ptr + row * groups + group, tl.sum(weight))
    tl.store(moment_ptr + row * groups + group, tl.sum(weight * tl.where(weight > 0, scaled - peak, 0.0)))


@triton.jit(do_not_specialize=["groups", "width"])
def _pick(
    logits_ptr,
    row_stride,
    best_ptr,
    peak_ptr,
    mass_ptr,
    moment_ptr,
    offsets_ptr,
    logq_ptr,
    tokens_ptr,
    entropy_ptr,
    groups,
    width,
    VOCAB: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)
    peaks = tl.load(peak_ptr + row * groups + group, group < groups, LOWEST)
    masses = tl.load(mass_ptr + row * groups + group, group < groups, 0.0)
    moments = tl.load(moment_ptr + row * groups + group, group < groups, 0.0)
    peak = tl.max(peaks)
    shrink = tl.exp(peaks - peak)
    mass = tl.sum(shrink * masses)
    moment = tl.sum(shrink * moments + shrink * masses * (peaks - peak))
    log_sum = tl.log(mass)
    entropy = log_sum - moment / mass
    tl.store(entropy_ptr + row, tl.where(entropy > 0, entropy, 0.0))

    offers = tl.load(best_ptr + row * groups + group, group < groups, NO_OFFER)
    for rank in range(width):
        best = tl.max(offers)
        token = (best & LAST_COLUMN).to(tl.int32) ^ LAST_COLUMN
        winner = token // COLUMNS
        column = winner * COLUMNS + tl.arange(0, COLUMNS)
        logit = tl.load(logits_ptr + row * row_stride + column, column < VOCAB, 0.0).to(tl.float32)
        rivals = _offers(logit, column, column < VOCAB)
        offers = tl.where(group == winner, tl.max(tl.where(rivals < best, rivals, NO_OFFER)), offers)

        logq = _scaled(_logit_of(best), MULTIPLIER, SOFTCAP) - peak - log_sum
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
    rows = logits.reshape(-1, vocab_size)
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    groups = blocks(vocab_size, GROUP_COLUMNS)
    shared = {
        "logits_ptr": rows,
        "row_stride": rows.stride(0),
        "best_ptr": rows.new_empty(len(rows), groups, dtype=torch.int64),
        "peak_ptr": rows.new_empty(len(rows), groups, dtype=torch.float32),
        "mass_ptr": rows.new_empty(len(rows), groups, dtype=torch.float32),
        "moment_ptr": rows.new_empty(len(rows), groups, dtype=torch.float32),
        "groups": groups,
        "VOCAB": vocab_size,
        "MULTIPLIER": float(multiplier),
        "SOFTCAP": float(softcap),
        "COLUMNS": GROUP_COLUMNS,
        "num_warps": 1,  # The reductions then need no shared memory and no barrier.
    }
    logq = rows.new_empty(*logits.shape[:-1], width, dtype=torch.float32)
    tokens = rows.new_empty(logq.shape, dtype=torch.int64)
    entropy = rows.new_empty(logits.shape[:-1], dtype=torch.float32)
    launch(_sum_groups, (len(rows), groups), **shared)
    launch(
        _pick,
        (len(rows),),
        offsets_ptr=None if offsets is None else offsets.contiguous(),
        logq_ptr=logq,
        tokens_ptr=tokens,
        entropy_ptr=entropy,
        width=width,
        GROUPS=padded(groups, 32),
        **shared,
    )
    return logq, tokens, entropy
