# mypy: allow-untyped-defs
"""RMS norms in Triton, fused with the residual sum before them or the gate after them.

rms_norm(x) = weight x / sqrt(mean(x²) + eps), in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, four_dims, launch, padded
from .gate import TILE, load_rows


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def _norm(
    x_ptr,
    x_strides,
    update_ptr,
    update_strides,
    gate_ptr,
    gate_strides,
    weight_ptr,
    total_ptr,
    out_ptr,
    eps,
    rows,
    middle,
    inner,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
    elements = row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    x = load_rows(x_ptr, x_strides, row, column, mask, middle, inner)
    if update_ptr is not None:
        x += load_rows(update_ptr, update_strides, row, column, mask, middle, inner)
        x = x.to(total_ptr.dtype.element_ty).to(tl.float32)  # The model normalises the rounded stream.
        tl.store(total_ptr + elements, x, mask)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    x *= tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)[None, :]
    if gate_ptr is not None:
        gate = load_rows(gate_ptr, gate_strides, row, column, mask, middle, inner)
        x *= gate * tl.sigmoid(gate)
    tl.store(out_ptr + elements, x, mask)


def _apply(
    x: Tensor,
    weight: Tensor,
    eps: float,
    update: Tensor | None = None,
    total: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(x.shape)
    outer, middle, inner, width = four_dims(x).shape
    rows = outer * middle * inner
    columns = padded(width)
    tile_rows = max(1, TILE // columns)
    launch(
        _norm,
        (blocks(rows, tile_rows),),
        x_ptr=x,
        x_strides=four_dims(x).stride(),
        update_ptr=update,
        update_strides=None if update is None else four_dims(update).stride(),
        gate_ptr=gate,
        gate_strides=None if gate is None else four_dims(gate).stride(),
        weight_ptr=weight.contiguous(),
        total_ptr=total,
        out_ptr=out,
        eps=eps,
        rows=rows,
        middle=middle,
        inner=inner,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )
    return out


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The residual stream x + update [B, N, hidden] as a new tensor (x itself without one), and its norm."""
    if update is None:
        return x, _apply(x, weight, eps)
    total = x.new_empty(x.shape)
    return total, _apply(x, weight, eps, update=update, total=total)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """rms_norm(x) * silu(gate), both [B, N, heads, D]."""
    return _apply(x, weight, eps, gate=gate)
