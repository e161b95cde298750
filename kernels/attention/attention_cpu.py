"""Tree attention on a CPU, where lengths can be read at no cost: each request reads only its own slots.

The reference gathers every request up to the longest one's length, and reads past a window.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..layered import Layered, stacks
from ..nodes import Nodes
from . import attention_ref
from .attention_ref import Scoring


@dataclass(frozen=True)
class Span:
    """The slots that one request's nodes may see, as `length` slots from slot `start` of `pages`."""

    pages: slice | Tensor  # a slice if they are consecutive
    start: int
    length: int
    bias: Tensor | None  # [1, 1, N, length]; a single node sees all of its span


_SPANS: WeakKeyDictionary[Nodes, list[Span]] = WeakKeyDictionary()  # A pass's layers share them.


def tree_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes, scoring: Scoring, out: Tensor | None = None
) -> Tensor:
    if k_cache.dtype != q.dtype or scoring.kv_scales or q.dim() == 3 or (nodes.table is None and len(q) > 1):
        return attention_ref.tree_attention(q, k_cache, v_cache, nodes, scoring, out)
    if nodes not in _SPANS:
        _SPANS[nodes] = [_span(nodes, request, k_cache.shape[2]) for request in range(len(q))]
    results = [
        attention_ref.attend(rows, _read(k_cache, span), _read(v_cache, span), span.bias, scoring)
        for rows, span in zip(q.split(1), _SPANS[nodes], strict=True)
    ]
    result = results[0] if len(results) == 1 else torch.cat(results)
    return result if out is None else out.copy_(result)


def move_kv(cache: Layered, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """`move_ref.move_kv`, which copies whole paths. Most accepted nodes are in their slots already."""
    steps = torch.arange(path.shape[1])
    misplaced = ((path != steps) & (steps < count[:, None])).nonzero().tolist()  # rising, like the sources
    for stack in stacks(cache) if misplaced else ():
        located = (nodes.locate(nodes.context[:, None] + node, stack.shape[3]) for node in (path, steps))
        sources, slots = (torch.stack(torch.broadcast_tensors(*each), -1).tolist() for each in located)
        by_slot = stack.permute(1, 3, 0, 2, 4)
        for request, step in misplaced:
            by_slot[tuple(slots[request][step])] = by_slot[tuple(sources[request][step])]


def _span(nodes: Nodes, request: int, page_size: int) -> Span:
    size = nodes.size
    context = int(nodes.context[request])
    first = max(context - nodes.window + 1, 0) if nodes.window else 0
    end = context + size

    bias = None
    if size > 1:
        bias = torch.zeros(1, 1, size, end - first)
        bias[..., -size:].masked_fill_(~nodes.mask_in_window[request], -torch.inf)
        if nodes.window:
            distance = nodes.depth[request, :, None] + torch.arange(context - first, 0, -1)
            bias[..., :-size].masked_fill_(distance >= nodes.window, -torch.inf)

    if nodes.table is None:
        return Span(slice(request, request + 1), first, end - first, bias)
    pages = nodes.table[request, first // page_size : (end - 1) // page_size + 1]
    lowest = int(pages[0])
    consecutive = pages.tolist() == list(range(lowest, lowest + len(pages)))
    return Span(
        slice(lowest, lowest + len(pages)) if consecutive else pages, first % page_size, end - first, bias
    )


def _read(cache: Tensor, span: Span) -> Tensor:
    """[1, G, length, D]. It is a view if the pages are consecutive and a head's slots evenly spaced."""
    by_head = cache.transpose(0, 1)
    pages = by_head[:, span.pages] if isinstance(span.pages, slice) else by_head.index_select(1, span.pages)
    return pages.flatten(1, 2)[None, :, span.start : span.start + span.length]
