# mypy: allow-untyped-defs
"""`passages_ref` in two Triton launches: each stretch's best match, then the text."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded
from . import grow_inputs
from .grow_evidence import LONGEST_MATCH, WINDOW
from .grow_inputs import SearchedText

BROKEN = tl.constexpr(grow_inputs.BROKEN)
EDIT = tl.constexpr(grow_inputs.EDIT)
RESUMED = tl.constexpr(grow_inputs.RESUMED)
PASSAGES = tl.constexpr(grow_inputs.PASSAGES)
PASSAGE = tl.constexpr(grow_inputs.PASSAGE)
FOLLOWING = tl.constexpr(grow_inputs.FOLLOWING)
RECENT = tl.constexpr(grow_inputs.RECENT)
STRETCH = tl.constexpr(grow_inputs.STRETCH)
POSITION_BITS = tl.constexpr(grow_inputs.POSITION_BITS)
TOGETHER = tl.constexpr(8)  # stretches a program


@triton.jit(do_not_specialize=["row_stride"])
def _match_stretches(matches_ptr, tokens_ptr, row_stride, position_ptr):
    """Fill matches [B, stretches]."""
    request = tl.program_id(1).to(tl.int64)
    tokens_ptr += request * row_stride
    anchor = tl.load(position_ptr + request).to(tl.int32)
    last_end = tl.where(anchor >= WINDOW, anchor - RECENT, -1)
    stretch = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)
    ends = stretch[:, None] * STRETCH + tl.arange(0, STRETCH)[None, :]
    length = tl.zeros(ends.shape, tl.int32)
    agreeing = tl.zeros(ends.shape, tl.int32)
    if tl.program_id(0) * TOGETHER * STRETCH <= last_end:
        for back in range(LONGEST_MATCH):
            earlier = tl.load(tokens_ptr + ends - back, (ends >= back) & (ends <= last_end), -1)
            equal = earlier == tl.load(tokens_ptr + anchor - back)
            length += (equal & (length == back)).to(tl.int32)
            agreeing += equal.to(tl.int32)
    length += tl.where(agreeing - length >= BROKEN, RESUMED, 0)
    matches = tl.where(length > 0, length << POSITION_BITS | ends, 0)
    tl.store(matches_ptr + request * tl.num_programs(0) * TOGETHER + stretch, tl.max(matches, 1))


@triton.jit
def _root_matches(text_ptr, length):
    """[WINDOW], from a text of which `length` tokens are real."""
    distance = tl.arange(0, WINDOW)
    matches = tl.zeros((WINDOW,), tl.int32)
    agreeing = tl.zeros((WINDOW,), tl.int32)
    edited = tl.zeros((WINDOW,), tl.int32)
    for back in range(LONGEST_MATCH):
        earlier = tl.load(text_ptr + distance + 1 + back, distance + 1 + back < length, -1)
        equal = earlier == tl.load(text_ptr + back, back < length, -2)
        matches += (equal & (matches == back)).to(tl.int32)
        agreeing += equal.to(tl.int32)
        edited += (agreeing == 0).to(tl.int32)
    clearest = tl.max((agreeing - matches) * WINDOW + WINDOW - 1 - distance)
    shift = distance - (WINDOW - 1 - clearest % WINDOW)
    is_inserted = shift == tl.sum(tl.where(shift == 0, edited, 0))
    goes_on = (shift == 0) | is_inserted | ((tl.abs(shift) <= EDIT) & (matches > 0))
    gain = tl.where(clearest // WINDOW >= BROKEN, RESUMED, 0)
    return tl.minimum(matches + tl.where(goes_on, gain, 0), LONGEST_MATCH)


@triton.jit(do_not_specialize=["row_stride", "stretches", "span"])
def _gather_text(
    text,
    matches_ptr,
    tokens_ptr,
    row_stride,
    position_ptr,
    stretches,
    span,
    vocab_size,
    STRETCHES: tl.constexpr,
):
    request = tl.program_id(0).to(tl.int64)
    stretch = tl.arange(0, STRETCHES)
    matches = tl.load(matches_ptr + request * stretches + stretch, stretch < stretches, 0)
    distance = tl.arange(0, WINDOW)
    anchor = tl.load(position_ptr + request).to(tl.int32)
    positions = anchor - distance
    for rank in range(PASSAGES):
        best = tl.max(matches)
        matches = tl.where(matches == best, 0, matches)
        offset = distance - RECENT - rank * PASSAGE
        in_passage = (offset >= 0) & (offset < tl.where(best > 0, PASSAGE, 0))
        last = tl.maximum(best - (best >> POSITION_BITS << POSITION_BITS) + FOLLOWING, PASSAGE - 1)
        positions = tl.where(in_passage, last - offset, positions)
    inside = distance < span
    tokens = tl.load(tokens_ptr + request * row_stride + positions, (positions >= 0) & inside, vocab_size)
    first = request * span
    tl.store(text.tokens + first + distance, tokens, inside)
    tl.store(text.positions + first + distance, positions, inside)
    tl.debug_barrier()  # Other warps read the tokens back.
    root_matches = _root_matches(text.tokens + first, tl.minimum(anchor + 1, span))
    tl.store(text.matches + first + distance, root_matches, inside)


def searched_text(tokens: Tensor, position: Tensor, max_position: int, vocab_size: int) -> SearchedText:
    """From tokens [B, capacity] and the anchors' positions [B], both contiguous."""
    batch = len(position)
    programs = blocks(max_position + 1, TOGETHER.value * STRETCH.value)
    stretches = programs * TOGETHER.value
    matches = tokens.new_empty(batch, stretches, dtype=torch.int32)
    span = min(max_position + 1, WINDOW.value)
    types = torch.int64, torch.int32, torch.int8
    text = SearchedText(*(tokens.new_empty(batch, span, dtype=dtype) for dtype in types))
    launch(
        _match_stretches,
        (programs, batch),
        matches,
        tokens_ptr=tokens,
        row_stride=tokens.stride(0),
        position_ptr=position,
    )
    launch(
        _gather_text,
        (batch,),
        text,
        matches_ptr=matches,
        tokens_ptr=tokens,
        row_stride=tokens.stride(0),
        position_ptr=position,
        stretches=stretches,
        span=span,
        vocab_size=vocab_size,
        STRETCHES=padded(stretches, 1024),
        num_warps=8,
        num_stages=1,  # No load of the tokens may be issued ahead of the barrier.
    )
    return text
