"""The figures of a sweep's budgets: what each accepts, costs and gains."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ..points import PLAIN, PointResult, Setting, nearest
from ..prices import Cost, times_by_load
from ..statistics import Estimate
from .depth import MOST_BANDS
from .style import curve_styles, legend_below, literal, new_figure, plot_band, styled

Lines = Mapping[str, Sequence[PointResult]]  # by label
PLAIN_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 2, "zorder": 1, "label": "plain decoding"}


def along_budgets(points: Sequence[PointResult], wanted: Setting) -> Lines:
    """Each tree's points at the width and block size that are nearest to the wanted ones."""
    drafting = sorted((point for point in points if point.nodes), key=_budget)
    line = attrgetter("tree", "width", "block_size")
    return {near.tree: [p for p in drafting if line(p) == line(near)] for near in nearest(points, wanted)}


@styled
def against_budget(lines: Lines, costs: Sequence[Cost] = (), ylabel: str = "tokens a round") -> Figure:
    """Accept lengths, and the speeds that they give at each load of the first context that was timed."""
    times = times_by_load(cost for cost in costs if cost.context == costs[0].context)
    figure, (first, *others) = new_figure(1 + len(times))
    _plot(first, lines, lambda point: point.interval, ylabel)
    for panel, ((requests, _), ms) in zip(others, times.items(), strict=True):
        gains = {shape: ms[PLAIN.shape].value / time.value for shape, time in ms.items()}
        label = f"predicted speed-up\n{requests} at once"
        _plot(panel, lines, lambda point, gains=gains: point.interval.times(gains[point.shape]), label)
        panel.axhline(1, **PLAIN_LINE)
    legend_below(figure)
    return figure


@styled
def round_cost(lines: Lines, costs: Sequence[Cost]) -> Figure:
    """A panel for each load."""
    times = times_by_load(costs)
    figure, panels = new_figure(len(times))
    for panel, ((requests, context), ms) in zip(panels, times.items(), strict=True):
        label = f"ms a round\n{requests} at once, context {context}"
        _plot(panel, lines, lambda point, ms=ms: ms[point.shape], label)
        panel.axhline(ms[PLAIN.shape].value, **PLAIN_LINE)
        panel.set_ylim(bottom=0)
    legend_below(figure)
    return figure


def _budget(point: Setting) -> int:
    """The one that was asked for. A chain stays level past its block."""
    return point.budget or point.nodes


def _plot(panel: Axes, lines: Lines, measure: Callable[..., Estimate], ylabel: str) -> None:
    for (label, points), style in zip(lines.items(), curve_styles(lines), strict=True):
        style |= {"label": literal(label), "band": len(lines) <= MOST_BANDS}
        plot_band(panel, list(map(_budget, points)), list(map(measure, points)), **style)
    ticks: list[int] = []  # at the budgets that were swept, as far as their labels have room
    for budget in sorted({_budget(point) for points in lines.values() for point in points}, reverse=True):
        if not ticks or budget * 1.3 < ticks[-1]:
            ticks.append(budget)
    panel.set_xscale("log", base=2)
    panel.set_xticks(ticks, map(str, ticks))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set(xlabel="budget (drafted nodes)", ylabel=ylabel)
