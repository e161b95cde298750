"""The keys of the ablation."""

from pydantic import Field

from ddtree.experiments.fit.material import FitSettings
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import SamplingChanges, Size


class AblationSampling(Section):
    name: str
    limit: Count | None = None
    ingredients: bool = False
    sampling: SamplingChanges


class AblationSection(Section):
    budgets: list[Size] = Field(min_length=1)
    ingredient_limit: Count | None
    samplings: list[AblationSampling] = Field(min_length=1)


class AblationSettings(FitSettings):
    ablation: AblationSection
