"""Elementwise gates in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * silu(gate), both [B, N, width]."""
    return x * F.silu(gate)


def gelu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * gelu(gate) in its tanh form, both [B, N, width]."""
    return x * F.gelu(gate, approximate="tanh")


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both [B, N, H, D]."""
    return x * gate.sigmoid()
