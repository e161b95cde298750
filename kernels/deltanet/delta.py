# mypy: allow-untyped-defs
"""Gated DeltaNet over a tree in one launch, in Triton. `delta_ref` defines the terms.

A program takes one head of one request, and solves its nodes a tile at a time. It keeps no state per node,
and where one tile holds every tree, it needs no scratch memory either.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..addressing import at, bundle, pitched, row_arguments, rows_of, views
from ..launch import blocks, launch, padded, takes_wide_tiles
from ..nodes import Nodes
from .delta_chain import chain_delta as chain_delta  # beside `tree_delta`, as in the reference
from .delta_terms import (
    decay_between,
    inverse_norm,
    invert,
    load_keys,
    path_sums,
    read_state,
    recurrence_inputs,
    split_state,
    step_columns,
    step_state,
)
from .replay import Replay

TILE_NODES = 32
WIDE_TILE_NODES = 64  # fits the registers only on some GPUs, and only if it holds every tree


@triton.jit
def _add_ancestors(recall, result, x, scratch, row, earlier_row, coarse, fine, seen, form):
    """Add what an earlier tile's nodes wrote to what the state holds for each key, and for each query."""
    head = tl.program_id(1)
    key_overlap = tl.zeros(seen.shape, tl.float32)
    query_overlap = tl.zeros(seen.shape, tl.float32)
    for first in range(0, x.K, form.PART):
        column = first + tl.arange(0, form.PART)
        earlier = tl.trans(load_keys(x, x.k, earlier_row, head, column))
        keys = load_keys(x, x.k, row, head, column)
        queries = load_keys(x, x.q, row, head, column)
        key_overlap = tl.dot(keys, earlier, key_overlap, input_precision=x.PRECISION)
        query_overlap = tl.dot(queries, earlier, query_overlap, input_precision=x.PRECISION)
    scratch_ptr = at(scratch, (earlier_row, head, tl.program_id(0)))
    earlier_coarse = tl.load(scratch_ptr + form.VALUES)
    decay = decay_between(coarse, fine, earlier_coarse, tl.load(scratch_ptr + form.VALUES + 1), seen)
    written = tl.load(scratch_ptr[:, None] + tl.arange(0, form.VALUES)[None, :])
    recall = tl.dot(key_overlap * decay, written, recall, input_precision=x.PRECISION)
    return recall, tl.dot(query_overlap * decay, written, result, input_precision=x.PRECISION)


@triton.jit(do_not_specialize=["slots_ptr", "pitch", "starts_ptr", "size"])
def _solve_tree(x, state, out, scratch, slots_ptr, visible_ptr, pitch, starts_ptr, size, form):
    """Some value columns of one head. `scratch` has, for each row and program, u / |k| and G's two parts."""
    NODES: tl.constexpr = form.NODES
    head = tl.program_id(1)
    request = tl.program_id(2).to(tl.int64)
    first_row, size = rows_of(starts_ptr, size, request)
    if size == 0:
        return
    lane = tl.arange(0, NODES)
    value = (tl.program_id(0) * form.VALUES + tl.arange(0, form.VALUES))[None, :]
    slot = tl.load(slots_ptr + request)

    # What the compiler would hoist out of this loop spills.
    for tile in tl.range(1 if scratch is None else tl.cdiv(size, NODES), disable_licm=True):
        node = tile * NODES + lane
        real = (node < size)[:, None]
        row = first_row + tl.minimum(node, size - 1)  # Spare lanes repeat the last node, and see nothing.
        mask_rows_ptr = visible_ptr + request * pitch * pitch + node[:, None] * pitch

        # Everything that sums over the key dimension, in parts: all of it would not fit the registers.
        lower = tl.zeros((NODES, NODES), tl.float32)
        weight = tl.zeros((NODES, NODES), tl.float32)
        recall = tl.zeros((NODES, form.VALUES), tl.float32)
        result = tl.zeros((NODES, form.VALUES), tl.float32)
        k_squares = tl.zeros((NODES,), tl.float32)
        q_squares = tl.zeros((NODES,), tl.float32)
        for first in range(0, x.K, form.PART):
            column = first + tl.arange(0, form.PART)
            start_ptr = at(state, (slot, head, column[:, None], value))
            start = tl.load(start_ptr, (column < x.K)[:, None] & (value < x.V), 0.0).to(tl.float32)
            high, low = split_state(start, x.k.ptr.dtype.element_ty)
            keys = load_keys(x, x.k, row, head, column)
            queries = load_keys(x, x.q, row, head, column)
            k_squares += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
            q_squares += tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
            lower = tl.dot(keys, tl.trans(keys), lower, input_precision=x.PRECISION)
            weight = tl.dot(queries, tl.trans(keys), weight, input_precision=x.PRECISION)
            recall = read_state(keys, high, low, recall, x.PRECISION)
            result = read_state(queries, high, low, result, x.PRECISION)
        k_factors = tl.rsqrt(k_squares + 1e-6)
        k_factor = k_factors[:, None]
        q_factor = tl.rsqrt(q_squares + 1e-6)[:, None] * x.K**-0.5

        seen = tl.load(mask_rows_ptr + node[None, :], real & (lane[None, :] <= lane[:, None]), 0) != 0
        coarse, fine = path_sums(tl.load(at(x.log_decay, (row, head))), seen)
        if scratch is not None:
            for earlier in range(tile):
                other = earlier * NODES + lane
                is_ancestor = tl.load(mask_rows_ptr + other[None, :], real, 0) != 0
                sums = path_sums(tl.load(at(x.log_decay, (first_row + other, head))), is_ancestor)
                coarse += sums[0]
                fine += sums[1]
        recall *= tl.exp(coarse + fine)[:, None]
        result *= tl.exp(coarse + fine)[:, None]
        if scratch is not None:
            for earlier in range(tile):
                other = earlier * NODES + lane
                is_ancestor = tl.load(mask_rows_ptr + other[None, :], real, 0) != 0
                recall, result = _add_ancestors(
                    recall, result, x, scratch, row, first_row + other, coarse, fine, is_ancestor, form
                )

        beta = tl.load(at(x.beta, (row, head)))[:, None]
        decay = decay_between(coarse, fine, coarse, fine, seen)
        weight *= decay
        lower = tl.where(lane[None, :] < lane[:, None], lower * decay, 0.0)
        inverse = invert(lower * (beta * k_factor) * k_factors[None, :], form.LEVELS, x.PRECISION)
        values = tl.load(at(x.v, (row[:, None], head, value)), value < x.V, 0.0)
        write = tl.dot(inverse, beta * (values - recall * k_factor), input_precision=x.PRECISION) * k_factor
        result = tl.dot(weight, write, result, input_precision=x.PRECISION) * q_factor
        tl.store(at(out, (row[:, None], head, value)), result, real & (value < x.V))
        if scratch is not None:
            scratch_ptr = at(scratch, (row, head, tl.program_id(0)))
            tl.store(scratch_ptr[:, None] + tl.arange(0, form.VALUES)[None, :], write, real)
            tl.store(scratch_ptr + form.VALUES, coarse, node < size)
            tl.store(scratch_ptr + form.VALUES + 1, fine, node < size)
            tl.debug_barrier()  # Other warps read these for the next tile.


@triton.jit(do_not_specialize=["slots_ptr", "starts_ptr", "size"])
def _solve_root(x, state, out, slots_ptr, starts_ptr, size, VALUES: tl.constexpr):
    """A tree of one node is one step of the plain recurrence, in float32."""
    head = tl.program_id(1)
    request = tl.program_id(2).to(tl.int64)
    row, size = rows_of(starts_ptr, size, request)
    if size == 0:
        return
    column = tl.arange(0, x.KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    start_ptr = at(state, (tl.load(slots_ptr + request), head, column[:, None], value[None, :]))
    stepped = step_state(
        tl.load(start_ptr, (column < x.K)[:, None] & (value < x.V)[None, :], 0.0).to(tl.float32),
        tl.load(at(x.k, (row, head // x.GROUP, column)), column < x.K, 0.0),
        tl.load(at(x.v, (row, head, value)), value < x.V, 0.0),
        tl.load(at(x.log_decay, (row, head))),
        tl.load(at(x.beta, (row, head))),
    )
    query = tl.load(at(x.q, (row, head // x.GROUP, column)), column < x.K, 0.0).to(tl.float32)
    result = tl.sum(stepped * query[:, None], 0) * inverse_norm(query, 0) * x.K**-0.5
    tl.store(at(out, (row, head, value)), result, value < x.V)


def tree_delta(x: Replay, state: Tensor, slots: Tensor, nodes: Nodes, out: Tensor) -> None:
    """The reference's outputs. The tile suits an average request, and a larger one takes several."""
    rows, heads, value_dim = out.shape
    batch = len(nodes.parent)
    shared = dict(
        x=recurrence_inputs(x),
        **views(state=state, out=out),
        slots_ptr=slots.contiguous(),
        **row_arguments(nodes),
    )
    if nodes.size == 1:
        values = step_columns(x.key_dim, value_dim)
        launch(_solve_root, (blocks(value_dim, values), heads, batch), **shared, VALUES=values, num_warps=1)
        return
    columns = 128 // out.itemsize  # of the key dimension or the values, at once
    tile = padded(min(nodes.size, blocks(rows, batch)))
    is_whole = nodes.size <= min(tile, WIDE_TILE_NODES if takes_wide_tiles(out.device) else TILE_NODES)
    values = min(padded(value_dim), columns)
    if not is_whole:
        tile = min(tile, TILE_NODES)
    grid = (blocks(value_dim, values), heads, batch)
    # G takes 2 of the 16 further columns, which keep the rows aligned.
    scratch = None if is_whole else out.new_empty(rows, heads, grid[0], values + 16, dtype=torch.float32)
    visible, pitch = pitched(nodes.mask)
    launch(
        _solve_tree,
        grid,
        **shared,
        **views(scratch=scratch),
        visible_ptr=visible,
        pitch=pitch,
        form=bundle(
            VALUES=values,
            PART=min(padded(x.key_dim), columns),
            NODES=tile,
            LEVELS=tile.bit_length() - 1,
        ),
        num_warps=8 if tile >= (WIDE_TILE_NODES if is_whole else TILE_NODES) else 4,  # Four would spill.
        maxnreg=255,  # Left alone, the compiler spills to fit more programs on an SM.
        num_stages=1,  # No load of the scratch may be issued ahead of the barrier.
    )
