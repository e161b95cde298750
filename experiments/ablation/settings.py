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
    budgets: list[Size] = Field(default=[16, 64], min_length=1)
    ingredient_limit: Count | None = 16
    samplings: list[AblationSampling] = Field(
        default=[
            AblationSampling(name="greedy", ingredients=True, sampling={"temperature": 0.0}),
            AblationSampling(name="temperature 1", limit=16, ingredients=True, sampling={"temperature": 1.0}),
            AblationSampling(
                name="temperature 0.6", limit=16, sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20}
            ),
        ],
        min_length=1,
    )


class AblationSettings(FitSettings):
    ablation: AblationSection = AblationSection()
