"""The noise that the target's sampler will add, which a builder may know in advance."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ddtree.kernels.noise_ref import gumbel_noise


@dataclass(frozen=True)
class Noise:
    """One function of (seed, position, token) in two forms."""

    in_torch: Callable[[Tensor, Tensor, Tensor], Tensor]
    in_triton: str  # an import path, since Triton may not be installed

    def __call__(self, seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
        return self.in_torch(seed, position, token)


ENGINE_NOISE = Noise(gumbel_noise, "ddtree.kernels.noise:gumbel_noise")
