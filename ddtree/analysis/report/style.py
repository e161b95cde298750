"""What all figures share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from ddtree.files import atomic

# Okabe and Ito's colour-blind-safe palette. Markers tell the lines apart in grey too.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "soD^vPX"


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": 4}


def literal(text: str) -> str:
    """Keep dollar signs from starting mathematics, and spell out what the font has no glyph for."""
    font = get_font(findfont(FontProperties()))
    shown = (c if font.get_char_index(ord(c)) else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown).replace("$", r"\$")


def new_figure(columns: int = 1, title: str = "") -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(max(4.8 * columns, 6), 3.8), layout="constrained")
    axes = list(figure.subplots(1, columns, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    if title:
        figure.suptitle(literal(title), fontsize=11, wrap=True)
    return figure, axes


def legend_below(figure: Figure, columns: int) -> None:
    """One legend for all panels, where it can cover no data."""
    figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def save(figure: Figure, stem: Path) -> None:
    """As PNG and PDF. The PDF has no date, so the same numbers give the same file."""
    with atomic(Path(f"{stem}.png")) as partial:
        figure.savefig(partial, format="png", dpi=150)
    figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
    with atomic(Path(f"{stem}.pdf")) as partial:
        figure.savefig(partial, format="pdf", metadata={"CreationDate": None})
