"""Tree attention in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nodes import Nodes


class Scoring(NamedTuple):
    """What a layer's attention needs beside q, K and V."""

    scale: float
    softcap: float = 0.0  # With a cap c, a score s becomes c tanh(s / c).
    sinks: Tensor | None = None  # [H]: scores that join each softmax, and have no value
    # An FP8 cache holds K and V divided by these, each one number or [G].
    kv_scales: tuple[Tensor, Tensor] | None = None
    q_scale: Tensor | None = None  # of that kind; it allows a kernel to round q / q_scale to FP8 too


def tree_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes, scoring: Scoring, out: Tensor | None = None
) -> Tensor:
    """softmax(scale q·k) v over the context and the visible nodes, whose K and V are already cached.

    q and the result are [R, H, D], or [B, N, H, D]. `out`, if given, is contiguous and receives the result.
    """
    k_scale, v_scale = scoring.kv_scales or (None, None)
    k = _read(k_cache, nodes, q.dtype, k_scale)
    v = _read(v_cache, nodes, q.dtype, v_scale)
    result = attend(nodes.by_request(q.flatten(0, -3)), k, v, nodes.bias, scoring)
    out = q.new_empty(q.shape) if out is None else out
    nodes.write_rows(out.flatten(0, -3), result)
    return out


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    """Attention [B, N, H, D] over dense k and v [B, G, S, D], with `bias` [B, 1, N, S] on the scores."""
    if scoring.softcap or scoring.sinks is not None:
        return _attend_explicitly(q, k, v, bias, scoring)
    if bias is not None:
        bias = bias.to(q.dtype)
    scale = scoring.scale
    if q.shape[1] == 1:  # A group's heads act as the rows of one head, which then reads its K and V once.
        rows = q[:, 0].unflatten(1, (k.shape[1], -1))
        return F.scaled_dot_product_attention(rows, k, v, bias, scale=scale).reshape(q.shape)
    result = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, bias, scale=scale, enable_gqa=True)
    return result.transpose(1, 2)


def _attend_explicitly(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    grouped = q.float().unflatten(2, (k.shape[1], -1))
    scores = scoring.scale * torch.einsum("bnghd,bgsd->bghns", grouped, k.float())
    if softcap := scoring.softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias[:, None]
    log_mass = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        log_mass = log_mass.logaddexp(scoring.sinks.float().view(k.shape[1], -1, 1, 1))
    result = torch.einsum("bghns,bgsd->bnghd", (scores - log_mass).exp(), v.float())
    return result.flatten(2, 3).to(q.dtype)


def _read(cache: Tensor, nodes: Nodes, dtype: torch.dtype, factor: Tensor | None) -> Tensor:
    """Each request's slots as [B, G, max_context + N, D]."""
    batch, size = nodes.parent.shape
    span = nodes.max_context + size
    if nodes.table is None:
        rows = cache[:batch, :, :span]
    else:
        # Pages past a request's end or before its window may hold anything, so a real slot is read instead.
        counts = size if nodes.starts is None else nodes.starts.diff().clamp(min=1)
        slots = torch.arange(span, device=cache.device).minimum((nodes.context + counts - 1)[:, None])
        if nodes.window:
            slots = slots.maximum(nodes.context[:, None] - nodes.window + 1)
        page, offset = nodes.locate(slots, cache.shape[2])
        rows = cache[page, :, offset].transpose(1, 2)
    if factor is not None:
        rows = rows.float() * factor.view(-1, 1, 1)
    return rows.to(dtype)
