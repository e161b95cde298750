"""Acceptance versus depth."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..statistics import conditional
from .style import legend_below, line_style, literal, new_figure

MIN_ROUNDS = 10  # a ratio of fewer rounds is mostly noise


def acceptance_vs_depth(arms: Mapping[str, Mapping[str, Any]], title: str = "") -> Figure:
    """Each arm needs `survival`, `rounds` and `accept_length`, as in summary.json."""
    figure, (reach, given) = new_figure(2, title)
    drafted = {name: arm for name, arm in arms.items() if arm["survival"]}
    for index, (name, arm) in enumerate(drafted.items()):
        shares = np.array(arm["survival"])
        depths, tried = np.arange(len(shares)) + 1, np.append(1, shares[:-1]) * arm["rounds"]
        label = f"{literal(name)} (accept length {arm['accept_length']:.2f})"
        reach.plot(depths, shares, label=label, **line_style(index))
        ratios = np.where(tried.round() >= MIN_ROUNDS, conditional(arm["survival"]), np.nan)
        given.plot(depths, ratios, **line_style(index))
    reach.set(title="Rounds that get this deep", ylabel="share of rounds")
    given.set(title="Acceptance given the depth before", ylabel=f"share (shown from {MIN_ROUNDS} rounds up)")
    deepest = max((len(arm["survival"]) for arm in drafted.values()), default=1)
    for panel in (reach, given):
        panel.set(xlabel="depth", xlim=(0.5, deepest + 0.5), ylim=(-0.02, 1.02))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    if drafted:
        legend_below(figure, 3 if max(map(len, drafted)) < 12 else 2)
    return figure
