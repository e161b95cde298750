# mypy: allow-untyped-defs
"""The sampler's noise inside a Triton kernel. `noise_ref` defines it."""

import triton
import triton.language as tl

GOLDEN_STEP = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _mix(x):
    """SplitMix64's finaliser, on uint64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def gumbel_noise(seed, position, token):
    """Standard Gumbel noise for a tile of tokens as the successors of one position."""
    key = _mix(seed.to(tl.uint64) + GOLDEN_STEP)
    key = _mix(key + position.to(tl.uint64) * GOLDEN_STEP)
    bits = _mix(key + token.to(tl.uint64) * GOLDEN_STEP)
    uniform = (bits & (2**62 - 1)).to(tl.int64).to(tl.float32) * 2.0**-62
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-62), 1 - 2.0**-24)
    # This is -log1p(-uniform). The ratio undoes the rounding of 1 - uniform, where the winners are.
    complement = 1 - uniform
    rounded = 1 - complement
    ratio = -tl.log(complement) / tl.maximum(rounded, 2.0**-62)
    exponential = uniform * tl.where(rounded == 0, 1.0, ratio)
    return -tl.log(exponential)
