"""What all figures share: their sizes on paper, their fonts, and each tree's colour and marker."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from ddtree.errors import DDTreeError
from ddtree.files import atomic

from ..statistics import Estimate

Width = Literal["column", "page"]
INCHES = {"column": 3.25, "page": 6.75}  # of a two-column paper
PANEL_HEIGHT, SMALL_HEIGHT = 2.0, 1.4
MOST_MARKERS = 24  # on one line
LEGEND_ROW_HEIGHT, HANDLE_INCHES, LETTER_INCHES = 0.17, 0.48, 0.052
DASHES: tuple[Any, ...] = ("--", ":", "-.", (0, (7, 2)), (0, (4, 1, 1, 1, 1, 1)))
GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 0.9}

# Trees take Okabe and Ito's palette, and other series Tol's. Both suit colour-blind readers, and markers tell
# the lines apart in grey.
TREE_LOOKS = {
    "chain": ("#D55E00", "s"),
    "fixed": ("#CC79A7", "^"),
    "ddtree": ("#0072B2", "o"),
    "adaptive": ("#009E73", "D"),
}
OTHER_COLOURS = ("#E69F00", "#661100", "#56B4E9", "#6A3D9A", "#999933", "#555555")
OTHER_MARKERS = "vPX<*>pdh"
SERIES_COLOURS = ("#332288", "#AA4499", "#999933", "#88CCEE", "#882255", "#DDCC77", "#777777")
SERIES_MARKERS = "pd*h8<>"

_SETTINGS: dict[Any, Any] = {
    "pdf.fonttype": 42,  # TrueType; publishers refuse the default, Type 3
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "legend.fontsize": 7,
    "legend.title_fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 2.8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
}
# As a decorator, this applies the settings to all that a function draws.
styled = rc_context(_SETTINGS)


@dataclass(frozen=True)
class Look:
    width: Width | None = None  # None is a column for one panel, and the page for more
    titles: bool = True


LOOK = ContextVar("look", default=Look())  # noqa: B039 (it is frozen)


class PaperFigure(Figure):
    """Fonts are chosen when a figure is saved, so ours hold for a user's `savefig` too."""

    @styled
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        super().savefig(*args, **kwargs)


def curve_styles(labels: Iterable[str]) -> list[dict[str, Any]]:
    """A look for each curve, with a marker of its own. A label that starts with a tree gets its look."""
    unused = dict(TREE_LOOKS)
    others = count()
    styles: list[dict[str, Any]] = []
    for label in labels:
        tree = re.split("[ ,]", str(label))[0]
        if tree in unused:
            colour, marker = unused.pop(tree)
            styles.append({"color": colour, "marker": marker})
            continue
        index = next(others)
        colour = OTHER_COLOURS[index % len(OTHER_COLOURS)]
        marker = OTHER_MARKERS[index] if index < len(OTHER_MARKERS) else f"${index}$"
        styles.append({"color": colour, "marker": marker, "linestyle": DASHES[index % len(DASHES)]})
        if index >= len(OTHER_MARKERS):
            styles[-1] |= {"markersize": 6.5, "markeredgewidth": 0.2}  # or the number can't be read
    return styles


def tree_style(tree: str) -> dict[str, Any]:
    return curve_styles([tree])[0]


def series_style(index: int) -> dict[str, Any]:
    """For lines that are not trees."""
    return {
        "color": SERIES_COLOURS[index % len(SERIES_COLOURS)],
        "marker": SERIES_MARKERS[index % len(SERIES_MARKERS)],
    }


def literal(text: str) -> str:
    """Keep dollar signs from starting mathematics, and spell out what the font has no glyph for."""
    font = get_font(findfont(FontProperties()))
    shown = (c if font.get_char_index(ord(c)) else c.encode("unicode_escape").decode() for c in text)
    # A legend leaves out a label that starts with an underscore.
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + "".join(shown).replace("$", r"\$")


def new_figure(
    panels: int = 1, title: str = "", width: Width | None = None, small: bool = False
) -> tuple[Figure, list[Axes]]:
    """Panels stand two abreast on a page, and in one column otherwise.

    Small ones stand twice as many abreast, and come in pairs, one above the other.
    """
    width = width or LOOK.get().width or ("page" if panels > 1 else "column")
    if width not in INCHES:
        raise DDTreeError(f'a figure\'s width is "column" or "page", not {width!r}')
    stack = 2 if small else 1
    columns = min(panels // stack, stack * (2 if width == "page" else 1))
    rows = stack * math.ceil(panels / stack / columns)
    has_title = bool(title) and LOOK.get().titles
    height = rows * (SMALL_HEIGHT if small else PANEL_HEIGHT) + 0.25 * has_title
    figure = PaperFigure(figsize=(INCHES[width], height), layout="constrained")
    cells = np.arange(rows * columns).reshape(-1, stack, columns).transpose(0, 2, 1).ravel()
    axes = [figure.add_subplot(rows, columns, cell + 1) for cell in cells[:panels].tolist()]
    for panel in axes:
        panel.grid(True)
    if has_title:
        figure.suptitle(literal(title), wrap=True)
    return figure, axes


def legend_below(figure: Figure, title: str | None = None) -> None:
    """One legend for all panels, where it can cover no data. The figure grows to hold it."""
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= zip(labels, handles, strict=True)
    if not entries:
        return
    # A label that is wider than the figure would push every marker off it.
    room = int((figure.get_figwidth() - HANDLE_INCHES) / LETTER_INCHES)
    labels = [textwrap.fill(label, room) for label in entries]
    entry_inches = HANDLE_INCHES + LETTER_INCHES * max(map(len, entries))
    rows = -(-len(entries) // max(int(figure.get_figwidth() / entry_inches), 1))
    columns = math.ceil(len(entries) / rows)
    figure.legend(entries.values(), labels, title=title, loc="outside lower center", ncols=columns)
    rows += bool(title) + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * rows)


def plot_band(
    panel: Axes, x: Sequence[float], estimates: Sequence[Estimate], band: bool = True, **style: Any
) -> None:
    """A line with its interval. It has gaps where there is no estimate."""
    value, low, high = np.array([(each.value, each.low, each.high) for each in estimates]).reshape(-1, 3).T
    panel.plot(x, value, markevery=1 + len(value) // MOST_MARKERS, **style)
    if band:
        panel.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def depth_axis(panel: Axes, deepest: int, **labels: Any) -> None:
    panel.set(**{"xlabel": "depth", "xlim": (0.6, max(deepest, 1) + 0.4), **labels})
    panel.xaxis.set_major_locator(MaxNLocator(nbins="auto", integer=True, min_n_ticks=1))


@styled
def save(figure: Figure, stem: Path) -> None:
    """As PNG and PDF. The PDF has no date, so the same numbers give the same file."""
    if not LOOK.get().titles:
        for panel in figure.axes:
            panel.set_title("")
    with atomic(Path(f"{stem}.png")) as partial:
        figure.savefig(partial, format="png", dpi=220)
    figure.set_layout_engine("none")  # Laying it out again would take as long as drawing it.
    with atomic(Path(f"{stem}.pdf")) as partial:
        figure.savefig(partial, format="pdf", metadata={"CreationDate": None})
