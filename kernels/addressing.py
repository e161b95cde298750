# mypy: allow-untyped-defs
"""How a Triton kernel finds an element: in a strided tensor, a layer, a page, or a request's rows.

Each function for the device stands beside the one that prepares its arguments on the host.
"""

from collections import namedtuple
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .layered import Layered, View, addresses
from .nodes import Nodes


def views(**tensors: Tensor | None) -> dict[str, View | None]:
    return {name: None if x is None else View(x, x.stride()) for name, x in tensors.items()}


@triton.jit
def at(x, index, offset=0):
    """Pointers to x[index], for a tuple of scalars and tiles that broadcast against each other."""
    pointers = x.ptr + offset
    for axis in tl.static_range(len(index)):
        pointers += index[axis].to(tl.int64) * x.strides[axis]
    return pointers


def layer_views(**tensors: Layered) -> dict[str, Any]:
    return {name: addresses(x) for name, x in tensors.items()}


@triton.jit
def at_layer(x, layer, index):
    """`at` in one layer of `layered.Addresses`."""
    units = layer if x.table is None else tl.load(x.table + layer)
    return at(x.first, index, units.to(tl.int64) * x.unit)


def bundle(**fields: Any) -> Any:
    """Several arguments of a kernel as one named tuple. Those in capitals are known when it is compiled.

    Triton compiles again when an integer in a tuple stops being a multiple of 16, so sizes that vary from
    pass to pass stay outside.
    """
    values = (tl.constexpr(value) if name.isupper() else value for name, value in fields.items())
    return _tuple_type(*fields)(*values)


@cache
def _tuple_type(*names: str) -> Any:
    return namedtuple("Bundle", names)


def row_arguments(nodes: Nodes) -> dict[str, Any]:
    """The keywords of `rows_of`."""
    return dict(starts_ptr=None if nodes.starts is None else nodes.starts.contiguous(), size=nodes.size)


@triton.jit
def rows_of(starts_ptr, size, request):
    """The first row of a request, and how many it has, both int32."""
    if starts_ptr is None:
        start = (request * size).to(tl.int32)
        count = size
    else:
        start = tl.load(starts_ptr + request).to(tl.int32)
        count = tl.load(starts_ptr + request + 1).to(tl.int32) - start
    return start, count


def paging(nodes: Nodes) -> dict[str, Any]:
    """The keywords of `locate` that describe the block table."""
    if nodes.table is None:
        return dict(table_ptr=None, table_stride=0)
    table, stride = pitched(nodes.table)
    return dict(table_ptr=table, table_stride=stride)


def page_size(cache: Tensor, nodes: Nodes) -> int:
    """0 for a dense cache, whose capacity must not cause a recompilation."""
    return 0 if nodes.table is None else cache.shape[2]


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


def pitched(x: Tensor) -> tuple[Tensor, int]:
    """x [B, N] or [B, N, N] as a corner of a dense [B, M] or [B, M, M], and M. Any other x is copied."""
    pitch = x.stride(-2)
    is_corner = x.stride() == (pitch * pitch, pitch, 1)[-x.dim() :]
    return (x, pitch) if is_corner else (x.contiguous(), x.shape[-1])
