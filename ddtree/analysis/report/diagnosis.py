"""The figures of a diagnosis. Bands and bars are 95% intervals over prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .depth import MIN_ROUNDS
from .style import COLOURS, legend_below, line_style, literal, new_figure

Rows = Sequence[Mapping[str, Any]]
GUIDE: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 1.2}


def _band(panel: Any, shares: Rows, counts: Sequence[int], index: int, label: str | None = None) -> None:
    """A share at depths 1, 2, ..., wherever enough was counted."""
    depths, enough = np.arange(len(shares)) + 1, np.array(counts) >= MIN_ROUNDS
    value, low, high = (
        np.where(enough, np.array([share[end] for share in shares], float), np.nan)
        for end in ("value", "low", "high")
    )
    panel.plot(depths, value, label=label, **line_style(index))
    panel.fill_between(depths, low, high, color=line_style(index)["color"], alpha=0.15, linewidth=0)


def _column(rows: Rows, name: str) -> list[Any]:
    return [row[name] for row in rows if name in row]


def _depth_axis(panel: Any, deepest: int, **labels: str) -> None:
    panel.set(xlabel="depth", xlim=(0.5, deepest + 0.5), ylim=(-0.02, 1.02), **labels)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def depth_curves(rows: Rows, cliff: int | None = None, title: str = "") -> Figure:
    figure, (reach, given) = new_figure(2, title)
    always, ceiling = [MIN_ROUNDS] * len(rows), _column(rows, "ceiling")
    _band(reach, _column(rows, "reach"), always, 0, "the tree")
    _band(reach, ceiling, always[: len(ceiling)], 2, "a perfect selector")
    reach.plot(_column(rows, "depth"), _column(rows, "constant"), label="constant acceptance", **GUIDE)
    _band(given, _column(rows, "given"), _column(rows, "tried"), 0)
    _band(given, _column(rows, "first_choice"), _column(rows, "first_tried"), 1, "the drafter's first choice")
    given.axhline(rows[0]["constant"], **GUIDE)
    if cliff:
        given.axvline(cliff - 0.5, color="black", linestyle=":", label="the cliff")
    _depth_axis(reach, len(rows), title="Rounds that get this deep", ylabel="share of rounds")
    shown = f"share (shown from {MIN_ROUNDS} rounds up)"
    _depth_axis(given, len(rows), title="Acceptance given the depth before", ylabel=shown)
    legend_below(figure, 5)
    return figure


def stop_causes(stops: Mapping[str, Sequence[int]], title: str = "") -> Figure:
    figure, (counted, shared) = new_figure(2, title)
    counts = np.array(list(stops.values()))
    counts = counts[:, : counts.sum(0).nonzero()[0].max() + 1]
    depths = np.arange(counts.shape[1]) + 1
    for panel, heights in ((counted, counts), (shared, counts / np.maximum(counts.sum(0), 1))):
        for index, (cause, top) in enumerate(zip(stops, heights.cumsum(0), strict=True)):
            look = {"color": COLOURS[index], "hatch": ["", "//", "..", "xx"][index], "edgecolor": "white"}
            label = cause if panel is counted else None
            panel.bar(depths, heights[index], bottom=top - heights[index], label=label, linewidth=0, **look)
        panel.set(xlabel="first depth not accepted", axisbelow=True)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    counted.set(title="Rounds that stop here", ylabel="rounds", ylim=(0, 1.05 * counts.sum(0).max()))
    shared.set(title="Causes at each depth", ylabel="share of the rounds that stop here", ylim=(0, 1))
    legend_below(figure, 4)
    return figure


def recall(rows: Rows) -> Figure:
    figure, (panel,) = new_figure()
    for index, k in enumerate(rows[0]["recall"]):
        _band(panel, [row["recall"][k] for row in rows], _column(rows, "seen"), index, f"top {k}")
    title = "Recall, given that the earlier tokens were candidates"
    lowest = panel.get_ylim()[0]  # the lines crowd near 1
    _depth_axis(panel, len(rows), title=title, ylabel="share of drafts")
    panel.set_ylim(min(max(lowest, -0.02), 0.9), 1.01)
    legend_below(figure, 5)
    return figure


def calibration(bins: Rows, rows: Rows) -> Figure:
    figure, (binned, deep) = new_figure(2)
    shown = [b for b in bins if b["count"] >= MIN_ROUNDS]
    stated = _column(shown, "stated")
    value, low, high = ([b["right"][end] for b in shown] for end in ("value", "low", "high"))
    binned.plot([0, 1], [0, 1], label="calibrated", **GUIDE)
    binned.plot(stated, value, **line_style(0))
    binned.vlines(stated, low, high, color=COLOURS[0])
    binned.set(title="The first choice, at all depths", xlabel="stated probability", ylabel="share right")
    _band(deep, [row["recall"]["1"] for row in rows], _column(rows, "seen"), 0, "share right")
    _band(deep, _column(rows, "stated"), _column(rows, "seen"), 1, "stated probability")
    _depth_axis(deep, len(rows), title="The first choice, by depth", ylabel="probability")
    legend_below(figure, 3)
    return figure


def splits(kinds: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Figure | None:
    """A panel for each split that has more than one part."""
    kinds = {kind: parts for kind, parts in kinds.items() if len(parts) > 1}
    if not kinds:
        return None
    figure, panels = new_figure(len(kinds))
    for panel, (kind, parts) in zip(panels, kinds.items(), strict=True):
        for index, part in enumerate(parts.values()):
            _band(panel, part["by_depth"], _column(part["by_depth"], "tried"), index)
        deepest = max(sum(row["tried"] >= MIN_ROUNDS for row in part["by_depth"]) for part in parts.values())
        _depth_axis(panel, max(deepest, 1), title=f"By {kind}", ylabel="acceptance given the depth before")
        names = [literal(name) for name in parts]
        panel.legend(
            panel.lines, names, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3, frameon=False
        )
    return figure
