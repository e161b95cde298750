"""A sweep from start to end, in one process or as one shard of many."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from filelock import FileLock

from ddtree.analysis.decoded import write_decoded
from ddtree.analysis.diagnosis import Findings
from ddtree.analysis.prices import H200, Prices
from ddtree.analysis.report.sweep import points_csv, sweep_report, sweep_summary
from ddtree.analysis.sweep.folder import PromptResult, read_prompts
from ddtree.analysis.sweep.result import SWEEP_FILE, SweepResult
from ddtree.builders.adaptive import HEAD_FILE, head_file
from ddtree.experiments.data import Request
from ddtree.experiments.harness.privacy import why_peoples_text
from ddtree.experiments.harness.setup import revisions, start_run
from ddtree.experiments.harness.store import open_merged
from ddtree.experiments.record.models import lazy_models
from ddtree.experiments.record.recordings import has_recordings, identify
from ddtree.files import atomic, write_text
from ddtree.recordings.splits import field_labels
from ddtree.recordings.stored import digest
from ddtree.sampling import continuation_settings

from .prompts import Sweep
from .settings import SweepSettings
from .speed import measure, recommendations


def run(settings: SweepSettings, folder: Path) -> None:
    models = lazy_models(settings)
    # Recordings may come from a larger machine, and replaying them loads no model.
    requests = start_run(settings, folder, models, needs_models=not has_recordings(settings))
    labels = field_labels([request.fields for request in requests], settings.split_by)
    sweep = Sweep(settings, requests, models, folder)
    if settings.sweep.shards > 1:  # Only now, so that a refused point or head leaves no folder behind.
        shared = _shared_facts(settings, requests)
        folder = sweep.folder = open_merged(folder.parent, settings, revisions(settings), **shared)
    sweep.count_prompts()
    if waiting := sum(not file.exists() for file in sweep.files):
        shard = settings.sweep.shard
        print(f"Shard {shard} is done. The last shard merges {folder}; {waiting} prompts are to come.")
        return

    with FileLock(folder / ".lock"):  # Two shards can end together.
        result = _merged(sweep, labels)
        result.write(folder / SWEEP_FILE)
        _copy_head(settings, folder)
        write_text(folder / "sweep.csv", points_csv(result))
        outputs = (PromptResult.read(file).output for file in sweep.files)
        write_decoded(folder, sweep.tokenizer, requests, outputs)
        if settings.sweep.report:
            sweep_report(result).write(folder)
    print(f"\n{sweep_summary(result).text()}\n\nResults are in {folder}")


def _merged(sweep: Sweep, labels: Sequence[Mapping[str, str]]) -> SweepResult:
    """From every shard's files. `labels` has each prompt's further splits."""
    settings = sweep.settings
    facts = sweep.diagnosed.facts
    depths = {each.setting: min(each.builder.max_depth, each.facts.depth) for each in sweep.points.values()}
    prompts, counts = read_prompts(sweep.folder, len(sweep.files), depths)
    length = int(median(prompt.length for prompt in prompts))
    timings = measure(sweep, length)
    prices = Prices.of(timings.costs, f"this sweep's rounds on {timings.device}") or H200
    tallies = [each.tally.labelled(label) for each, label in zip(prompts, labels, strict=True)]
    findings = Findings.of(tallies, facts, sweep.conversations, prices)
    chosen = recommendations(sweep, counts, timings.costs)
    # Each recommended setting takes a pass of its own, since only the costs tell which it is.
    verdicts = {sweep.diagnosed.setting: findings.verdict}
    for setting in {each.setting for each in chosen if each.nodes} - verdicts.keys():
        verdicts[setting] = sweep.verdict(sweep.points[setting], prices)
    # A report gets sent to others, so it quotes no round of people's text.
    examples = [] if why_peoples_text(settings) else [each.example for each in prompts]
    paths = settings.target.path, settings.needed_drafter()
    return SweepResult(
        title=" with ".join(Path(path.removeprefix("shipped:")).name for path in paths),
        sampling=continuation_settings(settings.sampling),
        enable_thinking=settings.data.enable_thinking,
        logged_answers=any(request.answer is not None for request in sweep.requests),
        prompts=len(prompts),
        conversations=sweep.conversations if len(set(sweep.conversations)) < len(prompts) else [],
        median_length=length,
        diagnosis=findings.diagnosis,
        verdict=findings.verdict,
        drafter=facts,
        markers=sweep.markers,
        diagnosed=sweep.diagnosed.setting,
        example=max(examples, key=lambda example: example.interest, default=None),
        device=timings.device,
        costs=timings.costs,
        recommendations=[replace(each, verdict=verdicts.get(each.setting)) for each in chosen],
    ).counted(counts, findings.acceptance.histograms, [request.source for request in sweep.requests])


def _copy_head(settings: SweepSettings, folder: Path) -> None:
    """Replay from Python takes the head from here. The copy is no more readable than the original."""
    if original := head_file(settings.drafter.checkpoint, settings.drafter.head):
        with atomic(folder / HEAD_FILE) as partial:
            partial.touch(original.stat().st_mode & 0o644 | 0o600)
            shutil.copyfile(original, partial)


def _shared_facts(settings: SweepSettings, requests: Sequence[Request]) -> dict[str, str]:
    """What the shards of one sweep agree on, beside their settings."""
    prompts = [
        [request.new_ids, dict(request.sampling), request.answer]
        if request.sampling or request.answer
        else request.ids
        for request in requests
        if request.turn == 1 or request.answer
    ]
    return {"prompts": digest(prompts), "models": digest(identify(settings))}
