# mypy: allow-untyped-defs
"""The KV half of a commit in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
from ..layered import Layered, addresses, stacks
from ..nodes import Nodes


def paging(nodes: Nodes, page_size: int) -> dict[str, Any]:
    """The keywords of `locate` that describe the block table."""
    if nodes.table is None:  # A dense cache's capacity must not cause a recompilation.
        return dict(table_ptr=None, table_stride=0, PAGE=0)
    table = nodes.table if nodes.table.stride(1) == 1 else nodes.table.contiguous()
    return dict(table_ptr=table, table_stride=table.stride(0), PAGE=page_size)


@triton.jit
def locate(table_ptr, table_stride, request, slot, mask, PAGE: tl.constexpr):
    """The page and the offset in it of each slot, as int64. `request` is int64, and `slot` int32."""
    if table_ptr is None:
        page = request + tl.zeros_like(slot)
        offset = slot
    else:
        page = tl.load(table_ptr + request * table_stride + slot // PAGE, mask, 0)
        offset = slot % PAGE
    return page.to(tl.int64), offset.to(tl.int64)


def layer_arguments(**layered: Layered) -> dict[str, Any]:
    """The keywords NAME_ptr, NAME_table_ptr and NAME_unit of `layer_start`, and one layer's NAME_strides."""
    keywords: dict[str, Any] = {}
    for name, tensors in layered.items():
        first, table, unit = addresses(tensors)
        keywords |= strided(**{name: first}) | {f"{name}_table_ptr": table, f"{name}_unit": unit}
    return keywords


@triton.jit
def layer_start(first_ptr, table_ptr, unit, layer):
    """A pointer to one layer's tensor, as `layered.Addresses` describes it. `layer` is int64."""
    index = layer if table_ptr is None else tl.load(table_ptr + layer)
    return first_ptr + index * unit


@triton.jit(do_not_specialize=["context_ptr", "count_ptr", "longest", "table_ptr", "table_stride"])
def _move(
    cache_ptr,
    cache_strides,
    cache_table_ptr,
    cache_unit,
    context_ptr,
    path_ptr,
    count_ptr,
    longest,
    table_ptr,
    table_stride,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    plane = tl.program_id(0).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    head_ptr = layer_start(cache_ptr, cache_table_ptr, cache_unit, plane // HEADS)
    head_ptr += plane % HEADS * cache_strides[1] + column[None, :] * cache_strides[3]
    root = tl.load(context_ptr + request).to(tl.int32)
    taken = tl.load(count_ptr + request).to(tl.int32)
    # path[j] >= j, so a block of steps never overwrites the source of a later block.
    for start in range(0, taken, STEPS):
        step = start + tl.arange(0, STEPS)
        source = tl.load(path_ptr + request * longest + step, step < taken, 0).to(tl.int32)
        moves = (step < taken) & (source != step)
        mask = moves[:, None] & (column < DIM)[None, :]
        page, offset = locate(table_ptr, table_stride, request, root + source, moves, PAGE)
        rows = tl.load(head_ptr + (page * cache_strides[0] + offset * cache_strides[2])[:, None], mask)
        tl.debug_barrier()  # one warp's destination may be another's source
        page, offset = locate(table_ptr, table_stride, request, root + step, moves, PAGE)
        tl.store(head_ptr + (page * cache_strides[0] + offset * cache_strides[2])[:, None], rows, mask)


def move_kv(cache: Layered, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """cache[slot of node j] = cache[slot of node path[b, j]] for j < count[b], in place.

    cache: [stack, pages, G, page size, D]; path: [B, P], rising over its first count[b] entries.
    """
    _, heads, page_size, dim = addresses(cache).first.shape
    columns = min(padded(dim), 128)
    launch(
        _move,
        (len(cache) * heads, blocks(dim, columns), len(path)),
        **layer_arguments(cache=cache),
        context_ptr=nodes.context.contiguous(),
        path_ptr=path.contiguous(),
        count_ptr=count.contiguous(),
        longest=path.shape[1],
        **paging(nodes, page_size),
        HEADS=heads,
        DIM=dim,
        STEPS=16,
        COLUMNS=columns,
        num_stages=1,
    )


def move_each_kv(cache: Layered, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """`move_kv` in a launch for each separate tensor, which needs no table of addresses."""
    for stack in stacks(cache):
        move_kv(stack, nodes, path, count)
