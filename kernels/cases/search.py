"""Cases of the sampling kernel and of the adaptive search."""

import torch
from torch import Tensor

from ..adaptive.grow_inputs import (
    FOLLOWERS,
    HIDDEN,
    NODE_FEATURES,
    TOKEN_FEATURES,
    WINDOW,
    Edges,
    Limits,
    Requests,
    ScorerWeights,
    TableRows,
)
from ..sampling.draw_ref import Biases, DrawSettings, Filters, Penalties, Randomness
from .maker import Arguments, Maker, case

FAVOURED = 12  # tokens that are likely at every node, and that the trees are made of


def _per_request(make: Maker, *values: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """[B]: the values in turn."""
    return torch.tensor(values, dtype=dtype).repeat(make.batch)[: make.batch].to(make.device)


def _randomness(make: Maker) -> Randomness:
    return Randomness(_per_request(make, -7, 2**40, dtype=torch.int64), _per_request(make, 0.6, 1.3, 0.0))


def _filters(make: Maker) -> Filters:
    top_k = _per_request(make, 5, make.shape.vocab, dtype=torch.int64)
    return Filters(top_k, top_p=_per_request(make, 0.9, 0.5), min_p=_per_request(make, 0.01, 0.0))


def _draw(make: Maker, settings: DrawSettings) -> Arguments:
    logits = make.normal(make.batch, make.shape.size, make.shape.vocab)
    logits[..., :FAVOURED] += 3
    tokens = make.integers(FAVOURED, make.batch, make.shape.size).to(make.device)
    return logits, settings, tokens, make.nodes


@case()
def draw_tokens(make: Maker) -> Arguments:
    return _draw(make, DrawSettings(_randomness(make), _filters(make)))


@case(kernel="draw_tokens")
def greedy_draw(make: Maker) -> Arguments:
    return _draw(make, DrawSettings())


@case(kernel="draw_tokens")
def draw_with_every_setting(make: Maker) -> Arguments:
    def per_token() -> Tensor:
        return make.normal(make.batch, make.shape.vocab, dtype=torch.float32)

    penalties = Penalties(
        presence=_per_request(make, 1.5, -0.5),
        frequency=_per_request(make, 0.25, 0.5),
        repetition=_per_request(make, 1.25, 0.75),
        in_prompt=per_token() > 1,
        output_counts=per_token().floor().clamp(min=0),
    )
    may_stop_from = make.indices(make.shape.contexts).long() + 2
    biases = Biases(logit_bias=per_token(), is_stop=per_token() > 0.5, may_stop_from=may_stop_from)
    return _draw(make, DrawSettings(_randomness(make), _filters(make), penalties, biases))


def grow_tree(make: Maker) -> Arguments:
    """Shapes for the static report. The builder checks this kernel itself, with its own head."""
    from ..sampling.noise import gumbel_noise  # needs Triton

    shape = make.shape

    def zeros(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=make.device)

    lattice = make.batch, max(shape.max_depth, 1), shape.states, shape.width
    edges = Edges(zeros(*lattice).long(), zeros(*lattice), zeros(*lattice).long())
    text = zeros(make.batch, WINDOW, dtype=torch.int64)
    requests = Requests(text, make.indices(shape.contexts), *_randomness(make))
    table = TableRows(zeros(1).long(), zeros(1), zeros(1, FOLLOWERS).long(), zeros(1, FOLLOWERS))
    scorer = ScorerWeights(
        token=zeros(HIDDEN, TOKEN_FEATURES),
        token_bias=zeros(HIDDEN),
        node=zeros(HIDDEN, NODE_FEATURES),
        hidden=zeros(HIDDEN, HIDDEN),
        hidden_bias=zeros(HIDDEN),
        out=zeros(1, HIDDEN),
        out_bias=zeros(1),
        direct=zeros(1, TOKEN_FEATURES),
        direct_bias=zeros(1),
    )
    limits = Limits(budget=shape.size - 1, width=shape.width, beam=shape.size // 2, max_depth=1)
    return edges, requests, limits, shape.vocab, table, scorer, True, gumbel_noise
