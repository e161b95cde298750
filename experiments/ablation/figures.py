"""The adaptive tree beside the others. Every value comes with `low` and `high`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ddtree.analysis.report.style import COLOURS, legend_below, line_style, literal, new_figure

RAREST = 1e-3


def _columns(estimates: Sequence[Mapping[str, float]]) -> list[np.ndarray]:
    return [np.array([each[name] for each in estimates], dtype=float) for name in ("value", "low", "high")]


def depth_curves(curves: Mapping[str, Mapping[str, Any]], title: str) -> Figure:
    """A panel per budget, and in it the share of rounds that each tree takes to each depth."""
    figure, panels = new_figure(len(curves), title)
    for panel, (budget, arms) in zip(panels, curves.items(), strict=True):
        for index, (name, curve) in enumerate(arms.items()):
            (value, low, high), style = _columns(curve), line_style(index)
            depths = np.arange(len(value)) + 1
            panel.plot(depths, value, label=name if panel is panels[0] else None, **style)
            panel.fill_between(depths, low, high, color=style["color"], alpha=0.2, linewidth=0)
        panel.set(title=f"budget {budget}", xlabel="depth", ylabel="share of rounds that get this deep")
        panel.set(ylim=(RAREST, 1.1), yscale="log")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_below(figure, 3)
    return figure


def ingredient_gains(samplings: Mapping[str, Sequence[Mapping[str, Any]]], title: str) -> Figure:
    """A panel per sampling setting, and in it each variant's accept length over ddtree's."""
    figure, panels = new_figure(len(samplings), title)
    series = {"ratio": "all outputs", "ratio without loops": "outputs that don't loop"}
    for panel, (name, rows) in zip(panels, samplings.items(), strict=True):
        for index, (key, label) in enumerate(series.items()):
            if all(row[key] for row in rows):
                value, low, high = _columns([row[key] for row in rows])
                places, errors = (
                    np.arange(len(rows)) + 0.24 * index - 0.12,
                    np.abs([value - low, high - value]),
                )
                label = label if panel is panels[0] else "_"
                panel.errorbar(value, places, xerr=errors, linestyle="", label=label, **line_style(index + 1))
        panel.axvline(1, color=COLOURS[-1], linewidth=0.8)
        panel.set_yticks(range(len(rows)), [row["tree"] for row in rows])
        panel.set(title=f"{literal(name)}, budget {rows[0]['budget']}", xlabel="accept length over ddtree's")
        panel.invert_yaxis()
    legend_below(figure, 2)
    return figure
