"""The keys of a sweep."""

from itertools import product
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from ddtree.builders import TreeSpec
from ddtree.experiments.harness.schema import Count, Item, OneOrMore, Section
from ddtree.experiments.harness.settings import Settings, Size

MAX_POINTS = 10_000


def _without_repeats(values: list[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


Distinct = Annotated[OneOrMore[Item], AfterValidator(_without_repeats)]
Axis = Annotated[Distinct[Item], Field(min_length=1)]


class SweepSection(Section):
    trees: Axis[str]
    budgets: Axis[Any]
    widths: Axis[Any]
    block_sizes: Axis[Size | None]
    shards: Count
    shard: int = Field(ge=0)
    report: bool
    served_chain: Size | None = None

    @model_validator(mode="after")
    def _check(self) -> "SweepSection":
        size = len(self.trees) * len(self.budgets) * len(self.widths) * len(self.block_sizes)
        if size > MAX_POINTS:
            raise ValueError(f"the sweep has {size} points, and the limit is {MAX_POINTS}")
        if self.shard >= self.shards:
            raise ValueError(f"sweep.shard must be below sweep.shards, which is {self.shards}")
        return self


class CostSection(Section):
    concurrency: Distinct[Count] | None = None
    contexts: Distinct[Count] | None = None
    repeats: Count


class SweepSettings(Settings):
    sweep: SweepSection
    cost: CostSection

    def grid(self) -> list[TreeSpec]:
        axes = self.sweep.trees, self.sweep.budgets, self.sweep.widths, self.sweep.block_sizes
        return [self.spec_of(*point) for point in product(*axes)]

    @model_validator(mode="after")
    def _check_sweep(self) -> "SweepSettings":
        for spec in self.grid():
            spec.factory()
        if self.drafter.path is None:
            raise ValueError("a sweep needs a drafter; set drafter.path")
        if self.tree.budget == 0:
            raise ValueError("tree.budget is the budget that is diagnosed, so it can't be 0")
        if self.sampling.seed is None and self.sweep.shards > 1:
            raise ValueError("each shard would draw its own seed; give sampling.seed a number")
        return self
