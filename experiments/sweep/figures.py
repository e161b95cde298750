"""The figures of a sweep's points and their costs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ddtree.analysis.report.style import legend_below, line_style, new_figure

Rows = Sequence[Mapping[str, Any]]
DASHES = ("-", "--", ":", "-.")


def _best(rows: Rows, tree: str, by: str) -> Rows:
    """One tree's best row at each size."""
    best = {row["nodes"]: row for row in sorted(rows, key=lambda row: row[by]) if row["tree"] == tree}
    return [best[nodes] for nodes in sorted(best) if nodes]


def _node_axis(panel: Any, rows: Rows, **labels: str) -> None:
    """Ticks at the sizes that were tried, as far as their labels have room."""
    ticks: list[int] = []
    for size in sorted({row["nodes"] for row in rows if row["nodes"]}, reverse=True):
        if not ticks or size * 1.3 < ticks[-1]:
            ticks.append(size)
    panel.set_xscale("log", base=2)
    panel.set_xticks(ticks)
    panel.xaxis.set_major_formatter("{x:.0f}")
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set(xlabel="budget (drafted nodes)", **labels)


def against_budget(points: Rows, speeds: Mapping[int, Rows]) -> Figure:
    """`speeds` holds the predictions for each concurrency, if costs were measured."""
    figure, panels = new_figure(2 if speeds else 1)
    for index, tree in enumerate(dict.fromkeys(point["tree"] for point in points)):
        best, style = _best(points, tree, "accept_length"), line_style(index)
        nodes, length, low, high = (
            [p[key] for p in best] for key in ("nodes", "accept_length", "low", "high")
        )
        panels[0].plot(nodes, length, label=tree, **style)
        panels[0].fill_between(nodes, low, high, color=style["color"], alpha=0.15, linewidth=0)
        for place, rows in enumerate(speeds.values()):
            ups = [row["speed_up"] for row in _best(rows, tree, "speed_up")]
            panels[1].plot(nodes, ups, linestyle=DASHES[place % len(DASHES)], **style)
    _node_axis(panels[0], points, title="Accept length", ylabel="tokens per round")
    if speeds:
        for place, count in enumerate(speeds):
            panels[1].plot([], [], DASHES[place % len(DASHES)], color="black", label=f"{count} at once")
        panels[1].axhline(1, color="0.6", linewidth=2, zorder=1, label="plain decoding")
        _node_axis(panels[1], points, title="Predicted speed", ylabel="speed-up over plain decoding")
    legend_below(figure, 6 if speeds else 4)
    return figure


def width_by_block(points: Rows, near: Mapping[str, Any]) -> Figure | None:
    """Accept length for the tree and budget closest to `near`. A sweep of chains alone has no widths."""
    wide = [point for point in points if point["tree"] != "chain"]
    if not wide:
        return None
    pick = min(
        wide, key=lambda p: (p["tree"] != near["tree"], abs((p["budget"] or p["nodes"]) - near["nodes"]))
    )
    chosen = [p for p in wide if (p["tree"], p["budget"]) == (pick["tree"], pick["budget"])]
    cells = {(str(p["width"] or "default"), p["block_size"]): p["accept_length"] for p in chosen}
    widths, blocks = list(dict.fromkeys(w for w, _ in cells)), sorted({b for _, b in cells})
    values = np.array([[cells[width, block] for block in blocks] for width in widths])

    figure, (panel,) = new_figure()
    image = panel.imshow(values, cmap="cividis", aspect="auto", origin="lower")
    figure.colorbar(image, label="accept length")
    for (row, column), value in np.ndenumerate(values):
        colour = "black" if image.norm(value) > 0.45 else "white"
        panel.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour)
    panel.set_xticks(range(len(blocks)), blocks)
    panel.set_yticks(range(len(widths)), widths)
    title = f"{pick['tree']} at budget {pick['budget'] or 'default'}"
    panel.set(title=title, xlabel="block size", ylabel="width")
    panel.grid(False)
    return figure


def round_cost(costs: Rows) -> Figure:
    """At the largest block size. Colour tells the loads apart, and dashes the trees."""
    figure, (panel,) = new_figure()
    block = max(cost["block_size"] or 0 for cost in costs)
    trees = list(dict.fromkeys(cost["tree"] for cost in costs if cost["nodes"]))[::-1]
    for index, load in enumerate(dict.fromkeys((cost["concurrency"], cost["context"]) for cost in costs)):
        rows, style = (
            [cost for cost in costs if (cost["concurrency"], cost["context"]) == load],
            line_style(index),
        )
        for place, tree in enumerate(trees):
            own = sorted(
                (r for r in rows if (r["tree"], r["block_size"]) == (tree, block)), key=lambda r: r["nodes"]
            )
            nodes = [row["nodes"] for row in own]
            value, low, high = ([row["ms"][end] for row in own] for end in ("value", "low", "high"))
            panel.plot(nodes, value, linestyle=DASHES[place % len(DASHES)], **style)
            panel.vlines(nodes, low, high, color=style["color"], alpha=0.4)
        plain = next(row["ms"]["value"] for row in rows if row["tree"] == "plain")
        panel.axhline(plain, color=style["color"], linewidth=3, alpha=0.3)
        panel.plot([], [], label=f"{load[0]} at once, context {load[1]}", **style)
    for place, tree in enumerate(trees):
        panel.plot([], [], DASHES[place % len(DASHES)], color="black", label=tree)
    panel.plot([], [], color="black", linewidth=3, alpha=0.3, label="plain decoding")
    _node_axis(panel, costs, title=f"Measured time of a round, block {block}", ylabel="milliseconds")
    panel.set_ylim(bottom=0)
    legend_below(figure, 3)
    return figure
