# mypy: allow-untyped-defs
"""The KV half of a commit in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at_layer, bundle, locate, page_size, paging
from ..launch import blocks, launch, padded
from ..layered import Layered, addresses
from ..nodes import Nodes

STEPS = tl.constexpr(16)  # of a path that move at once


@triton.jit(do_not_specialize=["context_ptr", "count_ptr", "longest", "table_ptr", "table_stride"])
def _move(cache, context_ptr, path_ptr, count_ptr, longest, table_ptr, table_stride, form):
    layer = tl.program_id(0) // form.HEADS
    head = tl.program_id(0) % form.HEADS
    request = tl.program_id(2).to(tl.int64)
    column = (tl.program_id(1) * form.COLUMNS + tl.arange(0, form.COLUMNS))[None, :]
    root = tl.load(context_ptr + request).to(tl.int32)
    taken = tl.load(count_ptr + request).to(tl.int32)
    # path[j] >= j, so a block of steps never overwrites the source of a later block.
    for start in range(0, taken, STEPS):
        step = (start + tl.arange(0, STEPS))[:, None]
        source = tl.load(path_ptr + request * longest + step, step < taken, 0).to(tl.int32)
        moves = (step < taken) & (source != step)
        page, offset = locate(table_ptr, table_stride, request, root + source, moves, form.PAGE)
        rows = tl.load(at_layer(cache, layer, (page, head, offset, column)), moves & (column < form.DIM))
        tl.debug_barrier()  # one warp's destination may be another's source
        page, offset = locate(table_ptr, table_stride, request, root + step, moves, form.PAGE)
        tl.store(at_layer(cache, layer, (page, head, offset, column)), rows, moves & (column < form.DIM))


def move_kv(cache: Layered, nodes: Nodes, path: Tensor, count: Tensor) -> None:
    """The reference's move, in place, for paths that rise over their first count[b] entries."""
    layers = addresses(cache)
    _, heads, _, dim = layers.first.ptr.shape
    columns = min(padded(dim), 128)
    launch(
        _move,
        (len(cache) * heads, blocks(dim, columns), len(path)),
        cache=layers,
        context_ptr=nodes.context.contiguous(),
        path_ptr=path.contiguous(),
        count_ptr=count.contiguous(),
        longest=path.shape[1],
        **paging(nodes),
        form=bundle(PAGE=page_size(layers.first.ptr, nodes), HEADS=heads, DIM=dim, COLUMNS=columns),
        num_stages=1,
    )
