"""What all figures share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette. Markers tell the lines apart in grey too.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "soD^vPX"


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": 4}


def literal(text: str) -> str:
    """Keep matplotlib from reading dollar signs as mathematics."""
    return text.replace("$", r"\$")


def new_figure(columns: int = 1, title: str = "") -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(max(4.8 * columns, 6), 3.8), layout="constrained")
    axes = list(figure.subplots(1, columns, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    if title:
        figure.suptitle(literal(title), fontsize=11, wrap=True)
    return figure, axes


def save(figure: Figure, stem: Path) -> None:
    """As PNG and PDF. The PDF has no date, so the same numbers give the same file."""
    figure.savefig(f"{stem}.png", dpi=150)
    figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})
