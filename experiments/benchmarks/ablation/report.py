"""The report of `+experiment=ablation`."""

from ddtree.analysis.report import Chapter, Report, Table, from_stored

from .figures import depth_curves, ingredient_gains
from .result import ABLATION_FILE, DEEP, AblationResult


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


REPORTS = {ABLATION_FILE: from_stored(AblationResult, ablation_report)}
