"""What a round of each point costs on this device."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ddtree.analysis.recordings import Recorder
from ddtree.analysis.recordings.trace import opened
from ddtree.analysis.statistics import spread
from ddtree.builders import Builder
from ddtree.engine.cost import round_seconds
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.setup import Models, Request, describe_device
from ddtree.files import check_format, write_json
from ddtree.hub import read_json
from ddtree.target.load import resolve_device

from .points import Point
from .settings import SweepSettings

COST_FORMAT = 1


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
) -> dict[str, Any]:
    """`device` and `costs`. Each concurrency and context is saved in `folder` as it ends."""
    contexts = settings.cost.contexts or [length - 1]
    found: dict[str, Any] = {"device": None, "costs": []}
    for batch, context in product(concurrencies(settings), contexts):
        file = folder / f"{batch}-requests-{context}-tokens.json"
        if not file.exists():
            # Real text, because acceptance and the choice of experts are part of the cost.
            near = sorted(requests, key=lambda request: abs(len(request.ids) - length // 2))[:batch]
            texts = [_read(text) for text in recorder.continue_prompts([request.ids for request in near])]
            costs = _costs(settings, points, models(), recorder, texts, batch, context)
            write_json(
                file, {"format": COST_FORMAT, "device": describe_device(models().target), "costs": costs}
            )
        saved = read_json(file)
        check_format(file, saved.get("format"), COST_FORMAT)
        found = {"device": saved["device"], "costs": found["costs"] + saved["costs"]}
    return found


def _read(file: Path) -> list[int]:
    with opened(file) as content:
        return list(content.get_tensor("tokens")[:-1].tolist())


def _costs(
    settings: SweepSettings,
    points: Sequence[Point],
    models: Models,
    recorder: Recorder,
    texts: list[list[int]],
    batch: int,
    context: int,
) -> list[dict[str, Any]]:
    """Points that differ only in width share the cost of the widest."""
    assert models.drafter is not None
    blocks: dict[int, dict[tuple[str, int], Builder]] = {}
    for point in sorted(points, key=lambda point: point.builder.width):
        shapes = blocks.setdefault(point.facts.block_size, {})
        if point.builder.budget:
            shapes[point.tree, point.builder.budget] = point.builder
    seconds: dict[tuple[str, int, int | None], list[float]] = {("plain", 0, None): []}
    for size, shapes in tqdm(sorted(blocks.items()), f"timing rounds of {batch} requests"):
        try:
            plain, *others = round_seconds(
                models.target,
                models.drafter,
                [None, *shapes.values()],
                batch,
                context,
                block_size=size,
                texts=texts,
                params=recorder.params,
                repeats=settings.cost.repeats,
                cuda_graphs=settings.target.cuda_graphs,
            )
        except torch.OutOfMemoryError as error:
            raise DDTreeError(
                f"out of memory with {batch} requests of {context} tokens; "
                "lower cost.concurrency, cost.contexts or sweep.budgets"
            ) from error
        seconds["plain", 0, None] += plain
        seconds |= {(*shape, size): times for shape, times in zip(shapes, others, strict=True)}
    where = {"concurrency": batch, "context": context}
    return [
        where | {"tree": tree, "nodes": nodes, "block_size": size, "ms": spread([1000 * t for t in times])}
        for (tree, nodes, size), times in seconds.items()
    ]
