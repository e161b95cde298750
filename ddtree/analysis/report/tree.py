"""One round's tree, with the path that was accepted."""

from collections.abc import Mapping
from itertools import count, pairwise
from typing import Any

import networkx as nx
from matplotlib.figure import Figure

from .style import COLOURS, literal

LABEL_LENGTH = 12


def _label(text: str) -> str:
    shown = repr(text)[1:-1] if not text.isprintable() else text
    shown = shown if len(shown) <= LABEL_LENGTH else shown[: LABEL_LENGTH - 1] + "…"
    return literal(shown.replace(" ", "␣"))


def round_tree(example: Mapping[str, Any]) -> Figure:
    """`nodes` have `node`, `parent`, `text` and `chance`; `next` is the target's token after `path`."""
    graph = nx.DiGraph()
    for row in example["nodes"]:
        chance = f"\n{row['chance']:.0%}" if row["node"] else ""
        graph.add_node(row["node"], label=_label(row["text"]) + chance)
        if row["node"]:
            graph.add_edge(row["parent"], row["node"])
    drawn, path = len(graph) - 1, example["path"]
    graph.add_node("next", label=_label(example["next"]))
    graph.add_edge(path[-1], "next")

    # Each leaf has a row of its own, and a parent sits in its first child's.
    depth, rows, place = nx.shortest_path_length(graph, 0), count(), dict[Any, tuple[int, int]]()
    for node in nx.dfs_postorder_nodes(graph, 0):
        children = list(graph[node])
        place[node] = depth[node], place[children[0]][1] if children else -next(rows)
    deepest, height = max(depth.values()), next(rows)

    longest = max(len(line) for _, label in graph.nodes(data="label") for line in label.split("\n"))
    column = 0.45 + 0.085 * longest  # inches
    figure = Figure(figsize=(max(column * (deepest + 1), 7.5), 0.45 * height + 1.3), layout="constrained")
    panel, accepted = figure.subplots(), set(pairwise([*path, "next"]))
    for parent, child in graph.edges:
        (x, above), (_, below) = place[parent], place[child]
        on = (parent, child) in accepted
        look: dict[str, Any] = {"color": COLOURS[1] if on else "0.7", "linewidth": 1.5 + on, "zorder": 1 + on}
        panel.plot([x, x + 0.5, x + 0.5, x + 1], [above, above, below, below], **look)
    for node, label in graph.nodes(data="label"):
        fill = COLOURS[4] if node == "next" else COLOURS[1] if node in path else "white"
        box = {
            "boxstyle": "round,pad=0.25",
            "facecolor": fill,
            "edgecolor": "0.6" if fill == "white" else fill,
        }
        ink = "white" if node in path else "black"
        panel.text(*place[node], label, ha="center", va="center", fontsize=9, color=ink, bbox=box)
    size = f"{drawn} of {example['size']}" if drawn < example["size"] else drawn
    panel.set_title(
        f"{size} drafted nodes, with the builder's chance for each\n"
        "blue: the anchor and the accepted path; orange: the target's next token",
        fontsize=10,
    )
    panel.set(xlabel="depth", xticks=range(deepest + 1), yticks=[])
    panel.set(xlim=(-0.5, deepest + 0.5), ylim=(0.3 - height, 0.7))
    panel.spines[["top", "right", "left"]].set_visible(False)
    return figure
