"""The main job: the chosen tree beside its baselines, on the same prompts."""

import json
import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ddtree.analysis.diagnosis.lossless import first_difference
from ddtree.analysis.diagnosis.thinking import by_phase, think_markers
from ddtree.analysis.report import Report
from ddtree.analysis.statistics import survival
from ddtree.engine import Engine
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import Models, Request, start_run
from ddtree.files import check_format, write_json, write_text
from ddtree.hub import read_json
from ddtree.sampling import SamplingParams

from .published import beside_published, find_published, published_table
from .report import arms_table, compare_report, differences_section

SUMMARY_FORMAT = 1
ROW_FORMAT = 1
SHOWN_DIFFERENCES = 3  # per arm, in the terminal
Row = dict[str, Any]  # one arm's result for one prompt


def run(settings: Settings, folder: Path) -> None:
    names, params, models = arm_names(settings), settings.sampling, cache(lambda: Models.load(settings))
    published = find_published(settings.published)
    requests = start_run(settings, folder, models)
    engines = {name: _engine(models(), name, requests, folder) for name in names}
    rows = generate(engines, requests, params, folder / "results")

    arms = {
        name: summarise(rows[name], rows.get("plain"), _depth(engine)) for name, engine in engines.items()
    }
    markers = think_markers(models().tokenizer)
    for name, arm in arms.items():
        arm["budget"] = engines[name].budget
        arm["phases"] = by_phase(rows[name], markers)
        arm["differences"] = _differences(rows[name], rows.get("plain", rows[name]), models(), params)
    summary = {
        "format": SUMMARY_FORMAT,
        "title": f"{Path(settings.target.path).name}, {len(requests)} prompts",
        "enable_thinking": settings.data.enable_thinking,
        "arms": arms,
    }
    write_json(folder / "summary.json", summary)
    write_text(
        folder / "generations.jsonl", "".join(json.dumps(r) + "\n" for name in names for r in rows[name])
    )
    compare_report(summary).write(folder)
    print(f"\n{arms_table(arms).text()}")
    if section := differences_section(arms, SHOWN_DIFFERENCES):
        print(Report("", [section]).text(), end="\n\n")
    print(f"Results are in {folder}")
    if published and settings.drafter.path is not None:
        comparison = beside_published(published, partial(_by_source, models(), requests, folder / "results"))
        write_json(folder / "published.json", comparison)
        print(f"\n{published_table(comparison)}")


def _engine(models: Models, name: str, requests: Sequence[Request], folder: Path) -> Engine:
    """A budget that is chosen by timing is saved, so that a resumed run keeps it."""
    if name != "adaptive" or models.settings.tree.budget is not None:
        return models.engine(name)
    file = folder / "budget.json"
    if not file.exists():
        engine = models.engine(name)
        engine.warm_up([request.ids for request in requests], models.settings.sampling)
        write_json(file, {"format": ROW_FORMAT, "budget": engine.budget})
    budget = _read_row(file)["budget"]
    print(f"budget:  {budget} nodes, the fastest on this device; tree.budget sets another")
    return models.engine(name, budget=budget)


def _by_source(
    models: Models, requests: Sequence[Request], folder: Path, tree: str, block_size: int
) -> tuple[int, Row]:
    """A tree's budget and its totals per data set at a block size. An arm that has run isn't run again."""
    engine = models.engine(tree, block_size=block_size)
    assert engine.drafter is not None
    is_arm = block_size == (models.settings.drafter.block_size or engine.drafter.block_size)
    name = tree if is_arm else f"{tree}_block{block_size}"
    rows = generate({name: engine}, requests, models.settings.sampling, folder)[name]
    return engine.speculation.builder.budget if engine.speculation else 0, summarise(rows, None, 0)["sources"]


def arm_names(settings: Settings) -> list[str]:
    return (
        ["plain"]
        if settings.drafter.path is None
        else list(dict.fromkeys([*settings.baselines, settings.tree.name]))
    )


def _depth(engine: Engine) -> int:
    return engine.speculation.builder.max_depth if engine.speculation else 0


def generate(
    engines: dict[str, Engine], requests: Sequence[Request], params: SamplingParams, folder: Path
) -> dict[str, list[Row]]:
    """Every arm's rows. Each is saved as it ends, and those already in `folder` are not run again."""
    files = {name: [folder / name / f"{i:06d}.json" for i in range(len(requests))] for name in engines}
    for engine in engines.values():
        engine.warm_up([request.ids for request in requests], params)
    batch_size = next(iter(engines.values())).batch_size
    turn = 1 if batch_size == 1 else 4 * batch_size  # arms take turns, so a slow spell hits them alike
    done = sum(file.exists() for arm in files.values() for file in arm)
    with tqdm(total=len(engines) * len(requests), initial=done, desc="generating") as progress:
        for first in range(0, len(requests), turn):
            for name, engine in engines.items():
                todo = [
                    i for i in range(first, min(first + turn, len(requests))) if not files[name][i].exists()
                ]
                if batch_size > 1:  # a last or resumed batch may be smaller, and need new buffers
                    engine.warm_up([requests[i].ids for i in todo], params)
                start = time.perf_counter()
                for place, output in engine.as_completed([requests[i].ids for i in todo], params):
                    seconds, index = time.perf_counter() - start, todo[place]
                    row = {"format": ROW_FORMAT, "arm": name, "index": index, **vars(output)}
                    about = {"source": requests[index].source, "turn": requests[index].turn}
                    write_json(files[name][index], row | about | {"seconds": seconds})
                    progress.update()
                    start = time.perf_counter()
    return {name: [_read_row(file) for file in arm] for name, arm in files.items()}


def _read_row(file: Path) -> Row:
    row = read_json(file)
    check_format(file, row.get("format"), ROW_FORMAT)
    return row


def summarise(rows: Sequence[Row], plain_rows: Sequence[Row] | None, depth: int) -> dict[str, Any]:
    summary = _totals(rows, depth)
    if plain_rows is not None:
        equal = [a["token_ids"] == b["token_ids"] for a, b in zip(rows, plain_rows, strict=True)]
        summary["prompts_equal_to_plain"] = sum(equal)
    sources = dict.fromkeys(row["source"] for row in rows)
    by_source = {name: _totals([row for row in rows if row["source"] == name], depth) for name in sources}
    return summary | {"sources": by_source}


def _totals(rows: Sequence[Row], depth: int) -> dict[str, Any]:
    lengths = [length for row in rows for length in row["accept_lengths"]]
    tokens, seconds = sum(lengths), sum(row["seconds"] for row in rows)
    return {
        "prompts": len(rows),
        "tokens": tokens,
        "rounds": len(lengths),
        "accept_length": tokens / len(lengths),
        "seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "ms_per_round": 1000 * seconds / len(lengths),
        "survival": survival(lengths, depth),
    }


def _differences(
    rows: Sequence[Row], plain_rows: Sequence[Row], models: Models, params: SamplingParams
) -> list[Row]:
    found = []
    for row, other in zip(rows, plain_rows, strict=True):
        texts = row["prompt_token_ids"], other["token_ids"], row["token_ids"]
        if first := first_difference(models.target, *texts, params, models.tokenizer):
            found.append({"index": row["index"], **first})
    return found
