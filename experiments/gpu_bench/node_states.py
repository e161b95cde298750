# mypy: allow-untyped-defs
"""The rival of `tree_delta`: the recurrence with a float32 state per node, as chain speculation keeps it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ddtree.kernels.delta_ref import DeltaInputs
from ddtree.kernels.launch import launch


@triton.jit
def _each_node(
    q, k, v, a, b, a_log, dt_bias, start, parent, states, out, size,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    head, column = tl.program_id(1), tl.arange(0, K)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    tile = (head * K + column[:, None]) * V + value[None, :]
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    state = tl.load(start + tile)
    for node in range(size):
        above = tl.load(parent + node)
        if above != node - 1:  # along a chain the state stays in registers
            tl.debug_barrier()
            state = tl.load(states + above * (HEADS * K * V) + tile)
        row, shared = node * HEADS + head, (node * (HEADS // GROUP) + head // GROUP) * K + column
        key, query = tl.load(k + shared).to(tl.float32), tl.load(q + shared).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6) * K**-0.5
        state *= tl.exp(-rate * tl.log(1 + tl.exp(tl.load(a + row).to(tl.float32) + bias)))
        error = tl.load(v + row * V + value).to(tl.float32) - tl.sum(state * key[:, None], 0)
        state += key[:, None] * (tl.sigmoid(tl.load(b + row).to(tl.float32)) * error)[None, :]
        tl.store(out + row * V + value, tl.sum(state * query[:, None], 0))
        tl.store(states + node * (HEADS * K * V) + tile, state)


def with_node_states(x: DeltaInputs, start: Tensor, parent: Tensor) -> Tensor:
    """One request's outputs [1, N, Hv, V], from contiguous inputs, its state [Hv, K, V] and parents [N]."""
    _, size, heads, v_dim = x.v.shape
    states, out, values = start.new_empty(size, *start.shape), torch.empty_like(x.v), min(v_dim, 16)
    launch(
        _each_node, (v_dim // values, heads), *x, start, parent, states, out, size,
        HEADS=heads, GROUP=heads // x.k.shape[2], K=x.k.shape[3], V=v_dim, VALUES=values, num_warps=1,
    )  # fmt: skip
    return out
