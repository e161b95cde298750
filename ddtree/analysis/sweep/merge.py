"""From the prompts' files to the sweep's result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddtree.files import damaged

from ..acceptance import AcceptCurve, reach_counts
from ..diagnosis import Tally, judge, summarise
from ..speeds import PointResult
from ..statistics import Bootstrap
from .example import ExampleRound
from .prompt import Point, PromptResult
from .result import SweepResult, TreeCurve, compared


@dataclass(frozen=True)
class Merged:
    result: SweepResult  # with no costs or recommendations yet
    draws: np.ndarray  # [1 + DRAWS, points]: accept lengths on the same resamples of the prompts


def merge(
    files: Sequence[Path],
    points: Sequence[Point],
    diagnosed: Point,
    labels: Sequence[Mapping[str, str]],
    conversations: Sequence[int] = (),
) -> Merged:
    """Reads one file at a time, and keeps only counts. `labels` has each prompt's further splits."""
    settings = [point.setting for point in points]
    totals = [np.zeros(point.builder.max_depth + 1, int) for point in points]
    rounds = np.zeros((len(files), len(points)), int)
    tokens = np.zeros_like(rounds)
    shown: dict[int, list[list[int]]] = {place: [] for place in compared(settings, diagnosed.setting)}
    lengths = []
    tallies: list[Tally] = []
    example: ExampleRound | None = None
    for index, file in enumerate(files):
        prompt = _read(file, points, diagnosed)
        lengths.append(prompt.length)
        for place, counts in enumerate(prompt.histograms):
            totals[place][: len(counts)] += counts
            rounds[index, place] = sum(counts)
            tokens[index, place] = np.dot(counts, range(1, len(counts) + 1))
        for place, histograms in shown.items():
            histograms.append(prompt.histograms[place])
        if prompt.tally and prompt.example:
            tallies.append(prompt.tally.labelled(labels[index]))
            if example is None or prompt.example.interest > example.interest:
                example = prompt.example

    bootstrap = Bootstrap(len(files), conversations)
    draws = bootstrap.totals(tokens) / bootstrap.totals(rounds)
    diagnosis = summarise(tallies, diagnosed.facts.window, conversations) if tallies else None
    result = SweepResult(
        prompts=len(files),
        median_length=int(np.median(lengths)),
        method="replay" if tallies else "live",
        drafter=diagnosed.facts,
        diagnosed=diagnosed.setting,
        points=[
            PointResult.of(setting, reach_counts([counts])[0], drawn)
            for setting, counts, drawn in zip(settings, totals, draws.T, strict=True)
        ],
        curves=[
            TreeCurve(**vars(settings[place]), acceptance=AcceptCurve.of(histograms, 0, conversations))
            for place, histograms in shown.items()
        ],
        diagnosis=diagnosis,
        verdict=judge(diagnosis, diagnosed.facts) if diagnosis else None,
        example=example,
        costs=[],
        recommendations=[],
    )
    return Merged(result, draws)


def _read(file: Path, points: Sequence[Point], diagnosed: Point) -> PromptResult:
    prompt = PromptResult.read(file)
    fits = len(prompt.histograms) == len(points) and all(
        0 < len(counts) <= point.builder.max_depth + 1
        for counts, point in zip(prompt.histograms, points, strict=True)
    )
    if not fits:
        raise damaged(file, "its histograms are not those of this sweep's points")
    if diagnosed.facts.replayable and not (prompt.tally and prompt.example):
        raise damaged(file, "it has no tally or no example")
    return prompt
