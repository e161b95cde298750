"""A sweep, and then its recommendation timed live against other settings."""

import time
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field
from tqdm import tqdm

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.speeds import Prediction, predict
from ddtree.analysis.statistics import Estimate
from ddtree.engine import Engine
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models
from ddtree.experiments.sweep.points import live_engine
from ddtree.experiments.sweep.report import CHECK_FILE, Checked, CheckResult, check_report
from ddtree.experiments.sweep.settings import SweepSettings
from ddtree.experiments.sweep.speed import concurrencies
from ddtree.experiments.sweep.study import sweep
from ddtree.files import write_stored


class CheckSection(Section):
    prompts: Count = 3
    rivals: int = Field(default=3, ge=0)
    repeats: Count = 3


class CheckSettings(SweepSettings):
    check: CheckSection = CheckSection()


def run(settings: CheckSettings, folder: Path) -> None:
    if not concurrencies(settings) or settings.sweep.shards != 1:
        raise DDTreeError("the check needs a cost.concurrency, and runs in one shard")
    if settings.data.answers == "logged":
        raise DDTreeError(
            "the check decodes live, so it can't take data.answers=logged; use +experiment=sweep"
        )
    models = lazy_models(settings)
    swept = sweep(settings, folder, models)
    assert swept is not None
    chosen = swept.recommendations[0]
    ranked = predict(swept.points, swept.costs, (chosen.concurrency, chosen.context))
    ranked.sort(key=lambda row: row.label != chosen.label)
    tried = contenders(ranked, settings.check.rivals)

    requests = start_run(settings, folder, models)
    count = settings.check.prompts * chosen.concurrency
    from_every_set = [requests[index * len(requests) // count] for index in range(count)]
    engines = [live_engine(models(), setting, chosen.concurrency) for setting in tried]
    speeds = _tokens_per_s(engines, from_every_set, settings)
    result = CheckResult(
        title=swept.title,
        device=str(swept.device),
        concurrency=chosen.concurrency,
        prompts=count,
        repeats=settings.check.repeats,
        settings=[Checked(**vars(row), measured=speed) for row, speed in zip(tried, speeds, strict=True)],
        share_of_best=speeds[0].value / max(speed.value for speed in speeds),
    )
    write_stored(folder / CHECK_FILE, result, RESULT_FORMAT)
    report = check_report(result)
    report.write(folder, page=False)
    print(f"\n{report.text()}")


def contenders(ranked: Sequence[Prediction], rivals: int) -> list[Prediction]:
    """The first of `ranked`. Then each tree's best, plain decoding too, and the best of other budgets."""
    by_tree = {row.tree: row for row in reversed(ranked)}
    by_budget = {row.nodes: row for row in reversed(ranked) if row.tree not in ("plain", "chain")}
    others = [row for row in ranked[1:] if by_budget.get(row.nodes) is row][:rivals]
    chosen = [row for row in ranked if by_tree[row.tree] is row] + others
    return [row for place, row in enumerate(chosen) if row not in chosen[:place]]


def _tokens_per_s(
    engines: Sequence[Engine], requests: Sequence[Request], settings: CheckSettings
) -> list[Estimate]:
    prompts = [request.ids for request in requests]
    params = [request.params(settings.sampling) for request in requests]
    for engine in engines:
        engine.warm_up(prompts, params)
    speeds: list[list[float]] = [[] for _ in engines]
    for _ in tqdm(range(settings.check.repeats), "timing live"):
        for engine, runs in zip(engines, speeds, strict=True):
            start = time.perf_counter()
            tokens = sum(len(output.token_ids) for output in engine.generate(prompts, params))
            runs.append(tokens / (time.perf_counter() - start))
    return [Estimate.spread(runs) for runs in speeds]
