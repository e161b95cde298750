"""The report of `+experiment=ablation`."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report.page import Report, Section
from ddtree.analysis.report.tables import Table

from .figures import depth_curves, ingredient_gains

COLUMNS = {
    "length": "adaptive",
    "ratio": "over ddtree",
    "deep": "share at depth 8",
    "deep ratio": "share over ddtree's",
}


def ablation_report(result: Mapping[str, Any]) -> Report:
    title, samplings = result["title"], result["samplings"]
    rows = [
        {"sampling": each["name"], **{COLUMNS.get(key, key): cell for key, cell in row.items()}}
        for each in samplings
        for row in each["rows"]
    ]
    text = ["Accept lengths by exact replay, with 95% intervals bootstrapped over prompts."]
    figure = depth_curves(samplings[0]["curves"], f"{title}, {samplings[0]['name']}")
    sections = [Section("adaptive_vs_depth", "The adaptive tree against ddtree", text, figure, Table(rows))]
    if parts := {each["name"]: each["ingredients"] for each in samplings if each["ingredients"]}:
        kept = ("tree", "budget", "count", "length", "ratio", "ratio without loops")
        rows = [
            {"sampling": name, **{key: row[key] for key in kept}} for name in parts for row in parts[name]
        ]
        sections.append(
            Section("ingredients", "Each ingredient alone", (), ingredient_gains(parts, title), Table(rows))
        )
    return Report(title, sections)


REPORTS = {"ablation.json": ablation_report}
