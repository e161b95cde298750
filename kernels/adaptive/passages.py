# mypy: allow-untyped-defs
"""`passages_ref` in two Triton launches: each stretch's best match, then the text."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded
from . import grow_inputs
from .grow_evidence import LONGEST_MATCH, WINDOW

PASSAGES = tl.constexpr(grow_inputs.PASSAGES)
PASSAGE = tl.constexpr(grow_inputs.PASSAGE)
LEAD_IN = tl.constexpr(grow_inputs.LEAD_IN)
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
    if tl.program_id(0) * TOGETHER * STRETCH <= last_end:
        for back in range(LONGEST_MATCH):
            matching = (ends >= LEAD_IN) & (ends <= last_end) & (length == back)
            earlier = tl.load(tokens_ptr + ends - back, matching, -1)
            length += (earlier == tl.load(tokens_ptr + anchor - back)).to(tl.int32)
    matches = tl.where(length > 0, length << POSITION_BITS | ends, 0)
    tl.store(matches_ptr + request * tl.num_programs(0) * TOGETHER + stretch, tl.max(matches, 1))


@triton.jit(do_not_specialize=["row_stride", "stretches", "span"])
def _gather_text(
    text_ptr,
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
    sources = tl.load(position_ptr + request).to(tl.int32) - distance
    for rank in range(PASSAGES):
        best = tl.max(matches)
        matches = tl.where(matches == best, 0, matches)
        offset = distance - RECENT - rank * PASSAGE
        in_passage = (offset >= 0) & (offset < tl.where(best > 0, PASSAGE, 0))
        last = best - (best >> POSITION_BITS << POSITION_BITS) + PASSAGE - LEAD_IN
        sources = tl.where(in_passage, last - offset, sources)
    text = tl.load(
        tokens_ptr + request * row_stride + sources, (sources >= 0) & (distance < span), vocab_size
    )
    tl.store(text_ptr + request * span + distance, text, distance < span)


def searched_text(tokens: Tensor, position: Tensor, max_position: int, vocab_size: int) -> Tensor:
    """[B, S] int64 with S <= WINDOW, from tokens [B, capacity] and the anchors' positions [B]."""
    batch = len(position)
    tokens = tokens if tokens.stride(1) == 1 else tokens.contiguous()
    position = position.contiguous()
    programs = blocks(max_position + 1, TOGETHER.value * STRETCH.value)
    stretches = programs * TOGETHER.value
    matches = tokens.new_empty(batch, stretches, dtype=torch.int32)
    text = tokens.new_empty(batch, min(max_position + 1, WINDOW.value), dtype=torch.int64)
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
        span=text.shape[1],
        vocab_size=vocab_size,
        STRETCHES=padded(stretches, 1024),
    )
    return text
