# mypy: allow-untyped-defs
"""Gated DeltaNet's short convolution over a tree, and its gates, in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, bundle, pitched, row_arguments, rows_of, views
from ..launch import blocks, launch, padded
from ..nodes import Nodes
from .replay import DeltaWeights, Projected, Replay

CHANNELS = tl.constexpr(256)  # a program


@triton.jit
def _softplus(x):
    y = tl.exp(-tl.abs(x))
    # Rounding 1 + y would lose the slow decays, which are the ones that last.
    return tl.maximum(x, 0.0) + tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))


@triton.jit(do_not_specialize=["slots_ptr", "pitch", "starts_ptr", "size"])
def _convolve(x, out, slots_ptr, parent_ptr, pitch, starts_ptr, size, form):
    """Some channels of some nodes of one request. The programs of the first channels add the gates."""
    request = tl.program_id(2).to(tl.int64)
    first_row, size = rows_of(starts_ptr, size, request)
    if tl.program_id(1) * form.NODES >= size:
        return
    node = (tl.program_id(1) * form.NODES + tl.arange(0, form.NODES))[:, None]
    row = first_row + node
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    inside = channel < form.WIDTH
    slot = tl.load(slots_ptr + request)

    total = tl.zeros((form.NODES, CHANNELS), tl.float32)
    source = tl.minimum(node, size - 1)  # a node, or below 0 an entry of the tail, counted from its end
    for back in tl.static_range(form.TAPS):
        inputs = tl.load(at(x.raw, (first_row + source, channel)), (source >= 0) & inside, 0.0)
        if back == 0 and out.raw is not None:
            tl.store(at(out.raw, (row, channel)), inputs, (node < size) & inside)
        inputs = inputs.to(tl.float32)
        if back > 0:
            older_ptr = at(x.tail, (slot, channel, source + (form.TAPS - 1)))
            inputs += tl.load(older_ptr, (source < 0) & inside, 0.0).to(tl.float32)
        tap_ptr = at(x.conv, (channel,)) + (form.TAPS - 1 - back) * x.conv.strides[1]
        total += inputs * tl.load(tap_ptr, inside, 0.0).to(tl.float32)
        parent = tl.load(parent_ptr + request * pitch + source, source >= 0, 0).to(tl.int32)
        source = tl.where(source >= 0, parent, source - 1)
    tl.store(at(out.mixed, (row, channel)), total * tl.sigmoid(total), (node < size) & inside)

    if tl.program_id(0) == 0:
        head = tl.arange(0, form.HEAD_COLUMNS)[None, :]
        mask = (node < size) & (head < form.HEADS)
        a = tl.load(at(x.a, (row, head)), mask, 0.0).to(tl.float32)
        b = tl.load(at(x.b, (row, head)), mask, 0.0).to(tl.float32)
        a_log = tl.load(at(x.a_log, (head,)), head < form.HEADS, 0.0).to(tl.float32)
        dt_bias = tl.load(at(x.dt_bias, (head,)), head < form.HEADS, 0.0).to(tl.float32)
        tl.store(at(out.log_decay, (row, head)), -tl.exp(a_log) * _softplus(a + dt_bias), mask)
        tl.store(at(out.beta, (row, head)), tl.sigmoid(b), mask)


def tree_conv(
    projected: Projected, weights: DeltaWeights, tail: Tensor, slots: Tensor, nodes: Nodes, out: Replay
) -> None:
    """silu(sum over t of conv[W - 1 - t] raw[t-th ancestor]), the tail standing in above the root."""
    raw, a, b = projected
    width, taps = weights.conv.shape
    heads = a.shape[1]
    together = 1 if nodes.size == 1 else 8
    parent, pitch = pitched(nodes.parent)
    inputs = views(
        raw=raw, a=a, b=b, tail=tail, conv=weights.conv, a_log=weights.a_log, dt_bias=weights.dt_bias
    )
    copy = None if out.raw is raw else out.raw
    launch(
        _convolve,
        (blocks(width, CHANNELS.value), blocks(nodes.size, together), len(parent)),
        x=bundle(**inputs),
        out=bundle(**views(raw=copy, mixed=out.mixed, log_decay=out.log_decay, beta=out.beta)),
        slots_ptr=slots.contiguous(),
        parent_ptr=parent,
        pitch=pitch,
        **row_arguments(nodes),
        form=bundle(WIDTH=width, TAPS=taps, NODES=together, HEADS=heads, HEAD_COLUMNS=padded(heads)),
    )
