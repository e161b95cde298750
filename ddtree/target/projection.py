"""Several linear layers with one input, run as one matrix product."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..kernels.backend import Kernels


class Projection:
    """The modules' parameters become views of the fused ones, so the modules still work."""

    def __init__(self, *modules: nn.Linear, kernels: Kernels) -> None:
        self.modules = modules
        self.kernels = kernels
        self.sizes = [module.out_features for module in modules]
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        self.product: Callable[[Tensor], Tensor] = self._each_module
        # Quantised layers run through their own forward.
        is_plain = all(type(module) is nn.Linear and "forward" not in vars(module) for module in modules)
        has_bias = {module.bias is not None for module in modules}
        if is_plain and len(has_bias) == 1:
            self._use(self._fuse("weight"), self._fuse("bias") if has_bias.pop() else None)

    @classmethod
    def of(
        cls, weight: Tensor, kernels: Kernels, bias: Tensor | None = None, sizes: Sequence[int] = ()
    ) -> "Projection":
        """Of a bare matrix [outputs, inputs], whose outputs `split` cuts into `sizes`."""
        projection = cls(kernels=kernels)
        projection.sizes = list(sizes) or [len(weight)]
        projection._use(weight, bias)
        return projection

    def __call__(self, x: Tensor) -> Tensor:
        """[..., inputs] to all outputs side by side."""
        return self.product(x)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each layer's output, as views."""
        return self.product(x).split_with_sizes(self.sizes, -1)

    def without_first(self) -> "Projection":
        """The other layers' outputs alone, from a view of the same weights."""
        rows = slice(self.sizes[0], None)
        bias = None if self.bias is None else self.bias[rows]
        return Projection.of(self.matrix[rows], self.kernels, bias, self.sizes[1:])

    def reordered(self, parts: Sequence[Tensor]) -> "Projection":
        """A projection with an output for each of `parts`, which lists this one's columns that it takes."""
        order = torch.cat(list(parts))
        sizes = [len(part) for part in parts]
        if self.weight is not None:
            bias = None if self.bias is None else self.bias[order]
            return Projection.of(self.weight[order], self.kernels, bias, sizes)
        projection = Projection(kernels=self.kernels)
        projection.sizes = sizes
        projection.product = lambda x: self.product(x)[..., order]
        return projection

    @property
    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        if self.weight is None:
            raise DDTreeError("this needs the target's lm_head as plain weights, but it is quantised")
        return self.weight

    def _use(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.product = self.kernels.linear(weight, bias)

    def _fuse(self, name: str) -> Tensor:
        parts = [getattr(module, name) for module in self.modules]
        if len(parts) == 1:
            return parts[0]
        fused = torch.cat([part.detach() for part in parts])
        for module, part, rows in zip(self.modules, parts, fused.split(self.sizes), strict=True):
            setattr(module, name, nn.Parameter(rows, part.requires_grad))  # frees the separate copies
        return fused

    def _each_module(self, x: Tensor) -> Tensor:
        return torch.cat([module(x) for module in self.modules], -1)


class LMHead(Projection):
    """Calling it gives the target's own logits. A drafter that borrows the weights calls `product`."""

    def __init__(
        self, module: nn.Linear, kernels: Kernels, softcap: float = 0.0, suppressed: Sequence[int] = ()
    ) -> None:
        super().__init__(module, kernels=kernels)
        self.softcap = softcap
        self.suppressed = torch.tensor(suppressed, device=module.weight.device) if suppressed else None

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.product(x)
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if self.suppressed is None else logits.index_fill_(-1, self.suppressed, -torch.inf)
