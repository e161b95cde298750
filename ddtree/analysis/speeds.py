"""A sweep's settings, their accept lengths, and what their rounds cost."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeVar

from ddtree.builders import Builder, TreeSpec
from ddtree.recordings import DrafterFacts

from .acceptance import Histograms, accept_length_draws, reach_counts
from .statistics import Conversations, Estimate, Number

Load = tuple[int, int]  # requests at once, and tokens of context
Shape = tuple[str, int, int | None]  # tree, nodes and block size, which decide a round's cost


@dataclass(frozen=True)
class Setting:
    """A `TreeSpec` as it is stored, with the sizes that it came to. No code is ever imported by its name."""

    tree: str
    budget: int | None
    width: int | list[int] | None = field(hash=False)
    block_size: int | None
    nodes: int  # the budget that the builder uses, which a chain caps at the block's depth

    @staticmethod
    def of(spec: TreeSpec, facts: DrafterFacts, builder: Builder) -> "Setting":
        width = list(spec.width) if isinstance(spec.width, Sequence) else spec.width
        return Setting(spec.name, spec.budget, width, facts.block_size, builder.budget)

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
    def counted(cls, setting: Setting, histograms: Histograms, conversations: Conversations) -> "PointResult":
        reached = reach_counts(histograms).sum(0)
        interval = Estimate.of(accept_length_draws(histograms, conversations))
        return cls(
            **vars(setting),
            tokens=int(reached.sum()),
            rounds=int(reached[0]),
            accept_length=float(reached.sum() / reached[0]),
            low=interval.low,
            high=interval.high,
            survival=(reached[1:] / reached[0]).round(4).tolist(),
        )

    @property
    def interval(self) -> Estimate:
        return Estimate(self.accept_length, self.low, self.high)


@dataclass(frozen=True)
class Cost:
    concurrency: int
    context: int
    tree: str
    nodes: int
    block_size: int | None
    ms: Estimate  # of a round: the median, lowest and highest

    @property
    def load(self) -> Load:
        return self.concurrency, self.context

    @property
    def shape(self) -> Shape:
        return self.tree, self.nodes, self.block_size


def times_by_load(costs: Iterable[Cost]) -> dict[Load, dict[Shape, Estimate]]:
    """The milliseconds of a round."""
    times: dict[Load, dict[Shape, Estimate]] = {}
    for cost in costs:
        times.setdefault(cost.load, {})[cost.shape] = cost.ms
    return times
