"""The goals for an H100 or H200, at Qwen3.6-27B's shapes with one request, beside what was measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .timing import Row

GOAL_MODEL = "qwen36_27b"


@dataclass(frozen=True)
class Goal:
    column: str
    sampling: str | None  # None for a figure that has no sampling
    at_least: float | None = None
    at_most: float | None = None


GOALS = (
    Goal("ddtree / chain", "greedy", at_most=1.05),
    Goal("ddtree / chain", "qwen", at_most=1.05),
    Goal("adaptive / chain", "greedy", at_most=1.10),
    Goal("adaptive / chain", "qwen", at_most=1.10),
    Goal("share of peak bandwidth", "greedy", at_least=0.8),
    Goal("prefill, tokens/s", None, at_least=8000),
)


def against_goals(rows: Sequence[Row]) -> list[Row]:
    """A row for each goal, from the rows of that model. `met` is None where nothing was measured."""
    table = []
    for goal in GOALS:
        measured = _measured(goal, rows)
        met = None
        if measured is not None:
            met = (goal.at_least or 0) <= measured <= (goal.at_most or measured)
        limit = f"at most {goal.at_most:g}" if goal.at_most else f"at least {goal.at_least:g}"
        table.append(
            {
                "figure": goal.column,
                "sampling": goal.sampling,
                "goal": limit,
                "measured": measured,
                "met": met,
            }
        )
    return table


def _measured(goal: Goal, rows: Sequence[Row]) -> float | None:
    for row in rows:
        if goal.column in row and row.get("requests", 1) == 1 and row.get("sampling") == goal.sampling:
            cell = row[goal.column]
            return cell["value"] if isinstance(cell, Mapping) else cell
    return None
