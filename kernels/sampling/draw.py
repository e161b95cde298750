# mypy: allow-untyped-defs
"""The target's draw at each node in Triton, with no sort. `draw_ref` defines the result.

The first launch reads the logits once, and keeps a few numbers for each span of the vocabulary. The second
joins a node's spans, and reads again only the blocks that its filters have to look into.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..addressing import bundle
from ..launch import blocks, launch, padded
from ..nodes import Nodes
from .draw_filters import BLOCK, TILE, filtered_winner
from .draw_ref import DrawSettings
from .draw_scores import has_floor, load_logits, position_of, scores_of, shift_for, winner_of
from .noise import gumbel_noise


@triton.jit(do_not_specialize=["size"])
def _scan_spans(peaks_ptr, spans, tree, settings, size):
    """One span of TILE blocks, for one row. `peaks_ptr` [rows, spans x TILE] is written for filters only."""
    row = tl.program_id(0).to(tl.int64)
    request = row // size
    span = row * tl.num_programs(1) + tl.program_id(1)
    block = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]

    logits = load_logits(tree, row, token)
    logit_peak = shift_for(tl.max(logits))
    tl.store(spans.logit_peak_ptr + span, logit_peak)
    tl.store(spans.logit_mass_ptr + span, tl.sum(tl.exp(logits - logit_peak)))

    scores = scores_of(logits, token, tree, settings, request, row, size)
    noised = scores
    if settings.randomness is not None:
        needs_noise = tl.load(settings.randomness.temperature + request) > 0
        if settings.filters is not None:
            peaks = tl.max(scores, 1)
            score_peak = shift_for(tl.max(peaks))
            tl.store(peaks_ptr + span * TILE + tl.arange(0, TILE), peaks)
            tl.store(spans.score_peak_ptr + span, score_peak)
            tl.store(spans.score_mass_ptr + span, tl.sum(tl.exp(scores - score_peak)))
            # With a floor, the second launch hashes noise for the few tokens above it.
            needs_noise &= ~has_floor(settings.filters, request, tree.vocab_size)
        if needs_noise:
            seed = tl.load(settings.randomness.seed + request)
            noised += gumbel_noise(seed, position_of(tree, request, row), token)
    best, winner, winner_score = winner_of(noised, scores, token)
    tl.store(spans.best_ptr + span, best)
    tl.store(spans.winner_ptr + span, winner)
    tl.store(spans.winner_score_ptr + span, winner_score)


@triton.jit
def _join_masses(peak_ptrs, mass_ptrs, real):
    """The peak of a whole row, and its mass below that peak.

    A plain product would be fused with the sum's first step, which each thread then rounds in its own way.
    The mass ends a loop that holds barriers, so all threads must get the same bits.
    """
    peaks = tl.load(peak_ptrs, real, float("-inf"))
    peak = tl.max(peaks)
    return peak, tl.sum(tl.fma(tl.load(mass_ptrs, real, 0.0), tl.exp(peaks - peak), 0.0))


@triton.jit(do_not_specialize=["size"])
def _pick_token(
    drawn_ptr, logprobs_ptr, peaks_ptr, lists_ptr, spans, tree, settings, size, SPANS: tl.constexpr
):
    """One row's token and its log-probability. `lists_ptr` is scratch of the same shape as the peaks."""
    row = tl.program_id(0).to(tl.int64)
    request = row // size
    span_count = tl.cdiv(tree.vocab_size, TILE * BLOCK)
    real = tl.arange(0, SPANS) < span_count
    span = row * span_count + tl.arange(0, SPANS)

    _, winner, winner_score = winner_of(
        tl.load(spans.best_ptr + span, real, float("-inf")),
        tl.load(spans.winner_score_ptr + span, real, float("-inf")),
        tl.load(spans.winner_ptr + span, real, 2**30),
    )
    if settings.randomness is not None and settings.filters is not None:  # noqa: SIM102 (known when compiled)
        if tl.load(settings.randomness.temperature + request) > 0:
            score_mass = _join_masses(spans.score_peak_ptr + span, spans.score_mass_ptr + span, real)[1]
            first_block = row * span_count * TILE
            block = tl.arange(0, SPANS * TILE)
            peaks = tl.load(peaks_ptr + first_block + block, block < span_count * TILE, float("-inf"))
            list_ptr = lists_ptr + first_block
            winner = filtered_winner(
                score_mass, winner, winner_score, peaks, list_ptr, tree, settings, request, row, size
            )

    logit_peak, logit_mass = _join_masses(spans.logit_peak_ptr + span, spans.logit_mass_ptr + span, real)
    tl.store(drawn_ptr + row, winner)
    tl.store(logprobs_ptr + row, load_logits(tree, row, winner) - logit_peak - tl.log(logit_mass))


def draw_tokens(
    logits: Tensor, settings: DrawSettings, tokens: Tensor, nodes: Nodes
) -> tuple[Tensor, Tensor]:
    """The token after each node [B, N], and its log-probability [B, N], from logits [B, N, V]."""
    batch, size, vocab_size = logits.shape
    rows = batch * size
    span_count = blocks(vocab_size, TILE.value * BLOCK.value)
    tree = bundle(  # A row of these is one node of one request.
        logits_ptr=logits.contiguous(),
        vocab_size=vocab_size,
        tokens_ptr=tokens.contiguous(),
        parent_ptr=nodes.parent.contiguous(),
        depth_ptr=nodes.depth.contiguous(),
        context_ptr=nodes.context.contiguous(),
    )

    def scratch(dtype: torch.dtype, per_span: int = 1) -> Tensor:
        return logits.new_empty(rows, span_count * per_span, dtype=dtype)

    # What the first launch leaves, each [rows, spans]. A mass is a sum of exponentials below its peak, and
    # `best` is the winner's score with its noise.
    floats = ("logit_peak", "logit_mass", "score_peak", "score_mass", "best", "winner_score")
    spans = bundle(
        **{f"{name}_ptr": scratch(torch.float32) for name in floats}, winner_ptr=scratch(torch.int32)
    )
    peaks = scratch(torch.float32, TILE.value)
    drawn = logits.new_empty(batch, size, dtype=torch.int64)
    logprobs = logits.new_empty(batch, size, dtype=torch.float32)
    launch(_scan_spans, (rows, span_count), peaks, spans=spans, tree=tree, settings=settings, size=size)
    launch(
        _pick_token,
        (rows,),
        drawn,
        logprobs_ptr=logprobs,
        peaks_ptr=peaks,
        lists_ptr=scratch(torch.int32, TILE.value),
        spans=spans,
        tree=tree,
        settings=settings,
        size=size,
        SPANS=padded(span_count),
        num_warps=8,
        maxnreg=255,  # Left alone, the compiler spills to fit two programs on an SM.
        num_stages=1,  # No load of a list may be issued ahead of its barrier.
    )
    return drawn, logprobs
