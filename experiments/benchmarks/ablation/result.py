"""The content of ablation.json."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ddtree.analysis.statistics import Estimate

ABLATION_FILE = "ablation.json"
DEEP = 8


@dataclass(frozen=True)
class AdaptiveGain:
    """One tree against `ddtree`, at one budget and on `count` prompts."""

    budget: int
    count: int
    length: Estimate  # its accept length
    ratio: Estimate  # that, over ddtree's
    deep: Estimate  # the share of its rounds that reach the depth DEEP
    deep_ratio: Annotated[Estimate, Field(alias="deep ratio")]
    tree: str = "adaptive"  # or one of its ingredients, whose row has the next figure
    ratio_without_loops: Annotated[Estimate | None, Field(alias="ratio without loops")] = None
    prompts: str = ""  # the name of a group of them, whose row has the rest
    chain: Estimate | None = None  # These two are accept lengths.
    ddtree: Estimate | None = None
    over_chain: Estimate | None = None  # The chain has the same budget, or the whole block if that is less.
    without_context: Estimate | None = None  # the ratio over ddtree, with a head that doesn't read the text


@dataclass(frozen=True)
class SamplingResult:
    name: str
    rows: list[AdaptiveGain]
    curves: dict[str, dict[str, list[Estimate]]]  # by budget and tree: the share of rounds at each depth
    ingredients: list[AdaptiveGain]


@dataclass(frozen=True)
class AblationResult:
    title: str
    samplings: list[SamplingResult]
