"""Tables as CSV, Markdown and LaTeX. Text in a cell stays text in each."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from ..statistics import Estimate


def _typed(cell: Any) -> Any:
    """A mapping is an estimate as it is stored. NaN is an empty cell."""
    if isinstance(cell, Mapping):
        return Estimate(*(math.nan if cell[end] is None else cell[end] for end in ("value", "low", "high")))
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def show(cell: Any) -> str:
    cell = _typed(cell)
    if isinstance(cell, float):
        return f"{cell:.2f}" if cell == 0 or abs(cell) >= 0.01 else f"{cell:.1e}"
    return "" if cell is None else str(cell)


@dataclass(frozen=True)
class Table:
    rows: Sequence[Mapping[str, Any]]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def cells(self) -> list[list[str]]:
        columns = self.columns
        return [[show(row.get(name)) for name in columns] for row in self.rows]

    def csv(self) -> str:
        """Numbers in full, with an interval in two more columns."""
        flat = Table([dict(pair for item in row.items() for pair in _spread_out(*item)) for row in self.rows])
        text = io.StringIO()
        writer = csv.DictWriter(text, flat.columns, lineterminator="\n")
        writer.writerow({name: _inert(name) for name in flat.columns})
        writer.writerows(flat.rows)
        return text.getvalue()

    def markdown(self) -> str:
        return self._layout("pipe", lambda text: re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text))

    def latex(self) -> str:
        """Needs booktabs."""
        table = self._layout("latex_booktabs").replace("|", r"\textbar{}")
        return re.sub(r"\n (?=[\[*])", "\n {}", table)  # or the row before would take these as its options

    def text(self) -> str:
        return self._layout("simple")

    def _layout(self, style: str, escape: Callable[[str], str] = str) -> str:
        header, *body = (
            [escape(" ".join(c.splitlines())) for c in row] for row in (self.columns, *self.cells())
        )
        return tabulate(body, header, style, disable_numparse=True) + "\n"


def _spread_out(name: str, cell: Any) -> list[tuple[str, Any]]:
    cell = _typed(cell)
    if isinstance(cell, Estimate):
        ends = (cell.low, cell.high) if cell.low < cell.high else (None, None)
        return [(name, _typed(cell.value)), (f"{name} low", ends[0]), (f"{name} high", ends[1])]
    return [(name, _inert(cell) if isinstance(cell, str) else cell)]


def _inert(text: str) -> str:
    """Without the apostrophe, a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
