"""The noise that the target's sampler will add, which a builder may know in advance."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ddtree.kernels.sampling.noise_ref import gumbel_noise


@dataclass(frozen=True)
class Noise:
    """One function of (seed, position, token) in two forms. noise_cpu.py has a third for those below."""

    in_torch: Callable[[Tensor, Tensor, Tensor], Tensor]
    in_triton: str  # an import path, since Triton may not be installed

    def __call__(self, seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
        return self.in_torch(seed, position, token)


ENGINE_NOISE = Noise(gumbel_noise, "ddtree.kernels.sampling.noise:gumbel_noise")

LOW_32 = 2**32 - 1
SECOND_DOMAIN = 0x9E3779B9  # starts the hash that gives vLLM's float64 noise its upper bits


def murmur3(seed: Any, position: Any, token: Any, domain: int) -> Any:
    """MurmurHash3 of four 32-bit words, held in int64. torch gives it tensors, and numba integers."""
    hashed: Any = domain
    for word in (seed, seed >> 32, position, token):
        word = word * 0xCC9E2D51 & LOW_32
        hashed = hashed ^ (word << 15 | word >> 17) * 0x1B873593 & LOW_32
        hashed = (hashed << 13 | hashed >> 19) * 5 + 0xE6546B64 & LOW_32
    hashed = hashed ^ 16
    hashed = (hashed ^ hashed >> 16) * 0x85EBCA6B & LOW_32
    hashed = (hashed ^ hashed >> 13) * 0xC2B2AE35 & LOW_32
    return hashed ^ hashed >> 16


def _vllm_noise(seed: Tensor, position: Tensor, token: Tensor, fp64: bool) -> Tensor:
    """The noise of vLLM's sampler, for a machine without it. The int64 inputs broadcast."""
    low = murmur3(seed, position, token, 0)
    if fp64:
        high = murmur3(seed, position, token, SECOND_DOMAIN)
        uniform = ((high << 21 | low >> 11).double() + 0.5) * 2.0**-53
        return -(-uniform.clamp(max=1 - 2.0**-53).log()).log().float()
    uniform = ((low.double() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log().float()


# By vLLM's `use_fp64_gumbel`.
VLLM_NOISE = {
    False: Noise(partial(_vllm_noise, fp64=False), "ddtree.serving.drafting.noise:noise_32"),
    True: Noise(partial(_vllm_noise, fp64=True), "ddtree.serving.drafting.noise:noise_64"),
}
COMPILED_NOISES = (None, ENGINE_NOISE, VLLM_NOISE[False], VLLM_NOISE[True])  # known by their indices
