"""Several linear layers with one input, run as one matrix product."""

from importlib.util import find_spec
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import DDTreeError

# Packing keeps a second copy of the weight, which only small models can afford.
PACKED_UP_TO_INPUTS = 2560
SPARE_BYTES = 2**30  # of free memory, which packing leaves alone


def _cpu_kernel(weight: Tensor) -> Any:
    """The module `product_cpu`, if it suits this weight and this machine."""
    small = weight.is_cpu and weight.dtype == torch.float32 and weight.shape[1] <= PACKED_UP_TO_INPUTS
    if not (small and torch.backends.cpu.get_cpu_capability().startswith("AVX") and find_spec("numba")):
        return None
    from ..kernels import product_cpu  # slow to import

    return product_cpu if len(weight) % product_cpu.LANES == 0 and product_cpu.launcher() else None


class Projection:
    def __init__(self, *modules: nn.Linear) -> None:
        self.modules, self.sizes = modules, [module.out_features for module in modules]
        self.weight: Tensor | None = None
        self.packed: Tensor | None = None
        self.kernel = None
        # Quantised layers and layers with a bias run through their own forward.
        if all(type(m) is nn.Linear and m.bias is None and "forward" not in vars(m) for m in modules):
            self.weight = self._fuse()
            self.kernel = _cpu_kernel(self.weight)

    def _fuse(self) -> Tensor:
        if len(self.modules) == 1:
            return self.modules[0].weight
        weight = torch.cat([module.weight for module in self.modules])
        for module, rows in zip(self.modules, weight.split(self.sizes), strict=True):
            module.weight = nn.Parameter(rows, requires_grad=False)  # frees the separate copies
        return weight

    def __call__(self, x: Tensor) -> Tensor:
        """[..., inputs] to all outputs side by side."""
        if self.weight is None:
            return torch.cat([module(x) for module in self.modules], -1)
        if self.kernel and self.packed is None:
            room = psutil.virtual_memory().available - SPARE_BYTES
            self.kernel = self.kernel if room > 2 * self.weight.nbytes else None
        if self.kernel is None or x.requires_grad:
            return F.linear(x, self.weight)
        if self.packed is None:
            self.packed = self.kernel.pack(self.weight)
        return self.kernel.product(x, self.packed)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each layer's output, as views."""
        return self(x).split_with_sizes(self.sizes, -1)

    @property
    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        if self.weight is None:
            raise DDTreeError("this needs the target's output head as plain weights, but it is quantised")
        return self.weight
