"""The report of the main job, from the content of summary.json."""

from collections.abc import Mapping
from typing import Any

from ddtree.analysis.report.depth import acceptance_vs_depth
from ddtree.analysis.report.page import Report, Section, thinking_mode
from ddtree.analysis.report.tables import Table

Arms = Mapping[str, Mapping[str, Any]]
ROUNDING = (
    "A step is the spacing of the target's dtype at these logits. In 16 bits, a gap of a few steps is a tie "
    "that rounding broke either way, and target.dtype=float32 removes it. Without penalties, a gap of 0.01 "
    "or more in float32 is a bug."
)


def compare_report(summary: Mapping[str, Any]) -> Report:
    arms, title = summary["arms"], summary.get("title", "")
    deepest = max(len(arm["survival"]) for arm in arms.values())
    shares = [
        {"depth": d + 1}
        | {name: arm["survival"][d] for name, arm in arms.items() if d < len(arm["survival"])}
        for d in range(deepest)
    ]
    parts = [
        {"split": kind, "part": label, "arm": name, "rounds": part["rounds"]}
        | {"accept length": part["accept_length"]}
        for kind, key in (("data set", "sources"), ("phase", "phases"))
        for name, arm in arms.items()
        for label, part in arm.get(key, {}).items()
        if arm["survival"]
    ]
    sections = [
        Section("arms", "Speed", ["Tokens per second include prefill."], table=arms_table(arms)),
        Section(
            "acceptance_vs_depth",
            "Acceptance versus depth",
            ["To learn why a curve falls, run the same command with +experiment=sweep."],
            acceptance_vs_depth(arms, title),
            Table(shares) if shares else None,
        ),
    ]
    if parts:
        text = [f"Thinking: {thinking_mode(summary.get('enable_thinking'))}."]
        sections.append(Section("splits", "By data set and reasoning", text, table=Table(parts)))
    if differences := differences_section(arms):
        sections.append(differences)
    return Report(title, sections)


def arms_table(arms: Arms) -> Table:
    rows = []
    for name, arm in arms.items():
        row = {
            "arm": name,
            "accept length": arm["accept_length"],
            "ms/round": arm["ms_per_round"],
            "tokens/s": arm["tokens_per_s"],
        }
        if "plain" in arms:
            differing = arm["prompts"] - arm["prompts_equal_to_plain"]
            row["speed-up"] = arm["tokens_per_s"] / arms["plain"]["tokens_per_s"]
            row["equals plain"] = f"no: {differing} of {arm['prompts']} differ" if differing else "yes"
        rows.append(row)
    return Table(rows)


def differences_section(arms: Arms, limit: int | None = None) -> Section | None:
    """The `limit` largest gaps of each arm, or all of them."""
    columns = {
        "prompt": "index",
        "output token": "position",
        "plain has": "plain_text",
        "arm has": "text",
        "logit gap": "gap",
        "step": "step",
    }
    rows = [
        {"arm": name} | {title: found[key] for title, key in columns.items()}
        for name, arm in arms.items()
        for found in sorted(arm.get("differences", ()), key=lambda found: -found["gap"])[:limit]
    ]
    title = "Where outputs first leave plain decoding"
    return Section("differences", title, [ROUNDING], table=Table(rows)) if rows else None


REPORTS = {"summary.json": compare_report}
