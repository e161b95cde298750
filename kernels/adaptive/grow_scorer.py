# mypy: allow-untyped-defs
"""From the evidence for a node's proposals to their chances, in Triton: `builders/adaptive/scorer.py`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import grow_inputs
from .grow_evidence import COLUMNS

HIDDEN = tl.constexpr(grow_inputs.HIDDEN)
TOKEN_FEATURES = tl.constexpr(grow_inputs.TOKEN_FEATURES)
NODE_FEATURES = tl.constexpr(grow_inputs.NODE_FEATURES)
FLOOR = tl.constexpr(grow_inputs.FLOOR)
SURE_DEPTHS = tl.constexpr(grow_inputs.SURE_DEPTHS)
UNITS = tl.constexpr(64)  # HIDDEN, padded
FEATURES = tl.constexpr(16)  # either kind, padded


class Evidence(NamedTuple):
    """As `Proposals`, for one node. Each field is a float32 tile [COLUMNS]."""

    q: Any
    anywhere: Any
    share: Any
    after_one: Any  # the table's probability after the last token
    after_two: Any
    after_three: Any
    match: Any
    uses: Any
    distance: Any
    noise: Any


@triton.jit
def _token_features(evidence):
    """[COLUMNS, FEATURES]: six chances, their logarithms, three counts, and the noise."""
    feature = tl.arange(0, FEATURES)[None, :]
    field = tl.where(feature < 6, feature, feature - 6)
    raw = tl.zeros((COLUMNS, FEATURES), tl.float32)
    for index in tl.static_range(len(evidence)):
        raw = tl.where(field == index, evidence[index][:, None], raw)
    logarithm = tl.log(tl.abs(raw) + tl.where(feature < 12, FLOOR, 1.0))
    features = tl.where(feature < 6, 2 * raw, logarithm / 4 + 2)
    features = tl.where(feature < 12, features, logarithm / 2)
    return tl.where(feature < 15, features, raw / 2)


@triton.jit
def _node_features(evidence, valid, seen, depth, scalars):
    """[FEATURES]. `seen` [FEATURES] starts with the table's count for each order.

    `scalars` are the features from the trail to `independent`, which need no evidence.
    """
    feature = tl.arange(0, FEATURES)
    features = tl.where(feature == 3, tl.max(evidence.match), seen)
    features = tl.where(feature == 4, depth, features)
    features = tl.log(1 + features) / 2
    top_q = tl.max(evidence.q)
    tops = (top_q, tl.max(evidence.after_three), (top_q > 0).to(tl.float32))
    for index in tl.static_range(len(tops)):
        features = tl.where(feature == 5 + index, tops[index], features)
    for index in tl.static_range(len(scalars)):
        features = tl.where(feature == 8 + index, scalars[index], features)
    unlisted = tl.maximum(1 - tl.sum(tl.where(valid, evidence.q, 0.0)), 0.0)
    return tl.where(feature == 15, tl.log(unlisted + FLOOR) / 4 + 2, features)


@triton.jit
def _weights(weight_ptr, INPUTS: tl.constexpr, ROWS: tl.constexpr):
    """A matrix [HIDDEN, INPUTS] as a tile [ROWS, UNITS], padded with zeros."""
    row = tl.arange(0, ROWS)[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    return tl.load(weight_ptr + unit * INPUTS + row, (row < INPUTS) & (unit < HIDDEN), 0.0)


@triton.jit
def _per_unit(vector_ptr):
    unit = tl.arange(0, UNITS)
    return tl.load(vector_ptr + unit, unit < HIDDEN, 0.0)


@triton.jit
def fitted_logits(scorer, evidence, valid, seen, depth, scalars):
    """Logits [COLUMNS] from the MLP. Its products keep float32's precision, so that replay agrees."""
    token = _token_features(evidence)
    node = _node_features(evidence, valid, seen, depth, scalars)
    shared = tl.sum(node[:, None] * _weights(scorer.node, NODE_FEATURES, FEATURES), 0)
    shared += _per_unit(scorer.token_bias)
    first = tl.dot(token, _weights(scorer.token, TOKEN_FEATURES, FEATURES), input_precision="tf32x3")
    first = tl.maximum(first + shared[None, :], 0.0)
    second = tl.dot(first, _weights(scorer.hidden, HIDDEN, UNITS), input_precision="tf32x3")
    second = tl.maximum(second + _per_unit(scorer.hidden_bias)[None, :], 0.0)
    logits = tl.sum(second * _per_unit(scorer.out)[None, :], 1) + tl.load(scorer.out_bias)
    direct = tl.load(scorer.direct + tl.arange(0, FEATURES))
    return logits + tl.sum(token * direct[None, :], 1) + tl.load(scorer.direct_bias)


@triton.jit
def log_chances(logits, valid, is_stop, width):
    """A softmax that includes "none of these", cut to the `width` best that don't stop. Others get -inf."""
    logits = tl.where(valid, logits, float("-inf"))
    top = tl.maximum(tl.max(logits), 0.0)
    total = top + tl.log(tl.sum(tl.exp(logits - top)) + tl.exp(-top))
    logits = tl.where(is_stop, float("-inf"), logits)
    column = tl.arange(0, COLUMNS)
    ties_ahead = (logits[None, :] == logits[:, None]) & (column[None, :] < column[:, None])
    rank = tl.sum(((logits[None, :] > logits[:, None]) | ties_ahead).to(tl.int32), 1)
    # No child may outscore its parent, whatever the rounding.
    return tl.where((rank < width) & (logits == logits), tl.minimum(logits - total, 0.0), float("-inf"))
