"""The adaptive tree beside the others."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from ddtree.analysis.report.style import (
    depth_axis,
    legend_below,
    literal,
    new_figure,
    plot_band,
    series_style,
    styled,
    tree_style,
)
from ddtree.analysis.statistics import Estimate

from .result import AdaptiveGain

RAREST = 1e-3  # the smallest share of rounds that is drawn


@styled
def depth_curves(curves: Mapping[str, Mapping[str, Sequence[Estimate]]], title: str) -> Figure:
    """A panel per budget, and in it the share of rounds that each tree takes to each depth."""
    figure, panels = new_figure(len(curves), title)
    for panel, budget in zip(panels, sorted(curves, key=int), strict=True):
        trees = curves[budget]
        shown = {tree: [share for share in curve if share.value >= RAREST] for tree, curve in trees.items()}
        for tree, curve in shown.items():
            plot_band(panel, range(1, len(curve) + 1), curve, label=tree, **tree_style(tree))
        depth_axis(panel, max(map(len, shown.values())), xlabel=f"depth, at budget {budget}")
        panel.set(ylabel="share of rounds this deep", yscale="log")
        lowest, _ = panel.get_ylim()
        panel.set_ylim(min(max(lowest, RAREST), 0.1), 1.15)
    legend_below(figure)
    return figure


@styled
def ingredient_gains(samplings: Mapping[str, Sequence[AdaptiveGain]], title: str) -> Figure:
    """A panel per sampling setting, and in it each variant's accept length over ddtree's."""
    figure, panels = new_figure(len(samplings), title)
    for panel, (name, rows) in zip(panels, samplings.items(), strict=True):
        series = {
            "all outputs": [row.ratio for row in rows],
            "outputs that don't loop": [row.ratio_without_loops or Estimate() for row in rows],
        }
        for index, (label, ratios) in enumerate(series.items()):
            heights = [line + 0.24 * index - 0.12 for line in range(len(rows))]
            style = series_style(index)
            panel.plot([ratio.value for ratio in ratios], heights, linestyle="", label=label, **style)
            panel.hlines(heights, [r.low for r in ratios], [r.high for r in ratios], style["color"])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_yticks(range(len(rows)), [row.tree for row in rows])
        panel.set_xlabel(f"accept length over ddtree's\n{literal(name)}, budget {rows[0].budget}")
        panel.invert_yaxis()
    legend_below(figure)
    return figure
