"""Reading a finished run of any kind, as far as a comparison needs it."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from ddtree.analysis.acceptance import AcceptCurve, histogram
from ddtree.analysis.diagnosis import Verdict
from ddtree.analysis.points import PointResult
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.report.grid import along_budgets
from ddtree.analysis.statistics import Estimate
from ddtree.analysis.sweep.folder import read_sweep
from ddtree.analysis.sweep.result import DIAGNOSIS_FILE, SWEEP_FILE, SweepResult
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import read_record
from ddtree.files import damaged, read_stored


@dataclass(frozen=True)
class Gain:
    """A tree's accept length over that of a tree in the first run."""

    against: str  # the same tree, or that run's main one if it lacks this
    ratio: Estimate
    paired_prompts: int  # The ratio is of these alone. With 0, it is of all prompts, and unpaired.


@dataclass(frozen=True)
class TreeResult:
    tree: str
    nodes: int | None  # A server's counters don't say.
    acceptance: AcceptCurve
    tokens_per_s: float | None = None  # Only the main job measures this.
    gain: Gain | None = None  # None in the first run


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
    name: str = ""
    prompts: int | None  # A server's counters don't say.
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key; only those that differ are stored
    verdict: str | None
    trees: list[TreeResult]
    points: list[PointResult] = field(default_factory=list)  # of a sweep, along its budgets
    # For pairing prompts. Version 0.1.0 stored no key of their rows.
    keys: Annotated[list[str | None], Field(exclude=True)] = field(default_factory=list)
    conversations: Annotated[list[int], Field(exclude=True)] = field(default_factory=list)

    def shared_prompts(self, other: "ComparedRun") -> list[tuple[int, int]]:
        """The index, here and there, of each prompt that both runs have."""
        digest = self.settings.get("prompts")
        if digest and digest == other.settings.get("prompts") and len(self.keys) == len(other.keys):
            return [(index, index) for index in range(len(self.keys))]
        theirs: dict[str | None, deque[int]] = defaultdict(deque)  # A file may repeat a prompt.
        for index, key in enumerate(other.keys):
            theirs[key].append(index)
        return [(index, theirs[key].popleft()) for index, key in enumerate(self.keys) if key and theirs[key]]


@dataclass(frozen=True)
class _StoredArm:
    """What is needed of an arm of summary.json or server.json. The latter has only the first two."""

    rounds: int
    survival: list[float]
    budget: int | None = None
    prompts: int | None = None
    tokens_per_s: float | None = None


@dataclass(frozen=True)
class _StoredArms:
    arms: dict[str, _StoredArm]
    conversations: list[int] = field(default_factory=list)
    verdict: Verdict | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by a server's model
    trees: list[str] = field(default_factory=list)  # those of its models that draft trees


@dataclass(frozen=True)
class _StoredRow:
    arm: str
    accept_lengths: list[int]
    key: str | None = None


def read_run(folder: Path) -> ComparedRun:
    for name, read in READERS.items():
        if (folder / name).is_file():
            record = read_record(folder)
            return replace(read(folder / name), settings=dict(_dotted(record.settings)) if record else {})
    raise DDTreeError(f"{folder} has no {' or '.join(READERS)}; give the folder of a finished run")


def _read_sweep(file: Path) -> ComparedRun:
    """Each tree at the setting that the sweep's own depth plot shows."""
    result, prompts, points = read_sweep(file.parent)
    curves = result.shown(points, [prompt.tally.histogram for prompt in prompts])
    return ComparedRun(
        prompts=result.prompts,
        verdict=result.verdict.headline,
        trees=[TreeResult(curve.tree, curve.nodes, curve.acceptance) for curve in curves],
        points=[point for line in along_budgets(result.points, result.diagnosed).values() for point in line],
        keys=[prompt.key for prompt in prompts],
        conversations=result.conversations,
    )


def _read_diagnosis(file: Path) -> ComparedRun:
    """The tree that was diagnosed. A server's others are only estimates."""
    result = SweepResult.read(file)
    diagnosis = result.diagnosis
    reach = [row.reach for row in diagnosis.depths]
    totals = diagnosis.rounds, diagnosis.tokens, diagnosis.tokens / diagnosis.rounds
    survival = [share.value for share in reach]
    curve = AcceptCurve(*totals, survival, diagnosis.accept_length, reach, diagnosis.by_depth)
    tree = TreeResult(result.diagnosed.tree, result.diagnosed.nodes, curve)
    return ComparedRun(prompts=result.prompts, verdict=result.verdict.headline, trees=[tree])


def _read_counters(file: Path) -> ComparedRun:
    advice = "give the folder of a server_depth run, or diagnose a recording first"
    result = read_stored(file, _StoredArms, RESULT_FORMAT, advice)
    trees = []
    for model, arm in result.arms.items():
        tree = "ddtree" if model in result.trees else "chain"
        name = tree if len(result.arms) == 1 else f"{tree} of {model}"
        trees.append(TreeResult(name, None, AcceptCurve.pooled(arm.rounds, arm.survival)))
    verdict = "; ".join(each.headline for each in result.verdicts.values())
    return ComparedRun(prompts=None, verdict=verdict, trees=trees)


def _read_job(file: Path) -> ComparedRun:
    summary = read_stored(file, _StoredArms, RESULT_FORMAT)
    file = file.with_name("generations.jsonl")
    advice = "run its job again, which writes it from results/"
    try:
        with file.open("rb") as lines:
            rows = list(map(TypeAdapter(_StoredRow).validate_json, lines))
    except ValidationError as error:
        raise damaged(file, error.errors()[0]["msg"], advice) from None
    trees = []
    for name, arm in summary.arms.items():
        of_arm = [row for row in rows if row.arm == name]
        if len(of_arm) != arm.prompts:
            raise damaged(file, f"it has {len(of_arm)} rows of {name}, not {arm.prompts}", advice)
        histograms = [histogram(row.accept_lengths) for row in of_arm]
        curve = AcceptCurve.of(histograms, len(arm.survival), summary.conversations)
        trees.append(TreeResult(name, arm.budget, curve, arm.tokens_per_s))
    return ComparedRun(
        prompts=len(of_arm),
        verdict=summary.verdict.headline if summary.verdict else None,
        trees=trees,
        keys=[row.key for row in of_arm],
        conversations=summary.conversations,
    )


READERS = {
    "summary.json": _read_job,
    SWEEP_FILE: _read_sweep,
    DIAGNOSIS_FILE: _read_diagnosis,
    "server.json": _read_counters,
}


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
