"""A mixture of experts in plain torch. E experts of width I, of which each row chooses k."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """How an expert joins its gate g and its input u.

    "silu" is silu(g) u, and "gelu" the same with tanh's approximation of GELU.
    "clamped" is gpt-oss's g sigmoid(slope g) (u + 1), with g and |u| cut at `limit`.
    """

    name: Literal["silu", "gelu", "clamped"] = "silu"
    slope: float = 1.0
    limit: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.name == "clamped":
            gate = gate.clamp(max=self.limit)
            return gate * torch.sigmoid(self.slope * gate) * (up.clamp(-self.limit, self.limit) + 1)
        return up * (F.silu(gate) if self.name == "silu" else F.gelu(gate, approximate="tanh"))


class ExpertWeights(NamedTuple):
    gate_up: Tensor  # [E, 2 I, hidden], the gate's rows first
    down: Tensor  # [E, hidden, I]
    activation: Activation = Activation()
    gate_up_bias: Tensor | None = None  # [E, 2 I]
    down_bias: Tensor | None = None  # [E, hidden]


def route(logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """The best experts [B, N, k] int32 of logits [B, N, E], the lower first in a tie, and their shares.

    A share is the expert's softmax probability in float32. With `normalise`, a row's shares sum to 1.
    """
    chosen = logits.sort(descending=True, stable=True).indices[..., :top_k]
    shares = logits.float().softmax(-1).gather(-1, chosen)
    return chosen.int(), shares / shares.sum(-1, keepdim=True) if normalise else shares


def mix_experts(
    x: Tensor,
    weights: ExpertWeights,
    chosen: Tensor,
    shares: Tensor,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """The sum of share * expert(x) over each row's chosen experts, plus shared * sigmoid(shared_gate).

    x, shared and the result: [B, N, hidden]; chosen, shares: [B, N, k]; shared_gate: [B, N, 1].
    """
    apply = chosen_experts if x.is_cpu else every_expert
    outputs = apply(x.flatten(0, 1), weights, chosen.flatten(0, 1).long())
    total = (outputs * shares.flatten(0, 1)[..., None]).sum(1).view(x.shape)
    if shared is not None and shared_gate is not None:
        total += shared * shared_gate.float().sigmoid()
    return total.to(x.dtype)


def chosen_experts(rows: Tensor, weights: ExpertWeights, chosen: Tensor) -> Tensor:
    """The outputs [R, k, hidden] for rows [R, hidden], with no wasted work. The host reads the choices."""
    outputs = rows.new_empty(*chosen.shape, rows.shape[1])
    for expert in chosen.unique().tolist():
        row, rank = torch.where(chosen == expert)
        outputs[row, rank] = _experts(rows[row], weights, slice(expert, expert + 1))[0]
    return outputs


def every_expert(rows: Tensor, weights: ExpertWeights, chosen: Tensor) -> Tensor:
    """The same from running all experts on all rows, which a CUDA graph can hold."""
    return _experts(rows, weights, slice(None)).transpose(0, 1).take_along_dim(chosen[..., None], 1)


def _experts(rows: Tensor, weights: ExpertWeights, experts: slice) -> Tensor:
    """[experts, R, hidden]"""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = x @ weight[experts].mT
        return product if bias is None else product + bias[experts, None]

    inputs = rows.expand(len(weights.down[experts]), -1, -1)
    gate, up = linear(inputs, weights.gate_up, weights.gate_up_bias).float().chunk(2, -1)
    return linear(weights.activation(gate, up).to(rows.dtype), weights.down, weights.down_bias)
