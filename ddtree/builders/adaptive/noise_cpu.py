"""The samplers' noise, compiled by numba. Only a change to search.py renews its cached copy of this."""

from typing import Any

import numpy as np
from numba import njit

from ddtree.kernels.compiling import cached

from .noise import COMPILED_NOISES, SECOND_DOMAIN, murmur3

NO_NOISE, ENGINE, VLLM_32, VLLM_64 = range(len(COMPILED_NOISES))
compiled = cached(njit)
_murmur3 = compiled(murmur3)


@compiled
def gumbel_noise(kind: int, seed: int, position: int, token: int) -> float:
    """`kind` is the noise's index in COMPILED_NOISES."""
    if kind != ENGINE:
        return _vllm_noise(seed, position, token, kind == VLLM_64)
    step = np.uint64(0x9E3779B97F4A7C15)
    key = _mix(_mix(np.uint64(seed) + step) + np.uint64(position) * step)
    bits = _mix(key + np.uint64(token) * step) & np.uint64(2**62 - 1)
    return -np.log(-np.log1p(-min(max(bits * 2.0**-62, 2.0**-62), 1 - 2.0**-24)))


@compiled
def _mix(x: Any) -> Any:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@compiled
def _vllm_noise(seed: int, position: int, token: int, fp64: bool) -> float:
    low = _murmur3(seed, position, token, 0)
    if fp64:
        high = _murmur3(seed, position, token, SECOND_DOMAIN)
        return -np.log(-np.log(min(((high << 21 | low >> 11) + 0.5) * 2.0**-53, 1 - 2.0**-53)))
    return -np.log(-np.log1p(-min((low + 0.5) * 2.0**-32, 1 - 2.0**-24)))
