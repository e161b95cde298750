"""Timing several ways to decode on the same prompts, in turns."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import psutil
from tqdm import tqdm

from ddtree.experiments.data import Request

from .peers import Decoder


@dataclass
class ArmTimes:
    """One arm's outputs and times."""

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
        """The time for all the requests."""
        return statistics.median(map(sum, self.seconds))

    def speeds(self, source: str) -> list[float]:
        """Tokens per second on one data set, by repeat."""
        members = [index for index, request in enumerate(self.requests) if request.source == source]
        tokens = sum(len(self.outputs[index]) for index in members)
        return [tokens / sum(repeat[index] for index in members) for repeat in self.seconds]

    def equal_outputs(self, other: "ArmTimes") -> int:
        return sum(output == other.outputs[index] for index, output in self.outputs.items())


def race(
    arms: Mapping[str, Decoder], requests: Sequence[Request], repeats: int
) -> tuple[dict[str, ArmTimes], list[float]]:
    """Each arm's times, and for each repeat the mean number of cores that other processes or the host took.

    The arms take turns on each request, so that a slow spell hits them alike.
    """
    longest = max((request.ids for request in requests), key=len)
    for arm in arms.values():
        arm(longest)  # This warms it up.
    timings = {name: ArmTimes(requests, seconds=[[] for _ in range(repeats)]) for name in arms}
    busy_elsewhere = []
    for repeat in range(repeats):
        began, taken_before = time.perf_counter(), _seconds_taken_by_others()
        for index, name in tqdm(list(product(range(len(requests)), arms)), f"repeat {repeat + 1}"):
            start = time.perf_counter()
            timings[name].outputs[index] = arms[name](requests[index].ids)
            timings[name].seconds[repeat].append(time.perf_counter() - start)
        taken = _seconds_taken_by_others() - taken_before
        busy_elsewhere.append(max(taken, 0) / (time.perf_counter() - began))
    return timings, busy_elsewhere


def _seconds_taken_by_others() -> float:
    """A clock of the processor time that went to other processes, or to a virtual machine's host.

    On a CPU every matrix product waits for its slowest thread, so losing part of one core slows all of them.
    """
    machine = psutil.cpu_times()
    busy = sum(machine) - machine.idle - getattr(machine, "iowait", 0)
    ours = (process.cpu_times() for process in (psutil.Process(), *psutil.Process().children()))
    return float(busy - sum(times.user + times.system for times in ours))
