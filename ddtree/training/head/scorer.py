"""Fitting the scorer on the nodes that recorded texts pass through."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddtree.builders.adaptive.adapter import Adapter
from ddtree.builders.adaptive.builder import PAST_THE_BLOCK
from ddtree.builders.adaptive.head import general_scorer
from ddtree.builders.adaptive.proposals import Proposer, Sources, log_chances
from ddtree.builders.adaptive.scorer import Scorer, features
from ddtree.errors import DDTreeError
from ddtree.recordings import Trace
from ddtree.recordings.served import ServedTrace

ANCHORS_PER_PASS = 128
THINNING = 0.8  # the share of paths followed one level deeper, as real rounds rarely get deep
THINNED_LEVELS = 8
NODES_PER_STEP = 128
LEARNING_RATE = 0.01
HEAD_LEARNING_RATE = 0.003  # A head keeps what the general scorer knows of cases that its own texts lack.
WARM_UP_STEPS = 20


class NodeBatch(NamedTuple):
    """n nodes with R proposals each."""

    token_features: Tensor  # [n, R, features] float16
    node_features: Tensor  # [n, features]
    valid: Tensor  # [n, R]
    label: Tensor  # [n]: the proposal that came true, or R for none

    @classmethod
    def joined(cls, parts: Iterable["NodeBatch"]) -> "NodeBatch":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def select(self, rows: Tensor) -> "NodeBatch":
        return NodeBatch(*(column[rows] for column in self))


def collect(
    traces: Iterable[Trace],
    sources: Sources,
    adapter: Adapter | None,
    generator: torch.Generator,
    stride: int = 1,
) -> NodeBatch:
    """The nodes under one anchor in `stride`."""
    batches: list[NodeBatch] = []
    for trace in traces:
        as_sampled = sources.with_sampler(trace.noise) if isinstance(trace, ServedTrace) else sources
        for anchors in trace.anchors[::stride].split(ANCHORS_PER_PASS):
            batches += _along_the_text(trace, anchors, as_sampled, adapter, generator)
    if not batches:
        raise DDTreeError("there is nothing to fit on; raise fit.held_out")
    return NodeBatch.joined(batches)


def _along_the_text(
    trace: Trace, anchors: Tensor, sources: Sources, adapter: Adapter | None, generator: torch.Generator
) -> Iterable[NodeBatch]:
    """From each anchor [A], follow the true text for as long as it stays among the proposals."""
    lattice, history = trace.at(anchors)
    if adapter:
        lattice = adapter.adapt(lattice, history.anchor)
    proposer = Proposer(lattice, history, sources)
    nodes = proposer.root()
    future = trace.future(anchors, lattice.tokens.shape[1] + PAST_THE_BLOCK)  # [A, levels]
    followed = torch.ones(len(anchors), dtype=torch.bool)
    for level, truth in enumerate(future.T):
        followed &= truth >= 0
        if not followed.any():
            return
        proposals = proposer.propose(nodes, level)  # [A, 1, R], since one node is followed per anchor
        came_true = proposals.valid & (proposals.tokens == truth[:, None, None])
        is_hit, proposal = came_true[:, 0].max(-1)
        label = torch.where(is_hit, proposal, came_true.shape[-1])
        token_features, node_features = features(proposals)
        batch = NodeBatch(token_features[:, 0].half(), node_features[:, 0], proposals.valid[:, 0], label)
        yield batch.select(followed)

        kept_share = THINNING if level < THINNED_LEVELS else 1
        followed &= is_hit & (torch.rand(len(anchors), generator=generator) < kept_share)
        nodes = proposer.step(nodes, level, torch.zeros_like(truth)[:, None], truth[:, None].clamp(min=0))


def mean_loss(scorer: Scorer, batch: NodeBatch) -> Tensor:
    chances = log_chances(scorer(batch.token_features, batch.node_features), batch.valid)
    return -chances.gather(1, batch.label[:, None]).mean()


def fit_scorer(
    traces: Iterable[Trace], sources: Sources, steps: int, seed: int, adapter: Adapter | None = None
) -> Scorer:
    """A head's scorer, which starts from the general one."""
    generator = torch.Generator().manual_seed(seed)
    nodes = collect(traces, sources, adapter, generator)
    return _train(general_scorer(), [nodes], steps, HEAD_LEARNING_RATE, generator)


def fit_general_scorer(groups: Sequence[NodeBatch], steps: int, seed: int) -> Scorer:
    """From nothing. Each group counts the same, however many nodes it has."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        scorer = Scorer()
    return _train(scorer, groups, steps, LEARNING_RATE, torch.Generator().manual_seed(seed))


def _train(
    scorer: Scorer, groups: Sequence[NodeBatch], steps: int, rate: float, generator: torch.Generator
) -> Scorer:
    optimiser = torch.optim.AdamW(scorer.requires_grad_().parameters(), betas=(0.9, 0.99))
    count = NODES_PER_STEP // len(groups)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / WARM_UP_STEPS, 1 - step / steps)
        drawn = (
            each.select(torch.randint(len(each.label), (count,), generator=generator)) for each in groups
        )
        mean_loss(scorer, NodeBatch.joined(drawn)).backward()
        optimiser.step()
        optimiser.zero_grad()
    return scorer.requires_grad_(False)
