"""The content of sweep.json, from which the report is drawn."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from ddtree.files import read_stored, write_stored
from ddtree.recordings import DrafterFacts
from ddtree.recordings.splits import Markers

from ..acceptance import AcceptCurve
from ..diagnosis import Diagnosis, Verdict
from ..recommendation import Recommendation
from ..speeds import Cost, PointResult, Setting
from .example import ExampleRound

SWEEP_FILE = "sweep.json"
SWEEP_FORMAT = 1
ESTIMATE = "estimate"


@dataclass(frozen=True)
class TreeCurve(Setting):
    acceptance: AcceptCurve


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    title: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    logged_answers: bool = False
    prompts: int
    median_length: int
    method: str  # "replay", "live", or ESTIMATE for a server's recording
    drafter: DrafterFacts
    markers: Markers = field(default_factory=Markers)
    diagnosed: Setting
    points: list[PointResult]
    curves: list[TreeCurve] = field(default_factory=list)  # of `compared`; version 0.1.0 stored none
    diagnosis: Diagnosis | None = None
    verdict: Verdict | None = None
    example: ExampleRound | None = None
    device: str | None = None
    costs: list[Cost]
    recommendations: list[Recommendation]

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A sweep that ran live has no keys for a diagnosis."""
        absent = () if self.diagnosis else ("diagnosis", "verdict", "example")
        return {name: value for name, value in dump(self).items() if name not in absent}

    @property
    def is_estimate(self) -> bool:
        """Whether the points are estimates from a server's recording, which also gave the costs."""
        return self.method == ESTIMATE

    @property
    def diagnosed_label(self) -> str:
        return self.diagnosed.label

    def write(self, folder: Path) -> None:
        write_stored(folder / SWEEP_FILE, self, SWEEP_FORMAT)

    @classmethod
    def read(cls, folder: Path) -> "SweepResult":
        return read_stored(folder / SWEEP_FILE, cls, SWEEP_FORMAT)


def compared(settings: list[Setting], diagnosed: Setting) -> list[int]:
    """The places of the settings that are shown side by side: each tree's nearest to the diagnosed one."""

    def distance(place: int) -> tuple[int, int, bool, bool, int]:
        own = settings[place]
        blocks = abs((own.block_size or 0) - (diagnosed.block_size or 0))
        widest_first = -own.width if isinstance(own.width, int) else 0
        has_other_width = own.width != diagnosed.width
        return blocks, abs(own.nodes - diagnosed.nodes), has_other_width, own.width is not None, widest_first

    by_tree: dict[str, list[int]] = {}
    for place, setting in enumerate(settings):
        if setting.nodes:
            by_tree.setdefault(setting.tree, []).append(place)
    return [min(places, key=distance) for places in by_tree.values()]
