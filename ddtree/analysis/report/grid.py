"""The figures of a sweep's points and their costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ..speeds import Cost, PointResult, Prediction, Setting, loads
from .style import DASHES, legend_below, literal, new_figure, plot_band, styled, tree_style

AnySetting = TypeVar("AnySetting", bound=Setting)
PLAIN_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 2, "zorder": 1}


def best_by_budget(
    rows: Sequence[AnySetting], tree: str, merit: Callable[[AnySetting], float]
) -> list[AnySetting]:
    """One tree's best row at each number of nodes."""
    best = {row.nodes: row for row in sorted(rows, key=merit) if row.tree == tree and row.nodes}
    return [best[nodes] for nodes in sorted(best)]


def plot_accept_lengths(panel: Axes, points: Sequence[PointResult], tree: str, **style: object) -> None:
    best = best_by_budget(points, tree, lambda point: point.accept_length)
    plot_band(
        panel,
        [point.nodes for point in best],
        [point.interval for point in best],
        **tree_style(tree),
        **style,
    )


def node_axis(panel: Axes, sizes: Sequence[int], **labels: str) -> None:
    """Ticks at the sizes that were tried, as far as their labels have room."""
    ticks: list[int] = []
    for size in sorted(set(sizes) - {0}, reverse=True):
        if not ticks or size * 1.3 < ticks[-1]:
            ticks.append(size)
    if ticks:
        panel.set_xscale("log", base=2)
    panel.set_xticks(ticks)
    panel.xaxis.set_major_formatter("{x:.0f}")
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set(xlabel="budget (drafted nodes)", **labels)


@styled
def against_budget(points: Sequence[PointResult], speeds: Mapping[int, Sequence[Prediction]]) -> Figure:
    """`speeds` holds the predictions for each concurrency, if costs were measured."""
    figure, panels = new_figure(2 if speeds else 1)
    sizes = [point.nodes for point in points]
    for tree in dict.fromkeys(point.tree for point in points):
        plot_accept_lengths(panels[0], points, tree, label=literal(tree))
        for place, rows in enumerate(speeds.values()):
            best = best_by_budget(rows, tree, lambda row: row.speed_up)
            style = tree_style(tree) | {"linestyle": DASHES[place % len(DASHES)]}
            panels[1].plot([row.nodes for row in best], [row.speed_up for row in best], **style)
    node_axis(panels[0], sizes, title="Accept length", ylabel="tokens per round")
    if speeds:
        for place, count in enumerate(speeds if len(speeds) > 1 else ()):
            panels[1].plot(
                [], [], linestyle=DASHES[place % len(DASHES)], color="black", label=f"{count} at once"
            )
        panels[1].axhline(1, label="plain decoding", **PLAIN_LINE)
        node_axis(panels[1], sizes, title="Predicted speed", ylabel="predicted speed-up")
    legend_below(figure)
    return figure


@styled
def width_by_block(points: Sequence[PointResult], near: Setting) -> Figure | None:
    """Accept length for the tree and budget closest to `near`. A sweep of chains alone has no widths."""
    wide = [point for point in points if point.tree != "chain"]
    if not wide:
        return None
    pick = min(wide, key=lambda p: (p.tree != near.tree, abs((p.budget or p.nodes) - near.nodes)))
    chosen = [point for point in wide if (point.tree, point.budget) == (pick.tree, pick.budget)]
    cells = {(str(point.width or "default"), point.block_size or 0): point.accept_length for point in chosen}
    widths = list(dict.fromkeys(width for width, _ in cells))
    blocks = sorted({block for _, block in cells})
    values = np.array([[cells[width, block] for block in blocks] for width in widths])

    figure, (panel,) = new_figure()
    image = panel.imshow(values, cmap="cividis", aspect="auto", origin="lower")
    figure.colorbar(image, label="tokens per round")
    for (row, column), value in np.ndenumerate(values):
        colour = "black" if value - values.min() >= 0.45 * np.ptp(values) else "white"
        panel.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour)
    panel.set_xticks(range(len(blocks)), map(str, blocks))
    panel.set_yticks(range(len(widths)), widths)
    panel.set(
        title=f"{literal(pick.tree)} at budget {pick.budget or 'default'}",
        xlabel="block size",
        ylabel="width",
    )
    panel.grid(False)
    return figure


@styled
def round_cost(costs: Sequence[Cost]) -> Figure:
    """At the largest block size, with a panel for each load."""
    figure, panels = new_figure(len(loads(costs)))
    block = max(cost.block_size or 0 for cost in costs)
    for panel, load in zip(panels, loads(costs), strict=True):
        at_load = [cost for cost in costs if cost.load == load]
        drafting = sorted((cost for cost in at_load if cost.block_size == block), key=lambda cost: cost.nodes)
        for tree in dict.fromkeys(cost.tree for cost in drafting):
            own = [cost for cost in drafting if cost.tree == tree]
            plot_band(
                panel, [c.nodes for c in own], [c.ms for c in own], label=literal(tree), **tree_style(tree)
            )
        plain = next(cost for cost in at_load if cost.tree == "plain")
        panel.axhline(plain.ms.value, label="plain decoding", **PLAIN_LINE)
        title = f"{plain.concurrency} at once, context {plain.context}, block {block}"
        label = f"ms per round, {plain.concurrency} at once"
        node_axis(panel, [cost.nodes for cost in drafting], title=title, ylabel=label)
        panel.set_ylim(bottom=0)
    legend_below(figure)
    return figure
