"""The report of `+experiment=estimate_check`."""

from dataclasses import dataclass

from ddtree.analysis.report import Chapter, Report, Table, from_stored

ACCURACY_FILE = "estimate_check.json"
GOAL = 0.05  # for the error of an estimate


@dataclass(frozen=True)
class Errors:
    setting: str
    exact: float  # the accept length by exact replay
    by_served: dict[str, float]  # the estimate over that, less 1


@dataclass(frozen=True)
class AccuracyResult:
    title: str
    prompts: int
    tokens: int
    rows: list[Errors]


def accuracy_report(result: AccuracyResult) -> Report:
    errors = [
        abs(error) for row in result.rows for name, error in row.by_served.items() if name != row.setting
    ]
    text = [
        f"{result.prompts} prompts, {result.tokens:,} tokens. A column is the tree that was served, and a "
        "cell is the error of the accept length that is estimated from the starts of its rounds."
    ]
    if errors:
        text.append(
            f"{sum(error <= GOAL for error in errors)} of {len(errors)} estimates of another tree are within "
            f"{GOAL:.0%}. The mean error is {sum(errors) / len(errors):.1%}, and the "
            f"largest {max(errors):.1%}."
        )
    rows = [
        {"tree": row.setting, "exact": row.exact}
        | {name: f"{error:+.1%}" for name, error in row.by_served.items()}
        for row in result.rows
    ]
    return Report(
        result.title, [Chapter("estimate_check", "Estimates against replay", text, table=Table(rows))]
    )


REPORTS = {ACCURACY_FILE: from_stored(AccuracyResult, accuracy_report)}
