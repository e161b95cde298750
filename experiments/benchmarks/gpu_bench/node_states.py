# mypy: allow-untyped-defs
"""The rival of `tree_delta`: the recurrence with a float32 state per node, as chain speculation keeps it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ddtree.kernels.deltanet.delta_ref import DeltaInputs
from ddtree.kernels.launch import launch


@triton.jit
def _each_node(
    q_ptr,
    k_ptr,
    v_ptr,
    a_ptr,
    b_ptr,
    a_log_ptr,
    dt_bias_ptr,
    start_ptr,
    parent_ptr,
    states_ptr,
    out_ptr,
    size,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    VALUES: tl.constexpr,
):
    head = tl.program_id(1)
    column = tl.arange(0, K)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    tile = (head * K + column[:, None]) * V + value[None, :]
    rate = tl.exp(tl.load(a_log_ptr + head).to(tl.float32))
    bias = tl.load(dt_bias_ptr + head).to(tl.float32)
    state = tl.load(start_ptr + tile)
    for node in range(size):
        parent = tl.load(parent_ptr + node)
        if parent != node - 1:  # Along a chain the state stays in registers.
            tl.debug_barrier()
            state = tl.load(states_ptr + parent * (HEADS * K * V) + tile)
        row = node * HEADS + head
        key_elements = (node * (HEADS // GROUP) + head // GROUP) * K + column
        key = tl.load(k_ptr + key_elements).to(tl.float32)
        query = tl.load(q_ptr + key_elements).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6) * K**-0.5
        state *= tl.exp(-rate * tl.log(1 + tl.exp(tl.load(a_ptr + row).to(tl.float32) + bias)))
        error = tl.load(v_ptr + row * V + value).to(tl.float32) - tl.sum(state * key[:, None], 0)
        state += key[:, None] * (tl.sigmoid(tl.load(b_ptr + row).to(tl.float32)) * error)[None, :]
        tl.store(out_ptr + row * V + value, tl.sum(state * query[:, None], 0))
        tl.store(states_ptr + node * (HEADS * K * V) + tile, state)


def with_node_states(x: DeltaInputs, start: Tensor, parent: Tensor) -> Tensor:
    """One request's outputs [1, N, Hv, V], from contiguous inputs, its state [Hv, K, V] and parents [N]."""
    _, size, heads, value_dim = x.v.shape
    out = torch.empty_like(x.v)
    values = min(value_dim, 16)
    launch(
        _each_node,
        (value_dim // values, heads),
        **{f"{name}_ptr": tensor for name, tensor in x._asdict().items()},
        start_ptr=start,
        parent_ptr=parent,
        states_ptr=start.new_empty(size, *start.shape),
        out_ptr=out,
        size=size,
        HEADS=heads,
        GROUP=heads // x.k.shape[2],
        K=x.k.shape[3],
        V=value_dim,
        VALUES=values,
        num_warps=1,
    )
    return out
