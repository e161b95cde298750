"""The report of `+experiment=server_depth`."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report.depth import acceptance_vs_depth
from ddtree.analysis.report.page import Report, Section
from ddtree.analysis.report.tables import Table
from ddtree.analysis.statistics import conditional

Result = Mapping[str, Any]


def server_report(result: Result) -> Report:
    arms, title = result["arms"], "From a vLLM server's metrics"
    rows = [
        {"model": model, "depth": d + 1, "rounds": round(share * arm["rounds"])}
        | {"share of all rounds": share, "given the depth before": given}
        for model, arm in arms.items()
        for d, (share, given) in enumerate(zip(arm["survival"], conditional(arm["survival"]), strict=True))
    ]
    text = ["Counters don't say why a round stopped; +experiment=sweep on the same pair does."]
    figure = acceptance_vs_depth(arms, title)
    return Report(
        title, [Section("acceptance_vs_depth", "Acceptance versus depth", text, figure, Table(rows))]
    )


REPORTS = {"server.json": server_report}
