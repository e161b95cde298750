"""One round's tree, with the path that was accepted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Patch

from ..sweep.example import ExampleNode, ExampleRound
from .page import Chapter
from .style import INCHES, LOOK, TREE_LOOKS, literal, styled

LABEL_LENGTH = 12
NEXT = -2  # stands for the target's own token among the nodes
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


def _label(node: ExampleNode, others: Sequence[ExampleNode] = ()) -> str:
    """A word's leading space is left out, unless that is all that tells it from a sibling."""
    word = node.text.removeprefix(" ")
    is_ambiguous = any((other.parent, other.text) == (node.parent, word) for other in others)
    shown = word if word.strip() and not is_ambiguous else node.text
    shown = shown if shown.isprintable() else repr(shown)[1:-1]
    shown = shown if len(shown) <= LABEL_LENGTH else shown[: LABEL_LENGTH - 1] + "…"
    return literal(shown.replace(" ", "␣"))


def _cells(children: Mapping[int, list[int]]) -> dict[int, tuple[int, int]]:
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


@styled
def round_tree(example: ExampleRound) -> Figure:
    """Lengths are in inches, and y grows downwards. At a paper's width all is scaled, the text too."""
    last = ExampleNode(NEXT, example.path[-1], example.next, 0)
    nodes = [*example.nodes, last]
    children = {parent.node: [each.node for each in nodes if each.parent == parent.node] for parent in nodes}
    cells = _cells(children)
    labels = {node.node: _label(node, example.nodes) for node in example.nodes} | {NEXT: _label(last)}
    chances = {node.node: f"{node.chance:.0%}" for node in example.nodes[1:]}
    kinds = dict.fromkeys(example.path, ACCEPTED_KIND) | {0: ANCHOR_KIND, NEXT: NEXT_KIND}
    widths = [0.0] * (1 + max(cells.values())[0])  # All boxes of one depth are as wide as the widest.
    for index, (depth, _) in cells.items():
        needed = 2 * PADDING + LETTER * len(labels[index]) + CHANCE * (index in chances)
        widths[depth] = max(widths[depth], needed)
    lefts = list(accumulate((width + GAP for width in widths), initial=GAP / 2))
    width = max(LEGEND_WIDTH, lefts[-1] - GAP / 2)
    height = ROW * (1 + max(row for _, row in cells.values())) + LEGEND_HEIGHT
    scale = INCHES[wanted] / width if (wanted := LOOK.get().width) else 1
    size = FONT_SIZE * scale

    figure = Figure(figsize=(width * scale, height * scale))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height - ROW * 0.7, -ROW * 0.7))
    panel.axis("off")
    for node in nodes:
        depth, row = cells[node.node]
        left, y = lefts[depth], ROW * row
        if depth:
            colour, weight, layer = (ACCEPTED, 1.8, 2) if node.node in kinds else ("0.7", 0.8, 1)
            x = [left - GAP, left - GAP / 2, left - GAP / 2, left]
            above = ROW * cells[node.parent][1]
            panel.plot(x, [above, above, y, y], color=colour, linewidth=weight * scale, zorder=layer)
        fill, outline, ink = KINDS[kinds.get(node.node, DRAFTED_KIND)]
        box = FancyBboxPatch((left, y - BOX / 2), widths[depth], BOX, "round,pad=0,rounding_size=0.04")
        box.set(facecolor=fill, edgecolor=outline, linewidth=0.7 * scale, zorder=3)
        panel.add_patch(box)
        write = partial(panel.text, y=y, va="center_baseline", color=ink, zorder=4)
        write(left + PADDING, s=labels[node.node], size=size, family="monospace")
        right = left + widths[depth] - PADDING
        write(right, s=chances.get(node.node, ""), size=0.75 * size, ha="right", alpha=0.85)
    keys = [Patch(facecolor=fill, edgecolor=edge, label=kind) for kind, (fill, edge, _) in KINDS.items()]
    figure.legend(handles=keys, loc="lower center", ncols=len(keys), handlelength=1.5, fontsize=0.88 * size)
    return figure
