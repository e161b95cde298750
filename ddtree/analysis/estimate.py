"""Running builders at the starts of a server's rounds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ddtree.builders import Builder
from ddtree.builders.adaptive import Adaptive
from ddtree.recordings.served.trace import ServedRounds, ServedTrace

from .replay import EDGES_PER_CALL, build_at, follow


def estimate(trace: ServedTrace, builder: Builder) -> ServedRounds:
    """The rounds that the server would have run with this builder. They are exact if it did run it."""
    return estimate_budgets(trace, builder, [builder.budget])[0]


@torch.inference_mode()
def estimate_budgets(trace: ServedTrace, builder: Builder, budgets: Sequence[int]) -> list[ServedRounds]:
    """For each of these prefixes of the builder's trees, which are built once."""
    matched = np.zeros((len(budgets), len(trace.starts)), int)
    if isinstance(builder, Adaptive):
        sources = builder.head.sources.with_sampler(trace.noise)
        builder = replace(builder, head=replace(builder.head, sources=sources))
    per_call = max(EDGES_PER_CALL // (trace.lattice.tokens[0].numel() + len(trace.tokens)), 1)
    for first in range(0, len(trace.starts) if builder.budget else 0, per_call):
        anchors = trace.starts[first : first + per_call]
        tree = build_at(trace, builder, anchors)
        path = follow(tree, trace.future(anchors, tree.max_depth)).numpy()
        matched[:, first : first + per_call] = [(path <= budget).sum(1) for budget in budgets]
    return [trace.walk(row) for row in matched]
