"""Tree attention in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .nodes import Nodes


def tree_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes, scale: float) -> Tensor:
    """softmax(scale q·k) v over the context and the visible nodes, whose K and V are already cached.

    q and the result are [B, N, H, D].
    """
    span = nodes.max_context + q.shape[1]
    if nodes.table is None:
        k, v = k_cache[: len(q), :, :span], v_cache[: len(q), :, :span]
    else:
        # Past a request's end, read its last slot again: other pages may hold anything.
        slots = torch.arange(span, device=q.device).minimum(nodes.slots[:, -1:])
        if nodes.window:  # and so may those before the window
            slots = slots.maximum(nodes.context[:, None] - nodes.window + 1)
        page, offset = nodes.locate(slots, k_cache.shape[2])
        k, v = k_cache[page, :, offset].transpose(1, 2), v_cache[page, :, offset].transpose(1, 2)
    bias = nodes.bias.to(q.dtype)
    if q.shape[1] == 1:  # a group's heads act as the rows of one head, which then reads its K and V once
        rows = q[:, 0].unflatten(1, (k.shape[1], -1))
        return F.scaled_dot_product_attention(rows, k, v, bias, scale=scale).reshape(q.shape)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, bias, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)
