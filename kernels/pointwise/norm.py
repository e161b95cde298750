# mypy: allow-untyped-defs
"""RMS norms in Triton, fused with the residual sum before them or the gate after them.

rms_norm(x) = weight x / sqrt(mean(x²) + eps), in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import bundle, views
from ..launch import blocks, four_dims, launch, padded
from .gate import TILE, load_rows


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def _norm(inputs, update, gates, weight_ptr, total_ptr, out_ptr, eps, rows, middle, inner, form):
    row = tl.program_id(0) * form.ROWS + tl.arange(0, form.ROWS)
    column = tl.arange(0, form.COLUMNS)
    mask = (row < rows)[:, None] & (column < form.WIDTH)[None, :]
    elements = row.to(tl.int64)[:, None] * form.WIDTH + column[None, :]
    x = load_rows(inputs, row, column, mask, middle, inner)
    if update is not None:
        x += load_rows(update, row, column, mask, middle, inner)
        x = x.to(total_ptr.dtype.element_ty).to(tl.float32)  # The model normalises the rounded stream.
        tl.store(total_ptr + elements, x, mask)
    x *= tl.rsqrt(tl.sum(x * x, 1) / form.WIDTH + eps)[:, None]
    x *= tl.load(weight_ptr + column, column < form.WIDTH, 0.0).to(tl.float32)[None, :]
    if gates is not None:
        gate = load_rows(gates, row, column, mask, middle, inner)
        x *= gate * tl.sigmoid(gate)
    tl.store(out_ptr + elements, x, mask)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, gate: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The reference's residual stream and its norm, which is multiplied by silu(gate) if that is given."""
    total = x if update is None else x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    update, gate = (None if part is None else four_dims(part) for part in (update, gate))
    outer, middle, inner, width = four_dims(x).shape
    rows = outer * middle * inner
    columns = padded(width)
    tile_rows = max(1, TILE // columns)
    launch(
        _norm,
        (blocks(rows, tile_rows),),
        **views(inputs=four_dims(x), update=update, gates=gate),
        weight_ptr=weight.contiguous(),
        total_ptr=None if update is None else total,
        out_ptr=out,
        eps=eps,
        rows=rows,
        middle=middle,
        inner=inner,
        form=bundle(WIDTH=width, ROWS=tile_rows, COLUMNS=columns),
        num_warps=min(16, max(4, columns // 512)),
    )
    return total, out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """rms_norm(x) * silu(gate), both [B, N, heads, D]."""
    return add_norm(x, None, weight, eps, gate)[1]
