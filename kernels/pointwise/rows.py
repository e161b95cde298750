# mypy: allow-untyped-defs
"""Gates and RMS norms in Triton: one pass, in float32, over views with any strides.

rms_norm(x) = weight x / sqrt(mean(x²) + eps). It is fused with the residual sum before it or the gate after.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, bundle, views
from ..launch import blocks, four_dims, launch, padded

TILE = 1024  # elements a program
INTERPRETED: bool = triton.knobs.runtime.interpret  # fixed when the kernels are defined


@triton.jit
def load_rows(x, row, column, mask, middle, inner):
    """[rows, columns] of x [outer, middle, inner, width] as float32, counting rows over the first three."""
    row = row[:, None]
    index = (row // inner // middle, row // inner % middle, row % inner, column[None, :])
    return tl.load(at(x, index), mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def _gate(x, gates, out_ptr, rows, middle, inner, form):
    row = tl.program_id(0) * form.ROWS + tl.arange(0, form.ROWS)
    column = tl.program_id(1) * form.COLUMNS + tl.arange(0, form.COLUMNS)
    mask = (row < rows)[:, None] & (column < form.WIDTH)[None, :]
    gate = load_rows(gates, row, column, mask, middle, inner)
    if form.KIND == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y), and 1.5957... is 2 sqrt(2 / pi).
        factor = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif form.KIND == "silu":
        factor = gate * tl.sigmoid(gate)
    else:
        factor = tl.sigmoid(gate)
    gated = load_rows(x, row, column, mask, middle, inner) * factor
    tl.store(out_ptr + row.to(tl.int64)[:, None] * form.WIDTH + column[None, :], gated, mask)


def _apply(x: Tensor, gate: Tensor, kind: str) -> Tensor:
    out = x.new_empty(x.shape)
    outer, middle, inner, width = four_dims(x).shape
    rows = outer * middle * inner
    columns = min(padded(width), TILE)
    launch(
        _gate,
        (blocks(rows, TILE // columns), blocks(width, columns)),
        **views(x=four_dims(x), gates=four_dims(gate)),
        out_ptr=out,
        rows=rows,
        middle=middle,
        inner=inner,
        form=bundle(WIDTH=width, KIND=kind, ROWS=TILE // columns, COLUMNS=columns),
    )
    return out


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * gate * sigmoid(gate), both [B, N, width]."""
    return _apply(x, gate, kind="silu")


def gelu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * gelu(gate) in its tanh form, both [B, N, width]."""
    return _apply(x, gate, kind="gelu")


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both [B, N, H, D]."""
    return _apply(x, gate, kind="sigmoid")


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
