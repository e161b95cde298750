"""The keys of a diagnosis."""

from typing import Annotated

from pydantic import Field, model_validator

from ddtree.builders import TreeSpec
from ddtree.experiments.harness.schema import Count, OneOrMore, Section
from ddtree.experiments.harness.settings import ServedChain, Settings, Size, TreeSettings
from ddtree.recordings.served import AS_SERVED


class JudgedTree(TreeSettings):
    @model_validator(mode="after")
    def _check(self) -> "JudgedTree":
        if self.name != AS_SERVED:
            TreeSpec(self.name, self.budget, self.width, options=self.options).factory()
        elif (self.budget, self.width, self.options) != (None, None, {}):
            raise ValueError(
                "the rounds that were served have their own sizes; name a tree too, as in tree=ddtree"
            )
        if self.budget == 0:
            raise ValueError("tree.budget is the budget that is diagnosed, so it can't be 0")
        return self


class DiagnoseSection(Section):
    trees: OneOrMore[str] = Field(min_length=1)
    budgets: Annotated[OneOrMore[Size], Field(min_length=1)] | None = None
    concurrency: OneOrMore[Count] | None = None
    estimate_tokens: Count | None
    report: bool

    @model_validator(mode="after")
    def _check(self) -> "DiagnoseSection":
        for name in self.trees:
            TreeSpec(name).factory()
        return self


class DiagnoseSettings(Settings):
    tree: JudgedTree
    recording: str | None = None
    sweep: ServedChain = ServedChain()
    diagnose: DiagnoseSection
