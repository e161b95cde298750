# mypy: allow-untyped-defs
"""Gated DeltaNet's short convolution over a tree, in Triton. C channels, W taps."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
from .conv_ref import Saving
from .delta_terms import log_decay_of

CHANNELS = 256  # a program


@triton.jit
def _rows(x_ptr, strides, request, node, column):
    """Pointers [nodes, columns] into x [B, N, width]."""
    return x_ptr + request * strides[0] + node[:, None] * strides[1] + column * strides[2]


@triton.jit(do_not_specialize=["slots_ptr", "size"])
def _convolve(
    x_ptr,
    x_strides,
    weight_ptr,
    weight_strides,
    tail_ptr,
    tail_strides,
    slots_ptr,
    parent_ptr,
    out_ptr,
    out_strides,
    size,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    NODES: tl.constexpr,
    COLUMNS: tl.constexpr,
    # The rest is given only when the launch also saves what a commit needs.
    raw_ptr=None,
    raw_strides=None,
    a_ptr=None,
    a_strides=None,
    b_ptr=None,
    b_strides=None,
    a_log_ptr=None,
    dt_bias_ptr=None,
    log_decay_ptr=None,
    log_decay_strides=None,
    beta_ptr=None,
    beta_strides=None,
    HEADS: tl.constexpr = 0,
    HEAD_COLUMNS: tl.constexpr = 0,
):
    request = tl.program_id(2).to(tl.int64)
    node = tl.program_id(1).to(tl.int64) * NODES + tl.arange(0, NODES)
    channel = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = channel < WIDTH
    channel = channel.to(tl.int64)
    real = (node < size)[:, None]
    tail_ptr += tl.load(slots_ptr + request).to(tl.int64) * tail_strides[0] + channel * tail_strides[1]

    total = tl.zeros((NODES, COLUMNS), tl.float32)
    source = tl.minimum(node, size - 1)  # a node, or below 0 a place in the tail, counted from its end
    for back in tl.static_range(TAPS):
        rows = tl.load(
            _rows(x_ptr, x_strides, request, source, channel), (source >= 0)[:, None] & inside, 0.0
        )
        if back == 0:
            if raw_ptr is not None:
                tl.store(_rows(raw_ptr, raw_strides, request, node, channel), rows, real & inside)
            inputs = rows.to(tl.float32)
        else:
            older_ptr = tail_ptr + (source + (TAPS - 1))[:, None] * tail_strides[2]
            inputs = rows.to(tl.float32) + tl.load(older_ptr, (source < 0)[:, None] & inside, 0.0).to(
                tl.float32
            )
        tap_ptr = weight_ptr + channel * weight_strides[0] + (TAPS - 1 - back) * weight_strides[1]
        total += inputs * tl.load(tap_ptr, inside, 0.0).to(tl.float32)
        source = tl.where(
            source >= 0, tl.load(parent_ptr + request * size + source, source >= 0, 0), source - 1
        )
    tl.store(_rows(out_ptr, out_strides, request, node, channel), total * tl.sigmoid(total), real & inside)

    if raw_ptr is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if tl.program_id(0) == 0:
            head = tl.arange(0, HEAD_COLUMNS).to(tl.int64)[None, :]
            mask = real & (head < HEADS)
            a = tl.load(_rows(a_ptr, a_strides, request, node, head), mask, 0.0).to(tl.float32)
            b = tl.load(_rows(b_ptr, b_strides, request, node, head), mask, 0.0).to(tl.float32)
            log_decay = log_decay_of(a, a_log_ptr, dt_bias_ptr, tl.minimum(head, HEADS - 1))
            tl.store(_rows(log_decay_ptr, log_decay_strides, request, node, head), log_decay, mask)
            tl.store(_rows(beta_ptr, beta_strides, request, node, head), tl.sigmoid(b), mask)


def tree_conv(
    x: Tensor, weight: Tensor, tail: Tensor, slots: Tensor, parent: Tensor, saving: Saving | None = None
) -> Tensor:
    """silu(sum over t of weight[W - 1 - t] x[t-th ancestor]), the tail standing in above the root.

    x and the result: [B, N, C]; weight: [C, W]; tail: [state slots, C, W - 1], oldest first;
    slots: [B]; parent: [B, N]. With `saving`, the same launch fills its replay.
    """
    batch, size, width = x.shape
    together = 1 if size == 1 else 8
    out = x.new_empty(x.shape) if saving is None else saving.replay.mixed
    launch(
        _convolve,
        (blocks(width, CHANNELS), blocks(size, together), batch),
        **strided(x=x, weight=weight, tail=tail, out=out),
        slots_ptr=slots.contiguous(),
        parent_ptr=parent.contiguous(),
        size=size,
        WIDTH=width,
        TAPS=weight.shape[1],
        NODES=together,
        COLUMNS=CHANNELS,
        **({} if saving is None else _saving_arguments(saving)),
    )
    return out


def convolve_then_save(
    x: Tensor, weight: Tensor, tail: Tensor, slots: Tensor, parent: Tensor, saving: Saving | None = None
) -> Tensor:
    """`tree_conv` with the saving left to torch."""
    mixed = tree_conv(x, weight, tail, slots, parent)
    return mixed if saving is None else saving.fill(x, mixed)


def _saving_arguments(saving: Saving) -> dict[str, Any]:
    replay = saving.replay
    heads = saving.a.shape[2]
    return dict(
        **strided(raw=replay.raw, a=saving.a, b=saving.b, log_decay=replay.log_decay, beta=replay.beta),
        a_log_ptr=saving.a_log.contiguous(),
        dt_bias_ptr=saving.dt_bias.contiguous(),
        HEADS=heads,
        HEAD_COLUMNS=padded(heads),
    )
