# mypy: allow-untyped-defs
"""The DeltaNet half of a commit in Triton: one launch for all layers' tails, and one for their states."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..attention.move import layer_arguments, layer_start
from ..launch import blocks, launch, padded, strided
from ..layered import Layered, addresses
from .delta_terms import load_scalars, load_vectors, state_tile, step_columns, step_state
from .replay import Replay

CHANNELS = 256  # a program


@triton.jit(do_not_specialize=["slots_ptr", "slots_unit", "count_ptr", "longest"])
def _shift_tails(
    raw_ptr,
    raw_strides,
    tail_ptr,
    tail_strides,
    tail_table_ptr,
    tail_unit,
    slots_ptr,
    slots_strides,
    slots_table_ptr,
    slots_unit,
    path_ptr,
    count_ptr,
    longest,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    layer = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    channel = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = channel < WIDTH
    channel = channel.to(tl.int64)
    tap = tl.arange(0, TAPS).to(tl.int64)[:, None]
    taken = tl.load(count_ptr + request)
    changes = tap < tl.where(taken > 0, KEPT, 0)
    step = tap + taken - KEPT  # along the path; below 0, still in the tail

    node = tl.load(path_ptr + request * longest + step, changes & (step >= 0), 0).to(tl.int64)
    raw_ptr += (
        layer * raw_strides[0] + request * raw_strides[1] + node * raw_strides[2] + channel * raw_strides[3]
    )
    slot = tl.load(layer_start(slots_ptr, slots_table_ptr, slots_unit, layer) + request * slots_strides[0])
    tail_ptr = layer_start(tail_ptr, tail_table_ptr, tail_unit, layer)
    tail_ptr += slot.to(tl.int64) * tail_strides[0] + channel * tail_strides[1]
    new = tl.load(raw_ptr, changes & (step >= 0) & inside, 0.0)
    old = tl.load(tail_ptr + (tap + taken) * tail_strides[2], changes & (step < 0) & inside, 0.0)
    tl.debug_barrier()  # one warp's destination may be another's source
    tl.store(tail_ptr + tap * tail_strides[2], tl.where(step < 0, old, new.to(old.dtype)), changes & inside)


@triton.jit(do_not_specialize=["slots_ptr", "slots_unit", "count_ptr", "longest"])
def _advance_states(
    k_ptr,
    k_strides,
    v_ptr,
    v_strides,
    log_decay_ptr,
    log_decay_strides,
    beta_ptr,
    beta_strides,
    state_ptr,
    state_strides,
    state_table_ptr,
    state_unit,
    slots_ptr,
    slots_strides,
    slots_table_ptr,
    slots_unit,
    path_ptr,
    count_ptr,
    longest,
    mixed_unit,
    log_decay_unit,
    beta_unit,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """The plain recurrence in float32, for some value columns of one head. A unit is a layer's stride."""
    TILES: tl.constexpr = (V + VALUES - 1) // VALUES
    head = (tl.program_id(0) // TILES).to(tl.int64)
    layer = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2).to(tl.int64)
    column = tl.arange(0, KEYS)
    value = tl.program_id(0) % TILES * VALUES + tl.arange(0, VALUES)
    k_ptr += layer * mixed_unit
    v_ptr += layer * mixed_unit
    log_decay_ptr += layer * log_decay_unit
    beta_ptr += layer * beta_unit

    steps = tl.load(count_ptr + request).to(tl.int32)
    slot = tl.load(layer_start(slots_ptr, slots_table_ptr, slots_unit, layer) + request * slots_strides[0])
    state_ptr = layer_start(state_ptr, state_table_ptr, state_unit, layer)
    tile_ptr = state_tile(state_ptr, state_strides, slot, head, column, value)
    # Requests with no step may share a slot with another, so they must not write.
    mask = (column < tl.where(steps > 0, K, 0))[:, None] & (value < V)[None, :]
    state = tl.load(tile_ptr, mask, 0.0).to(tl.float32)
    for step in range(steps):
        node = tl.load(path_ptr + request * longest + step)
        state = step_state(
            state,
            load_vectors(k_ptr, k_strides, request, node, head // GROUP, column, column < K),
            load_vectors(v_ptr, v_strides, request, node, head, value, value < V),
            load_scalars(log_decay_ptr, log_decay_strides, request, node, head),
            load_scalars(beta_ptr, beta_strides, request, node, head),
        )
    tl.store(tile_ptr, state, mask)


def commit_tails(raw: Tensor, tails: Layered, slots: Layered, path: Tensor, count: Tensor) -> None:
    """tail = the last W - 1 of (tail, raw[path[b, :count[b]]]), in place, in every layer."""
    _, width, kept = addresses(tails).first.shape
    launch(
        _shift_tails,
        (blocks(width, CHANNELS), len(tails), len(path)),
        **strided(raw=raw),
        **layer_arguments(tail=tails, slots=slots),
        **_path_arguments(path, count),
        WIDTH=width,
        KEPT=kept,
        TAPS=padded(kept, 1),
        COLUMNS=CHANNELS,
    )


def commit_states(replay: Replay, states: Layered, slots: Layered, path: Tensor, count: Tensor) -> None:
    """S = alpha S, then S += beta k (v - Sᵀk)ᵀ, along the first count[b] nodes of each path."""
    first = replay.select(0)
    _, k, v = first.heads()
    heads, value_dim = v.shape[2:]
    values = step_columns(replay.key_dim, value_dim)
    launch(
        _advance_states,
        (heads * blocks(value_dim, values), len(states), len(path)),
        **strided(k=k, v=v, log_decay=first.log_decay, beta=first.beta),
        **layer_arguments(state=states, slots=slots),
        **_path_arguments(path, count),
        mixed_unit=replay.mixed.stride(0),
        log_decay_unit=replay.log_decay.stride(0),
        beta_unit=replay.beta.stride(0),
        GROUP=heads // replay.key_heads,
        K=replay.key_dim,
        V=value_dim,
        KEYS=padded(replay.key_dim),
        VALUES=values,
        num_warps=1,
    )


def commit_each_tail(raw: Tensor, tails: Layered, slots: Layered, path: Tensor, count: Tensor) -> None:
    """`commit_tails` in a launch a layer, which needs no table of addresses."""
    for rows, tail, layer_slots in zip(raw, tails, slots, strict=True):
        commit_tails(rows[None], tail[None], layer_slots[None], path, count)


def commit_each_state(replay: Replay, states: Layered, slots: Layered, path: Tensor, count: Tensor) -> None:
    """`commit_states` in a launch a layer, which needs no table of addresses."""
    for layer, (state, layer_slots) in enumerate(zip(states, slots, strict=True)):
        commit_states(replay.select(slice(layer, layer + 1)), state[None], layer_slots[None], path, count)


def _path_arguments(path: Tensor, count: Tensor) -> dict[str, Any]:
    return dict(path_ptr=path.contiguous(), count_ptr=count.contiguous(), longest=path.shape[1])
