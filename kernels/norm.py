# mypy: allow-untyped-defs
"""RMS norms in Triton, fused with the residual sum before them or the gate after them.

rms_norm(x) = weight x / sqrt(mean(x²) + eps), in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from .gate import TILE, load_rows
from .launch import blocks, four_dims, launch, padded


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def _norm(
    x, x_strides, update, update_strides, gate, gate_strides, weight, total, out, eps, rows, middle, inner,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
    at = row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    y = load_rows(x, x_strides, row, column, mask, middle, inner)
    if update is not None:
        y += load_rows(update, update_strides, row, column, mask, middle, inner)
        y = y.to(total.dtype.element_ty).to(tl.float32)  # the model normalises the rounded stream
        tl.store(total + at, y, mask)
    y *= tl.rsqrt(tl.sum(y * y, 1) / WIDTH + eps)[:, None]
    y *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)[None, :]
    if gate is not None:
        z = load_rows(gate, gate_strides, row, column, mask, middle, inner)
        y *= z * tl.sigmoid(z)
    tl.store(out + at, y, mask)


def _apply(
    x: Tensor, update: Tensor | None, total: Tensor | None, gate: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    out = x.new_empty(x.shape)
    outer, middle, inner, width = four_dims(x).shape
    rows, columns = outer * middle * inner, padded(width)
    together = max(1, TILE // columns)
    strides = [None if t is None else four_dims(t).stride() for t in (x, update, gate)]
    launch(
        _norm, (blocks(rows, together),),
        x, strides[0], update, strides[1], gate, strides[2], weight.contiguous(), total, out, eps,
        rows, middle, inner, WIDTH=width, ROWS=together, COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip
    return out


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The residual stream x + update [B, N, hidden] as a new tensor (x itself without one), and its norm."""
    if update is None:
        return x, _apply(x, None, None, None, weight, eps)
    total = x.new_empty(x.shape)
    return total, _apply(x, update, total, None, weight, eps)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """rms_norm(x) * silu(gate), both [B, N, heads, D]."""
    return _apply(x, None, None, gate, weight, eps)
