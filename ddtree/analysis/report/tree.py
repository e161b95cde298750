"""One round's tree, with the path that was accepted."""

from collections import Counter
from itertools import accumulate, pairwise

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Patch

from ..sweep.example import ExampleRound
from .style import INCHES, TREE_LOOKS, current_look, literal, styled

LABEL_LENGTH = 12
NEXT = -1  # stands for the target's own token among the nodes
# These are in inches, at the full font size.
FONT_SIZE = 8
LETTER, CHANCE, PADDING, GAP = 0.068, 0.33, 0.05, 0.16
ROW, BOX, LEGEND = 0.245, 0.19, 0.3

ACCEPTED, _ = TREE_LOOKS["ddtree"]
KINDS = {  # fill, outline and ink
    "last token so far": ("0.25", "0.25", "white"),
    "drafted, with its chance": ("white", "0.65", "0.15"),
    "accepted": (ACCEPTED, ACCEPTED, "white"),
    "the target's next token": ("#F5C04A", "#F5C04A", "black"),
}
ANCHOR_KIND, DRAFTED_KIND, ACCEPTED_KIND, NEXT_KIND = KINDS


def _label(text: str) -> str:
    """A word's leading space is left out, and any other space is shown."""
    shown = text.removeprefix(" ") if text.strip() else text
    shown = shown if shown.isprintable() else repr(shown)[1:-1]
    shown = shown if len(shown) <= LABEL_LENGTH else shown[: LABEL_LENGTH - 1] + "…"
    return literal(shown.replace(" ", "␣"))


def _cells(children: dict[int, list[int]]) -> dict[int, tuple[int, int]]:
    """Each node's depth and row. A parent shares its first child's row, and no edges cross."""
    cells = {}
    free_row: Counter[int] = Counter()  # by depth

    def place(node: int, depth: int, least_row: int) -> None:
        line = [node]
        while children[line[-1]]:
            line.append(children[line[-1]][0])
        row = max(least_row, *(free_row[depth + step] for step in range(len(line))))
        for step, member in enumerate(line):
            cells[member] = depth + step, row
            free_row[depth + step] = row + 1
        for step, member in reversed(list(enumerate(line))):
            for child in children[member][1:]:
                place(child, depth + step + 1, row + 1)

    place(0, 0, 0)
    return cells


@styled
def round_tree(example: ExampleRound) -> Figure:
    labels = {node.node: _label(node.text) for node in example.nodes} | {NEXT: _label(example.next)}
    chances = {node.node: f"{node.chance:.0%}" for node in example.nodes if node.node}
    children: dict[int, list[int]] = {node: [] for node in labels}
    for node in example.nodes[1:]:
        children[node.parent].append(node.node)
    children[example.path[-1]].append(NEXT)
    cells = _cells(children)

    widths = [0.0] * (1 + max(depth for depth, _ in cells.values()))
    for node, (depth, _) in cells.items():
        widths[depth] = max(
            widths[depth], 2 * PADDING + LETTER * len(labels[node]) + CHANCE * (node in chances)
        )
    *lefts, natural_width = accumulate([GAP / 2, *(width + GAP for width in widths)])
    natural_width = max(natural_width, INCHES["page"] * 0.8)  # The legend needs this much.
    height = ROW * (1 + max(row for _, row in cells.values())) + LEGEND
    wanted = current_look().width
    scale = INCHES[wanted] / natural_width if wanted else 1
    font_size = FONT_SIZE * scale

    figure = Figure(figsize=(natural_width * scale, height * scale))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(0, natural_width), ylim=(height - ROW * 0.6, -ROW * 0.6))
    panel.axis("off")
    accepted = set(pairwise([*example.path, NEXT]))
    for parent, own in children.items():
        depth, row = cells[parent]
        start = lefts[depth] + widths[depth]
        for child in own:
            x = [start, start + GAP / 2, start + GAP / 2, start + GAP]
            y = [ROW * row] * 2 + [ROW * cells[child][1]] * 2
            if (parent, child) in accepted:
                panel.plot(x, y, color=ACCEPTED, linewidth=1.8 * scale, zorder=2)
            else:
                panel.plot(x, y, color="0.7", linewidth=0.8 * scale, zorder=1)

    kinds = dict.fromkeys(example.path, ACCEPTED_KIND) | {0: ANCHOR_KIND, NEXT: NEXT_KIND}
    for node, (depth, row) in cells.items():
        fill, outline, ink = KINDS[kinds.get(node, DRAFTED_KIND)]
        corner = lefts[depth], ROW * row - BOX / 2
        look = {"facecolor": fill, "edgecolor": outline, "linewidth": 0.7 * scale, "zorder": 3}
        panel.add_patch(FancyBboxPatch(corner, widths[depth], BOX, "round,pad=0,rounding_size=0.04", **look))
        text = {"y": ROW * row, "va": "center_baseline", "color": ink, "zorder": 4}
        panel.text(lefts[depth] + PADDING, s=labels[node], fontsize=font_size, family="monospace", **text)
        if node in chances:
            right = lefts[depth] + widths[depth] - PADDING
            panel.text(right, s=chances[node], ha="right", fontsize=0.75 * font_size, alpha=0.85, **text)
    keys = [
        Patch(facecolor=fill, edgecolor=outline, label=kind) for kind, (fill, outline, _) in KINDS.items()
    ]
    figure.legend(handles=keys, loc="lower center", ncols=len(keys), fontsize=0.88 * font_size)
    return figure
