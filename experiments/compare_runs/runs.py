"""Reading a finished main job or sweep, as far as a comparison needs it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ddtree.analysis.acceptance import histogram
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.speeds import PointResult
from ddtree.analysis.sweep.prompt import PromptResult, prompt_files
from ddtree.analysis.sweep.result import SWEEP_FILE, SweepResult, compared
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import read_record
from ddtree.files import damaged, read_stored

SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class Series:
    """One tree of one run."""

    nodes: int
    histograms: list[list[int]]  # of each prompt's rounds
    tokens_per_s: float | None = None  # Only the main job measures this.


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # by dotted key
    trees: dict[str, Series]
    keys: list[str | None]  # of each prompt's row; version 0.1.0 stored none
    verdict: str | None = None
    points: list[PointResult] = field(default_factory=list)

    @property
    def main_tree(self) -> str:
        chosen = self.settings.get("tree.name")
        return chosen if chosen in self.trees else list(self.trees)[-1]

    def shared_prompts(self, other: "Run") -> list[tuple[int, int]]:
        """The places, here and there, of the prompts that both runs have."""
        digest = self.settings.get("prompts")
        if digest and digest == other.settings.get("prompts") and len(self.keys) == len(other.keys):
            return [(place, place) for place in range(len(self.keys))]
        theirs = other._places()
        return [(place, theirs[key]) for key, place in self._places().items() if key in theirs]

    def _places(self) -> dict[tuple[str, int], int]:
        """By key, and by how often that key has come, since a file may repeat a prompt."""
        seen: Counter[str] = Counter()
        places = {}
        for place, key in enumerate(self.keys):
            if key:
                seen[key] += 1
                places[key, seen[key]] = place
        return places


@dataclass(frozen=True)
class _Arm:
    budget: int
    prompts: int
    tokens_per_s: float | None


@dataclass(frozen=True)
class _Summary:
    arms: dict[str, _Arm]


@dataclass(frozen=True)
class _Row:
    arm: str
    accept_lengths: list[int]
    key: str | None = None


def is_comparable(folder: Path) -> bool:
    return (folder / SWEEP_FILE).is_file() or (folder / SUMMARY_FILE).is_file()


def read_run(folder: Path) -> Run:
    if not is_comparable(folder):
        raise DDTreeError(
            f"{folder} has no {SUMMARY_FILE} or {SWEEP_FILE}; give the folder of a finished run"
        )
    record = read_record(folder)
    settings = dict(_dotted(record.settings)) if record else {}
    return _read_sweep(folder, settings) if (folder / SWEEP_FILE).is_file() else _read_job(folder, settings)


def _read_sweep(folder: Path, settings: dict[str, Any]) -> Run:
    """Each tree at the setting that the sweep's own depth plot shows."""
    result = SweepResult.read(folder)
    places = compared(list(result.points), result.diagnosed) or [0]
    trees = {result.points[place].tree: Series(result.points[place].nodes, []) for place in places}
    keys = []
    for file in prompt_files(folder, result.prompts):
        prompt = PromptResult.read(file)
        if len(prompt.histograms) != len(result.points):
            raise damaged(file, f"its histograms are not those of the points in {SWEEP_FILE}")
        keys.append(prompt.key)
        for place, series in zip(places, trees.values(), strict=True):
            series.histograms.append(prompt.histograms[place])
    return Run(settings, trees, keys, result.verdict.headline if result.verdict else None, result.points)


def _read_job(folder: Path, settings: dict[str, Any]) -> Run:
    arms = read_stored(folder / SUMMARY_FILE, _Summary, RESULT_FORMAT).arms
    file = folder / "generations.jsonl"
    advice = "run its job again, which writes it from results/"
    reader = TypeAdapter(_Row)
    try:
        with file.open("rb") as lines:
            rows = [reader.validate_json(line) for line in lines]
    except ValidationError as error:
        raise damaged(file, error.errors()[0]["msg"], advice) from None
    trees = {}
    for name, arm in arms.items():
        own = [row for row in rows if row.arm == name]
        if len(own) != arm.prompts:
            raise damaged(file, f"it has {len(own)} rows of {name}, not {arm.prompts}", advice)
        trees[name] = Series(arm.budget, [histogram(row.accept_lengths) for row in own], arm.tokens_per_s)
    return Run(settings, trees, [row.key for row in own])


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
