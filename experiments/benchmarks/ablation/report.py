"""The content of ablation.json, and its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from matplotlib.figure import Figure
from pydantic import Field

from ddtree.analysis.report import Chapter, Report, Table, from_stored, style
from ddtree.analysis.statistics import Estimate

ABLATION_FILE = "ablation.json"
DEEP = 8
RAREST = 1e-3  # the smallest share of rounds that is drawn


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


def ablation_report(result: AblationResult) -> Report:
    groups = [
        {
            "sampling": sampling.name,
            "budget": row.budget,
            "prompts": row.prompts,
            "count": row.count,
            "chain": row.chain,
            "ddtree": row.ddtree,
            "adaptive": row.length,
            "over ddtree": row.ratio,
            "without context": row.without_context,
            "over chain": row.over_chain,
            f"share at depth {DEEP}": row.deep,
            "share over ddtree's": row.deep_ratio,
        }
        for sampling in result.samplings
        for row in sampling.rows
    ]
    first = result.samplings[0]
    text = ["Accept lengths by exact replay, with 95% intervals bootstrapped over prompts."]
    figure = depth_curves(first.curves, f"{result.title}, {first.name}")
    sections = [Chapter("adaptive_vs_depth", "The adaptive tree against ddtree", text, figure, Table(groups))]

    if by_sampling := {each.name: each.ingredients for each in result.samplings if each.ingredients}:
        ingredients = [
            {"sampling": name, "tree": row.tree, "budget": row.budget, "count": row.count}
            | {"length": row.length, "ratio": row.ratio, "ratio without loops": row.ratio_without_loops}
            for name, rows in by_sampling.items()
            for row in rows
        ]
        figure = ingredient_gains(by_sampling, result.title)
        sections.append(Chapter("ingredients", "Each ingredient", (), figure, Table(ingredients)))
    return Report(result.title, sections)


@style.styled
def depth_curves(curves: Mapping[str, Mapping[str, Sequence[Estimate]]], title: str) -> Figure:
    """A panel per budget, and in it the share of rounds that each tree takes to each depth."""
    figure, panels = style.new_figure(len(curves), title)
    for panel, budget in zip(panels, sorted(curves, key=int), strict=True):
        trees = curves[budget]
        shown = {tree: [share for share in curve if share.value >= RAREST] for tree, curve in trees.items()}
        for tree, curve in shown.items():
            style.plot_band(panel, range(1, len(curve) + 1), curve, label=tree, **style.tree_style(tree))
        style.depth_axis(panel, max(map(len, shown.values())), xlabel=f"depth, at budget {budget}")
        panel.set(ylabel="share of rounds this deep", yscale="log")
        lowest, _ = panel.get_ylim()
        panel.set_ylim(min(max(lowest, RAREST), 0.1), 1.15)
    style.legend_below(figure)
    return figure


@style.styled
def ingredient_gains(samplings: Mapping[str, Sequence[AdaptiveGain]], title: str) -> Figure:
    """A panel per sampling setting, and in it each variant's accept length over ddtree's."""
    figure, panels = style.new_figure(len(samplings), title)
    for panel, (name, rows) in zip(panels, samplings.items(), strict=True):
        series = {
            "all outputs": [row.ratio for row in rows],
            "outputs that don't loop": [row.ratio_without_loops or Estimate() for row in rows],
        }
        for index, (label, ratios) in enumerate(series.items()):
            heights = [line + 0.24 * index - 0.12 for line in range(len(rows))]
            look = style.series_style(index)
            panel.plot([ratio.value for ratio in ratios], heights, linestyle="", label=label, **look)
            panel.hlines(heights, [r.low for r in ratios], [r.high for r in ratios], look["color"])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_yticks(range(len(rows)), [row.tree for row in rows])
        panel.set_xlabel(f"accept length over ddtree's\n{style.literal(name)}, budget {rows[0].budget}")
        panel.invert_yaxis()
    style.legend_below(figure)
    return figure


REPORTS = {ABLATION_FILE: from_stored(AblationResult, ablation_report)}
