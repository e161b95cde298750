"""Muon (Jordan et al., 2024): momentum, then the nearest orthogonal matrix as the update.

torch.optim.Muon orthogonalises whole matrices in bfloat16, which most CPUs only emulate. This one works in
float32 on blocks of rows, at a small share of a step's cost.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MAX_BLOCK_ROWS = 192
NEWTON_SCHULZ_STEPS = 5


def orthogonalise(update: Tensor) -> Tensor:
    """[outputs, inputs], with the singular values of each block of rows taken near 1."""
    rows = max(n for n in range(1, min(MAX_BLOCK_ROWS, *update.shape) + 1) if len(update) % n == 0)
    x = update.unflatten(0, (-1, rows))
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):  # x = a x + (b G + c G G) x, with Jordan's coefficients
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.flatten(0, 1)


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
                average.lerp_(matrix.grad, 1 - group["momentum"])
                nesterov = matrix.grad.lerp(average, group["momentum"])
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(orthogonalise(nesterov), alpha=group["lr"])
