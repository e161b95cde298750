"""Cases of the Gated DeltaNet kernels, and of their commit."""

import torch
from torch import Tensor

from ..deltanet.replay import DeltaWeights, Replay
from .maker import FOUR_REQUESTS, Arguments, Maker, case
from .shape import Shape

TAPS = 4


def _channels(shape: Shape) -> int:
    return 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim


def _per_slot(make: Maker, *size: int, layers: int, dtype: torch.dtype) -> Tensor:
    """[layers, B + 1, *size]"""
    stored = make.normal(layers, make.batch + 1, *size, dtype=dtype)
    return stored.mT.contiguous().mT if make.shape.served else stored


def _tails(make: Maker, layers: int) -> Tensor:
    return _per_slot(make, _channels(make.shape), TAPS - 1, layers=layers, dtype=make.dtype)


def _states(make: Maker, layers: int) -> Tensor:
    shape = make.shape
    return _per_slot(
        make, shape.value_heads, shape.key_dim, shape.value_dim, layers=layers, dtype=shape.state
    )


def _slots(make: Maker, layers: int) -> Tensor:
    """[layers, B], and not the same in all layers."""
    return make.indices((torch.arange(make.batch, 0, -1) + torch.arange(layers)[:, None]) % (make.batch + 1))


def _replay(make: Maker, layers: int) -> Replay:
    """States decay slowly, or a wrong ancestor or state would not show. The spare rows hold NaN."""
    shape = make.shape
    raw, mixed = (make.flat_rows(layers, _channels(shape)) for _ in range(2))
    a, b = (make.flat_rows(layers, shape.value_heads, dtype=torch.float32) for _ in range(2))
    raw, mixed, a, b = (buffer.transpose(0, 1).contiguous() for buffer in (raw, mixed, a, b))
    return Replay(raw, mixed, a.abs() / -16, b.sigmoid(), shape.key_heads, shape.key_dim)


@case(FOUR_REQUESTS, dict(size=1))
def tree_conv(make: Maker) -> Arguments:
    shape = make.shape
    heads = shape.value_heads
    a_log = torch.linspace(-4, 0, heads, dtype=torch.float32).to(make.device)
    conv = make.normal(_channels(shape), TAPS)
    weights = DeltaWeights(conv, a_log, make.normal(heads), shape.key_heads, shape.key_dim)
    projected = tuple(make.flat_rows(size) for size in (len(conv), heads, heads))
    return projected, weights, _tails(make, 1)[0], _slots(make, 1)[0], make.nodes, _replay(make, 1).select(0)


@case(kernel="tree_conv")
def conv_of_a_prefill(make: Maker) -> Arguments:
    """Its input is not copied."""
    (_, a, b), *others, out = tree_conv(make)
    return (out.raw, a, b), *others, out


# One node, each tile that holds a whole tree, and trees of several tiles.
@case(*(dict(size=size, contexts=(0,)) for size in (1, 13, 29, 37)), FOUR_REQUESTS, dict(size=70))
def tree_delta(make: Maker) -> Arguments:
    x = _replay(make, 1).select(0)
    out = torch.zeros_like(x.heads()[2])
    return x, _states(make, 1)[0], _slots(make, 1)[0], make.nodes, out


@case(dict(size=150, max_depth=149, served=False), tolerance=5e-3)
def chain_delta(make: Maker) -> Arguments:
    return tree_delta(make)


@case(FOUR_REQUESTS)
def commit_tails(make: Maker) -> Arguments:
    layers = make.shape.delta_layers
    tails, slots = map(make.layers, (_tails(make, layers), _slots(make, layers)))
    return _replay(make, layers).raw, tails, slots, make.nodes, *make.accepted()


@case(FOUR_REQUESTS)
def commit_states(make: Maker) -> Arguments:
    layers = make.shape.delta_layers
    states, slots = map(make.layers, (_states(make, layers), _slots(make, layers)))
    return _replay(make, layers), states, slots, make.nodes, *make.accepted()
