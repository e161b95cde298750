"""Cases of the Gated DeltaNet kernels, and of the commit."""

from dataclasses import replace

import torch
from torch import Tensor

from ..deltanet.conv_ref import Saving
from ..deltanet.delta_ref import DeltaInputs
from ..deltanet.replay import Replay
from ..layered import Scattered
from .maker import Arguments, Maker, case
from .shape import CHECKED, Shape

TAPS = 4
IN_VLLM = replace(CHECKED, transposed=True, index=torch.int32)


def _channels(shape: Shape) -> int:
    return 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim


def _per_slot(make: Maker, *size: int, layers: int, dtype: torch.dtype) -> Tensor:
    """[layers, B + 1, *size]"""
    stored = make.normal(layers, make.batch + 1, *size, dtype=dtype)
    return stored.mT.contiguous().mT if make.shape.transposed else stored


def _tails(make: Maker, layers: int) -> Tensor:
    return _per_slot(make, _channels(make.shape), TAPS - 1, layers=layers, dtype=make.dtype)


def _states(make: Maker, layers: int) -> Tensor:
    shape = make.shape
    return _per_slot(
        make, shape.value_heads, shape.key_dim, shape.value_dim, layers=layers, dtype=torch.float32
    )


def _slots(make: Maker, layers: int) -> Tensor:
    """[layers, B], and not the same in all layers."""
    return make.indices((torch.arange(make.batch, 0, -1) + torch.arange(layers)[:, None]) % (make.batch + 1))


def _scatter(stack: Tensor) -> Scattered:
    return Scattered([layer.clone() for layer in stack])


def _gate_inputs(make: Maker) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """a, b, a_log and dt_bias. The first head decays slowly, or a wrong ancestor or state would not show."""
    heads = make.shape.value_heads
    a_log = torch.linspace(-4, 0, heads, dtype=torch.float32).to(make.device)
    return make.rows(heads), make.rows(heads), a_log, make.normal(heads)


def _replay(make: Maker, layers: int) -> Replay:
    shape = make.shape
    rows = (layers, make.batch, shape.size)
    return Replay(
        raw=make.normal(*rows, _channels(shape)),
        mixed=make.normal(*rows, _channels(shape)),
        log_decay=make.normal(*rows, shape.value_heads, dtype=torch.float32).abs() / -8,
        beta=make.normal(*rows, shape.value_heads, dtype=torch.float32).sigmoid(),
        key_heads=shape.key_heads,
        key_dim=shape.key_dim,
    )


def _recurrence(make: Maker) -> tuple[DeltaInputs, Tensor, Tensor]:
    """The inputs, the state and the slots of one layer."""
    shape = make.shape
    q = make.rows(shape.key_heads, shape.key_dim)
    k = make.rows(shape.key_heads, shape.key_dim)
    v = make.rows(shape.value_heads, shape.value_dim)
    return DeltaInputs(q, k, v, *_gate_inputs(make)), _states(make, 1)[0], _slots(make, 1)[0]


def _convolution(make: Maker) -> Arguments:
    channels = _channels(make.shape)
    return (
        make.rows(channels),
        make.normal(channels, TAPS),
        _tails(make, 1)[0],
        _slots(make, 1)[0],
        make.nodes.parent,
    )


@case(CHECKED, CHECKED.with_nodes(1))
def tree_conv(make: Maker) -> Arguments:
    return *_convolution(make), Saving(_replay(make, 1).select(0), *_gate_inputs(make))


@case(kernel="tree_conv")
def conv_that_saves_nothing(make: Maker) -> Arguments:
    return _convolution(make)


# One node, each tile of the single launch, and the two launches. The state has both layouts among them.
@case(CHECKED.with_nodes(1), CHECKED.with_nodes(13), IN_VLLM.with_nodes(29), IN_VLLM, CHECKED.with_nodes(70))
def tree_delta(make: Maker) -> Arguments:
    return *_recurrence(make), make.nodes


@case(CHECKED.with_nodes(150))
def chain_delta(make: Maker) -> Arguments:
    return _recurrence(make)


@case()
def commit_tails(make: Maker) -> Arguments:
    layers = make.shape.delta_layers
    return _replay(make, layers).raw, _tails(make, layers), _slots(make, layers), *make.accepted()


@case(IN_VLLM, kernel="commit_tails")
def commit_scattered_tails(make: Maker) -> Arguments:
    raw, tails, slots, path, count = commit_tails(make)
    return raw, _scatter(tails), _scatter(slots), path, count


@case()
def commit_states(make: Maker) -> Arguments:
    layers = make.shape.delta_layers
    return _replay(make, layers), _states(make, layers), _slots(make, layers), *make.accepted()


@case(IN_VLLM, kernel="commit_states")
def commit_scattered_states(make: Maker) -> Arguments:
    replay, states, slots, path, count = commit_states(make)
    return replay, _scatter(states), _scatter(slots), path, count


@case()
def move_kv(make: Maker) -> Arguments:
    return make.cache(make.shape.stack), make.nodes, *make.accepted()


@case(IN_VLLM, kernel="move_kv")
def move_scattered_kv(make: Maker) -> Arguments:
    cache, *rest = move_kv(make)
    return _scatter(cache), *rest
