"""Acceptance versus depth, and a verdict, from the counters of a vLLM server."""

import time
from itertools import accumulate, takewhile
from pathlib import Path

from pydantic import Field

from ddtree.analysis.diagnosis.counters import judge_counters
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Section
from ddtree.experiments.harness.settings import Settings
from ddtree.files import write_stored

from .metrics import Counters, by_model, fetch, parse
from .report import SERVER_FILE, ServedModel, ServerResult, server_report

LONGEST_CHAIN = 16  # that servers usually draft
NEARLY_ALL = 0.98  # A position is judged if this share of rounds drafted it.


class ServerSection(Section):
    metrics: str | None = None
    seconds: float = Field(default=0, ge=0)
    tree: bool | None = None


class ServerDepthSettings(Settings):
    server: ServerSection = ServerSection()


def run(settings: ServerDepthSettings, folder: Path) -> None:
    server = settings.server
    if server.metrics is None:
        raise DDTreeError("set server.metrics to the server's address, such as http://127.0.0.1:8000")
    samples = parse(fetch(server.metrics))
    if server.seconds:
        time.sleep(server.seconds)
        earlier = samples
        samples = parse(fetch(server.metrics))
        samples.subtract(earlier)
    if min(samples.values()) < 0:
        raise DDTreeError("the server's counters went down, so it was restarted; try again")
    models = by_model(samples)
    if not models:
        raise DDTreeError("the server has run no speculative round in that time; send it some requests")

    trees = [
        name
        for name, own in models.items()
        if (_looks_like_trees(own) if server.tree is None else server.tree)
    ]
    result = ServerResult(
        arms={name: _served_model(own) for name, own in models.items()},
        verdicts={
            name: judge_counters(own.rounds, _always_drafted(own), name in trees)
            for name, own in models.items()
        },
        trees=trees,
    )
    write_stored(folder / SERVER_FILE, result, RESULT_FORMAT)
    report = server_report(result)
    report.write(folder)
    print(f"{report.text()}\n\nResults are in {folder}")


def _deepest(counters: Counters) -> int:
    return sum(map(bool, counters.accepted))


def _looks_like_trees(counters: Counters) -> bool:
    """A tree's counters go up to its budget, far past its depth."""
    return len(counters.accepted) > max(LONGEST_CHAIN, 2 * _deepest(counters))


def _always_drafted(counters: Counters) -> list[int]:
    """The accepted counts, as far as drafts reach. A draft that ends early would look like a rejection."""
    if not any(counters.verified):
        return counters.accepted
    drafted = takewhile(lambda count: count >= NEARLY_ALL * counters.rounds, counters.verified)
    return counters.accepted[: len(list(drafted))]


def _served_model(counters: Counters) -> ServedModel:
    """One empty depth is kept, and no more."""
    rounds, *reached = accumulate([counters.rounds, *counters.accepted[: _deepest(counters) + 1]], min)
    survival = [count / rounds for count in reached]
    return ServedModel(rounds, 1 + sum(survival), survival)
