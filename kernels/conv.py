# mypy: allow-untyped-defs
"""Gated DeltaNet's short convolution over a tree, in Triton. C channels, W taps."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, padded

CHANNELS = 256


@triton.jit(do_not_specialize=["slots", "size"])
def _convolve(
    x, x_strides, weight, weight_strides, tail, tail_strides, slots, parent, out, size,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, NODES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(2).to(tl.int64)
    node = tl.program_id(1).to(tl.int64) * NODES + tl.arange(0, NODES)
    channel = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, channel = channel < WIDTH, channel.to(tl.int64)
    x += request * x_strides[0] + channel * x_strides[2]
    tail += tl.load(slots + request).to(tl.int64) * tail_strides[0] + channel * tail_strides[1]
    acc = tl.zeros((NODES, COLUMNS), tl.float32)
    at = tl.minimum(node, size - 1)  # a node, or below 0 a place in the tail, counted from its end
    for back in tl.static_range(TAPS):
        rows = tl.load(x + at[:, None] * x_strides[1], (at >= 0)[:, None] & inside, 0.0).to(tl.float32)
        if back > 0:
            old = tail + (at + (TAPS - 1))[:, None] * tail_strides[2]
            rows += tl.load(old, (at < 0)[:, None] & inside, 0.0).to(tl.float32)
        tap = weight + channel * weight_strides[0] + (TAPS - 1 - back) * weight_strides[1]
        acc += rows * tl.load(tap, inside, 0.0).to(tl.float32)
        at = tl.where(at >= 0, tl.load(parent + request * size + at, at >= 0, 0), at - 1)
    out += (request * size + node)[:, None] * WIDTH + channel
    tl.store(out, acc * tl.sigmoid(acc), (node < size)[:, None] & inside)


@triton.jit(do_not_specialize=["slots", "count", "longest"])
def _shift(
    x, x_strides, tail, tail_strides, slots, path, count, longest,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(1).to(tl.int64)
    channel = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, channel = channel < WIDTH, channel.to(tl.int64)
    place = tl.arange(0, PLACES).to(tl.int64)[:, None]
    taken = tl.load(count + request)
    changes = place < tl.where(taken > 0, KEPT, 0)
    step = place + taken - KEPT  # along the path; below 0, still in the tail
    node = tl.load(path + request * longest + step, changes & (step >= 0), 0).to(tl.int64)
    x += request * x_strides[0] + node * x_strides[1] + channel * x_strides[2]
    tail += tl.load(slots + request).to(tl.int64) * tail_strides[0] + channel * tail_strides[1]
    new = tl.load(x, changes & (step >= 0) & inside, 0.0)
    old = tl.load(tail + (place + taken) * tail_strides[2], changes & (step < 0) & inside, 0.0)
    tl.debug_barrier()  # one warp's destination may be another's source
    tl.store(tail + place * tail_strides[2], tl.where(step < 0, old, new.to(old.dtype)), changes & inside)


def tree_conv(x: Tensor, weight: Tensor, tail: Tensor, slots: Tensor, parent: Tensor) -> Tensor:
    """silu(sum over t of weight[W - 1 - t] x[t-th ancestor]), the tail standing in above the root.

    x and the result: [B, N, C]; weight: [C, W]; tail: [state slots, C, W - 1], oldest first;
    slots: [B]; parent: [B, N].
    """
    batch, size, width = x.shape
    together = 1 if size == 1 else 8
    out = x.new_empty(x.shape)
    launch(
        _convolve, (blocks(width, CHANNELS), blocks(size, together), batch),
        x, x.stride(), weight, weight.stride(), tail, tail.stride(), slots.contiguous(), parent.contiguous(),
        out, size, WIDTH=width, TAPS=weight.shape[1], NODES=together, COLUMNS=CHANNELS,
    )  # fmt: skip
    return out


def commit_conv(x: Tensor, tail: Tensor, slots: Tensor, path: Tensor, count: Tensor) -> None:
    """tail = the last W - 1 of (tail, x[path[b, :count[b]]]), in place. path: [B, P]."""
    _, width, kept = tail.shape
    launch(
        _shift, (blocks(width, CHANNELS), len(x)),
        x, x.stride(), tail, tail.stride(), slots.contiguous(), path.contiguous(), count.contiguous(),
        path.shape[1], WIDTH=width, KEPT=kept, PLACES=padded(kept, 1), COLUMNS=CHANNELS,
    )  # fmt: skip
