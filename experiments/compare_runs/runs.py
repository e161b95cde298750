"""Reading a finished run of any kind, as far as a comparison needs it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ddtree.analysis.acceptance import AcceptCurve, histogram
from ddtree.analysis.diagnosis import Verdict
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.speeds import PointResult
from ddtree.analysis.sweep.prompt import PromptResult, prompt_files
from ddtree.analysis.sweep.result import SWEEP_FILE, SweepResult, compared
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import read_record
from ddtree.files import damaged, read_stored

SUMMARY_FILE, DIAGNOSIS_FILE, SERVER_FILE = "summary.json", "diagnosis.json", "server.json"


@dataclass(frozen=True)
class Series:
    """One tree of one run."""

    nodes: int | None  # A server's counters don't say.
    acceptance: AcceptCurve
    histograms: list[list[int]] = field(default_factory=list)  # of each prompt's rounds, if they were stored
    tokens_per_s: float | None = None  # Only the main job measures this.


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # by dotted key
    trees: dict[str, Series]
    prompts: int | None  # A server's counters don't say.
    keys: list[str | None] = field(default_factory=list)  # of each prompt's row; version 0.1.0 stored none
    verdict: str | None = None
    points: list[PointResult] = field(default_factory=list)

    @property
    def main_tree(self) -> str:
        chosen = self.settings.get("tree.name")
        return chosen if chosen in self.trees else list(self.trees)[-1]

    def shared_prompts(self, other: "Run") -> list[tuple[int, int]]:
        """The indices, here and there, of the prompts that both runs have."""
        digest = self.settings.get("prompts")
        if digest and digest == other.settings.get("prompts") and len(self.keys) == len(other.keys):
            return [(index, index) for index in range(len(self.keys))]
        theirs = other._indices()
        return [(index, theirs[key]) for key, index in self._indices().items() if key in theirs]

    def _indices(self) -> dict[tuple[str, int], int]:
        """By key, and by how often that key has come, since a file may repeat a prompt."""
        seen: Counter[str] = Counter()
        indices = {}
        for index, key in enumerate(self.keys):
            if key:
                seen[key] += 1
                indices[key, seen[key]] = index
        return indices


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


@dataclass(frozen=True)
class _Curve:
    rounds: int
    survival: list[float]


@dataclass(frozen=True)
class _Counters:
    arms: dict[str, _Curve]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    trees: list[str] = field(default_factory=list)


def is_comparable(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _READERS)


def read_run(folder: Path) -> Run:
    for name, read in _READERS.items():
        if (folder / name).is_file():
            record = read_record(folder)
            return read(folder, dict(_dotted(record.settings)) if record else {})
    raise DDTreeError(f"{folder} has no {' or '.join(_READERS)}; give the folder of a finished run")


def _read_sweep(folder: Path, settings: dict[str, Any]) -> Run:
    """Each tree at the setting that the sweep's own depth plot shows."""
    result = SweepResult.read(folder)
    keys = []
    shown: dict[int, list[list[int]]] = {
        index: [] for index in compared(list(result.points), result.diagnosed) or [0]
    }
    for file in prompt_files(folder, result.prompts):
        prompt = PromptResult.read(file)
        if len(prompt.histograms) != len(result.points):
            raise damaged(file, f"its histograms are not those of the points in {SWEEP_FILE}")
        keys.append(prompt.key)
        for index, histograms in shown.items():
            histograms.append(prompt.histograms[index])
    trees = {
        result.points[index].tree: Series(result.points[index].nodes, AcceptCurve.of(histograms), histograms)
        for index, histograms in shown.items()
    }
    return Run(
        settings, trees, result.prompts, keys, result.verdict and result.verdict.headline, result.points
    )


def _read_diagnosis(folder: Path, settings: dict[str, Any]) -> Run:
    """The tree that was diagnosed. The others are only estimates."""
    result = read_stored(folder / DIAGNOSIS_FILE, SweepResult, RESULT_FORMAT)
    if result.diagnosis is None or result.verdict is None:
        raise DDTreeError(f"{folder} has no diagnosis to compare")
    trees = {result.diagnosed.tree: Series(result.diagnosed.nodes, result.diagnosis.acceptance)}
    return Run(settings, trees, result.prompts, verdict=result.verdict.headline)


def _read_counters(folder: Path, settings: dict[str, Any]) -> Run:
    advice = "give the folder of a server_depth run, or diagnose a recording first"
    result = read_stored(folder / SERVER_FILE, _Counters, RESULT_FORMAT, advice)
    trees = {}
    for model, arm in result.arms.items():
        tree = "ddtree" if model in result.trees else "chain"
        name = tree if len(result.arms) == 1 else f"{tree} of {model}"
        trees[name] = Series(None, AcceptCurve.pooled(arm.rounds, arm.survival))
    return Run(settings, trees, None, verdict="; ".join(each.headline for each in result.verdicts.values()))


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
        of_arm = [row for row in rows if row.arm == name]
        if len(of_arm) != arm.prompts:
            raise damaged(file, f"it has {len(of_arm)} rows of {name}, not {arm.prompts}", advice)
        histograms = [histogram(row.accept_lengths) for row in of_arm]
        trees[name] = Series(arm.budget, AcceptCurve.of(histograms), histograms, arm.tokens_per_s)
    return Run(settings, trees, len(of_arm), [row.key for row in of_arm])


_READERS = {
    SUMMARY_FILE: _read_job,
    SWEEP_FILE: _read_sweep,
    DIAGNOSIS_FILE: _read_diagnosis,
    SERVER_FILE: _read_counters,
}


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
