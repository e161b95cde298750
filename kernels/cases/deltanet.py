"""Cases of the Gated DeltaNet kernels, and of the commit."""

import torch
from torch import Tensor

from ..delta_ref import DeltaInputs
from .maker import Arguments, Maker, case
from .shape import CHECKED, Shape


def channels(shape: Shape) -> int:
    return 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim


def stored(make: Maker, *size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A recurrent state [B + 1, *size], and each request's slot in it."""
    state = make.normal(make.batch + 1, *size, dtype=dtype)
    slots = make.indices(range(make.batch, 0, -1))
    return state.mT.contiguous().mT if make.shape.transposed else state, slots


def delta(make: Maker) -> tuple[DeltaInputs, Tensor, Tensor]:
    s = make.shape
    q, k = make.rows(s.key_heads, s.key_dim), make.rows(s.key_heads, s.key_dim)
    v, a, b = make.rows(s.value_heads, s.value_dim), make.rows(s.value_heads), make.rows(s.value_heads)
    # The first head decays slowly, or a wrong ancestor or state would not show.
    a_log = torch.linspace(-4, 0, s.value_heads, dtype=torch.float32).to(make.device)
    x = DeltaInputs(q, k, v, a, b, a_log, make.normal(s.value_heads))
    return x, *stored(make, s.value_heads, s.key_dim, s.value_dim, dtype=torch.float32)


@case()
def tree_conv(make: Maker) -> Arguments:
    width = channels(make.shape)
    return (
        make.rows(width),
        make.normal(width, 4),
        *stored(make, width, 3, dtype=make.dtype),
        make.nodes.parent,
    )


@case()
def commit_conv(make: Maker) -> Arguments:
    width = channels(make.shape)
    return make.rows(width), *stored(make, width, 3, dtype=make.dtype), *make.accepted()


@case(CHECKED, CHECKED.with_nodes(1))
def tree_delta(make: Maker) -> Arguments:
    return *delta(make), make.nodes


@case()
def commit_delta(make: Maker) -> Arguments:
    return *delta(make), *make.accepted()


@case()
def move_kv(make: Maker) -> Arguments:
    return make.cache(make.shape.stack), make.nodes, *make.accepted()
