# mypy: allow-untyped-defs
"""What both launches of `draw` compute: a tile of one node's scores, and the token that wins in it.

The two launches compare each other's scores, so every rounding here is spelt out, and the compiler has no
product left to fuse with a sum in one launch only.
"""

import triton
import triton.language as tl

LARGEST = tl.constexpr(3e38)  # a finite float32


@triton.jit
def load_logits(tree, row, token):
    """A tile of the row's logits in float32, with -inf past the vocabulary."""
    logit_ptrs = tree.logits_ptr + row * tree.vocab_size + token
    return tl.load(logit_ptrs, token < tree.vocab_size, float("-inf")).to(tl.float32)


@triton.jit
def position_of(tree, request, row):
    return tl.load(tree.context_ptr + request).to(tl.int64) + tl.load(tree.depth_ptr + row)


@triton.jit
def scores_of(logits, token, tree, settings, request, row, size):
    """The logits after the bias, the penalties and the temperature. They are never NaN or +inf."""
    scores = logits
    in_vocabulary = token < tree.vocab_size
    entry = request * tree.vocab_size + token  # of a table [B, V]

    if settings.biases is not None:
        scores += tl.load(settings.biases.logit_bias + entry, in_vocabulary, 0.0)
        if position_of(tree, request, row) < tl.load(settings.biases.may_stop_from + request):
            is_stop = tl.load(settings.biases.is_stop + entry, in_vocabulary, 0) != 0
            scores = tl.where(is_stop, float("-inf"), scores)

    if settings.penalties is not None:
        counts = tl.load(settings.penalties.output_counts + entry, in_vocabulary, 0.0)
        root = request * size
        node = row - root
        while node > 0:  # The root is counted already.
            counts += (token == tl.load(tree.tokens_ptr + root + node).to(tl.int32)).to(tl.float32)
            node = tl.load(tree.parent_ptr + root + node).to(tl.int64)
        in_prompt = tl.load(settings.penalties.in_prompt + entry, in_vocabulary, 0) != 0
        repetition = tl.load(settings.penalties.repetition + request)
        lowered = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
        scores = tl.where(in_prompt | (counts > 0), lowered, scores)
        scores = tl.fma(counts, -tl.load(settings.penalties.frequency + request), scores)
        scores -= tl.where(counts > 0, tl.load(settings.penalties.presence + request), 0.0)

    if settings.randomness is not None:
        temperature = tl.load(settings.randomness.temperature + request)
        scores = tl.div_rn(scores, tl.where(temperature > 0, temperature, 1.0))
    return tl.where(scores == scores, tl.minimum(scores, LARGEST), float("-inf"))


@triton.jit
def winner_of(noised, scores, token):
    """The highest noised score of a tile, the lowest token that has it, and that token's own score."""
    best = tl.max(noised)
    winner = tl.min(tl.where(noised == best, token, 2**30))
    return best, winner, tl.max(tl.where(token == winner, scores, float("-inf")))


@triton.jit
def shift_for(peak):
    """What to subtract before an exponential. A peak of -inf would give NaN."""
    return tl.maximum(peak, -LARGEST)


@triton.jit
def has_floor(filters, request, vocab_size):
    """Whether top-k or min-p sets a lowest score for this request."""
    return (tl.load(filters.top_k + request) < vocab_size) | (tl.load(filters.min_p + request) > 0)
