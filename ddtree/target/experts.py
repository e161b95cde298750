"""A mixture of experts, with an optional shared expert as Qwen's hybrids have."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.experts.experts_ref import ExpertWeights
from .layers import MLP, FeedForward
from .projection import Projection
from .step import Pass


@dataclass(frozen=True)
class Experts:
    router: Projection
    weights: ExpertWeights
    top_k: int
    normalise: bool = True  # the chosen experts' shares sum to 1
    shared: MLP | None = None  # with one, the router has a second output that gates it

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        routed = self.router.split(x)
        chosen, shares = step.kernels.route(routed[0], self.top_k, self.normalise)
        shared = (self.shared(x, step), routed[1][..., :1]) if self.shared else ()
        return step.kernels.mix_experts(x, self.weights, chosen, shares, *shared)


def feed_forward(module: Any, config: Any, kernels: Kernels) -> FeedForward:
    """A gated MLP, or Qwen's mixture of experts, from transformers' module."""
    if not hasattr(module, "experts"):
        return MLP(module, kernels)
    weights = ExpertWeights(module.experts.gate_up_proj, module.experts.down_proj)
    if weights.down.itemsize == 1:  # FP8 weights need transformers' own kernel
        return lambda x, step: module(x)
    normalise = getattr(config, "norm_topk_prob", True)
    if not hasattr(module, "shared_expert"):
        return Experts(
            Projection.of(module.gate.weight, kernels), weights, config.num_experts_per_tok, normalise
        )
    # A matrix product is fastest when its number of outputs is a multiple of 16, so the gate's row repeats.
    rows = torch.cat([module.gate.weight, module.shared_expert_gate.weight.expand(16, -1)])
    router = Projection.of(rows, kernels, sizes=[len(weights.down), 16])
    return Experts(router, weights, config.num_experts_per_tok, normalise, MLP(module.shared_expert, kernels))
