"""Timing several ways to decode on the same prompts, in turns."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from tqdm import tqdm

from ddtree.experiments.data import Request

from .peers import Peer


@dataclass
class Timings:
    """Of one arm."""

    requests: Sequence[Request]
    outputs: dict[int, list[int]] = field(default_factory=dict)  # by request
    seconds: list[list[float]] = field(default_factory=list)  # by repeat, then by request

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(request.source for request in self.requests))

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs.values()))

    @property
    def median_seconds(self) -> float:
        """For all the requests."""
        return statistics.median(map(sum, self.seconds))

    def speeds(self, source: str) -> list[float]:
        """Tokens per second on one data set, by repeat."""
        members = [index for index, request in enumerate(self.requests) if request.source == source]
        tokens = sum(len(self.outputs[index]) for index in members)
        return [tokens / sum(repeat[index] for index in members) for repeat in self.seconds]

    def speed_ups(self, other: "Timings") -> list[float]:
        """By repeat, the mean over the data sets of this arm's speed against the other's."""
        by_source = [
            [ours / theirs for ours, theirs in zip(self.speeds(source), other.speeds(source), strict=True)]
            for source in self.sources
        ]
        return [statistics.mean(repeat) for repeat in zip(*by_source, strict=True)]

    def equal_outputs(self, other: "Timings") -> int:
        return sum(output == other.outputs[index] for index, output in self.outputs.items())


def race(arms: Mapping[str, Peer], requests: Sequence[Request], repeats: int) -> dict[str, Timings]:
    """The arms take turns on each prompt, so that a slow spell hits them alike."""
    longest = max((request.ids for request in requests), key=len)
    for arm in arms.values():
        arm(longest)  # This warms it up.
    timings = {name: Timings(requests, seconds=[[] for _ in range(repeats)]) for name in arms}
    turns = list(product(range(repeats), range(len(requests)), arms))
    for repeat, index, name in tqdm(turns, "timing"):
        start = time.perf_counter()
        timings[name].outputs[index] = arms[name](requests[index].ids)
        timings[name].seconds[repeat].append(time.perf_counter() - start)
    return timings
