"""Gates, RMS norms and the matrix product in plain torch.

The norms compute in float32, and a zero-centred weight is passed as 1 + w.
"""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The function x @ weight.T + bias, for weight [outputs, inputs]."""
    return partial(F.linear, weight=weight, bias=bias)


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * silu(gate), both [B, N, width]."""
    return x * F.silu(gate)


def gelu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * gelu(gate) in its tanh form, both [B, N, width]."""
    return x * F.gelu(gate, approximate="tanh")


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both [B, N, H, D]."""
    return x * gate.sigmoid()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The residual stream x + update [B, N, hidden] as a new tensor (x itself without one), and its norm."""
    if update is not None:
        x = x + update
    return x, rms_norm(x, weight, eps)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """rms_norm(x) * silu(gate), both [B, N, heads, D]."""
    return (rms_norm(x.float(), weight, eps) * F.silu(gate.float())).to(x.dtype)
