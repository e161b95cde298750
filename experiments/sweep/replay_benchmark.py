"""A sweep by replay, recording included, against running its points live; and its memory at more prompts."""

import gc
import random
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import spread
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.recordings import lazy_models, make_recorder
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.setup import Models, Request, describe_device, start_run
from ddtree.files import write_json

from .check_reports import benchmark_report
from .merge import merge
from .points import live_engine, make_points
from .prompts import replay_prompts
from .settings import SweepSettings
from .study import title


class BenchmarkSection(Section):
    prompts: Count = 2
    repeats: Count = 3
    live_points: Count = 2
    scale: Count = 10


class BenchmarkSettings(SweepSettings):
    benchmark: BenchmarkSection = BenchmarkSection()


def run(settings: BenchmarkSettings, folder: Path) -> None:
    sizes, models = settings.benchmark, lazy_models(settings)
    requests = start_run(settings, folder, models)
    if len(requests) < (needed := sizes.prompts * sizes.scale):
        raise DDTreeError(f"the benchmark needs {needed} prompts, and the data has {len(requests)}")
    few, params = requests[: sizes.prompts], settings.sampling
    prompts = [request.ids for request in few]
    live_engine(models(), {"tree": "plain"}, len(few)).warm_up(prompts, params)

    # First, because memory that live engines leave with the allocator would hide growth.
    memory = [
        {"prompts": len(part), "peak_mib": _peak_mib(_sweep, settings, part, models(), folder)}
        for part in (few, requests[:needed])
    ]

    draw, replayed, live, equal = random.Random(0), [], [], 0
    for _ in range(sizes.repeats):
        start = time.perf_counter()
        points = _sweep(settings, few, models(), folder)
        replayed.append(time.perf_counter() - start)
        # One point from each range of sizes, since cost follows size.
        ordered, count = sorted(points, key=lambda p: p["nodes"]), min(sizes.live_points, len(points))
        seconds = 0.0
        for part in range(count):
            point = draw.choice(ordered[part * len(points) // count : (part + 1) * len(points) // count])
            engine = live_engine(models(), point, len(few))
            if engine.target.device.type == "cuda":  # compiling and capturing aren't decoding
                engine.warm_up(prompts, params)
            start = time.perf_counter()
            outputs = engine.generate(prompts, params)
            seconds += time.perf_counter() - start
            equal += sum(output.rounds for output in outputs) == point["rounds"]
        live.append(seconds / count * len(points))

    result = {
        "format": RESULT_FORMAT,
        "title": title(settings),
        "device": describe_device(models().target),
        "points": len(points),
        "prompts": len(few),
        "tokens": points[0]["tokens"],
        "repeats": sizes.repeats,
        "live_points": count * sizes.repeats,
        "live_points_with_equal_rounds": equal,
        "replay_seconds": spread(replayed),
        "estimated_live_seconds": spread(live),
        "estimated_ratio": spread([a / b for a, b in zip(live, replayed, strict=True)]),
        "memory": memory,
    }
    write_json(folder / "replay_benchmark.json", result)
    report = benchmark_report(result)
    report.write(folder)
    print(f"\n{report.text()}\n\nResults are in {folder}")


def _sweep(
    settings: BenchmarkSettings, requests: Sequence[Request], models: Models, folder: Path
) -> list[Any]:
    """Record, replay, diagnose and merge, with nothing cached."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        fresh = settings.changed(recordings={"folder": scratch, "batch_size": settings.benchmark.prompts})
        recorder = make_recorder(fresh, lambda: models)
        points, focus = make_points(settings, recorder)
        todo = {Path(scratch) / f"{index}.json": request for index, request in enumerate(requests)}
        replay_prompts(todo, points, focus, recorder, models.tokenizer)
        return list(merge(list(todo), points, focus)["points"])


def _peak_mib(work: Callable[..., Any], *arguments: Any) -> int:
    """The process's resident memory, sampled: the system's own peak would remember loading the models."""
    gc.collect()
    process, done = psutil.Process(), threading.Event()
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
