"""A point is a tree at some sizes: as it is stored, ready to replay, and with its accept length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeVar

import numpy as np

from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.recordings import DrafterFacts

from .acceptance import AcceptCurve, Histograms
from .statistics import Estimate, Number

Shape = tuple[str, int, int | None]  # tree, nodes and block size, which decide a round's cost


@dataclass(frozen=True)
class Setting:
    """A `TreeSpec` as it is stored, with the sizes that it came to. No code is ever imported by its name."""

    tree: str
    budget: int | None
    width: int | list[int] | None = field(hash=False)
    block_size: int | None
    nodes: int  # the budget that the builder uses, which a chain caps at the block's depth

    @property
    def setting(self) -> "Setting":
        """Without what a subclass adds."""
        return Setting(*(getattr(self, each.name) for each in fields(Setting)))

    @property
    def shape(self) -> Shape:
        return self.tree, self.nodes, self.block_size

    @property
    def label(self) -> str:
        if self.tree == "plain":
            return "plain decoding"
        width = f", width {self.width}" if self.width and self.tree != "chain" else ""
        return f"{self.tree}, budget {self.nodes}{width}, block {self.block_size}"


PLAIN = Setting("plain", budget=0, width=None, block_size=None, nodes=0)
AnySetting = TypeVar("AnySetting", bound=Setting)
Points = Mapping[Setting, Histograms]  # all on the same prompts


@dataclass(frozen=True)
class Point:
    setting: Setting
    facts: DrafterFacts
    builder: Builder

    @classmethod
    def of(
        cls, spec: TreeSpec, facts: DrafterFacts, head: AdaptiveHead | None = None, vocab: int | None = None
    ) -> "Point":
        builder = spec.builder(facts.depth, head, vocab)
        width = list(spec.width) if isinstance(spec.width, Sequence) else spec.width
        return cls(Setting(spec.name, spec.budget, width, facts.block_size, builder.budget), facts, builder)


def nearest(settings: Iterable[AnySetting], wanted: Setting) -> list[AnySetting]:
    """Each tree's setting that is most like the wanted one. These are shown side by side."""

    def distance(setting: Setting) -> tuple[int, ...]:
        return (
            abs((setting.block_size or 0) - (wanted.block_size or 0)),
            abs(setting.nodes - wanted.nodes),
            setting.width != wanted.width,
            setting.width is not None,
            -setting.width if isinstance(setting.width, int) else 0,
        )

    by_tree: dict[str, list[AnySetting]] = {}
    for setting in settings:
        if setting.nodes:
            by_tree.setdefault(setting.tree, []).append(setting)
    return [min(of_tree, key=distance) for of_tree in by_tree.values()]


@dataclass(frozen=True)
class PointResult(Setting):
    tokens: int
    rounds: int
    accept_length: float
    low: Number
    high: Number
    survival: list[float]

    @classmethod
    def of(cls, setting: Setting, curve: AcceptCurve) -> "PointResult":
        return cls(
            **vars(setting),
            tokens=curve.tokens,
            rounds=curve.rounds,
            accept_length=curve.accept_length,
            low=curve.accept_length_interval.low,
            high=curve.accept_length_interval.high,
            survival=np.round(curve.survival, 4).tolist(),
        )

    @property
    def interval(self) -> Estimate:
        return Estimate(self.accept_length, self.low, self.high)
