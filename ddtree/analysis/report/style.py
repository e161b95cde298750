"""What all figures share: their sizes on paper, their fonts, and each tree's colour and marker."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from ddtree.files import atomic

from ..statistics import Estimate

Width = Literal["column", "page"]
INCHES = {"column": 3.25, "page": 6.75}  # of a two-column paper
PANEL_HEIGHT = 1.9
LEGEND_ROW_HEIGHT = 0.17
DASHES: tuple[Any, ...] = (
    "-",
    "--",
    ":",
    "-.",
    (0, (8, 2)),
    (0, (1, 4)),
    (0, (4, 1, 1, 1, 1, 1)),
    (0, (2, 1)),
)
GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 0.9}

# Trees take Okabe and Ito's palette, and other series Tol's. Both suit colour-blind readers, and markers tell
# the lines apart in grey.
TREE_LOOKS = {
    "chain": ("#D55E00", "s"),
    "fixed": ("#CC79A7", "^"),
    "ddtree": ("#0072B2", "o"),
    "adaptive": ("#009E73", "D"),
}
USER_TREE_COLOURS = ("#E69F00", "#56B4E9", "#661100", "#6A3D9A")
USER_TREE_MARKERS = "vPX"
SERIES_COLOURS = ("#332288", "#AA4499", "#999933", "#88CCEE", "#882255", "#DDCC77", "#777777")
SERIES_MARKERS = "pd*h8<>"

_SETTINGS: dict[Any, Any] = {
    "pdf.fonttype": 42,  # TrueType; publishers refuse the default, Type 3
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "legend.fontsize": 7,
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


_look: ContextVar[Look | None] = ContextVar("look", default=None)


def current_look() -> Look:
    return _look.get() or Look()


@contextmanager
def drawn_as(look: Look) -> Iterator[None]:
    """For the figures that are made and saved inside."""
    token = _look.set(look)
    try:
        yield
    finally:
        _look.reset(token)


def tree_style(tree: str) -> dict[str, Any]:
    """A user's tree gets its look from its name, and so has the same one in every figure too."""
    code = zlib.crc32(tree.encode())
    by_name = (
        USER_TREE_COLOURS[code % len(USER_TREE_COLOURS)],
        USER_TREE_MARKERS[code % len(USER_TREE_MARKERS)],
    )
    colour, marker = TREE_LOOKS.get(tree, by_name)
    return {"color": colour, "marker": marker}


def series_style(index: int) -> dict[str, Any]:
    """For lines that are not trees."""
    place = index % len(SERIES_COLOURS)
    return {"color": SERIES_COLOURS[place], "marker": SERIES_MARKERS[place]}


def literal(text: str) -> str:
    """Keep dollar signs from starting mathematics, and spell out what the font has no glyph for."""
    font = get_font(findfont(FontProperties()))
    shown = (c if font.get_char_index(ord(c)) else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown).replace("$", r"\$")


def new_figure(
    panels: int = 1, title: str = "", panel_height: float = PANEL_HEIGHT
) -> tuple[Figure, list[Axes]]:
    """Panels stand two abreast on a page, and one above another in a column."""
    look = current_look()
    width = look.width or ("page" if panels > 1 else "column")
    columns = min(panels, 2) if width == "page" else 1
    rows = -(-panels // columns)
    has_title = bool(title) and look.titles
    figure = Figure(
        figsize=(INCHES[width], rows * (panel_height + 0.3) + 0.25 * has_title), layout="constrained"
    )
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
    for panel in axes:
        panel.grid(True)
    if has_title:
        figure.suptitle(literal(title), wrap=True)
    return figure, axes


def legend_below(figure: Figure) -> None:
    """One legend for all panels, where it can cover no data. The figure grows to hold it."""
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= zip(labels, handles, strict=True)
    if not entries:
        return
    entry_inches = 0.48 + 0.052 * max(map(len, entries))
    rows = -(-len(entries) // max(int(figure.get_figwidth() / entry_inches), 1))
    figure.legend(
        entries.values(), entries.keys(), loc="outside lower center", ncols=-(-len(entries) // rows)
    )
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * rows)


def plot_band(panel: Axes, x: Sequence[float], estimates: Sequence[Estimate], **style: Any) -> None:
    """A line with its interval. It has gaps where there is no estimate."""
    value, low, high = np.array([(each.value, each.low, each.high) for each in estimates]).reshape(-1, 3).T
    panel.plot(x, value, **style)
    panel.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def depth_axis(panel: Axes, deepest: int, **labels: Any) -> None:
    panel.set(**{"xlabel": "depth", "xlim": (0.6, max(deepest, 1) + 0.4), **labels})
    panel.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))


@styled
def save(figure: Figure, stem: Path) -> None:
    """As PNG and PDF. The PDF has no date, so the same numbers give the same file."""
    if not current_look().titles:
        for panel in figure.axes:
            panel.set_title("")
    with atomic(Path(f"{stem}.png")) as partial:
        figure.savefig(partial, format="png", dpi=220)
    figure.set_layout_engine("none")  # Laying it out again would take as long as drawing it.
    with atomic(Path(f"{stem}.pdf")) as partial:
        figure.savefig(partial, format="pdf", metadata={"CreationDate": None})
