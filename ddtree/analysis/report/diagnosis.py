"""The chapters of a diagnosis, with their figures. Bands and bars are 95% intervals over prompts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..diagnosis.summary import CalibrationBin, Depth, Overview
from ..statistics import CountedShare
from ..sweep.result import SweepResult
from .depth import MIN_TRIES, MOST_BANDS, PANELS, SHARE_LIMITS, plot_shares
from .page import Chapter
from .style import GUIDE, SERIES_COLOURS, depth_axis, legend_below, literal, new_figure, series_style, styled
from .tables import Table

HATCHES = ("", "////", "....", "xxxx")
LABEL_LENGTH = 18


def diagnosis_chapters(result: SweepResult) -> Iterator[Chapter]:
    diagnosis = result.diagnosis
    stops = [
        {"depth": depth, **dict(zip(diagnosis.stops, counts, strict=True))}
        for depth, counts in enumerate(zip(*diagnosis.stops.values(), strict=True), 1)
        if any(counts)
    ]
    text = [
        f"A round stops at the first depth that it doesn't accept. These are of {result.diagnosed_label}."
    ]
    figure = _stop_causes(diagnosis.stops, result.diagnosed_label)
    yield Chapter("stop_causes", "Why rounds stopped", text, figure, Table(stops))

    ceilings = ", ".join(f"{v.value:.2f} at width {k}" for k, v in diagnosis.ceilings.items() if k != "tree")
    text = [
        f"The tree's accept length is {diagnosis.accept_length.value:.2f}. A perfect selector, which accepts "
        f"every token that is among the candidates, would reach {ceilings}."
    ]
    text += ["Those ceilings are estimates."] if result.is_estimate else []
    recalls = [
        {"depth": row.depth, "drafts": row.seen, **{f"top {k}": share for k, share in row.recall.items()}}
        | {"chains of first choices": row.first_tried, "first choice right": row.first_choice}
        for row in diagnosis.drafted
        if row.seen
    ]
    yield Chapter("recall", "Top-k recall and the ceiling", text, _recall(diagnosis.drafted), Table(recalls))

    text = ["Above the diagonal, the drafter is under-confident, and best-first trees stay too shallow."]
    bins = [
        {"stated": each.stated, "drafts": each.count, "right": each.right} for each in diagnosis.calibration
    ]
    figure = _calibration(diagnosis.calibration, diagnosis.drafted)
    yield Chapter("calibration", "Calibration", text, figure, Table(bins))

    parts = [
        {"split": kind, "part": label, "prompts": part.prompts, "rounds": part.rounds}
        | {"accept length": part.accept_length, "first choice right": part.first_choice}
        for kind, labels in diagnosis.splits.items()
        for label, part in labels.items()
    ]
    window = result.drafter.window
    text = [f"The drafter's window is {window} tokens." if window else "The drafter has no attention window."]
    yield Chapter("splits", "By kind of text", text, _splits(diagnosis.splits), Table(parts))


@styled
def _stop_causes(stops: Mapping[str, Sequence[int]], title: str = "") -> Figure:
    figure, (counted, shared) = new_figure(2, title)
    counts = np.array(list(stops.values()))
    counts = counts[:, : counts.sum(0).nonzero()[0].max() + 1]
    depths = np.arange(counts.shape[1]) + 1
    for panel, heights in ((counted, counts), (shared, counts / np.maximum(counts.sum(0), 1))):
        bottoms = heights.cumsum(0) - heights
        for index, cause in enumerate(stops):
            look: dict[str, Any] = {"color": SERIES_COLOURS[index], "hatch": HATCHES[index], "ec": "white"}
            panel.bar(depths, heights[index], bottom=bottoms[index], label=cause, linewidth=0, **look)
        depth_axis(panel, len(depths), xlabel="first depth not accepted", xlim=(0.5, len(depths) + 0.5))
    counted.set(title="Rounds that stop here", ylabel="rounds", ylim=(0, 1.05 * counts.sum(0).max()))
    shared.set(title="Causes at each depth", ylabel="share of the stops", ylim=(0, 1))
    legend_below(figure)
    return figure


def _recalled(rows: Sequence[Depth], width: str) -> list[CountedShare]:
    return [CountedShare.from_share(row.recall[width], row.seen) for row in rows]


@styled
def _recall(rows: Sequence[Depth]) -> Figure:
    figure, (panel,) = new_figure()
    shown = [
        plot_shares(panel, _recalled(rows, width), label=f"top {width}", band=False, **series_style(index))
        for index, width in enumerate(rows[0].recall)
    ]
    lowest, _ = panel.get_ylim()  # The lines crowd near 1.
    depth_axis(panel, max(shown), ylabel="recall of the true token", ylim=(np.clip(lowest, 0, 0.9), 1.01))
    panel.set_title("Recall, given the earlier tokens")
    legend_below(figure)
    return figure


@styled
def _calibration(bins: Sequence[CalibrationBin], rows: Sequence[Depth]) -> Figure:
    figure, (binned, by_depth) = new_figure(2)
    shown = [each for each in bins if each.count >= MIN_TRIES]
    stated = [each.stated for each in shown]
    binned.plot([0, 1], [0, 1], label="calibrated", **GUIDE)
    binned.plot(stated, [each.right.value for each in shown], **series_style(0))
    binned.vlines(stated, [b.right.low for b in shown], [b.right.high for b in shown], SERIES_COLOURS[0])
    binned.set(title="The top candidate, at all depths", xlabel="stated probability", ylabel="share right")
    binned.set(xlim=(0, 1), ylim=(0, 1))

    deepest = plot_shares(by_depth, _recalled(rows, "1"), label="share right", **series_style(0))
    claimed = [CountedShare.from_share(row.stated, row.seen) for row in rows]
    plot_shares(by_depth, claimed, label="stated probability", **series_style(1))
    depth_axis(
        by_depth, deepest, title="The top candidate, by depth", ylabel="probability", ylim=SHARE_LIMITS
    )
    legend_below(figure)
    return figure


@styled
def _splits(kinds: Mapping[str, Mapping[str, Overview]]) -> Figure | None:
    """A panel for each split that has more than one part. Of many parts, the largest are drawn."""
    kinds = {kind: parts for kind, parts in kinds.items() if len(parts) > 1}
    if not kinds:
        return None
    figure, panels = new_figure(len(kinds))
    for panel, (kind, parts) in zip(panels, kinds.items(), strict=True):
        largest = sorted(parts, key=lambda label: -parts[label].rounds)[: len(SERIES_COLOURS)]
        drawn = [label for label in parts if label in largest]
        depths = [
            plot_shares(panel, parts[label].by_depth, band=len(drawn) <= MOST_BANDS, **series_style(index))
            for index, label in enumerate(drawn)
        ]
        depth_axis(panel, max(depths), ylabel=PANELS["given"], ylim=SHARE_LIMITS)
        names = [literal(label[:LABEL_LENGTH]) for label in drawn]
        columns = 3 if max(map(len, names)) < 12 else 2
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.27)}
        panel.legend(panel.lines, names, title=literal(kind), ncols=columns, **below)
    return figure
