"""The content of sweep.json and of diagnosis.json, from which the report is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ddtree.files import read_stored, write_stored
from ddtree.recordings import DrafterFacts
from ddtree.recordings.splits import Markers

from ..acceptance import AcceptCurve, Histograms, Score, scores
from ..diagnosis import Diagnosis, Verdict
from ..plan import Plan
from ..points import PointResult, Points, Setting, nearest
from ..prices import Cost
from ..recommendation import Recommendation
from .example import ExampleRound

SWEEP_FILE, DIAGNOSIS_FILE = "sweep.json", "diagnosis.json"
SWEEP_FORMAT = 1
ESTIMATE = "estimate"


@dataclass(frozen=True)
class TreeCurve(Setting):
    acceptance: AcceptCurve


@dataclass(frozen=True)
class Traffic:
    """What a recorded server did."""

    trees: list[str]  # one for each different way in which it was started
    tokens: int
    rounds: int
    mean_nodes: float
    median_load: int
    peak_load: int
    estimated_requests: int  # the sample that the points rest on
    estimated_tokens: int
    head: str  # which one the adaptive tree's estimates use


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    title: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    logged_answers: bool = False
    prompts: int
    conversations: list[int] = field(default_factory=list)  # of each prompt, if some are turns of one
    median_length: int
    method: str = "replay"  # or ESTIMATE, for a server's recording
    drafter: DrafterFacts
    markers: Markers = field(default_factory=Markers)
    diagnosed: Setting
    points: list[PointResult] = field(default_factory=list)
    curves: list[TreeCurve] = field(default_factory=list)  # Version 0.1.0 stored none.
    table: list[Score] = field(default_factory=list)  # of `curves`; a server's recording has none
    diagnosis: Diagnosis
    verdict: Verdict
    example: ExampleRound | None = None
    device: str | None = None
    costs: list[Cost] = field(default_factory=list)
    recommendations: list[Recommendation] = field(default_factory=list)
    # Only a server's recording has the rest. Its plan takes the place of recommendations.
    as_served: bool = False  # whether the diagnosed rounds are those that it ran
    traffic: Traffic | None = None
    plan: Plan | None = None

    def shown(self, points: Points, diagnosed: Histograms) -> list[TreeCurve]:
        """For the depth plot and the main table: the diagnosed tree, and each other at its nearest point."""
        trees = {each.tree: (each, points[each]) for each in nearest(points, self.diagnosed)}
        trees[self.diagnosed.tree] = self.diagnosed, diagnosed
        return [TreeCurve(**vars(each), acceptance=self._curve(counts)) for each, counts in trees.values()]

    def _curve(self, histograms: Histograms) -> AcceptCurve:
        return AcceptCurve.of(histograms, 0, self.conversations)

    def counted(self, points: Points, diagnosed: Histograms, sources: Sequence[str] = ()) -> "SweepResult":
        """With its figures. `sources` has each prompt's data set, if `diagnosed` is of the same prompts."""
        curves = self.shown(points, diagnosed)
        trees = [(curve.tree, curve.nodes, curve.acceptance.histograms) for curve in curves]
        return replace(
            self,
            points=[PointResult.of(setting, self._curve(counts)) for setting, counts in points.items()],
            curves=curves,
            table=scores(trees, sources, self.conversations) if sources else [],
        )

    @property
    def is_estimate(self) -> bool:
        return self.method == ESTIMATE

    @property
    def diagnosed_label(self) -> str:
        if self.traffic and self.as_served:
            return f"{self.diagnosed.tree if len(self.traffic.trees) == 1 else 'the trees'} as served"
        return self.diagnosed.label + " (estimate)" * self.is_estimate

    def write(self, file: Path) -> None:
        write_stored(file, self, SWEEP_FORMAT)

    @classmethod
    def read(cls, file: Path) -> "SweepResult":
        return read_stored(file, cls, SWEEP_FORMAT)
