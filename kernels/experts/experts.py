# mypy: allow-untyped-defs
"""A mixture of experts in Triton, with no wait for the host. `experts_ref` defines the results.

Each of R rows makes k choices, and choice c belongs to row c // k. The choices of one expert are a group, so
its weights are read once for a tile of its rows, and never if nobody chose it. There are no atomics, so
results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, padded, strided
from .experts_ref import ExpertWeights

FEW_ROWS = 16  # a tile's rows, while an average expert has no more
MANY_ROWS = 64


@triton.jit
def _route(
    logits_ptr,
    logits_strides,
    chosen_ptr,
    shares_ptr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, COLUMNS)
    rank = tl.arange(0, RANKS)
    free = expert < EXPERTS
    logits = tl.load(logits_ptr + row * logits_strides[0] + expert * logits_strides[1], free, float("-inf"))
    logits = logits.to(tl.float32)
    # A row with NaN gets NaN shares, but still k different experts: the groups have no room for repeats.
    ranked = tl.where(logits == logits, logits, float("-inf"))
    mass = tl.exp(logits - tl.max(ranked, 0))
    probability = mass / tl.sum(mass, 0)

    chosen = tl.zeros((RANKS,), tl.int32)
    shares = tl.zeros((RANKS,), tl.float32)
    for turn in range(TOP_K):
        highest = tl.max(tl.where(free, ranked, float("-inf")), 0)
        best = tl.min(tl.where(free & (ranked == highest), expert, COLUMNS), 0)
        chosen = tl.where(rank == turn, best, chosen)
        shares = tl.where(rank == turn, tl.sum(tl.where(expert == best, probability, 0.0), 0), shares)
        free = free & (expert != best)
    if NORMALISE:
        shares /= tl.sum(shares, 0)
    tl.store(chosen_ptr + row * TOP_K + rank, chosen, rank < TOP_K)
    tl.store(shares_ptr + row * TOP_K + rank, shares, rank < TOP_K)


@triton.jit(do_not_specialize=["rows", "choices"])
def _group(chosen_ptr, groups_ptr, rows, choices, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """Fill one row of groups [G, 2 + R]: its expert, its number of choices, and those choices.

    Group g is expert g. With fewer choices than experts it is choice g's, or empty if that is a repeat.
    """
    group = tl.program_id(0)
    by_expert = choices >= EXPERTS
    expert = tl.where(by_expert, group, tl.load(chosen_ptr + group))
    groups_ptr += group.to(tl.int64) * (2 + rows)
    count = tl.full((), 0, tl.int32)
    earlier = tl.full((), 0, tl.int32)
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        hits = (tl.load(chosen_ptr + choice, choice < choices, -1) == expert).to(tl.int32)
        tl.store(groups_ptr + 1 + count + tl.cumsum(hits, 0), choice, hits != 0)
        count += tl.sum(hits, 0)
        earlier += tl.sum(tl.where(choice < group, hits, 0), 0)
    tl.store(groups_ptr, expert)
    tl.store(groups_ptr + 1, tl.where(by_expert | (earlier == 0), count, 0))


@triton.jit
def _activate(gate, up, slope, limit, ACTIVATION: tl.constexpr):
    if ACTIVATION == "clamped":
        # Comparisons keep a NaN, which tl.minimum would drop.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        argument = slope * gate
    elif ACTIVATION == "gelu":
        argument = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)  # (1 + tanh(z)) / 2 is sigmoid(2 z)
    else:
        argument = gate
    return gate * tl.sigmoid(argument) * up


@triton.jit(do_not_specialize=["rows"])
def _multiply_groups(
    x_ptr,
    x_strides,
    weight_ptr,
    weight_strides,
    bias_ptr,
    groups_ptr,
    out_ptr,
    rows,
    slope,
    limit,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Some output columns of one group's choices. With an ACTIVATION, gate rows precede up rows."""
    GATED: tl.constexpr = ACTIVATION != "none"
    groups_ptr += tl.program_id(1).to(tl.int64) * (2 + rows)
    expert = tl.load(groups_ptr).to(tl.int64)
    count = tl.load(groups_ptr + 1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_outputs = (column < OUTPUTS)[None, :]
    weight_ptr += expert * weight_strides[0] + column.to(tl.int64)[None, :] * weight_strides[1]

    for first in range(0, count, ROWS):
        member = first + tl.arange(0, ROWS)
        real = (member < count)[:, None]
        choice = tl.load(groups_ptr + 2 + member, member < count, 0).to(tl.int64)[:, None]
        rows_ptr = x_ptr + choice // CHOICES_PER_ROW * x_strides[0]
        result = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, STEP):
            inner = start + tl.arange(0, STEP)
            x = tl.load(rows_ptr + inner[None, :] * x_strides[1], real & (inner < INPUTS)[None, :], 0.0)
            tile_ptr = weight_ptr + inner[:, None] * weight_strides[2]
            mask = (inner < INPUTS)[:, None] & in_outputs
            result = tl.dot(x, tl.load(tile_ptr, mask, 0.0), result, input_precision="ieee")
            if GATED:
                up = tl.dot(
                    x, tl.load(tile_ptr + OUTPUTS * weight_strides[1], mask, 0.0), up, input_precision="ieee"
                )
        if bias_ptr is not None:
            columns_ptr = bias_ptr + expert * (2 * OUTPUTS if GATED else OUTPUTS) + column[None, :]
            result += tl.load(columns_ptr, in_outputs, 0.0).to(tl.float32)
            if GATED:
                up += tl.load(columns_ptr + OUTPUTS, in_outputs, 0.0).to(tl.float32)
        if GATED:
            result = _activate(result, up, slope, limit, ACTIVATION)
        tl.store(out_ptr + choice * OUTPUTS + column[None, :], result, real & in_outputs)


@triton.jit
def _combine(
    outputs_ptr,
    shares_ptr,
    out_ptr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    shared_ptr=None,
    shared_strides=None,
    shared_gate_ptr=None,
    shared_gate_strides=None,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = row * TOP_K + rank
        total += tl.load(shares_ptr + choice) * tl.load(outputs_ptr + choice * WIDTH + column, inside, 0.0)
    if shared_ptr is not None:
        gate = tl.sigmoid(tl.load(shared_gate_ptr + row * shared_gate_strides[0]).to(tl.float32))
        total += gate * tl.load(
            shared_ptr + row * shared_strides[0] + column * shared_strides[1], inside, 0.0
        )
    tl.store(out_ptr + row * WIDTH + column, total, inside)


def route(logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """The best experts [B, N, k] int32 of logits [B, N, E], and their shares in float32."""
    batch, size, experts = logits.shape
    chosen = logits.new_empty(batch, size, top_k, dtype=torch.int32)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    launch(
        _route,
        (batch * size,),
        **strided(logits=logits.flatten(0, 1)),
        chosen_ptr=chosen,
        shares_ptr=shares,
        EXPERTS=experts,
        TOP_K=top_k,
        NORMALISE=normalise,
        COLUMNS=padded(experts),
        RANKS=padded(top_k),
        num_warps=1,
    )
    return chosen, shares


def mix_experts(
    x: Tensor,
    weights: ExpertWeights,
    chosen: Tensor,
    shares: Tensor,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """The sum of share * expert(x) over each row's chosen experts, plus shared * sigmoid(shared_gate)."""
    rows = x.flatten(0, 1)
    experts, hidden, width = weights.down.shape
    top_k = chosen.shape[2]
    choices = chosen.numel()
    groups = chosen.new_empty(min(experts, choices), 2 + len(rows))
    launch(
        _group,
        (len(groups),),
        chosen_ptr=chosen.contiguous(),
        groups_ptr=groups,
        rows=len(rows),
        choices=choices,
        EXPERTS=experts,
        BLOCK=512,
    )

    few = choices <= FEW_ROWS * experts
    tile = dict(
        groups_ptr=groups,
        rows=len(rows),
        slope=weights.activation.slope,
        limit=weights.activation.limit,
        ROWS=FEW_ROWS if few else MANY_ROWS,
        STEP=(256 if few else 128) // x.itemsize,
        num_stages=3,
    )
    # Few rows are bound by reading the weights, which narrow tiles spread over more SMs.
    columns = 32 if few else 64
    activated = x.new_empty(choices, width)
    launch(
        _multiply_groups,
        (blocks(width, columns), len(groups)),
        **tile,
        **strided(x=rows, weight=weights.gate_up),
        bias_ptr=None if weights.gate_up_bias is None else weights.gate_up_bias.contiguous(),
        out_ptr=activated,
        INPUTS=hidden,
        OUTPUTS=width,
        CHOICES_PER_ROW=top_k,
        ACTIVATION=weights.activation.name,
        COLUMNS=columns,
    )
    outputs = x.new_empty(choices, hidden)
    launch(
        _multiply_groups,
        (blocks(hidden, 2 * columns), len(groups)),
        **tile,
        **strided(x=activated, weight=weights.down),
        bias_ptr=None if weights.down_bias is None else weights.down_bias.contiguous(),
        out_ptr=outputs,
        INPUTS=width,
        OUTPUTS=hidden,
        CHOICES_PER_ROW=1,
        ACTIVATION="none",
        COLUMNS=2 * columns,
    )

    out = x.new_empty(x.shape)
    shared_expert = {}
    if shared is not None and shared_gate is not None:
        shared_expert = strided(shared=shared.flatten(0, 1), shared_gate=shared_gate.flatten(0, 1))
    launch(
        _combine,
        (len(rows), blocks(hidden, 512)),
        outputs_ptr=outputs,
        shares_ptr=shares.contiguous(),
        out_ptr=out,
        WIDTH=hidden,
        TOP_K=top_k,
        COLUMNS=512,
        **shared_expert,
    )
    return out
