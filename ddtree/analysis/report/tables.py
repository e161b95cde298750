"""Tables as CSV, Markdown and LaTeX. Text in a cell stays text in each."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from tabulate import LATEX_ESCAPE_RULES, tabulate

from ddtree.errors import DDTreeError

from ..statistics import Estimate

if TYPE_CHECKING:
    from pandas import DataFrame

INTERVAL = r"r@{\,}l"  # LaTeX's columns for a number and its interval
LATEX_ESCAPES = str.maketrans({**LATEX_ESCAPE_RULES, "|": r"\textbar{}"})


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
    grouped: bool = False  # whether the first column heads groups of rows, and is shown once for each

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def cells(self) -> list[list[str]]:
        columns = self.columns
        cells = [[show(row.get(name)) for name in columns] for row in self.rows]
        for below, above in zip(cells[::-1], cells[-2::-1], strict=False):
            if self.grouped and below[0] == above[0]:
                below[0] = ""
        return cells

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
        """Needs booktabs. Numbers line up on the right, and their intervals take a column beside them."""
        names = self.columns[self.grouped :]
        columns = {name: [_typed(row.get(name)) for row in self.rows] for name in names}
        kinds = [_alignment(cells) for cells in columns.values()]
        heads = [
            rf"\multicolumn{{2}}{{c}}{{{_in_latex(name)}}}" if kind == INTERVAL else _in_latex(name)
            for name, kind in zip(columns, kinds, strict=True)
        ]
        lines = [rf"\begin{{tabular}}{{{''.join(kinds)}}}", r"\toprule", " & ".join(heads) + r" \\"]
        span = len(kinds) + kinds.count(INTERVAL)
        for index, (shown, *cells) in enumerate(zip(self.cells(), *columns.values(), strict=True)):
            if self.grouped and shown[0]:
                lines += [r"\midrule", rf"\multicolumn{{{span}}}{{l}}{{\emph{{{_in_latex(shown[0])}}}}} \\"]
            elif index == 0:
                lines.append(r"\midrule")
            lines.append(" & ".join(map(_latex_cell, cells, kinds)) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def text(self) -> str:
        return self._layout("simple")

    def _layout(self, style: str, escape: Callable[[str], str] = str) -> str:
        rows = self.columns, *self.cells()
        header, *body = ([escape(" ".join(cell.splitlines())) for cell in row] for row in rows)
        return tabulate(body, header, style, disable_numparse=True) + "\n"


def main_table(scores: Iterable[Mapping[Any, Any]]) -> Table:
    """Trees by data sets, from rows with the fields of `Score`: their accept lengths, then their gains."""
    rows: dict[tuple[str, str, int], dict[str, Any]] = {}
    for measure, score in product(("accept_length", "gain"), scores):
        if measure == "gain" and score["tree"] == score["baseline"]:
            continue
        group = f"gain over {score['baseline']}" if measure == "gain" else "accept length"
        group += ", estimated" if score.get("is_estimate") else ""
        about = {"measure": group, "tree": str(score["tree"]), "budget": score["budget"]}
        source = f"{score['source']} (data set)" if score["source"] in about else score["source"]
        row = rows.setdefault((group, score["tree"], score["budget"]), about)
        if source in row:
            raise DDTreeError(f"the table has {score['tree']} twice at one budget on {source}; rename one")
        row[source] = Estimate(score[measure], score[f"{measure}_low"], score[f"{measure}_high"])
    return Table(list(rows.values()), grouped=True)


def to_latex(table: "DataFrame") -> str:
    """A paper's main table, from the result of `compare` or some of its rows. It needs booktabs."""
    return main_table(table.to_dict("records")).latex()


def _alignment(cells: Sequence[Any]) -> str:
    if any(isinstance(cell, Estimate) for cell in cells):
        return INTERVAL
    return "r" if all(isinstance(cell, int | float | None) for cell in cells) else "l"


def _latex_cell(cell: Any, alignment: str) -> str:
    if not isinstance(cell, Estimate):
        return _in_latex(show(cell)) + " &" * (alignment == INTERVAL)
    interval = rf" {{\scriptsize [{cell.low:.2f}, {cell.high:.2f}]}}" if cell.low < cell.high else ""
    return f"{Estimate(cell.value)} &{interval}"


def _in_latex(text: str) -> str:
    escaped = " ".join(text.splitlines()).translate(LATEX_ESCAPES)
    return "{}" * text.startswith(("[", "*")) + escaped  # or the row before would take these as its options


def _spread_out(name: str, cell: Any) -> list[tuple[str, Any]]:
    cell = _typed(cell)
    if isinstance(cell, Estimate):
        ends = (cell.low, cell.high) if cell.low < cell.high else (None, None)
        return [(name, _typed(cell.value)), (f"{name} low", ends[0]), (f"{name} high", ends[1])]
    return [(name, _inert(cell) if isinstance(cell, str) else cell)]


def _inert(text: str) -> str:
    """Without the apostrophe, a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
