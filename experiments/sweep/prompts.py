"""A sweep's points, and their rounds on each prompt, which are saved a file per prompt."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from ddtree.analysis.acceptance import histogram
from ddtree.analysis.decoded import decode
from ddtree.analysis.diagnosis import Findings, Verdict, tally
from ddtree.analysis.points import Point, Setting
from ddtree.analysis.prices import Prices
from ddtree.analysis.replay import replay
from ddtree.analysis.sweep.example import example_round
from ddtree.analysis.sweep.folder import PromptResult, prompt_files
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.experiments.data import Request
from ddtree.experiments.record.models import Models, load_head
from ddtree.experiments.record.recordings import make_recorder
from ddtree.experiments.record.turns import resampling_units
from ddtree.prompts import load_tokenizer
from ddtree.recordings import RecordedAt, Rounds
from ddtree.recordings.splits import Markers

from .settings import SweepSettings

DIAGNOSIS_WIDTH = 16  # for top-k recall, however narrow the trees are


class Sweep:
    def __init__(
        self, settings: SweepSettings, requests: Sequence[Request], models: Callable[[], Models], folder: Path
    ) -> None:
        self.settings = settings
        self.requests = requests
        self.models = models
        self.folder = folder
        self.conversations = resampling_units(requests)
        self.recorder = make_recorder(settings, models)
        self.tokenizer = load_tokenizer(settings.target.checkpoint)
        self.markers = Markers.of(self.tokenizer)

        self.diagnosed = self._point(settings.tree_spec)
        facts = self.diagnosed.facts
        specs = settings.grid()
        if tokens := settings.sweep.served_chain:
            # vLLM drafts a chain with the smallest block that holds it.
            specs.append(TreeSpec("chain", tokens, None, tokens + facts.block_size - facts.depth))
        # A block size of null and the drafter's own are the same point.
        self.points = {point.setting: point for point in map(self._point, specs)}
        self.widths = {facts.block_size: DIAGNOSIS_WIDTH}  # the candidates that each block size needs
        for point in (self.diagnosed, *self.points.values()):
            size = point.facts.block_size
            self.widths[size] = max(self.widths.get(size, 1), point.builder.width)

    @property
    def files(self) -> list[Path]:
        return prompt_files(self.folder, len(self.requests))

    @cached_property
    def _head(self) -> AdaptiveHead:
        return load_head(self.settings)

    def _point(self, spec: TreeSpec) -> Point:
        return Point.of(spec, self.recorder.facts(spec.block_size), self._head if spec.is_adaptive else None)

    def count_prompts(self) -> None:
        """Those of this shard that have no file yet."""
        sweep = self.settings.sweep
        everything = zip(self.files, self.requests, self.conversations, strict=True)
        in_shard = {file: request for file, request, n in everything if n % sweep.shards == sweep.shard}
        todo = {file: request for file, request in in_shard.items() if not file.exists()}
        if not todo:
            return
        recordings = self.recorder.record(list(todo.values()), self.widths)
        setting, facts, builder = self.diagnosed.setting, self.diagnosed.facts, self.diagnosed.builder
        points = self.points | {setting: self.diagnosed}
        for index, (file, request) in enumerate(tqdm(todo.items(), "replaying")):
            traces = {size: recording[index] for size, recording in recordings.items()}
            rounds: dict[Setting, Rounds] = {}
            for size, trace in traces.items():
                builders = {each: point.builder for each, point in points.items() if each.block_size == size}
                rounds.update(zip(builders, replay(trace, list(builders.values())), strict=True))
            trace = traces[facts.block_size]
            PromptResult(
                length=len(trace.tokens),
                histograms=[histogram(rounds[each].emitted) for each in self.points],
                tally=tally(trace, builder, rounds[setting], facts.window, self.markers),
                example=example_round(trace, builder, rounds[setting], self.tokenizer),
                recorded_at=RecordedAt.of(recordings[facts.block_size].requests[index], self.folder),
                output=decode(self.tokenizer, trace.output.tolist()),
                key=request.key,
            ).write(file)

    def verdict(self, point: Point, prices: Prices) -> Verdict:
        """From the traces where each shard left them. Any that is gone is looked up or recorded again."""
        size = point.facts.block_size
        width = self.widths[size]
        tallies = []
        for file, request in zip(tqdm(self.files, "diagnosing"), self.requests, strict=True):
            recorded_at = PromptResult.read(file).recorded_at
            files = recorded_at.files(self.folder, size) if recorded_at else None
            if files is None or files.recorded_width() < width:
                (files,) = self.recorder.record([request], {size: width})[size].requests
            trace = files.read(width)
            (rounds,) = replay(trace, [point.builder])
            tallies.append(tally(trace, point.builder, rounds, point.facts.window, self.markers))
        return Findings.of(tallies, point.facts, self.conversations, prices).verdict
