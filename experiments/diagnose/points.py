"""Estimating each tree at each budget on a server's requests, and pricing them by its steps."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from tqdm import tqdm

from ddtree.analysis.acceptance import Acceptance, Histogram, histogram
from ddtree.analysis.estimate import estimate, estimate_budgets
from ddtree.analysis.speeds import PLAIN, Cost, PointResult, Setting
from ddtree.analysis.statistics import Estimate
from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.costs import StepCosts
from ddtree.recordings.served import ServedRecording, ServedTrace
from ddtree.recordings.served.format import Server


@dataclass(frozen=True)
class Family:
    """One tree at several budgets, rising."""

    settings: list[Setting]
    builders: list[Builder]
    is_built_in: bool

    @classmethod
    def of(cls, tree: str, budgets: Iterable[int], server: Server, head: AdaptiveHead | None) -> "Family":
        # A chain comes to the same nodes at every budget past its depth, and the smallest of those is kept.
        by_nodes: dict[int, tuple[Setting, Builder]] = {}
        for budget in sorted(budgets):
            builder = TreeSpec(tree, budget).builder(server.drafter.depth, head, server.vocab_size)
            setting = Setting(tree, budget, None, server.drafter.block_size, builder.budget)
            by_nodes.setdefault(builder.budget, (setting, builder))
        settings, builders = zip(*by_nodes.values(), strict=True)
        return cls(list(settings), list(builders), TreeSpec(tree).is_built_in)

    def histograms(self, trace: ServedTrace) -> list[Histogram]:
        """A built-in tree is built once and cut, as a server cuts it. A user's may not be best first."""
        if self.is_built_in:
            rounds = estimate_budgets(trace, self.builders[-1], [each.nodes for each in self.settings])
        else:
            rounds = [estimate(trace, builder) for builder in self.builders]
        return [histogram(each.emitted) for each in rounds]


@dataclass(frozen=True)
class Point:
    setting: Setting
    histograms: Sequence[Histogram]  # by request

    def result(self) -> PointResult:
        found = Acceptance.of(self.histograms)
        return PointResult(
            **vars(self.setting),
            tokens=found.tokens,
            rounds=found.rounds,
            accept_length=found.accept_length,
            low=found.accept_length_interval.low,
            high=found.accept_length_interval.high,
            survival=np.round(found.survival, 4).tolist(),
        )


def sample(recording: ServedRecording, tokens: int | None) -> ServedRecording:
    """Random requests, until they have that many output tokens."""
    if tokens is None:
        return recording
    requests = random.Random(0).sample(list(recording.requests), len(recording))
    totals = accumulate(request.output_length for request in requests)
    return replace(recording, requests=requests[: 1 + sum(total < tokens for total in totals)])


def estimate_points(traces: Iterable[ServedTrace], families: Sequence[Family]) -> list[Point]:
    by_request = [
        [counts for family in families for counts in family.histograms(trace)]
        for trace in tqdm(traces, "estimating")
    ]
    settings = [setting for family in families for setting in family.settings]
    return [Point(*pair) for pair in zip(settings, zip(*by_request, strict=True), strict=True)]


def price(server: Server, settings: Sequence[Setting], requests: int) -> list[Cost]:
    """The costs of the settings that the server timed at this load, and of plain decoding; or none."""
    timed = [size for size, by_load in server.step_seconds.items() if requests <= max(by_load)]
    priced = [setting for setting in settings if setting.nodes in timed]
    if not priced or PLAIN.nodes not in timed:
        return []
    steps = StepCosts(server.step_seconds)
    costs = []
    for setting in (PLAIN, *priced):
        ms = Estimate.spread([1000 * steps.at(setting.nodes, requests)])
        costs.append(Cost(requests, server.step_context, *setting.shape, ms))
    return costs
