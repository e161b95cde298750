"""Fitting the scorer on the nodes that recorded texts pass through."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ddtree.analysis.recordings import Trace
from ddtree.builders.adaptive.builder import PAST_THE_BLOCK
from ddtree.builders.adaptive.proposals import Proposer, Sources, log_chances
from ddtree.builders.adaptive.scorer import Scorer, features
from ddtree.errors import DDTreeError

ANCHORS_PER_PASS = 128
THINNING = 0.8  # the share of paths followed one level deeper, as real rounds rarely get deep
NODES_PER_STEP = 128


class Examples(NamedTuple):
    """n nodes with R proposals each."""

    token: Tensor  # [n, R, features] float16
    node: Tensor  # [n, features]
    valid: Tensor  # [n, R]
    label: Tensor  # [n]: the proposal that came true, or R for none


def collect(traces: Iterable[Trace], sources: Sources, generator: torch.Generator) -> Examples:
    found = [
        examples
        for trace in traces
        for anchors in torch.arange(len(trace.output)).split(ANCHORS_PER_PASS)
        for examples in _along_the_text(trace, anchors, sources, generator)
    ]
    if not found:
        raise DDTreeError("there is nothing to fit on; raise fit.held_out")
    return Examples(*(torch.cat(column) for column in zip(*found, strict=True)))


def _along_the_text(
    trace: Trace, anchors: Tensor, sources: Sources, generator: torch.Generator
) -> Iterable[Examples]:
    """From each anchor, follow the true text for as long as it stays among the proposals."""
    lattice, history = trace.at(anchors)
    proposer = Proposer(lattice, history, sources)
    nodes, future = proposer.root(), trace.future(anchors, lattice.tokens.shape[1] + PAST_THE_BLOCK)
    followed = torch.ones(len(anchors), dtype=torch.bool)
    for level, truth in enumerate(future.T):
        followed &= truth >= 0
        if not followed.any():
            return
        proposals = proposer.propose(nodes, level)
        hit, label = (proposals.valid & (proposals.tokens == truth[:, None, None]))[:, 0].max(-1)
        token, node = features(proposals)
        row = token.half()[:, 0], node[:, 0], proposals.valid[:, 0], torch.where(hit, label, token.shape[2])
        yield Examples(*(column[followed] for column in row))
        followed &= hit & (torch.rand(len(anchors), generator=generator) < (THINNING if level < 8 else 1))
        nodes = proposer.step(nodes, level, torch.zeros_like(truth)[:, None], truth[:, None].clamp(min=0))


def mean_loss(scorer: Scorer, examples: Examples) -> Tensor:
    chances = log_chances(scorer(examples.token.float(), examples.node), examples.valid)
    return -chances.gather(1, examples.label[:, None]).mean()


def fit_scorer(traces: Iterable[Trace], sources: Sources, steps: int, seed: int) -> Scorer:
    generator = torch.Generator().manual_seed(seed)
    examples = collect(traces, sources, generator)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        scorer = Scorer()
    optimiser = torch.optim.AdamW(scorer.parameters(), betas=(0.9, 0.99))
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 1 - step / steps)
        rows = torch.randint(len(examples.label), (NODES_PER_STEP,), generator=generator)
        mean_loss(scorer, Examples(*(column[rows] for column in examples))).backward()
        optimiser.step()
        optimiser.zero_grad()
    return scorer.requires_grad_(False)
