"""A sweep's settings, what their rounds cost, and the speeds that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .statistics import Estimate, Number

Load = tuple[int, int]  # requests at once, and tokens of context
Shape = tuple[str, int, int | None]  # tree, nodes and block size, which decide a round's cost


@dataclass(frozen=True)
class Setting:
    """A `TreeSpec` as it is stored, with the sizes that it came to. No code is ever imported by its name."""

    tree: str
    budget: int | None
    width: int | list[int] | None
    block_size: int | None
    nodes: int  # the budget that the builder uses, which a chain caps at the block's depth

    @property
    def shape(self) -> Shape:
        return self.tree, self.nodes, self.block_size

    @property
    def label(self) -> str:
        if self.tree == "plain":
            return "plain decoding"
        width = f", width {self.width}" if self.width and self.tree != "chain" else ""
        return f"{self.tree}, budget {self.nodes}{width}, block {self.block_size}"

    def setting_fields(self) -> dict[str, Any]:
        """For making one subclass from another."""
        return {field.name: getattr(self, field.name) for field in fields(Setting)}


PLAIN = Setting("plain", budget=0, width=None, block_size=None, nodes=0)


@dataclass(frozen=True)
class PointResult(Setting):
    tokens: int
    rounds: int
    accept_length: float
    low: Number
    high: Number
    survival: list[float]

    @classmethod
    def of(cls, setting: Setting, reached: np.ndarray, draws: np.ndarray) -> "PointResult":
        """From the sum of `reach_counts` over the prompts, and the accept lengths [1 + DRAWS]."""
        interval = Estimate.of(draws)
        return cls(
            **vars(setting),
            tokens=int(reached.sum()),
            rounds=int(reached[0]),
            accept_length=float(draws[0]),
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


@dataclass(frozen=True)
class Prediction(Setting):
    """Speeds leave out prefill."""

    accept_length: float
    ms_per_round: float
    tokens_per_s: float
    speed_up: float  # over plain decoding


def loads(costs: Sequence[Cost]) -> list[Load]:
    return list(dict.fromkeys(cost.load for cost in costs))


def predict(points: Sequence[PointResult], costs: Sequence[Cost], load: Load) -> list[Prediction]:
    """Plain decoding and every point that drafts and was timed, fastest first."""
    ms = {cost.shape: cost.ms.value for cost in costs if cost.load == load}
    concurrency, _ = load

    def prediction(setting: Setting, accept_length: float) -> Prediction:
        return Prediction(
            **setting.setting_fields(),
            accept_length=accept_length,
            ms_per_round=ms[setting.shape],
            tokens_per_s=1000 * concurrency * accept_length / ms[setting.shape],
            speed_up=accept_length * ms[PLAIN.shape] / ms[setting.shape],
        )

    rows = [
        prediction(PLAIN, 1.0),
        *(prediction(point, point.accept_length) for point in points if point.nodes and point.shape in ms),
    ]
    return sorted(rows, key=lambda row: -row.tokens_per_s)
