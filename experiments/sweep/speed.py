"""What a round of each point costs on this device, and so what to serve."""

import site
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from tqdm import tqdm

from ddtree.analysis.acceptance import accept_length_draws
from ddtree.analysis.points import PLAIN, Points, Shape
from ddtree.analysis.prices import Cost, times_by_load
from ddtree.analysis.recommendation import Recommendation, recommend
from ddtree.analysis.statistics import Estimate
from ddtree.builders import TREES, Builder
from ddtree.engine.timing import round_seconds
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.record.models import describe_device
from ddtree.experiments.record.step_times import COST_FORMAT, Timings, speculation, time_steps
from ddtree.files import damaged, read_stored, write_stored
from ddtree.recordings.stored import Text
from ddtree.target.load import resolve_device

from .prompts import Sweep


def measure(sweep: Sweep, length: int) -> Timings:
    """In our engine or in vLLM. Each load is saved as it ends. `length` is the texts' median."""
    settings = sweep.settings
    concurrencies = settings.cost.concurrency
    if concurrencies is None:
        concurrencies = [1] if resolve_device(settings.target.device).type == "cpu" else [1, 8, 32]
    loads = list(product(concurrencies, settings.cost.contexts or [length - 1]))
    folder = sweep.folder / "costs"
    if settings.target.backend == "vllm":
        params = sweep.requests[0].params(settings.sampling)
        return time_steps(settings, list(sweep.points.values()), loads, params, settings.cost.repeats, folder)
    shapes = {PLAIN.shape, *(setting.shape for setting in sweep.points if setting.nodes)}
    timings = Timings(None, [])
    for concurrency, context in loads:
        file = folder / f"{concurrency}-requests-{context}-tokens.json"
        if not file.exists():
            write_stored(file, _time_rounds(sweep, concurrency, context, length), COST_FORMAT)
        saved = read_stored(file, Timings, COST_FORMAT)
        if shapes != {cost.shape for cost in saved.costs if 0 < cost.ms.low <= cost.ms.value <= cost.ms.high}:
            raise damaged(file, "it doesn't have a time for each of this sweep's points")
        timings = Timings(saved.device, timings.costs + saved.costs)
    return timings


def _time_rounds(sweep: Sweep, concurrency: int, context: int, length: int) -> Timings:
    """Points that differ only in width share the cost of the widest."""
    # The text is real, because acceptance and the choice of experts are part of the cost.
    typical = sorted(sweep.requests, key=lambda request: abs(len(request.ids) - length // 2))[:concurrency]
    texts = [Text.read(text).tokens[:-1].tolist() for text in sweep.recorder.continue_prompts(typical)]
    models = sweep.models()
    assert models.drafter is not None
    by_block: dict[int, dict[Shape, Builder]] = {}
    for point in sorted(sweep.points.values(), key=lambda point: point.builder.width):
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
                params=typical[0].params(sweep.settings.sampling),
                repeats=sweep.settings.cost.repeats,
                cuda_graphs=sweep.settings.target.cuda_graphs,
            )
        except torch.OutOfMemoryError as error:
            raise DDTreeError(
                f"out of memory with {concurrency} requests of {context} tokens; "
                "lower cost.concurrency, cost.contexts or sweep.budgets"
            ) from error
        seconds[PLAIN.shape] += plain
        seconds.update(zip(builders, others, strict=True))
    ms = {shape: Estimate.spread([1000 * each for each in times]) for shape, times in seconds.items()}
    costs = [Cost(concurrency, context, *shape, spread) for shape, spread in ms.items()]
    return Timings(describe_device(models.target), costs)


def recommendations(sweep: Sweep, counts: Points, costs: list[Cost]) -> list[Recommendation]:
    """One for each load that was timed."""
    # The chain of today is the one that the user has named, or else the longest, at its smallest block.
    tokens = sweep.settings.sweep.served_chain
    chains = [each for each in counts if each.tree == "chain" and each.nodes and tokens in (None, each.nodes)]
    chain = min(chains, key=lambda chain: (-chain.nodes, chain.block_size or 0), default=None)
    lengths = {setting: accept_length_draws(each, sweep.conversations) for setting, each in counts.items()}
    chosen = (recommend(lengths, load, ms, chain) for load, ms in times_by_load(costs).items())
    return [deployed(each, sweep.settings, sweep.diagnosed.facts.reads_target) for each in chosen]


def deployed(chosen: Recommendation, settings: Settings, is_block_drafter: bool) -> Recommendation:
    """With the flag by which a server that starts in any folder finds what was measured."""
    drafter = settings.drafter
    if not is_block_drafter:
        return replace(chosen, obstacle="the vLLM plugin takes block drafters only")
    if drafter.min_confidence:
        obstacle = "the vLLM plugin has no drafter.min_confidence, so sweep without it to serve"
        return replace(chosen, obstacle=obstacle)
    if not chosen.nodes:
        return chosen
    config = speculation(settings, chosen, size="fixed")
    if str(drafter.path).startswith("shipped:"):
        config["model"] = drafter.path  # Results outlive this installation's path.
    python_path = None if chosen.tree in TREES else _import_folder(chosen.tree)
    return replace(chosen, speculative_config=config, python_path=python_path)


def _import_folder(tree: str) -> str | None:
    """The folder that a user's tree was imported from, unless it is installed."""
    package = sys.modules[tree.replace(":", ".").partition(".")[0]]
    # A package has a folder, and a lone module only a file.
    location = next(iter(getattr(package, "__path__", ())), None) or getattr(package, "__file__", None)
    if location is None:
        return None
    folder = Path(location).resolve().parent
    installed = [Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())]
    return None if folder in installed else str(folder)
