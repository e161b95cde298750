"""Gated DeltaNet's short convolution over a tree, in plain torch. C channels, W taps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .delta_ref import gates
from .replay import Replay


class Saving(NamedTuple):
    """One layer's buffers for the commit, and the inputs of its gates as `DeltaInputs` describes them."""

    replay: Replay
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor

    def fill(self, raw: Tensor, mixed: Tensor) -> Tensor:
        """Returns the saved copy of `mixed`."""
        log_decay, beta = gates(self.a, self.b, self.a_log, self.dt_bias)
        self.replay.log_decay.copy_(log_decay)
        self.replay.beta.copy_(beta)
        self.replay.raw.copy_(raw)
        return self.replay.mixed.copy_(mixed)


def tree_conv(
    x: Tensor, weight: Tensor, tail: Tensor, slots: Tensor, parent: Tensor, saving: Saving | None = None
) -> Tensor:
    """silu of the convolution of each node with its nearest ancestors, then the committed tail.

    x and the result: [B, N, C]; weight: [C, W], the last tap being the node's own;
    tail: [state slots, C, W - 1], oldest first; slots: [B]; parent: [B, N].
    With `saving`, its replay is filled, and the result is that replay's `mixed`.
    """
    kept = weight.shape[1] - 1
    rows = torch.cat([tail[slots].transpose(1, 2).float(), x.float()], 1)  # [B, W - 1 + N, C]
    older = torch.arange(-1, kept - 1, device=x.device).expand(len(x), kept)
    previous = torch.cat([older, parent + kept], 1)  # the row before each row
    source = torch.arange(kept, rows.shape[1], device=x.device).expand_as(parent)
    total = x.float() * weight[:, kept]
    for tap in reversed(range(kept)):
        source = previous.gather(1, source)
        total += rows.take_along_dim(source[..., None], 1) * weight[:, tap]
    mixed = F.silu(total).to(x.dtype)
    return mixed if saving is None else saving.fill(x, mixed)
