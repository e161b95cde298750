"""The report of `+experiment=speed`."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report.page import Chapter, Report
from ddtree.analysis.report.tables import Table


def speed_report(result: Mapping[str, Any]) -> Report:
    tree = result["tree"]
    versions = result["environment"]
    ours = next(arm for arm in result["arms"] if arm["arm"] == tree)
    text = [
        f"{result['prompts']} prompts, up to {result['max_tokens']} tokens each, prefill included; "
        f"{result['device']}; torch {versions['torch']}, transformers {versions['transformers']}.",
        f"Medians of {result['repeats']} interleaved runs, with the lowest and highest.",
    ]
    if busy := result.get("busy elsewhere"):
        text.append(f"In each run, other processes took {', '.join(f'{cores:.2f}' for cores in busy)} cores.")
    speeds = [
        {"arm": arm["arm"], **{f"{source} tokens/s": cell for source, cell in arm["tokens/s"].items()}}
        | {"texts equal to plain": arm["equal to plain"]}
        for arm in result["arms"]
    ]
    ratios = [
        {f"{tree} over": arm["arm"]}
        | {
            source: ours["tokens/s"][source]["value"] / cell["value"]
            for source, cell in arm["tokens/s"].items()
        }
        for arm in result["arms"]
        if arm is not ours
    ]
    columns = ("arm", "nodes", "block", "tokens/round", "ms/round")
    rounds = [{name: arm[name] for name in columns} for arm in result["arms"] if "nodes" in arm]
    sections = [
        Chapter("speed", "Tokens per second", text, table=Table(speeds)),
        Chapter("ratios", "Ratios of those medians", table=Table(ratios)),
        Chapter("rounds", "Tokens and time per round", table=Table(rounds)),
    ]
    if profiles := result["profiles"]:
        sections.append(Chapter("phases", f"Milliseconds per round of {tree}", table=Table(profiles)))
    return Report(result["title"], sections)


REPORTS = {"speed.json": speed_report}
