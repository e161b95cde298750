"""Cases of the kernels that treat each row on its own: norms, gates and the mixture of experts."""

import torch

from ..experts.experts_ref import Activation, ExpertWeights
from .maker import Arguments, Changes, Maker, case

# Fewer choices than experts, and so many that a tile has its larger size.
SIZES: tuple[Changes, ...] = (dict(size=1), dict())


def _mixture(make: Maker, activation: Activation, biases: bool = False) -> Arguments:
    shape = make.shape
    experts, hidden, width = shape.experts, shape.expert_hidden, shape.expert_width
    weights = ExpertWeights(
        gate_up=make.normal(experts, 2 * width, hidden) * hidden**-0.5,
        down=make.normal(experts, hidden, width) * width**-0.5,
        activation=activation,
        gate_up_bias=make.normal(experts, 2 * width) if biases else None,
        down_bias=make.normal(experts, hidden) if biases else None,
    )
    # Low experts are the most popular, so groups differ in size and some fill several tiles.
    preference = torch.rand(make.batch, shape.size, experts, generator=make.generator) * torch.arange(experts)
    chosen = preference.argsort(-1)[..., : shape.top_k].to(make.device, torch.int32)
    shares = make.normal(*chosen.shape, dtype=torch.float32).abs()
    return make.rows(hidden), weights, chosen, shares


@case()
def route(make: Maker) -> Arguments:
    logits = make.rows(make.shape.experts).round()  # coarse, so that there are ties
    return logits, make.shape.top_k, True


@case(kernel="route")
def route_without_normalising(make: Maker) -> Arguments:
    return *route(make)[:2], False


@case(*SIZES)
def mix_experts(make: Maker) -> Arguments:
    return *_mixture(make, Activation("silu")), make.rows(make.shape.expert_hidden), make.rows(1)


@case(*SIZES, kernel="mix_experts")
def gelu_experts(make: Maker) -> Arguments:
    return _mixture(make, Activation("gelu"))


@case(*SIZES, kernel="mix_experts")
def clamped_experts_with_biases(make: Maker) -> Arguments:
    return _mixture(make, Activation("clamped", slope=1.702, limit=1.5), biases=True)


@case()
def add_norm(make: Maker) -> Arguments:
    hidden = make.shape.hidden
    return make.rows(hidden), make.rows(hidden), make.normal(hidden, dtype=torch.float32), 1e-6


@case()
def gated_norm(make: Maker) -> Arguments:
    heads, dim = make.shape.value_heads, make.shape.value_dim
    return make.rows(heads, dim), make.rows(heads, dim), make.normal(dim), 1e-6


@case()
@case(kernel="gelu_gate")
def silu_gate(make: Maker) -> Arguments:
    return make.rows(make.shape.mlp), make.rows(make.shape.mlp)


@case()
def sigmoid_gate(make: Maker) -> Arguments:
    heads, dim = make.shape.heads, make.shape.dim
    return make.rows(heads, dim), make.rows(heads, 2 * dim)[..., dim:]
