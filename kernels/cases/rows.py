"""Cases of the kernels that treat each row on its own: norms and gates."""

import torch

from .maker import Arguments, Maker, case


@case()
def add_norm(make: Maker) -> Arguments:
    hidden = make.shape.hidden
    return make.rows(hidden), make.rows(hidden), make.normal(hidden, dtype=torch.float32), 1e-6


@case()
def gated_norm(make: Maker) -> Arguments:
    heads, dim = make.shape.value_heads, make.shape.value_dim
    return make.rows(heads, dim), make.rows(heads, dim), make.normal(dim), 1e-6


@case()
def silu_gate(make: Maker) -> Arguments:
    return make.rows(make.shape.mlp), make.rows(make.shape.mlp)


@case()
def sigmoid_gate(make: Maker) -> Arguments:
    heads, dim = make.shape.heads, make.shape.dim
    return make.rows(heads, dim), make.rows(heads, 2 * dim)[..., dim:]
