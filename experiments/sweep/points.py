"""The settings that a sweep covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ddtree.analysis.recordings import DrafterFacts, Recorder
from ddtree.builders import Builder, TreeSpec
from ddtree.engine import Engine
from ddtree.experiments.harness.setup import Models, load_head

from .settings import SweepSettings


@dataclass(frozen=True)
class Point:
    tree: str
    budget: int | None
    width: int | list[int] | None
    facts: DrafterFacts
    builder: Builder

    def fields(self) -> dict[str, Any]:
        """`nodes` is the budget that the builder uses, which a chain caps at the block's depth."""
        asked = {"tree": self.tree, "budget": self.budget, "width": self.width}
        return asked | {"block_size": self.facts.block_size, "nodes": self.builder.budget}


def make_points(settings: SweepSettings, recorder: Recorder) -> tuple[list[Point], Point]:
    """The sweep's points, and the configured one, which is diagnosed."""

    head = cache(lambda: load_head(settings))

    def point(spec: TreeSpec) -> Point:
        facts = recorder.facts(spec.block_size)
        builder = spec.builder(facts.depth, head() if spec.is_adaptive else None)
        width = list(spec.width) if isinstance(spec.width, Sequence) else spec.width
        return Point(spec.name, spec.budget, width, facts, builder)

    points = [point(spec) for spec in settings.sweep.grid()]
    return list({str(p.fields()): p for p in points}.values()), point(settings.tree_spec)


def live_engine(models: Models, setting: Any, batch_size: int) -> Engine:
    """The engine for `Point.fields`. It gets the replayed size, where a null budget would be chosen anew."""
    if setting["tree"] == "plain":
        return models.engine("plain", batch_size=batch_size)
    options = {"budget": setting["nodes"], "width": setting["width"], "block_size": setting["block_size"]}
    return models.engine(setting["tree"], batch_size=batch_size, **options)
