"""Gated DeltaNet's short convolution over a tree, and its gates, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nodes import Nodes
from .replay import DeltaWeights, Projected, Replay


def tree_conv(
    projected: Projected, weights: DeltaWeights, tail: Tensor, slots: Tensor, nodes: Nodes, out: Replay
) -> None:
    """Fill one layer's `out`, of R rows.

    `mixed` is silu of the convolution of each node with its nearest ancestors, and then with the committed
    tail [state slots, C, W - 1], which has the oldest first. slots [B] says where each request's is.
    """
    raw, a, b = projected
    x = nodes.by_request(raw).float()
    kept = weights.conv.shape[1] - 1
    rows = torch.cat([tail[slots].transpose(1, 2).float(), x], 1)  # [B, W - 1 + N, C]
    older = torch.arange(-1, kept - 1, device=x.device).expand(len(x), kept)
    previous = torch.cat([older, nodes.parent + kept], 1)  # the row before each row
    source = torch.arange(kept, rows.shape[1], device=x.device).expand_as(nodes.parent)
    total = x * weights.conv[:, kept]
    for tap in reversed(range(kept)):
        source = previous.gather(1, source)
        total += rows.take_along_dim(source[..., None], 1) * weights.conv[:, tap]
    rate = F.softplus(nodes.by_request(a).float() + weights.dt_bias.float())
    nodes.write_rows(out.raw, x)
    nodes.write_rows(out.mixed, F.silu(total))
    nodes.write_rows(out.log_decay, -weights.a_log.float().exp() * rate)
    nodes.write_rows(out.beta, nodes.by_request(b).float().sigmoid())
