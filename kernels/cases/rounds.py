"""Cases of the kernels around the models: a drafter's candidates, the tree, the draws and the walk."""

import torch
from torch import Tensor

from ..adaptive.grow_inputs import (
    FOLLOWERS,
    HIDDEN,
    NODE_FEATURES,
    STOP_TOKENS,
    TOKEN_FEATURES,
    WINDOW,
    Edges,
    Limits,
    Requests,
    ScorerWeights,
    SearchedText,
    TableRows,
)
from ..sampling.draw_ref import Biases, DrawSettings, Filters, Penalties, Randomness
from .maker import FOUR_REQUESTS, Arguments, Maker, case

FAVOURED = 12  # tokens that are likely at every node, and that the trees are made of
MOST_PEAKS = 100  # bfloat16 tells this many values from 8 to 16 apart
FEW_NODES = dict(size=9)  # The reference sorts the vocabulary at each.


@case()
def top_tokens(make: Maker) -> Arguments:
    """The highest logits differ, since the reference leaves the order of ties open."""
    shape = make.shape
    logits = make.normal(make.batch, 2, shape.vocab)
    width = min(shape.width, shape.vocab, MOST_PEAKS)
    columns = torch.randperm(shape.vocab, generator=make.generator)[:width].to(make.device)
    logits[..., columns] = (8 + torch.arange(width) / 16).to(logits)
    return logits, width


@case(kernel="top_tokens")
def capped_top_tokens_of_a_shortlist(make: Maker) -> Arguments:
    multiplier = 0.5
    softcap = 30.0
    offsets = torch.arange(make.shape.vocab).to(make.device)
    return *top_tokens(make), multiplier, softcap, offsets


@case({}, dict(width=63))  # A server times the wide form after vLLM has begun to watch for compiling.
def best_prefixes(make: Maker) -> Arguments:
    shape = make.shape
    size = make.batch, max(1, shape.max_depth), shape.states, shape.width
    logq = make.integers(64, *size).float() / -16  # coarse, so that there are ties
    tokens = make.integers(1000, *size)
    next_state = make.integers(shape.states, *size)
    anchor = make.integers(1000, make.batch)
    return *(part.to(make.device) for part in (tokens, logq, next_state, anchor)), shape.size - 1


@case()
def ancestor_mask(make: Maker) -> Arguments:
    return make.tree[0].to(make.device), make.shape.max_depth


@case(FOUR_REQUESTS)
def accept_walk(make: Maker) -> Arguments:
    # Most tokens are 0, so that walks go deep and siblings tie.
    tokens, drawn = (make.integers(8, 2, make.batch, make.shape.size) // 7).to(make.device)
    return tokens, make.tree[0].to(make.device), drawn, make.shape.max_depth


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


@case(FEW_NODES)
def draw_tokens(make: Maker) -> Arguments:
    return _draw(make, DrawSettings(_randomness(make), _filters(make)))


@case(FEW_NODES, kernel="draw_tokens")
def greedy_draw(make: Maker) -> Arguments:
    return _draw(make, DrawSettings())


@case(FEW_NODES, kernel="draw_tokens")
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
    tokens = zeros(make.batch, WINDOW, dtype=torch.int64)
    text = SearchedText(tokens, tokens.int(), tokens.char())
    stops = zeros(make.batch, STOP_TOKENS, dtype=torch.int64)
    requests = Requests(tokens, make.indices(shape.contexts), *_randomness(make), stops)
    table = TableRows(zeros(1).long(), zeros(1), zeros(1, FOLLOWERS).int(), zeros(1, FOLLOWERS))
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
    limits = Limits(budget=shape.size - 1, width=shape.width, beam=shape.size // 2, levels=1)
    return edges, requests, text, limits, shape.vocab, table, scorer, True, gumbel_noise
