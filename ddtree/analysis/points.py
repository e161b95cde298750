"""Estimating each tree at each budget on a server's requests."""

import random
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from tqdm import tqdm

from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.recordings.served import ServedRecording
from ddtree.recordings.served.format import Server

from .acceptance import Histogram, histogram
from .estimate import estimate, estimate_budgets
from .prices import USUAL_BUDGETS
from .speeds import Setting

Histograms = dict[Setting, list[Histogram]]  # for each request


def sample(recording: ServedRecording, tokens: int | None) -> ServedRecording:
    """Random requests, until they have that many output tokens."""
    if tokens is None:
        return recording
    requests = random.Random(0).sample(list(recording.requests), len(recording))
    totals = accumulate(request.output_length for request in requests)
    return replace(recording, requests=requests[: 1 + sum(total < tokens for total in totals)])


def estimate_points(
    recording: ServedRecording,
    trees: Iterable[str],
    head: AdaptiveHead | None,
    served_chain: int,
    budgets: Iterable[int] | None = None,
) -> Histograms:
    """The chain is always among them. Without `budgets`, they have the usual sizes and the timed ones."""
    server = recording.server
    sizes = set(budgets or {*USUAL_BUDGETS, *server.step_seconds} - {0})
    families = {"chain": _builders("chain", {*sizes, served_chain}, server, None)}
    families |= {tree: _builders(tree, sizes, server, head) for tree in trees if tree != "chain"}
    points: Histograms = {}
    for trace in tqdm(recording, "estimating"):
        for tree, builders in families.items():
            # A built-in tree is built once and cut, as a server cuts it. A user's may not be best first.
            if TreeSpec(tree).is_built_in:
                largest = max(builders.values(), key=lambda builder: builder.budget)
                rounds = estimate_budgets(trace, largest, [setting.nodes for setting in builders])
            else:
                rounds = [estimate(trace, builder) for builder in builders.values()]
            for setting, each in zip(builders, rounds, strict=True):
                points.setdefault(setting, []).append(histogram(each.emitted))
    return points


def _builders(
    tree: str, budgets: Iterable[int], server: Server, head: AdaptiveHead | None
) -> dict[Setting, Builder]:
    """A chain comes to the same nodes at every budget past its depth, and the smallest of those is kept."""
    builders: dict[Setting, Builder] = {}
    for budget in sorted(budgets):
        builder = TreeSpec(tree, budget).builder(server.drafter.depth, head, server.vocab_size)
        if all(setting.nodes != builder.budget for setting in builders):
            builders[Setting(tree, budget, None, server.drafter.block_size, builder.budget)] = builder
    return builders
