"""Running builders at the starts of a server's rounds, which estimates the rounds that they would run."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from tqdm import tqdm

from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import Adaptive, AdaptiveHead
from ddtree.recordings.served import ServedRecording
from ddtree.recordings.served.trace import ServedRounds, ServedTrace

from .acceptance import Histogram, histogram
from .points import Point, Setting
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


def sample(recording: ServedRecording, tokens: int | None) -> ServedRecording:
    """Random requests, until they have that many output tokens."""
    if tokens is None:
        return recording
    requests = random.Random(0).sample(list(recording.requests), len(recording))
    totals = accumulate(request.output_length for request in requests)
    return replace(recording, requests=requests[: 1 + sum(total < tokens for total in totals)])


def estimate_points(
    recording: ServedRecording, specs: Iterable[TreeSpec], head: AdaptiveHead | None
) -> dict[Setting, list[Histogram]]:
    """Each request's histogram at each spec. Of a tree's specs with the same nodes, the first is kept."""
    families: dict[str, dict[int, Point]] = {}  # by tree and nodes
    for spec in specs:
        point = Point.of(spec, recording.facts, head, recording.server.vocab_size)
        families.setdefault(spec.name, {}).setdefault(point.builder.budget, point)
    points: dict[Setting, list[Histogram]] = {}
    for trace in tqdm(recording, "estimating"):
        for tree, family in families.items():
            # A built-in tree is built once and cut, as a server cuts it. A user's may not be best first.
            if TreeSpec(tree).is_built_in:
                rounds = estimate_budgets(trace, family[max(family)].builder, list(family))
            else:
                rounds = [estimate(trace, point.builder) for point in family.values()]
            for point, each in zip(family.values(), rounds, strict=True):
                points.setdefault(point.setting, []).append(histogram(each.emitted))
    return points
