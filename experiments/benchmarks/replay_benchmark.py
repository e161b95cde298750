"""A sweep by replay, recording included, against running its points live; and its memory at more prompts."""

import gc
import random
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.speeds import PLAIN, PointResult
from ddtree.analysis.statistics import Estimate
from ddtree.analysis.sweep.merge import merge
from ddtree.analysis.sweep.prompt import prompt_files
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import Models, describe_device, lazy_models
from ddtree.experiments.record.recordings import make_recorder
from ddtree.experiments.sweep.points import live_engine, make_points
from ddtree.experiments.sweep.prompts import replay_prompts
from ddtree.experiments.sweep.report import BENCHMARK_FILE, BenchmarkResult, PeakMemory, benchmark_report
from ddtree.experiments.sweep.settings import SweepSettings
from ddtree.experiments.sweep.study import title
from ddtree.files import write_stored


class BenchmarkSection(Section):
    prompts: Count = 2
    repeats: Count = 3
    live_points: Count = 2
    scale: Count = 10


class BenchmarkSettings(SweepSettings):
    benchmark: BenchmarkSection = BenchmarkSection()


def run(settings: BenchmarkSettings, folder: Path) -> None:
    if settings.data.answers == "logged":
        raise DDTreeError("the benchmark decodes live, so it can't take data.answers=logged")
    sizes = settings.benchmark
    models = lazy_models(settings)
    requests = start_run(settings, folder, models)
    if len(requests) < (needed := sizes.prompts * sizes.scale):
        raise DDTreeError(f"the benchmark needs {needed} prompts, and the data has {len(requests)}")
    few = requests[: sizes.prompts]
    live_engine(models(), PLAIN, len(few)).warm_up([request.ids for request in few], settings.sampling)

    # This comes first, because memory that live engines leave with the allocator would hide growth.
    memory = [
        PeakMemory(len(part), _peak_mib(_sweep, settings, part, models(), folder))
        for part in (few, requests[:needed])
    ]

    rng = random.Random(0)
    replay_seconds = []
    live_seconds = []
    has_equal_rounds = []
    for _ in range(sizes.repeats):
        start = time.perf_counter()
        points = _sweep(settings, few, models(), folder)
        replay_seconds.append(time.perf_counter() - start)
        sample = _sample(points, sizes.live_points, rng)
        seconds = 0.0
        for point in sample:
            elapsed, rounds = _live(point, few, settings, models())
            seconds += elapsed
            has_equal_rounds.append(rounds == point.rounds)
        live_seconds.append(seconds / len(sample) * len(points))

    result = BenchmarkResult(
        title=title(settings),
        device=describe_device(models().target),
        points=len(points),
        prompts=len(few),
        tokens=points[0].tokens,
        repeats=sizes.repeats,
        live_points=len(has_equal_rounds),
        live_points_with_equal_rounds=sum(has_equal_rounds),
        replay_seconds=Estimate.spread(replay_seconds),
        estimated_live_seconds=Estimate.spread(live_seconds),
        estimated_ratio=Estimate.spread([a / b for a, b in zip(live_seconds, replay_seconds, strict=True)]),
        memory=memory,
    )
    write_stored(folder / BENCHMARK_FILE, result, RESULT_FORMAT)
    report = benchmark_report(result)
    report.write(folder)
    print(f"\n{report.text()}\n\nResults are in {folder}")


def _sweep(
    settings: BenchmarkSettings, requests: Sequence[Request], models: Models, folder: Path
) -> list[PointResult]:
    """Record, replay, diagnose and merge, with nothing cached."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        fresh = settings.changed(recordings={"folder": scratch, "batch_size": settings.benchmark.prompts})
        recorder = make_recorder(fresh, lambda: models)
        points, diagnosed = make_points(settings, recorder)
        files = prompt_files(Path(scratch), len(requests))
        replay_prompts(dict(zip(files, requests, strict=True)), points, diagnosed, recorder, models.tokenizer)
        return merge(files, points, diagnosed, labels=[{}] * len(files)).result.points


def _sample(points: Sequence[PointResult], count: int, rng: random.Random) -> list[PointResult]:
    """One point from each range of sizes, since cost follows size."""
    ordered = sorted(points, key=lambda point: point.nodes)
    count = min(count, len(points))
    edges = [part * len(points) // count for part in range(count + 1)]
    return [rng.choice(ordered[start:end]) for start, end in pairwise(edges)]


def _live(
    point: PointResult, requests: Sequence[Request], settings: BenchmarkSettings, models: Models
) -> tuple[float, int]:
    """The seconds and the rounds of decoding at one point."""
    prompts = [request.ids for request in requests]
    params = [request.params(settings.sampling) for request in requests]
    engine = live_engine(models, point, len(requests))
    if engine.target.device.type == "cuda":  # Compiling and capturing aren't decoding.
        engine.warm_up(prompts, params)
    start = time.perf_counter()
    outputs = engine.generate(prompts, params)
    return time.perf_counter() - start, sum(output.rounds for output in outputs)


def _peak_mib(work: Callable[..., Any], *arguments: Any) -> int:
    """The process's resident memory, sampled: the system's own peak would remember loading the models."""
    gc.collect()
    process = psutil.Process()
    done = threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work(*arguments)
    finally:
        done.set()
        watcher.join()
    return int(peak >> 20)
