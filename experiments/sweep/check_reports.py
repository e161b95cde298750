"""The reports of the two studies that check a sweep against live decoding."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report.page import Report, Section
from ddtree.analysis.report.tables import Table

from .report import describe

Result = Mapping[str, Any]


def benchmark_report(result: Result) -> Report:
    text = [
        f"{result['points']} points on {result['prompts']} prompts ({result['tokens']} tokens); "
        f"{result['device']}. Medians of {result['repeats']} interleaved repeats, with their range.",
        f"The live time is estimated from {result['live_points']} points, of which "
        f"{result['live_points_with_equal_rounds']} ran as many rounds as in replay. "
        "Neither time includes loading the models.",
    ]
    rows = [
        {"quantity": "seconds to record, replay and diagnose", "value": result["replay_seconds"]},
        {"quantity": "seconds live, estimated", "value": result["estimated_live_seconds"]},
        {"quantity": "times faster, estimated", "value": result["estimated_ratio"]},
    ]
    memory = [{"prompts": row["prompts"], "peak resident MiB": row["peak_mib"]} for row in result["memory"]]
    sections = [
        Section("replay_speed", "Replay against live decoding", text, table=Table(rows)),
        Section("replay_memory", "Memory, models included", table=Table(memory)),
    ]
    return Report(result["title"], sections)


def check_report(result: Result) -> Report:
    text = [
        f"The recommended setting runs at {result['share_of_best']:.0%} of the fastest one that was tried.",
        f"{result['prompts']} prompts, {result['concurrency']} at once; {result['device']}. Measured speeds "
        f"include prefill, and are medians of {result['repeats']} interleaved runs, with their range.",
    ]
    rows = [
        {
            "setting": describe(row) + " (recommended)" * (place == 0),
            "predicted tokens/s": row["tokens_per_s"],
            "measured tokens/s": row["measured"],
        }
        for place, row in enumerate(result["settings"])
    ]
    section = Section("recommendation_check", "The recommendation, live", text, table=Table(rows))
    return Report(result["title"], [section])


REPORTS = {"replay_benchmark.json": benchmark_report, "recommendation_check.json": check_report}
