"""The time and memory of `+experiment=diagnose`, on recordings that repeat a few real answers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.builders.adaptive import head_file
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.errors import DDTreeError
from ddtree.experiments.diagnose.report import BENCHMARK_FILE, BenchmarkResult, Timing, benchmark_report
from ddtree.experiments.harness.schema import Count, OneOrMore, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models, load_head
from ddtree.experiments.record.recordings import record
from ddtree.files import write_stored
from ddtree.recordings import Rounds, Trace

from .imitation import imitated_server, write_as_served

# These are made up, so that the run has a recommendation to work out.
STEP_SECONDS = {nodes: {1: 0.015 + 0.0001 * nodes} for nodes in (0, 3, 7, 15, 31, 63)}
WATCH_SECONDS = 0.05


class BenchmarkSection(Section):
    tokens: OneOrMore[Count]
    overrides: list[str]


class BenchmarkSettings(Settings):
    benchmark: BenchmarkSection


def run(settings: BenchmarkSettings, folder: Path) -> None:
    models = lazy_models(settings)
    recording = record(settings, start_run(settings, folder, models), LATTICE_WIDTH, models)
    head = load_head(settings)
    builder = settings.tree_spec.builder(recording.facts.depth, head)
    server = imitated_server(
        settings.tree.name, builder, recording.facts, recording.width, head.sources.vocab_size, STEP_SECONDS
    )
    answered = [(trace, replay(trace, [builder])[0]) for trace in recording]

    timings = []
    for tokens in settings.benchmark.tokens:
        requests = list(_repeated(answered, tokens))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            traffic = Path(scratch, "traffic")
            write_as_served(
                traffic, server, requests, head_file(settings.needed_drafter(), settings.drafter.head)
            )
            timings.append(_time(requests, traffic, settings.benchmark.overrides))

    result = BenchmarkResult(f"Served by {settings.tree.name} with {builder.budget} nodes", timings)
    write_stored(folder / BENCHMARK_FILE, result, RESULT_FORMAT)
    report = benchmark_report(result)
    report.write(folder)
    print(f"\n{report.text()}\n\nResults are in {folder}")


def _repeated(answered: Sequence[tuple[Trace, Rounds]], tokens: int) -> Iterator[tuple[Trace, Rounds]]:
    for trace, rounds in cycle(answered):
        if tokens <= 0:
            return
        tokens -= len(trace.output)
        yield trace, rounds


def _time(requests: Sequence[tuple[Trace, Rounds]], traffic: Path, overrides: Sequence[str]) -> Timing:
    """Memory is sampled, since the system's own peak for a child counts what its parent held."""
    paths = {"recording": traffic, "hydra.run.dir": traffic.with_name("diagnosis")}
    command = [sys.executable, "-m", "ddtree.run", "+experiment=diagnose", *overrides]
    command += [f"{key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in paths.items()]
    before = os.times()
    start = time.perf_counter()
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(WATCH_SECONDS)
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
    seconds = time.perf_counter() - start
    after = os.times()
    if process.returncode:
        raise DDTreeError(f"the diagnosis ended with status {process.returncode}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Timing(
        tokens=sum(len(trace.output) for trace, _ in requests),
        rounds=sum(len(rounds.emitted) for _, rounds in requests),
        recording_mb=round(sum(file.stat().st_size for file in traffic.glob("*/*")) / 1e6, 1),
        seconds=round(seconds, 1),
        cpu_seconds=round(cpu_seconds, 1),
        peak_mib=peak >> 20,
    )
