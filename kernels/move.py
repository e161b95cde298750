# mypy: allow-untyped-defs
"""The KV half of a commit in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, padded
from .nodes import Nodes


def paging(nodes: Nodes, page_size: int) -> tuple[Tensor | None, int, int]:
    """The arguments `table`, `table_stride` and `PAGE` of `locate`."""
    if nodes.table is None:
        return None, 0, 0  # a dense cache's capacity must not cause a recompilation
    table = nodes.table if nodes.table.stride(1) == 1 else nodes.table.contiguous()
    return table, table.stride(0), page_size


@triton.jit
def locate(table, table_stride, request, slot, mask, PAGE: tl.constexpr):
    """The page and the offset in it of each slot, as int64. `request` is int64, and `slot` int32."""
    if table is None:
        page = request + tl.zeros_like(slot)
        offset = slot
    else:
        page = tl.load(table + request * table_stride + slot // PAGE, mask, 0)
        offset = slot % PAGE
    return page.to(tl.int64), offset.to(tl.int64)


@triton.jit(do_not_specialize=["context", "count", "longest", "table", "table_stride"])
def _move(
    cache, strides, context, path, count, longest, table, table_stride, PAGE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    plane, request = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    base = cache + plane // HEADS * strides[0] + plane % HEADS * strides[2] + column[None, :] * strides[4]
    root = tl.load(context + request).to(tl.int32)
    taken = tl.load(count + request).to(tl.int32)
    # path[j] >= j, so a block of steps never overwrites the source of a later block.
    for start in range(0, taken, STEPS):
        step = start + tl.arange(0, STEPS)
        source = tl.load(path + request * longest + step, step < taken, 0).to(tl.int32)
        moves = (step < taken) & (source != step)
        mask = moves[:, None] & (column < DIM)[None, :]
        page, offset = locate(table, table_stride, request, root + source, moves, PAGE)
        rows = tl.load(base + (page * strides[1] + offset * strides[3])[:, None], mask)
        tl.debug_barrier()  # one warp's destination may be another's source
        page, offset = locate(table, table_stride, request, root + step, moves, PAGE)
        tl.store(base + (page * strides[1] + offset * strides[3])[:, None], rows, mask)


def move_kv(cache: Tensor, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """cache[slot of node j] = cache[slot of node path[b, j]] for j < count[b], in place.

    cache: [stack, pages, G, page size, D]; path: [B, P], rising over its first count[b] entries.
    """
    stack, _, heads, page_size, dim = cache.shape
    columns = min(padded(dim), 128)
    launch(
        _move, (stack * heads, blocks(dim, columns), len(path)),
        cache, cache.stride(), nodes.context.contiguous(), path.contiguous(), count.contiguous(),
        path.shape[1], *paging(nodes, page_size), HEADS=heads, DIM=dim, STEPS=16, COLUMNS=columns,
        num_stages=1,
    )  # fmt: skip
