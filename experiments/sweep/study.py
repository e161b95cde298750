"""A sweep from start to end, in one process or as one shard of many."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from ddtree.analysis.acceptance import accept_length_draws, stacked
from ddtree.analysis.decoded import decode, write_decoded
from ddtree.analysis.diagnosis import Findings, Verdict, tally
from ddtree.analysis.prices import H200, Prices
from ddtree.analysis.recommendation import recommend
from ddtree.analysis.replay import replay
from ddtree.analysis.report.sweep import points_csv, sweep_report, sweep_summary
from ddtree.analysis.sweep.prompt import Point, PromptResult, prompt_files, read_prompts
from ddtree.analysis.sweep.result import SWEEP_FILE, SweepResult
from ddtree.builders.adaptive import HEAD_FILE, head_file
from ddtree.experiments.data import Request
from ddtree.experiments.harness.privacy import why_peoples_text
from ddtree.experiments.harness.setup import revisions, start_run
from ddtree.experiments.harness.store import open_merged
from ddtree.experiments.record.models import Models, lazy_models
from ddtree.experiments.record.recorder import Recorder
from ddtree.experiments.record.recordings import has_recordings, identify, make_recorder
from ddtree.experiments.record.turns import conversation_numbers
from ddtree.files import atomic, write_text
from ddtree.prompts import load_tokenizer
from ddtree.recordings import Trace
from ddtree.recordings.splits import Markers, field_labels
from ddtree.recordings.stored import digest
from ddtree.sampling import continuation_settings

from .deployment import deployment
from .points import make_points, recorded_widths, served_chain
from .prompts import decode_prompts, replay_prompts
from .settings import SweepSettings
from .speed import measure

NOT_KEPT = "(An earlier version decoded this, and kept no text.)"


def run(settings: SweepSettings, folder: Path) -> None:
    models = lazy_models(settings)
    # Recordings may come from a larger machine, and replaying them loads no model.
    requests = start_run(settings, folder, models, needs_models=not has_recordings(settings))
    labels = field_labels([request.fields for request in requests], settings.split_by)
    recorder = make_recorder(settings, models)
    points, diagnosed = make_points(settings, recorder)
    if settings.sweep.shards > 1:
        folder = open_merged(
            folder.parent, settings, revisions(settings), **_shared_facts(settings, requests)
        )

    job = _Sweep(settings, folder, requests, points, diagnosed, recorder, models)
    job.count_prompts()
    if waiting := sum(not file.exists() for file in job.files):
        print(
            f"Shard {settings.sweep.shard} is done. The last shard merges {folder}; "
            f"{waiting} prompts are to come."
        )
        return

    with FileLock(folder / ".lock"):  # Two shards can end together.
        result = job.result(labels)
        result.write(folder / SWEEP_FILE)
        _copy_head(settings, folder)
        write_text(folder / "sweep.csv", points_csv(result))
        write_decoded(folder, job.decoded())
        if settings.sweep.report:
            sweep_report(result).write(folder)
    print(f"\n{sweep_summary(result).text()}\n\nResults are in {folder}")


@dataclass(frozen=True)
class _Sweep:
    settings: SweepSettings
    folder: Path
    requests: list[Request]
    points: list[Point]
    diagnosed: Point
    recorder: Recorder
    models: Callable[[], Models]

    @cached_property
    def files(self) -> list[Path]:
        return prompt_files(self.folder, len(self.requests))

    @cached_property
    def conversations(self) -> list[int]:
        return conversation_numbers(self.requests)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.settings.target.checkpoint)

    def count_prompts(self) -> None:
        """Those of this shard that have no file yet."""
        sweep = self.settings.sweep
        everything = zip(self.files, self.requests, self.conversations, strict=True)
        in_shard = {file: request for file, request, n in everything if n % sweep.shards == sweep.shard}
        todo = {file: request for file, request in in_shard.items() if not file.exists()}
        if todo and self.diagnosed.facts.replayable:
            replay_prompts(todo, self.points, self.diagnosed, self.recorder, self.tokenizer)
        elif todo:
            decode_prompts(todo, self.points, self.recorder, self.models)

    def result(self, labels: Sequence[Mapping[str, str]]) -> SweepResult:
        """From every shard's files. `labels` has each prompt's further splits."""
        settings = self.settings
        facts = self.diagnosed.facts
        points = {point.setting: point for point in self.points}
        prompts = read_prompts(self.folder, len(self.requests), list(points), has_tallies=facts.replayable)
        counts = {
            setting: stacked([prompt.histograms[index] for prompt in prompts], point.builder.max_depth)
            for index, (setting, point) in enumerate(points.items())
        }
        length = int(median(prompt.length for prompt in prompts))
        timings = measure(
            settings, self.points, self.requests, length, self.recorder, self.models, self.folder / "costs"
        )
        prices = Prices.of(timings.costs, f"this sweep's rounds on {timings.device}") or H200
        tallies = [
            each.tally.labelled(label) for each, label in zip(prompts, labels, strict=True) if each.tally
        ]
        findings = Findings.of(tallies, facts, self.conversations, prices) if tallies else None

        lengths = {setting: accept_length_draws(each, self.conversations) for setting, each in counts.items()}
        chain = served_chain(settings, self.points)
        chosen = recommend(lengths, timings.costs, deployment(settings, facts), chain)
        if findings:
            # Each recommended setting takes a pass of its own, since only the costs tell which it is.
            verdicts = {self.diagnosed.setting: findings.verdict}
            for setting in {each.setting for each in chosen if each.nodes} - verdicts.keys():
                verdicts[setting] = self._verdict(points[setting], prices)
            chosen = [replace(each, verdict=verdicts.get(each.setting)) for each in chosen]

        # A report gets sent to others, so it quotes no round of people's text.
        examples = [] if why_peoples_text(settings) else [each.example for each in prompts if each.example]
        return SweepResult(
            title=_title(settings),
            sampling=continuation_settings(settings.sampling),
            enable_thinking=settings.data.enable_thinking,
            logged_answers=any(request.answer is not None for request in self.requests),
            prompts=len(prompts),
            conversations=self.conversations if len(set(self.conversations)) < len(prompts) else [],
            median_length=length,
            method="replay" if findings else "live",
            drafter=facts,
            markers=Markers.of(self.tokenizer),
            diagnosed=self.diagnosed.setting,
            example=max(examples, key=lambda example: example.interest, default=None),
            device=timings.device,
            costs=timings.costs,
            recommendations=chosen,
        ).counted(counts, findings, [request.source for request in self.requests])

    def decoded(self) -> Iterator[tuple[str, str, str]]:
        for file, request in zip(self.files, self.requests, strict=True):
            output = PromptResult.read(file).output
            yield (
                request.source,
                decode(self.tokenizer, request.new_ids),
                NOT_KEPT if output is None else output,
            )

    def _verdict(self, point: Point, prices: Prices) -> Verdict:
        markers = Markers.of(self.tokenizer)
        traces = tqdm(self._traces(point.facts.block_size), "diagnosing the recommendation", len(self.files))
        tallies = [
            tally(trace, point.builder, replay(trace, [point.builder])[0], point.facts.window, markers)
            for trace in traces
        ]
        return Findings.of(tallies, point.facts, self.conversations, prices).verdict

    def _traces(self, block_size: int) -> Iterator[Trace]:
        """From where each shard left them. What isn't there is looked up or recorded by this one."""
        width = recorded_widths(self.points, self.diagnosed)[block_size]
        for file, request in zip(self.files, self.requests, strict=True):
            recorded_at = PromptResult.read(file).recorded_at
            files = recorded_at and recorded_at.files(self.folder, block_size)
            if files and files.recorded_width() >= width:
                yield files.read(width)
            else:
                yield self.recorder.record([request], {block_size: width})[block_size][0]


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


def _title(settings: SweepSettings) -> str:
    paths = settings.target.path, settings.needed_drafter()
    return " with ".join(Path(path.removeprefix("shipped:")).name for path in paths)
