"""What a sweep keeps of one prompt, in prompts/INDEX.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddtree.builders import Builder, TreeSpec
from ddtree.files import damaged, read_stored, write_stored
from ddtree.recordings import DrafterFacts, RecordedAt, Rounds, Trace
from ddtree.recordings.splits import Markers

from ..acceptance import histogram
from ..decoded import decode
from ..diagnosis import Tally, tally
from ..replay import replay
from ..speeds import Setting
from .example import ExampleRound, example_round

PROMPT_FORMAT = 1


@dataclass(frozen=True)
class Point:
    """One setting of a sweep, ready to replay."""

    spec: TreeSpec
    facts: DrafterFacts
    builder: Builder

    @property
    def setting(self) -> Setting:
        return Setting.of(self.spec, self.facts, self.builder)


@dataclass(frozen=True)
class PromptResult:
    length: int  # of the prompt and output together
    histograms: list[list[int]]  # for each point, item n - 1 counts the rounds that emitted n tokens
    # A drafter that runs live gives none of the next three, and version 0.1.0 stored only the first two.
    tally: Tally | None = None
    example: ExampleRound | None = None
    recorded_at: RecordedAt | None = None
    output: str | None = None
    key: str | None = None  # of the row, by which runs are paired

    @classmethod
    def read(cls, file: Path) -> "PromptResult":
        return read_stored(file, cls, PROMPT_FORMAT)

    def write(self, file: Path) -> None:
        write_stored(file, self, PROMPT_FORMAT)


def prompt_files(sweep_folder: Path, prompts: int) -> list[Path]:
    return [sweep_folder / "prompts" / f"{index:06d}.json" for index in range(prompts)]


def read_prompts(
    folder: Path, count: int, settings: Sequence[Setting], has_tallies: bool
) -> list[PromptResult]:
    """Of a sweep of these settings, without their outputs' text."""
    prompts = []
    for file in prompt_files(folder, count):
        prompt = PromptResult.read(file)
        pairs = zip(prompt.histograms, settings, strict=False)
        fit = all(0 < len(counts) <= setting.nodes + 1 for counts, setting in pairs)
        if not fit or len(prompt.histograms) != len(settings):
            raise damaged(file, "its histograms are not those of this sweep's points")
        if has_tallies and not (prompt.tally and prompt.example):
            raise damaged(file, "it has no tally or no example")
        prompts.append(replace(prompt, output=None))
    return prompts


def replay_prompt(
    traces: Mapping[int, Trace], points: Sequence[Point], diagnosed: Point, markers: Markers, tokenizer: Any
) -> PromptResult:
    """`traces` has the prompt at each block size."""
    everything = [*points, diagnosed]
    rounds: dict[int, Rounds] = {}
    for size, trace in traces.items():
        builders = {i: point.builder for i, point in enumerate(everything) if point.facts.block_size == size}
        rounds.update(zip(builders, replay(trace, list(builders.values())), strict=True))
    trace = traces[diagnosed.facts.block_size]
    diagnosed_rounds = rounds[len(points)]
    return PromptResult(
        length=len(trace.tokens),
        histograms=[histogram(rounds[index].emitted) for index in range(len(points))],
        tally=tally(trace, diagnosed.builder, diagnosed_rounds, diagnosed.facts.window, markers),
        example=example_round(trace, diagnosed.builder, diagnosed_rounds, tokenizer),
        output=decode(tokenizer, trace.output.tolist()),
    )
