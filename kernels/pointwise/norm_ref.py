"""RMS norms in plain torch. They compute in float32; a zero-centred weight is passed as 1 + w."""

import torch.nn.functional as F
from torch import Tensor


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
