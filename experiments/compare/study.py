"""The main job: the chosen tree beside its baselines, on the same prompts."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from ddtree.analysis.acceptance import AcceptCurve, histogram, scores
from ddtree.analysis.decoded import decode, write_decoded
from ddtree.analysis.diagnosis.counters import judge_chain
from ddtree.analysis.report import Report
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.redact import redact
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models
from ddtree.experiments.record.turns import conversation_numbers
from ddtree.files import write_stored, write_text
from ddtree.prompts import load_tokenizer
from ddtree.recordings.splits import Markers, field_labels

from .live import LiveArms
from .published import PUBLISHED_FORMAT, beside_published, find_published, published_table
from .replayed import Replayer
from .report import chain_verdict, compare_report, terminal_text
from .rows import ROW_FORMAT, Outcome
from .summary import (
    SUMMARY_FILE,
    SUMMARY_FORMAT,
    Arm,
    Summary,
    Totals,
    by_kind_of_text,
    by_source,
    deep_gains,
)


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
    names = [name for name in arm_names(settings) if name != "plain" or not is_logged]
    runner: Replayer | LiveArms
    if not is_logged:
        _announce(settings, requests, passes=1 if settings.target.backend == "vllm" else len(names))
    if is_logged or settings.target.backend == "vllm":
        runner = Replayer(settings, requests, models, tokenizer, folder)
    else:
        runner = LiveArms(models(), requests, folder)
    outcomes = runner.outcomes(names)

    summary = _summary(settings, requests, runner, outcomes, Markers.of(tokenizer), labels)
    write_stored(folder / SUMMARY_FILE, summary, SUMMARY_FORMAT)
    _write_texts(folder, outcomes, requests, settings.tree.name, tokenizer)
    compare_report(summary).write(folder)
    print(f"\n{terminal_text(summary)}")
    if published and settings.drafter.path is not None and not is_logged:
        beside = beside_published(published, runner.outcomes)
        write_stored(folder / "published.json", beside, PUBLISHED_FORMAT)
        print(f"{published_table(beside)}\n")
    if settings.drafter.path is not None:
        print(Report("", [chain_verdict(summary)]).text())
        print(f"  To learn why rounds stop, and what to serve:\n{_sweep_command()}\n")
    print(f"Results are in {folder}")


def arm_names(settings: Settings) -> list[str]:
    if settings.drafter.path is None:
        return ["plain"]
    return list(dict.fromkeys([*settings.baselines, settings.tree.name]))


def _announce(settings: Settings, requests: Sequence[Request], passes: int) -> None:
    tokens = sum(request.params(settings.sampling).max_tokens for request in requests)
    each = f", {tokens:,} for each of {passes} arms" if passes > 1 else ""
    print(f"decode:  up to {passes * tokens:,} tokens{each}; data.limit and sampling.max_tokens lower that")


def _sweep_command() -> str:
    """This run's command, with the sweep as a further preset and a folder of its own."""
    overrides = list(HydraConfig.get().overrides.task)
    presets = [each.partition("=")[2].strip("[]") for each in overrides if each.startswith("+experiment=")]
    others = [each for each in overrides if not each.startswith(("+experiment=", "study="))]
    experiment = f"+experiment=[{','.join(presets)},sweep]" if presets else "+experiment=sweep"
    return shlex.join(redact(["python", "-m", "ddtree.run", experiment, *others]))


def _summary(
    settings: Settings,
    requests: Sequence[Request],
    runner: Replayer | LiveArms,
    outcomes: Mapping[str, Outcome],
    markers: Markers,
    labels: Sequence[Mapping[str, str]],
) -> Summary:
    is_logged = settings.data.answers == "logged"
    conversations = conversation_numbers(requests) if is_logged else []
    predicted = runner.predict(outcomes) if isinstance(runner, Replayer) and not is_logged else {}
    # Replayed arms all follow one text, so none of them can differ from plain decoding.
    plain = outcomes.get("plain") if isinstance(runner, LiveArms) else None
    arms = {}
    trees = []
    for name, outcome in outcomes.items():
        rows = outcome.rows
        splits = by_kind_of_text(rows, markers, labels)
        histograms = [histogram(row.accept_lengths) for row in rows]
        trees += [(name, outcome.budget, histograms)] if outcome.budget else []
        arms[name] = Arm(
            **vars(Totals.of(rows, outcome.depth)),
            budget=outcome.budget,
            sources=by_source(rows, outcome.depth),
            phases=splits.pop("phase"),
            splits=splits,
            acceptance=AcceptCurve.of(histograms, outcome.depth, conversations),
            predicted=predicted.get(name),
        )
        if plain and isinstance(runner, LiveArms):
            equal = sum(row.token_ids == other.token_ids for row, other in zip(rows, plain.rows, strict=True))
            differences = runner.differences(rows, plain.rows)
            arms[name] = replace(arms[name], prompts_equal_to_plain=equal, differences=differences)
    summary = Summary(
        title=f"{Path(settings.target.path).name}, {len(requests)} prompts",
        enable_thinking=settings.data.enable_thinking,
        logged_answers=is_logged,
        arms=arms,
        conversations=conversations,
        block_end=runner.block_end,
        table=scores(trees, [request.source for request in requests], conversations),
    )
    chain = outcomes.get("chain")
    if not (chain and chain.budget):
        return summary
    lengths = [row.accept_lengths for row in chain.rows]
    summary = replace(summary, verdict=judge_chain(lengths, chain.depth, conversations))
    tree = settings.tree.name
    return summary if tree == "chain" else replace(summary, deep_gains=deep_gains(summary, tree))


def _write_texts(
    folder: Path, outcomes: Mapping[str, Outcome], requests: Sequence[Request], tree: str, tokenizer: Any
) -> None:
    """All rows as JSON, and the chosen tree's as text to read."""
    rows = (row for outcome in outcomes.values() for row in outcome.rows)
    lines = (json.dumps({"format": ROW_FORMAT, **asdict(row)}) + "\n" for row in rows)
    write_text(folder / "generations.jsonl", "".join(lines))
    pairs = zip(requests, (outcomes.get(tree) or outcomes["plain"]).rows, strict=True)
    texts = (
        (row.source, decode(tokenizer, asked.new_ids), decode(tokenizer, row.token_ids))
        for asked, row in pairs
    )
    write_decoded(folder, texts)
