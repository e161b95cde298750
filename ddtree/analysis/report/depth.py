"""Acceptance versus depth, for trees side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..acceptance import AcceptCurve
from ..diagnosis.summary import Depth
from ..statistics import CountedShare, Estimate
from .style import DASHES, GUIDE, depth_axis, legend_below, literal, new_figure, plot_band, styled, tree_style

MIN_TRIES = 10  # A share of fewer is mostly noise, and is not drawn.
GIVEN_LABEL = "acceptance, given\nthe depth before"
SHARE_LIMITS = (-0.02, 1.02)


@dataclass(frozen=True)
class Curve:
    label: str
    tree: str
    acceptance: AcceptCurve
    run: int = 0  # Curves of one tree from several runs differ in their dashes.


def plot_shares(panel: Axes, shares: Sequence[CountedShare], **style: object) -> int:
    """Shares at depths 1, 2, ..., as far as enough was counted. Returns how far that is."""
    # Version 0.1.0 stored intervals of no width where all resamples agreed.
    shown = [
        share if share.low < share.high else Estimate.binomial(share.value * share.tried, share.tried)
        for share in shares
        if share.tried >= MIN_TRIES
    ]
    plot_band(panel, range(1, len(shown) + 1), shown, **style)
    return len(shown)


def _plot_reach(panel: Axes, reach: Sequence[Estimate], rounds: int, **style: object) -> int:
    """The line ends at the first depth that next to no round reaches."""
    common = sum(share.value * rounds >= min(MIN_TRIES, 0.01 * rounds) for share in reach)
    shown = reach[: common + 1]
    plot_band(panel, range(1, len(shown) + 1), shown, **style)
    return len(shown)


@styled
def acceptance_vs_depth(
    curves: Sequence[Curve], title: str = "", drafter: Sequence[Depth] = (), cliff: int | None = None
) -> Figure:
    """`drafter` adds the first choice, which is measured with no tree, and `cliff` marks a depth."""
    figure, (reach, given) = new_figure(2, title)
    reach_depths = [1]
    given_depths = [cliff or 1]
    for curve in curves:
        acceptance = curve.acceptance
        style = tree_style(curve.tree) | {"linestyle": DASHES[curve.run % len(DASHES)]}
        label = f"{literal(curve.label)}: {acceptance.accept_length:.2f} tokens a round"
        shares = acceptance.survival_intervals
        reach_depths.append(_plot_reach(reach, shares, acceptance.rounds, label=label, **style))
        given_depths.append(plot_shares(given, acceptance.given, **style))
    if drafter:
        first = [CountedShare.from_share(row.first_choice, row.first_tried) for row in drafter]
        look = {"color": "black", "linewidth": 1, "label": "the drafter's first choice"}
        given_depths.append(plot_shares(given, first, **look))
    if cliff:
        given.axvline(cliff - 0.5, label="the cliff", **GUIDE)
    depth_axis(reach, max(reach_depths), ylim=SHARE_LIMITS, ylabel="share of rounds this deep")
    depth_axis(given, max(given_depths), ylim=SHARE_LIMITS, ylabel=GIVEN_LABEL)
    reach.set_title("Rounds that get this deep")
    given.set_title("Acceptance at each depth")
    legend_below(figure)
    return figure
