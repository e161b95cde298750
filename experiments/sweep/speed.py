"""What a round of each point costs on this device, in our engine or in vLLM."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import torch
from tqdm import tqdm

from ddtree.analysis.speeds import PLAIN, Cost, Load, Shape
from ddtree.analysis.statistics import Estimate
from ddtree.analysis.sweep.prompt import Point
from ddtree.builders import Builder
from ddtree.engine.timing import round_seconds
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.record.models import Models, describe_device
from ddtree.experiments.record.recorder import Recorder
from ddtree.experiments.record.step_times import COST_FORMAT, Timings, time_steps
from ddtree.files import damaged, read_stored, write_stored
from ddtree.recordings.stored import Text
from ddtree.sampling import SamplingParams
from ddtree.target.load import resolve_device

from .settings import SweepSettings


def concurrencies(settings: SweepSettings) -> list[int]:
    if settings.cost.concurrency is None:
        return [1] if resolve_device(settings.target.device).type == "cpu" else [1, 8, 32]
    return settings.cost.concurrency


def measure(
    settings: SweepSettings,
    points: Sequence[Point],
    requests: Sequence[Request],
    length: int,
    recorder: Recorder,
    models: Callable[[], Models],
    folder: Path,
) -> Timings:
    """Each load is saved in `folder` as it ends. `length` is the texts' median."""
    loads = list(product(concurrencies(settings), settings.cost.contexts or [length - 1]))
    if settings.target.backend == "vllm":
        params = requests[0].params(settings.sampling)
        return time_steps(settings, points, loads, params, settings.cost.repeats, folder)
    shapes = {PLAIN.shape, *(point.setting.shape for point in points if point.builder.budget)}
    timings = Timings(None, [])
    for concurrency, context in loads:
        file = folder / f"{concurrency}-requests-{context}-tokens.json"
        if not file.exists():
            # The text is real, because acceptance and the choice of experts are part of the cost.
            typical = sorted(requests, key=lambda request: abs(len(request.ids) - length // 2))[:concurrency]
            texts = [Text.read(text).tokens[:-1].tolist() for text in recorder.continue_prompts(typical)]
            params = typical[0].params(settings.sampling)
            costs = _costs(settings, points, models(), texts, params, (concurrency, context))
            write_stored(file, Timings(describe_device(models().target), costs), COST_FORMAT)
        saved = read_stored(file, Timings, COST_FORMAT)
        if shapes != {cost.shape for cost in saved.costs if 0 < cost.ms.low <= cost.ms.value <= cost.ms.high}:
            raise damaged(file, "it doesn't have a time for each of this sweep's points")
        timings = Timings(saved.device, timings.costs + saved.costs)
    return timings


def _costs(
    settings: SweepSettings,
    points: Sequence[Point],
    models: Models,
    texts: list[list[int]],
    params: SamplingParams,
    load: Load,
) -> list[Cost]:
    """Points that differ only in width share the cost of the widest."""
    assert models.drafter is not None
    concurrency, context = load
    by_block: dict[int, dict[Shape, Builder]] = {}
    for point in sorted(points, key=lambda point: point.builder.width):
        builders = by_block.setdefault(point.facts.block_size, {})
        if point.builder.budget:
            builders[point.setting.shape] = point.builder
    seconds: dict[Shape, list[float]] = {PLAIN.shape: []}
    for size, builders in tqdm(sorted(by_block.items()), f"timing rounds of {concurrency} requests"):
        try:
            plain, *others = round_seconds(
                models.target,
                models.drafter,
                [None, *builders.values()],
                concurrency,
                context,
                block_size=size,
                texts=texts,
                params=params,
                repeats=settings.cost.repeats,
                cuda_graphs=settings.target.cuda_graphs,
            )
        except torch.OutOfMemoryError as error:
            raise DDTreeError(
                f"out of memory with {concurrency} requests of {context} tokens; "
                "lower cost.concurrency, cost.contexts or sweep.budgets"
            ) from error
        seconds[PLAIN.shape] += plain
        seconds.update(zip(builders, others, strict=True))
    return [
        Cost(concurrency, context, *shape, Estimate.spread([1000 * each for each in times]))
        for shape, times in seconds.items()
    ]
