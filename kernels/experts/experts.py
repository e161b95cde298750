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

from ..addressing import at, bundle, views
from ..launch import blocks, launch, padded
from .experts_ref import ExpertWeights

FEW_ROWS = 16  # a tile's rows, while an average expert has no more
MANY_ROWS = 64
SPAN = tl.constexpr(512)  # choices that are grouped at once, and columns that are combined


@triton.jit
def _route(scores, chosen_ptr, shares_ptr, form, COLUMNS: tl.constexpr, RANKS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, COLUMNS)
    rank = tl.arange(0, RANKS)
    free = expert < form.EXPERTS
    logits = tl.load(at(scores, (row, expert)), free, float("-inf")).to(tl.float32)
    # A row with NaN gets NaN shares, but still k different experts: the groups have no room for repeats.
    ranked = tl.where(logits == logits, logits, float("-inf"))
    mass = tl.exp(logits - tl.max(ranked, 0))
    probability = mass / tl.sum(mass, 0)

    chosen = tl.zeros((RANKS,), tl.int32)
    shares = tl.zeros((RANKS,), tl.float32)
    for turn in range(form.TOP_K):
        highest = tl.max(tl.where(free, ranked, float("-inf")), 0)
        best = tl.min(tl.where(free & (ranked == highest), expert, COLUMNS), 0)
        chosen = tl.where(rank == turn, best, chosen)
        shares = tl.where(rank == turn, tl.sum(tl.where(expert == best, probability, 0.0), 0), shares)
        free = free & (expert != best)
    if form.NORMALISE:
        shares /= tl.sum(shares, 0)
    tl.store(chosen_ptr + row * form.TOP_K + rank, chosen, rank < form.TOP_K)
    tl.store(shares_ptr + row * form.TOP_K + rank, shares, rank < form.TOP_K)


@triton.jit(do_not_specialize=["rows", "choices"])
def _group(chosen_ptr, groups_ptr, rows, choices, EXPERTS: tl.constexpr):
    """Fill one row of groups [G, 2 + R]: its expert, its number of choices, and those choices.

    Group g is expert g. With fewer choices than experts it is choice g's, or empty if that is a repeat.
    """
    group = tl.program_id(0)
    by_expert = choices >= EXPERTS
    expert = tl.where(by_expert, group, tl.load(chosen_ptr + group))
    groups_ptr += group.to(tl.int64) * (2 + rows)
    count = tl.full((), 0, tl.int32)
    earlier = tl.full((), 0, tl.int32)
    for first in range(0, choices, SPAN):
        choice = first + tl.arange(0, SPAN)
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
def _multiply_groups(inputs, weight, bias_ptr, groups_ptr, out_ptr, rows, slope, limit, form):
    """Some output columns of one group's choices. With an ACTIVATION, gate rows precede up rows."""
    GATED: tl.constexpr = form.ACTIVATION != "none"
    groups_ptr += tl.program_id(1).to(tl.int64) * (2 + rows)
    expert = tl.load(groups_ptr).to(tl.int64)
    count = tl.load(groups_ptr + 1)
    column = tl.program_id(0) * form.COLUMNS + tl.arange(0, form.COLUMNS)
    in_outputs = (column < form.OUTPUTS)[None, :]
    weight_ptr = at(weight, (expert, column[None, :]))

    for first in range(0, count, form.ROWS):
        member = first + tl.arange(0, form.ROWS)
        real = (member < count)[:, None]
        choice = tl.load(groups_ptr + 2 + member, member < count, 0).to(tl.int64)[:, None]
        rows_ptr = at(inputs, (choice // form.CHOICES_PER_ROW,))
        result = tl.zeros((form.ROWS, form.COLUMNS), tl.float32)
        up = tl.zeros((form.ROWS, form.COLUMNS), tl.float32)
        for start in range(0, form.INPUTS, form.STEP):
            inner = start + tl.arange(0, form.STEP)
            inside = inner < form.INPUTS
            x = tl.load(rows_ptr + inner[None, :] * inputs.strides[1], real & inside[None, :], 0.0)
            tile_ptr = weight_ptr + inner[:, None] * weight.strides[2]
            mask = inside[:, None] & in_outputs
            result = tl.dot(x, tl.load(tile_ptr, mask, 0.0), result, input_precision="ieee")
            if GATED:
                up_weights = tl.load(tile_ptr + form.OUTPUTS * weight.strides[1], mask, 0.0)
                up = tl.dot(x, up_weights, up, input_precision="ieee")
        if bias_ptr is not None:
            columns_ptr = bias_ptr + expert * (2 * form.OUTPUTS if GATED else form.OUTPUTS) + column[None, :]
            result += tl.load(columns_ptr, in_outputs, 0.0).to(tl.float32)
            if GATED:
                up += tl.load(columns_ptr + form.OUTPUTS, in_outputs, 0.0).to(tl.float32)
        if GATED:
            result = _activate(result, up, slope, limit, form.ACTIVATION)
        tl.store(out_ptr + choice * form.OUTPUTS + column[None, :], result, real & in_outputs)


@triton.jit
def _combine(outputs_ptr, shares_ptr, shared, shared_gate, out_ptr, WIDTH: tl.constexpr, TOP_K: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = column < WIDTH
    total = tl.zeros((SPAN,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = row * TOP_K + rank
        total += tl.load(shares_ptr + choice) * tl.load(outputs_ptr + choice * WIDTH + column, inside, 0.0)
    if shared is not None and shared_gate is not None:
        gate = tl.sigmoid(tl.load(at(shared_gate, (row,))).to(tl.float32))
        total += gate * tl.load(at(shared, (row, column)), inside, 0.0)
    tl.store(out_ptr + row * WIDTH + column, total, inside)


def route(logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """The best experts [B, N, k] int32 of logits [B, N, E], and their shares in float32."""
    batch, size, experts = logits.shape
    chosen = logits.new_empty(batch, size, top_k, dtype=torch.int32)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    launch(
        _route,
        (batch * size,),
        **views(scores=logits.flatten(0, 1)),
        chosen_ptr=chosen,
        shares_ptr=shares,
        form=bundle(EXPERTS=experts, TOP_K=top_k, NORMALISE=normalise),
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
    )

    few = choices <= FEW_ROWS * experts

    def multiply(
        inputs: Tensor, weight: Tensor, bias: Tensor | None, outputs: int, activation: str
    ) -> Tensor:
        """[choices, outputs], from a row of `inputs` for each row or for each choice."""
        # Few rows are bound by reading the weights, which narrow tiles spread over more SMs.
        columns = (32 if few else 64) * (2 if activation == "none" else 1)
        products = x.new_empty(choices, outputs)
        launch(
            _multiply_groups,
            (blocks(outputs, columns), len(groups)),
            **views(inputs=inputs, weight=weight),
            bias_ptr=None if bias is None else bias.contiguous(),
            groups_ptr=groups,
            out_ptr=products,
            rows=len(rows),
            slope=weights.activation.slope,
            limit=weights.activation.limit,
            form=bundle(
                INPUTS=inputs.shape[1],
                OUTPUTS=outputs,
                CHOICES_PER_ROW=choices // len(inputs),
                ACTIVATION=activation,
                ROWS=FEW_ROWS if few else MANY_ROWS,
                COLUMNS=columns,
                STEP=(256 if few else 128) // x.itemsize,
            ),
            num_stages=3,
        )
        return products

    activated = multiply(rows, weights.gate_up, weights.gate_up_bias, width, weights.activation.name)
    shared, shared_gate = (None if part is None else part.flatten(0, 1) for part in (shared, shared_gate))
    out = x.new_empty(x.shape)
    launch(
        _combine,
        (len(rows), blocks(hidden, SPAN.value)),
        outputs_ptr=multiply(activated, weights.down, weights.down_bias, hidden, "none"),
        shares_ptr=shares.contiguous(),
        **views(shared=shared, shared_gate=shared_gate),
        out_ptr=out,
        WIDTH=hidden,
        TOP_K=top_k,
    )
    return out
