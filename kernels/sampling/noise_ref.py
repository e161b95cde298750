"""The sampler's noise: a hash of (seed, position, token id), known before anything is drafted."""

from torch import Tensor


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser. int64 products wrap; the masks make the shifts logical."""
    x = (x ^ (x >> 30 & (1 << 34) - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27 & (1 << 37) - 1)) * (0x94D049BB133111EB - 2**64)
    return x ^ (x >> 31 & (1 << 33) - 1)


def gumbel_noise(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    """Standard Gumbel noise for `token` as the successor of `position`. The int64 inputs broadcast."""
    step = 0x9E3779B97F4A7C15 - 2**64
    bits = _mix(_mix(_mix(seed + step) + position * step) + token * step)
    # The winners have u near 0, where float32 is finest, so rare tokens keep their true chance.
    u = ((bits & (1 << 62) - 1).float() * 2.0**-62).clamp(2.0**-62, 1 - 2.0**-24)
    return -(-(-u).log1p()).log()
