"""Gated DeltaNet's short convolution over a tree, in plain torch. C channels, W taps."""

import torch
import torch.nn.functional as F
from torch import Tensor


def tree_conv(x: Tensor, weight: Tensor, tail: Tensor, slots: Tensor, parent: Tensor) -> Tensor:
    """silu of the convolution of each node with its nearest ancestors, then the committed tail.

    x and the result: [B, N, C]; weight: [C, W], the last tap being the node's own;
    tail: [state slots, C, W - 1], oldest first; slots: [B]; parent: [B, N].
    """
    kept = weight.shape[1] - 1
    rows = torch.cat([tail[slots].transpose(1, 2).float(), x.float()], 1)  # [B, W - 1 + N, C]
    older = torch.arange(-1, kept - 1, device=x.device).expand(len(x), kept)
    previous = torch.cat([older, parent + kept], 1)  # the row before each row
    at = torch.arange(kept, rows.shape[1], device=x.device).expand_as(parent)
    out = x.float() * weight[:, kept]
    for tap in reversed(range(kept)):
        at = previous.gather(1, at)
        out += rows.take_along_dim(at[..., None], 1) * weight[:, tap]
    return F.silu(out).to(x.dtype)


def commit_conv(x: Tensor, tail: Tensor, slots: Tensor, path: Tensor, count: Tensor) -> None:
    """Shift the first count[b] nodes of path [B, P] into the tail. A count of 0 changes nothing."""
    rows = torch.cat([tail[slots], x.take_along_dim(path[..., None], 1).transpose(1, 2).to(tail.dtype)], 2)
    last = count[:, None, None] + torch.arange(tail.shape[2], device=x.device)
    tail[slots] = rows.take_along_dim(last, 2)
