# mypy: allow-untyped-defs
"""The DeltaNet half of a commit in Triton: one launch for all layers' tails, and one for their states."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at_layer, bundle, layer_views, row_arguments, rows_of
from ..launch import blocks, launch, padded
from ..layered import Layered, addresses
from ..nodes import Nodes
from .conv import CHANNELS
from .delta_terms import step_columns, step_state
from .replay import Replay


@triton.jit(do_not_specialize=["count_ptr", "longest", "starts_ptr", "size"])
def _shift_tails(raw, tails, slots, path_ptr, count_ptr, longest, starts_ptr, size, form):
    layer = tl.program_id(1)
    request = tl.program_id(2).to(tl.int64)
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    tap = tl.arange(0, form.TAPS)[:, None]
    taken = tl.load(count_ptr + request)
    changes = tap < tl.where(taken > 0, form.KEPT, 0)
    mask = changes & (channel < form.WIDTH)
    step = tap + taken - form.KEPT  # along the path; below 0, still in the tail

    first_row, _ = rows_of(starts_ptr, size, request)
    row = first_row + tl.load(path_ptr + request * longest + step, changes & (step >= 0), 0)
    slot = tl.load(at_layer(slots, layer, (request,)))
    new = tl.load(at_layer(raw, layer, (row, channel)), mask & (step >= 0), 0.0)
    old = tl.load(at_layer(tails, layer, (slot, channel, tap + taken)), mask & (step < 0), 0.0)
    tl.debug_barrier()  # one warp's destination may be another's source
    tl.store(at_layer(tails, layer, (slot, channel, tap)), tl.where(step < 0, old, new.to(old.dtype)), mask)


@triton.jit(do_not_specialize=["count_ptr", "longest", "starts_ptr", "size"])
def _advance_states(x, states, slots, path_ptr, count_ptr, longest, starts_ptr, size, form):
    """The plain recurrence in float32, for some value columns of one head."""
    TILES: tl.constexpr = (form.V + form.VALUES - 1) // form.VALUES
    head = tl.program_id(0) // TILES
    layer = tl.program_id(1)
    request = tl.program_id(2).to(tl.int64)
    column = tl.arange(0, form.KEYS)
    value = tl.program_id(0) % TILES * form.VALUES + tl.arange(0, form.VALUES)

    steps = tl.load(count_ptr + request).to(tl.int32)
    slot = tl.load(at_layer(slots, layer, (request,)))
    tile_ptr = at_layer(states, layer, (slot, head, column[:, None], value[None, :]))
    # Requests with no step may share a slot with another, so they must not write.
    mask = (column < tl.where(steps > 0, form.K, 0))[:, None] & (value < form.V)[None, :]
    state = tl.load(tile_ptr, mask, 0.0).to(tl.float32)
    first_row, _ = rows_of(starts_ptr, size, request)
    for step in range(steps):
        row = first_row + tl.load(path_ptr + request * longest + step)
        state = step_state(
            state,
            tl.load(at_layer(x.k, layer, (row, head // form.GROUP, column)), column < form.K, 0.0),
            tl.load(at_layer(x.v, layer, (row, head, value)), value < form.V, 0.0),
            tl.load(at_layer(x.log_decay, layer, (row, head))),
            tl.load(at_layer(x.beta, layer, (row, head))),
        )
    tl.store(tile_ptr, state, mask)


def commit_tails(
    raw: Tensor, tails: Layered, slots: Layered, nodes: Nodes, path: Tensor, count: Tensor
) -> None:
    """tail = the last W - 1 of (tail, the path's rows of raw), in place, in every layer."""
    _, width, kept = addresses(tails).first.ptr.shape
    launch(
        _shift_tails,
        (blocks(width, CHANNELS.value), len(tails), len(path)),
        **layer_views(raw=raw, tails=tails, slots=slots),
        **_path_arguments(nodes, path, count),
        form=bundle(WIDTH=width, KEPT=kept, TAPS=padded(kept, 1)),
    )


def commit_states(
    replay: Replay, states: Layered, slots: Layered, nodes: Nodes, path: Tensor, count: Tensor
) -> None:
    """S = alpha S, then S += beta k (v - Sᵀk)ᵀ, along the first count[b] nodes of each path."""
    _, k, v = replay.heads()
    _, heads, key_dim, value_dim = addresses(states).first.ptr.shape
    values = step_columns(key_dim, value_dim)
    launch(
        _advance_states,
        (heads * blocks(value_dim, values), len(states), len(path)),
        x=bundle(**layer_views(k=k, v=v, log_decay=replay.log_decay, beta=replay.beta)),
        **layer_views(states=states, slots=slots),
        **_path_arguments(nodes, path, count),
        form=bundle(
            GROUP=heads // replay.key_heads, K=key_dim, V=value_dim, KEYS=padded(key_dim), VALUES=values
        ),
        num_warps=1,
        maxnreg=144,  # Left alone, the compiler spills to get down to 128.
    )


def _path_arguments(nodes: Nodes, path: Tensor, count: Tensor) -> dict[str, Any]:
    paths = dict(path_ptr=path.contiguous(), count_ptr=count.contiguous(), longest=path.shape[1])
    return paths | row_arguments(nodes)
