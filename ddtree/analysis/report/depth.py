"""Acceptance versus depth: the one function that draws it, its small multiples and its table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddtree.errors import DDTreeError

from ..acceptance import AcceptCurve
from ..statistics import CountedShare
from .style import (
    GUIDE,
    Width,
    curve_styles,
    depth_axis,
    legend_below,
    literal,
    new_figure,
    plot_band,
    styled,
)
from .tables import Table

Curves = Mapping[str, AcceptCurve]  # by label

MIN_TRIES = 10  # A share of fewer is mostly noise, and is not drawn.
MOST_BANDS = 3  # More would hide each other.
SHARE_LIMITS = (-0.02, 1.02)
LEGEND_TITLE = "numbers: tokens a round"
PANELS = {"reach": "share of rounds\nthis deep", "given": "acceptance, given\nthe depth before"}


@styled
def plot_depth(
    curves: Curves,
    *,
    axes: Axes | Sequence[Axes] | None = None,
    panels: str | Sequence[str] | None = None,
    depths: Iterable[int] | None = None,
    bands: bool | None = None,
    block_end: int | None = None,
    cliff: int | None = None,
    first_choices: Sequence[CountedShare] = (),
    title: str = "",
    width: Width | None = None,
) -> Figure:
    """Results of `replay` by their labels, against depth. docs/research.md describes the options."""
    if not (
        isinstance(curves, Mapping) and curves and all(isinstance(c, AcceptCurve) for c in curves.values())
    ):
        raise DDTreeError("plot_depth takes a dict from labels to results of replay")
    given_axes = [] if axes is None else list(np.ravel(np.array(axes, object)))
    names = [panels] if isinstance(panels, str) else list(panels or list(PANELS)[: len(given_axes) or None])
    if not PANELS.keys() >= set(names) or len(given_axes) not in (0, len(names)):
        raise DDTreeError('panels are "reach", "given" or both, and axes must have one for each')
    figure, drawn_on = (
        (given_axes[0].figure, given_axes) if given_axes else new_figure(len(names), title, width)
    )

    block_ends = {getattr(curve, "block_end", None) for curve in curves.values()}
    block_end = block_end or (block_ends.pop() if len(block_ends) == 1 else None)
    wanted = [] if depths is None else list(depths)
    wanted = wanted or [1, max(_deepest(curves), block_end or 1, cliff or 1)]
    first, last = min(wanted), max(wanted)
    has_bands = len(curves) <= MOST_BANDS if bands is None else bands
    for name, panel in zip(names, drawn_on, strict=True):
        for (label, curve), style in zip(curves.items(), curve_styles(curves), strict=True):
            style |= {"label": f"{literal(str(label))}: {curve.accept_length:.2f}", "band": has_bands}
            if name == "reach":
                shares = curve.survival_intervals[: min(last, _deepest({label: curve}))]
                plot_band(panel, range(1, len(shares) + 1), shares, **style)
            else:
                plot_shares(panel, curve.given[:last], **style)
        if name == "given" and first_choices:
            label = "first choices, with no tree"
            plot_shares(panel, first_choices[:last], color="black", linewidth=0.8, label=label, band=False)
        if cliff and first < cliff <= last:
            panel.axvline(cliff - 0.5, label="the cliff", color="0.75", linewidth=3, zorder=1)
        if block_end and first <= block_end <= last:
            panel.axvline(block_end + 0.5, label="the block's end", **GUIDE)
        depth_axis(panel, last, xlim=(first - 0.4, last + 0.7), ylim=SHARE_LIMITS, ylabel=PANELS[name])
    if given_axes:
        given_axes[0].legend(handlelength=1.8)
    else:
        legend_below(figure, LEGEND_TITLE)
    return figure


@styled
def depth_multiples(groups: Mapping[str, Curves], block_ends: Mapping[str, int]) -> Figure:
    """A column of both panels for each group of curves, all on the same axes."""
    figure, panels = new_figure(2 * len(groups), small=True)
    depths = 1, max(*map(_deepest, groups.values()), *block_ends.values())
    for (name, curves), reach, given in zip(groups.items(), panels[::2], panels[1::2], strict=True):
        plot_depth(curves, axes=(reach, given), depths=depths, bands=False, block_end=block_ends[name])
        lengths = [f"{curve.accept_length:.2f}" for curve in curves.values()]
        reach.legend(reach.lines[: len(curves)], lengths, handlelength=1.8, frameon=True, edgecolor="none")
        reach.set_xlabel("")
        reach.annotate(
            literal(name), (0.5, 1.04), xycoords="axes fraction", ha="center"
        )  # no title, so it stays
        for panel in (reach, given):
            for line, label in zip(panel.lines, curves, strict=False):
                line.set_label(literal(label))
            if not panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
                panel.set(ylabel="", yticklabels=[])
    legend_below(figure, LEGEND_TITLE)
    return figure


def depth_table(curves: Curves) -> Table:
    return Table(
        [
            {"tree": label, "depth": depth, "tried": given.tried, "accepted": round(reach * curve.rounds)}
            | {"share of all rounds": interval, "given the depth before": given}
            for label, curve in curves.items()
            for depth, (reach, interval, given) in enumerate(
                zip(curve.survival, curve.survival_intervals, curve.given, strict=True), 1
            )
            if given.tried
        ]
    )


def plot_shares(panel: Axes, shares: Sequence[CountedShare], **style: Any) -> int:
    """Shares at depths 1, 2, ..., as far as enough was counted. Returns how far that is."""
    shown = [share for share in shares if share.tried >= MIN_TRIES]
    plot_band(panel, range(1, len(shown) + 1), shown, **style)
    return len(shown)


def _deepest(curves: Curves) -> int:
    """The last depth that more than a few of any curve's rounds try."""
    return max(
        sum(share.tried >= min(MIN_TRIES, 0.01 * curve.rounds) for share in curve.given)
        for curve in curves.values()
    )
