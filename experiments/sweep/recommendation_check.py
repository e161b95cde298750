"""A sweep, and then its recommendation timed live against other settings."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
from tqdm import tqdm

from ddtree.analysis.recommendation import predict
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import spread
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.recordings import lazy_models
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.setup import start_run
from ddtree.files import write_json

from .check_reports import check_report
from .points import live_engine
from .settings import SweepSettings
from .speed import concurrencies
from .study import sweep


class CheckSection(Section):
    prompts: Count = 3
    rivals: int = Field(3, ge=0)
    repeats: Count = 3


class CheckSettings(SweepSettings):
    check: CheckSection = CheckSection()


def run(settings: CheckSettings, folder: Path) -> None:
    if not concurrencies(settings) or settings.sweep.shards != 1:
        raise DDTreeError("the check needs a cost.concurrency, and runs in one shard")
    models, params = lazy_models(settings), settings.sampling
    found = sweep(settings, folder, models)
    assert found is not None
    batch, context = (found["recommendations"][0][name] for name in ("concurrency", "context"))
    tried = contenders(predict(found["points"], found["costs"], batch, context), settings.check.rivals)
    requests, count = start_run(settings, folder, models), settings.check.prompts * batch
    prompts = [requests[index * len(requests) // count].ids for index in range(count)]  # from every data set

    engines = [live_engine(models(), setting, batch) for setting in tried]
    for engine in engines:
        engine.warm_up(prompts, params)
    speeds: list[list[float]] = [[] for _ in engines]
    for _ in tqdm(range(settings.check.repeats), "timing live"):
        for engine, runs in zip(engines, speeds, strict=True):
            start = time.perf_counter()
            tokens = sum(len(output.token_ids) for output in engine.generate(prompts, params))
            runs.append(tokens / (time.perf_counter() - start))

    rows = [setting | {"measured": spread(runs)} for setting, runs in zip(tried, speeds, strict=True)]
    result = {
        "format": RESULT_FORMAT,
        "title": found["title"],
        "device": found["device"],
        "concurrency": batch,
        "prompts": count,
        "repeats": settings.check.repeats,
        "settings": rows,
        "share_of_best": rows[0]["measured"]["value"] / max(row["measured"]["value"] for row in rows),
    }
    write_json(folder / "recommendation_check.json", result)
    report = check_report(result)
    report.write(folder, page=False)
    print(f"\n{report.text()}")


def contenders(ranked: Sequence[dict[str, Any]], rivals: int) -> list[dict[str, Any]]:
    """The recommendation first. Then each tree's best, plain decoding too, and the best of other budgets."""
    by_tree = {row["tree"]: row for row in reversed(ranked)}
    by_budget = {row["nodes"]: row for row in reversed(ranked) if row["tree"] not in ("plain", "chain")}
    others = [row for row in ranked[1:] if by_budget.get(row["nodes"]) is row][:rivals]
    chosen = [row for row in ranked if by_tree[row["tree"]] is row] + others
    return [row for place, row in enumerate(chosen) if row not in chosen[:place]]
