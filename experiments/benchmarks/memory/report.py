"""The report of `+experiment=memory`."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report.page import Report, Section
from ddtree.analysis.report.tables import Table
from ddtree.analysis.statistics import Estimate

MIB = 2**20


def memory_report(result: Mapping[str, Any]) -> Report:
    peaks = result["peaks"]
    rows = []
    for comparison in result["comparisons"]:
        baseline = peaks[comparison["baseline"]]
        job = peaks[comparison["job"]]
        ratios = {
            f"{kind} / baseline": Estimate.spread(
                [ours[kind] / base[kind] for ours, base in zip(job, baseline, strict=True)]
            )
            for kind in ("whole", "added")
            if all(base[kind] > 0 for base in baseline)
        }
        rows.append({"job": comparison["baseline"], **_mebibytes(baseline)})
        rows.append({"job": comparison["job"], **_mebibytes(job), **ratios})
    text = [
        f"On {result['device']}, with small random models. Medians of the runs, with their range.",
        "Whole is the peak of the process, or of the GPU. Added is its part above the loaded models.",
    ]
    return Report("Memory with long prompts", [Section("memory", "Peak memory", text, table=Table(rows))])


def _mebibytes(runs: list[Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{kind}, MiB": Estimate.spread([run[kind] / MIB for run in runs]) for kind in ("whole", "added")}


REPORTS = {"memory.json": memory_report}
