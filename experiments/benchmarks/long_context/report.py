"""The report of `+experiment=long_context`."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report import Report, Section, Table


def long_context_report(result: Mapping[str, Any]) -> Report:
    def table(columns: Mapping[str, str]) -> Table:
        return Table([{title: row[key] for key, title in columns.items()} for row in result["rows"]])

    near, far = (f"repeat from {distance:,} back" for distance in result["distances"])
    acceptance = Section(
        "repeats",
        "Accept length when the answer stands earlier in the request",
        [f"By replay of {result['prompts']} answers. Brackets hold 95% intervals over prompts."],
        table=table(
            {"budget": "budget", "no repeat": "no repeat", "near": near, "far": far, "far / near": "ratio"}
        ),
    )
    short, long = (f"ms at {context:,} tokens" for context in result["contexts"])
    cost = Section(
        "build_cost",
        "The time of one build on the CPU",
        [f"Medians of {result['repeats']} interleaved runs, with their range."],
        table=table({"budget": "budget", "short": short, "long": long, "long / short": "ratio"}),
    )
    return Report("The adaptive tree on long requests", [acceptance, cost])


REPORTS = {"long_context.json": long_context_report}
