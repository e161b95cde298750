"""One round's tree, with the path that was accepted."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Patch

from ..sweep.example import ExampleRound
from .page import Chapter
from .style import INCHES, LOOK, TREE_LOOKS, literal, styled

LABEL_LENGTH = 12
NEXT = -1  # stands for the target's own token among the nodes
FONT_SIZE = 8
# These are in inches, at that font size.
LETTER = 0.068
CHANCE = 0.33  # the width of "100%", with a space before it
PADDING = 0.05
GAP = 0.16  # between depths
ROW = 0.245
BOX = 0.19  # its height
LEGEND_WIDTH, LEGEND_HEIGHT = 5.0, 0.33

ACCEPTED, _ = TREE_LOOKS["ddtree"]
KINDS = {  # fill, outline and ink
    "last token so far": ("0.25", "0.25", "white"),
    "drafted, with its chance": ("white", "0.65", "0.15"),
    "accepted": (ACCEPTED, ACCEPTED, "white"),
    "the target's next token": ("#F5C04A", "#F5C04A", "black"),
}
ANCHOR_KIND, DRAFTED_KIND, ACCEPTED_KIND, NEXT_KIND = KINDS


def round_chapter(example: ExampleRound) -> Chapter:
    kind = "that left the first choices" if example.branches else "of the run"
    text = [f"One of the longest rounds {kind}, so not a typical one."]
    if len(example.nodes) - 1 < example.size:
        text.append(f"It shows {len(example.nodes) - 1} of {example.size} drafted nodes.")
    context = [f"The output before it: {example.context}"] if example.context else []
    return Chapter("tree", "One round", text, round_tree(example), code=context)


def _label(text: str, siblings: Collection[str] = ()) -> str:
    """A word's leading space is left out, unless that is all that tells it from a sibling."""
    word = text.removeprefix(" ")
    shown = word if word.strip() and word not in siblings else text
    shown = shown if shown.isprintable() else repr(shown)[1:-1]
    shown = shown if len(shown) <= LABEL_LENGTH else shown[: LABEL_LENGTH - 1] + "…"
    return literal(shown.replace(" ", "␣"))


def _cells(children: dict[int, list[int]]) -> dict[int, tuple[int, int]]:
    """Each node's depth and row. A parent shares its first child's row, and no edges cross."""
    cells = {}
    free_row: Counter[int] = Counter()  # by depth

    def put(node: int, depth: int, least_row: int) -> None:
        line = [node]
        while children[line[-1]]:
            line.append(children[line[-1]][0])
        row = max(least_row, *(free_row[depth + step] for step in range(len(line))))
        for step, member in enumerate(line):
            cells[member] = depth + step, row
            free_row[depth + step] = row + 1
        for step, member in reversed(list(enumerate(line))):
            for child in children[member][1:]:
                put(child, depth + step + 1, row + 1)

    put(0, 0, 0)
    return cells


@dataclass(frozen=True)
class _Box:
    """A node. Its position and width are in inches, and y grows downwards."""

    label: str
    chance: str
    kind: str
    left: float
    width: float
    y: float


def _boxes(example: ExampleRound, children: dict[int, list[int]]) -> dict[int, _Box]:
    """All boxes of one depth are as wide as the widest needs to be."""
    labels = {
        node.node: _label(node.text, [other.text for other in example.nodes if other.parent == node.parent])
        for node in example.nodes
    }
    labels[NEXT] = _label(example.next)
    chances = {node.node: f"{node.chance:.0%}" for node in example.nodes[1:]}
    kinds = dict.fromkeys(example.path, ACCEPTED_KIND) | {0: ANCHOR_KIND, NEXT: NEXT_KIND}
    cells = _cells(children)
    widths = [0.0] * (1 + max(depth for depth, _ in cells.values()))
    for node, (depth, _) in cells.items():
        needed = 2 * PADDING + LETTER * len(labels[node]) + CHANCE * (node in chances)
        widths[depth] = max(widths[depth], needed)
    lefts = list(accumulate((width + GAP for width in widths), initial=GAP / 2))
    return {
        node: _Box(
            labels[node],
            chances.get(node, ""),
            kinds.get(node, DRAFTED_KIND),
            lefts[depth],
            widths[depth],
            ROW * row,
        )
        for node, (depth, row) in cells.items()
    }


def _draw_box(panel: Axes, box: _Box, scale: float) -> None:
    fill, outline, ink = KINDS[box.kind]
    outlined = FancyBboxPatch((box.left, box.y - BOX / 2), box.width, BOX, "round,pad=0,rounding_size=0.04")
    outlined.set(facecolor=fill, edgecolor=outline, linewidth=0.7 * scale, zorder=3)
    panel.add_patch(outlined)
    text: dict[str, Any] = {"va": "center_baseline", "color": ink, "zorder": 4}
    panel.text(box.left + PADDING, box.y, box.label, fontsize=FONT_SIZE * scale, family="monospace", **text)
    right = box.left + box.width - PADDING
    panel.text(right, box.y, box.chance, ha="right", fontsize=0.75 * FONT_SIZE * scale, alpha=0.85, **text)


def _draw_edge(panel: Axes, parent: _Box, child: _Box, scale: float) -> None:
    turn = child.left - GAP / 2
    x = [parent.left + parent.width, turn, turn, child.left]
    y = [parent.y, parent.y, child.y, child.y]
    if child.kind == DRAFTED_KIND:
        panel.plot(x, y, color="0.7", linewidth=0.8 * scale, zorder=1)
    else:
        panel.plot(x, y, color=ACCEPTED, linewidth=1.8 * scale, zorder=2)


@styled
def round_tree(example: ExampleRound) -> Figure:
    """At a paper's width the whole drawing is scaled, its text too."""
    edges = [(node.parent, node.node) for node in example.nodes[1:]] + [(example.path[-1], NEXT)]
    children: dict[int, list[int]] = {0: []} | {child: [] for _, child in edges}
    for parent, child in edges:
        children[parent].append(child)
    boxes = _boxes(example, children)
    width = max(LEGEND_WIDTH, *(box.left + box.width + GAP / 2 for box in boxes.values()))
    height = max(box.y for box in boxes.values()) + ROW + LEGEND_HEIGHT
    wanted = LOOK.get().width
    scale = INCHES[wanted] / width if wanted else 1

    figure = Figure(figsize=(width * scale, height * scale))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height - ROW * 0.7, -ROW * 0.7))
    panel.axis("off")
    for parent, child in edges:
        _draw_edge(panel, boxes[parent], boxes[child], scale)
    for box in boxes.values():
        _draw_box(panel, box, scale)
    keys = [Patch(facecolor=fill, edgecolor=edge, label=kind) for kind, (fill, edge, _) in KINDS.items()]
    figure.legend(
        handles=keys, loc="lower center", ncols=len(keys), handlelength=1.5, fontsize=0.88 * FONT_SIZE * scale
    )
    return figure
