"""The main job: the chosen tree beside its baselines, on the same prompts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ddtree.analysis.acceptance import AcceptCurve, histogram
from ddtree.analysis.diagnosis.lossless import Difference, first_difference
from ddtree.analysis.report.decoded import Decoded, write_decoded
from ddtree.analysis.sweep.example import decode
from ddtree.builders import Builder
from ddtree.engine import Engine
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import Models, lazy_models
from ddtree.experiments.record.turns import conversation_numbers
from ddtree.files import read_stored, write_stored, write_text
from ddtree.prompts import load_tokenizer
from ddtree.recordings.splits import Markers, field_labels

from .published import PUBLISHED_FORMAT, beside_published, find_published, published_table
from .replayed import Replayer
from .report import compare_report, terminal_text
from .rows import ROW_FORMAT, Row, generate
from .summary import SUMMARY_FILE, SUMMARY_FORMAT, Arm, Summary, Totals, by_kind_of_text, by_source

Labels = Sequence[Mapping[str, str]]  # for each request, by kind of split


@dataclass(frozen=True)
class _ChosenBudget:
    budget: int


def run(settings: Settings, folder: Path) -> None:
    published = find_published(settings.published)
    is_logged = settings.data.answers == "logged"
    if is_logged and (settings.drafter.path is None or settings.tree.budget == 0):
        raise DDTreeError(
            "data.answers=logged scores a drafter's tree; set drafter.path, and a budget above 0"
        )
    models = lazy_models(settings)
    requests = start_run(settings, folder, models)
    labels = field_labels([request.fields for request in requests], settings.split_by)
    tokenizer = load_tokenizer(settings.target.checkpoint)
    if is_logged or settings.target.backend == "vllm":
        replayer = Replayer(settings, requests, models, tokenizer, folder)
        rows, arms = _replayed_arms(replayer, labels, is_logged)
        at_block_size = partial(_replayed_by_source, replayer)
    else:
        rows, arms = _live_arms(models(), requests, labels, folder)
        at_block_size = partial(_live_by_source, models(), requests, folder / "results")

    summary = Summary(
        title=f"{Path(settings.target.path).name}, {len(requests)} prompts",
        enable_thinking=settings.data.enable_thinking,
        logged_answers=is_logged,
        arms=arms,
    )
    write_stored(folder / SUMMARY_FILE, summary, SUMMARY_FORMAT)
    _write_texts(folder, rows, requests, settings.tree.name, tokenizer)
    compare_report(summary).write(folder)
    print(f"\n{terminal_text(summary)}\nResults are in {folder}")
    if published and settings.drafter.path is not None and not is_logged:
        comparison = beside_published(published, at_block_size)
        write_stored(folder / "published.json", comparison, PUBLISHED_FORMAT)
        print(f"\n{published_table(comparison)}")


def arm_names(settings: Settings) -> list[str]:
    if settings.drafter.path is None:
        return ["plain"]
    return list(dict.fromkeys([*settings.baselines, settings.tree.name]))


def _live_arms(
    models: Models, requests: Sequence[Request], labels: Labels, folder: Path
) -> tuple[dict[str, list[Row]], dict[str, Arm]]:
    engines = {name: _engine(models, name, requests, folder) for name in arm_names(models.settings)}
    rows = generate(engines, requests, models.settings.sampling, folder / "results")
    arms = {}
    for name, engine in engines.items():
        builder = engine.speculation.builder if engine.speculation else None
        arms[name] = _arm(rows[name], builder, labels, models.tokenizer)
        if plain_rows := rows.get("plain"):
            pairs = zip(rows[name], plain_rows, strict=True)
            equal = sum(row.token_ids == plain.token_ids for row, plain in pairs)
            differences = _differences(rows[name], plain_rows, requests, models)
            arms[name] = replace(arms[name], prompts_equal_to_plain=equal, differences=differences)
    return rows, arms


def _replayed_arms(
    replayer: Replayer, labels: Labels, is_logged: bool
) -> tuple[dict[str, list[Row]], dict[str, Arm]]:
    """All arms follow one text, so none can differ from plain decoding. Logged answers get no speed."""
    names = [name for name in arm_names(replayer.settings) if name != "plain" or not is_logged]
    points = {name: replayer.point(name) for name in names}
    rows = replayer.rows(points)
    predicted = {} if is_logged else replayer.predict(points, rows)
    arms = {}
    for name, point in points.items():
        arm = _arm(
            rows[name], point.builder, labels, replayer.tokenizer, conversation_numbers(replayer.requests)
        )
        arms[name] = replace(arm, predicted=predicted.get(name))
    return rows, arms


def _engine(models: Models, name: str, requests: Sequence[Request], folder: Path) -> Engine:
    """A budget that is chosen by timing is saved, so that a resumed run keeps it."""
    if name != "adaptive" or models.settings.tree.budget is not None:
        return models.engine(name)
    file = folder / "budget.json"
    if not file.exists():
        engine = models.engine(name)
        params = [request.params(models.settings.sampling) for request in requests]
        engine.warm_up([request.ids for request in requests], params)
        write_stored(file, _ChosenBudget(engine.budget), ROW_FORMAT)
    budget = read_stored(file, _ChosenBudget, ROW_FORMAT).budget
    print(f"budget:  {budget} nodes, the fastest on this device; tree.budget sets another")
    return models.engine(name, budget=budget)


def _arm(
    rows: Sequence[Row],
    builder: Builder | None,
    labels: Labels,
    tokenizer: Any,
    conversations: Sequence[int] = (),
) -> Arm:
    depth = builder.max_depth if builder else 0
    splits = by_kind_of_text(rows, Markers.of(tokenizer), labels)
    return Arm(
        **vars(Totals.of(rows, depth)),
        budget=builder.budget if builder else 0,
        differences=[],
        sources=by_source(rows, depth),
        phases=splits.pop("phase"),
        splits=splits,
        acceptance=AcceptCurve.of([histogram(row.accept_lengths) for row in rows], depth, conversations),
    )


def _differences(
    rows: Sequence[Row], plain_rows: Sequence[Row], requests: Sequence[Request], models: Models
) -> list[Difference]:
    found = (
        first_difference(
            models.target,
            request.ids,
            plain.token_ids,
            row.token_ids,
            request.params(models.settings.sampling),
            models.tokenizer,
            row.index,
        )
        for row, plain, request in zip(rows, plain_rows, requests, strict=True)
    )
    return [difference for difference in found if difference]


def _write_texts(
    folder: Path, rows: Mapping[str, Sequence[Row]], requests: Sequence[Request], tree: str, tokenizer: Any
) -> None:
    """All rows as JSON, and the chosen tree's as text to read."""
    lines = (json.dumps({"format": ROW_FORMAT, **asdict(row)}) + "\n" for own in rows.values() for row in own)
    write_text(folder / "generations.jsonl", "".join(lines))
    shown = rows.get(tree) or rows["plain"]
    to_text = partial(decode, tokenizer)
    pairs = zip(requests, shown, strict=True)
    write_decoded(
        folder, (Decoded(r.source, to_text(asked.new_ids), to_text(r.token_ids)) for asked, r in pairs)
    )


def _live_by_source(
    models: Models, requests: Sequence[Request], folder: Path, tree: str, block_size: int
) -> tuple[int, dict[str, float]]:
    """A tree's budget and its accept length per data set at a block size. An arm isn't run a second time."""
    engine = models.engine(tree, block_size=block_size)
    assert engine.drafter is not None
    is_arm = block_size == (models.settings.drafter.block_size or engine.drafter.block_size)
    name = tree if is_arm else f"{tree}_block{block_size}"
    rows = generate({name: engine}, requests, models.settings.sampling, folder)[name]
    return engine.budget, {source: totals.accept_length for source, totals in by_source(rows, 0).items()}


def _replayed_by_source(replayer: Replayer, tree: str, block_size: int) -> tuple[int, dict[str, float]]:
    point = replayer.point(tree, block_size)
    name = tree if point.facts == replayer.point(tree).facts else f"{tree}_block{block_size}"
    totals = by_source(replayer.rows({name: point})[name], 0)
    return point.builder.budget, {source: own.accept_length for source, own in totals.items()}
